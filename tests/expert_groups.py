"""An `ExpertGroup` on each of `Ranks`, with its share of a layer.

Without a GPU, mapped files and gloo's barrier stand in for symmetric memory, and its kernels are interpreted.
"""

import contextlib
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anygemm
from anygemm.experts.backends.portable import permutation
from anygemm.experts.parallel import rendezvous
from anygemm.experts.workspace import quantised_workspace_size
from layers import assert_layer, random_layer

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
SYMMETRIC, ALL_TO_ALL = TRANSPORTS = rendezvous.TRANSPORTS
SIZES = {"top_k": 3, "hidden": 160, "capacity": 6}
TOKENS = (5, 0, 6, 2)  # Each rank's tokens.
INTERMEDIATE = 128 if HAS_GPU else 32  # The interpreter's time goes by the GEMMs' tiles.


@contextlib.contextmanager
def joined(process_group, transport, **changes):
    """A group with two experts on each rank, under a back end that suits its transport."""
    sizes = {"num_experts": 2 * process_group.size(), **SIZES, **changes}
    with contextlib.ExitStack() as stack:
        if transport == SYMMETRIC and not HAS_GPU:
            stack.enter_context(anygemm.override(backend="portable"))
            stack.enter_context(mapped_files())
            stack.enter_context(mock.patch.object(permutation, "SLOTS", 4))  # Masked slots cost the interpreter time.
        group = stack.enter_context(
            contextlib.closing(anygemm.ExpertGroup(process_group, **sizes, transport=transport))
        )
        assert group.transport == transport
        if transport == SYMMETRIC:
            spoil(group, process_group)
        with anygemm.override(deterministic=True):
            yield group


@contextlib.contextmanager
def mapped_files():
    def share(memory, process_group):
        paths = [None] * process_group.size()
        dist.all_gather_object(paths, file.name, process_group)
        mapped = [
            memory if path == file.name else torch.from_file(path, True, len(memory), **as_bytes) for path in paths
        ]
        return [peer.data_ptr() for peer in mapped], lambda _kept=mapped: dist.barrier(process_group)

    as_bytes = {"dtype": torch.uint8}
    with (
        tempfile.NamedTemporaryFile() as file,
        mock.patch.multiple(
            rendezvous,
            _needs_all_to_all=lambda *_: None,
            _no_peer_access=lambda *_: None,
            _allocate=lambda size, _: torch.from_file(file.name, True, size, **as_bytes),
            _map_peers=share,
        ),
    ):
        yield


def spoil(group, process_group):
    """Fill the symmetric memory with NaN."""
    group._transport.memory.fill_(255)
    meet(process_group)


def meet(process_group):
    if HAS_GPU:
        torch.cuda.synchronize()
    dist.all_gather_object([None] * process_group.size(), None, process_group)


def own_layer(group, tokens, seed=0, hidden=SIZES["hidden"]):
    """All experts, and this rank's tokens. Some slots are dead, and some repeat an id."""
    experts = group.ranks * len(group.local_experts)
    whole = random_layer(DEVICE, 0, experts=experts, hidden=hidden, intermediate=INTERMEDIATE)
    own = random_layer(DEVICE, tokens, SIZES["top_k"], experts, hidden, INTERMEDIATE, seed=10 + 4 * seed + group.rank)
    for slot, dead in zip(range(1, own.topk_ids.numel(), 5), (-1, experts, 1 << 32), strict=False):
        own.topk_ids.view(-1)[slot], own.topk_weights.view(-1)[slot] = dead, torch.nan
    return own._replace(w13=whole.w13, w2=whole.w2)


def workspace_size(tokens):
    return quantised_workspace_size(tokens, SIZES["top_k"], 2, SIZES["hidden"], INTERMEDIATE)


def share_of(layer, experts):
    return [[part[experts.start : experts.stop] for part in pair] for pair in (layer.w13, layer.w2)]


def run(group, layer, **options):
    weights = share_of(layer, group.local_experts)
    return anygemm.moe(layer.x, *weights, layer.topk_ids, layer.topk_weights, group=group, **options)


def in_steps(group, layer, **options):
    return through_experts(group, layer, group.dispatch(layer.x, layer.topk_ids, layer.topk_weights, **options))


def through_experts(group, layer, rows):
    (w13, w2), layout = share_of(layer, group.local_experts), {"ends": rows.ends, "counts": rows.counts}
    activated = anygemm.activate(anygemm.grouped_linear(rows.x, w13, **layout), **layout)
    return group.combine(anygemm.grouped_linear(activated, w2, **layout), rows)


def assert_right(out, layer, **blocks):
    assert out.shape == (len(layer.topk_ids), layer.w2[0].shape[1])
    if len(out):
        assert_layer(out, layer, **blocks)


def slots_received(process_group, group, ids):
    everyone = [None] * group.ranks
    dist.all_gather_object(everyone, ids.flatten().tolist(), process_group)
    return [sum(ids.count(expert) for ids in everyone) for expert in group.local_experts]


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)
