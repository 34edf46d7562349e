"""How an `ExpertGroup` refuses, falls back and fails. Each `check_` function runs on every rank."""

import contextlib
import functools
import gc
import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory

import anygemm
from anygemm.experts.parallel import rendezvous
from expert_groups import (
    ALL_TO_ALL,
    DEVICE,
    HAS_GPU,
    SIZES,
    SYMMETRIC,
    TRANSPORTS,
    assert_right,
    in_steps,
    joined,
    meet,
    on_gpu,
    own_layer,
    run,
)
from ranks import Ranks

_doomed = []


def check_refusals(process_group, transport):
    """Rank 0 alone is refused, and has sent nothing: the next call pairs up."""
    with joined(process_group, transport) as group:
        layer = own_layer(group, 2)
        rows = group.dispatch(layer.x, layer.topk_ids, layer.topk_weights)
        y = torch.zeros(rows.x.data.shape, device=DEVICE)
        refused = {
            "at most 6 tokens, the group's capacity, got 7": lambda: run(group, own_layer(group, 7)),
            "dispatch: expected x to have at most 6 tokens": lambda: in_steps(group, own_layer(group, 7)),
            "x to have 160 columns like the group": lambda: run(group, own_layer(group, 2, hidden=128)),
            "topk_ids to have 3 columns": lambda: group.dispatch(layer.x, layer.topk_ids[:, :2], layer.x[:, :2]),
            "w13 to hold 2 of the group's 4 experts": lambda: anygemm.moe(*layer, group=group),
            "expert_map to be None with a group": lambda: run(group, layer, expert_map=layer.topk_ids[0]),
            "at least 128 columns each": lambda: run(group, layer._replace(x=anygemm.quantize(layer.x, (1, 32)))),
            "out to have shape": lambda: run(group, layer, out=layer.x[:1]),
            "workspace to have at least": lambda: run(group, layer, workspace=y.view(torch.uint8)[0, :16]),
            "alignment to be an integer": lambda: in_steps(group, layer, alignment=0),
            "y to have shape": lambda: group.combine(y[1:], rows),
            "combine: expected out to have shape": lambda: group.combine(y, rows, out=y),
            "dispatched to be the result of this group's dispatch": lambda: group.combine(y, rows.x),
        }
        if group.rank == 0:
            for message, call in refused.items():
                with pytest.raises(anygemm.ArgumentError, match=message):
                    call()
            assert any("add each token's rows" in step for step in anygemm.explain(run, group, layer).steps)
        assert not group.combine(y, rows).any()
    with pytest.raises(anygemm.ArgumentError, match="the group to be open"):
        run(group, layer)


def check_setting_up(process_group):
    build, is_last = functools.partial(anygemm.ExpertGroup, process_group), process_group.rank() == 1
    sizes = {"num_experts": 4, **SIZES}
    others = {"num_experts": 8, "top_k": 1, "hidden": 128, "capacity": -1, "transport": ALL_TO_ALL}
    for name, odd in (*others.items(), ("num_experts", "4")):
        with pytest.raises(anygemm.ArgumentError, match=f"{name} to be the same on all ranks, .* {odd!r} on rank 1"):
            build(**sizes | ({name: odd} if is_last else {}))
    for changes, message in (
        ({"num_experts": 3}, "a multiple of the 2 ranks"),
        ({"capacity": 0}, "capacity to be an integer of 1 or more"),
        ({"top_k": 2.0}, "top_k to be an integer"),
        ({"capacity": 1 << 30}, "the slots of all ranks"),
        ({"device": "gpu"}, "device to name a torch device"),
        ({"device": "cuda:99"}, "device to be the CPU or one of this machine's"),
        ({"transport": "nvlink"}, "transport to be one of"),
        ({"transport": SYMMETRIC, "device": "cpu"}, "the ranks are on the CPU"),
    ):
        with pytest.raises(anygemm.ArgumentError, match=message):
            build(**sizes | changes)
    with contextlib.closing(build(**sizes)) as group:
        assert (group.transport, group.local_experts.start) == (SYMMETRIC if HAS_GPU else ALL_TO_ALL, 2 * is_last)
    assert rendezvous._timeout(process_group, DEVICE) < dist.constants.default_pg_timeout
    if HAS_GPU:
        with mock.patch.dict(os.environ, {rendezvous.SHARING: "0"}):
            assert build(**sizes).transport == ALL_TO_ALL
            with anygemm.override(strict=True), pytest.raises(anygemm.SlowPathError, match="the same GPU index"):
                build(**sizes)


def check_obstacles(process_group):
    """Whichever rank meets one, all take all-to-all or are told why symmetric memory cannot serve."""
    build = functools.partial(anygemm.ExpertGroup, process_group, num_experts=4, **SIZES)
    allocation = mock.patch.object(rendezvous, "_allocate", lambda size, device: torch.empty(size, device=device))
    mapping = RuntimeError("no socket\nand a trace") if process_group.rank() == 1 else mock.DEFAULT
    obstacles = {
        "is set to NVSHMEM": [mock.patch.object(symmetric_memory, "get_backend", return_value="NVSHMEM")],
        r"could not map each other's memory \(no socket\)": [
            allocation,
            mock.patch.object(symmetric_memory, "rendezvous", side_effect=[mapping] * 3),
        ],
    }
    for message, patches in obstacles.items():
        with contextlib.ExitStack() as stack:
            for patch in (mock.patch.object(rendezvous, "_needs_all_to_all", return_value=None), *patches):
                stack.enter_context(patch)
            stack.enter_context(mock.patch.object(rendezvous, "_no_peer_access", return_value=None))
            with pytest.raises(anygemm.ArgumentError, match=message):
                build(transport=SYMMETRIC)
            with anygemm.override(strict=True), pytest.raises(anygemm.SlowPathError, match=message):
                build()
            with anygemm.override(strict=False):
                assert build().transport == ALL_TO_ALL


def check_capture_is_refused(process_group):
    with joined(process_group, ALL_TO_ALL) as group:
        layer = own_layer(group, 4)
        gc.collect()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            layer.x.add_(0)
            for call in (run, in_steps):
                with pytest.raises(anygemm.AnygemmError, match="a CUDA graph cannot capture it"):
                    call(group, layer)
        assert_right(run(group, layer), layer)


def check_lost_rank(process_group, transport, exits):
    with joined(process_group, transport) as group:
        layer = own_layer(group, 4)
        run(group, layer)  # Compiles.
    meet(process_group)
    patience = 3
    impatient = dist.new_group(timeout=timedelta(seconds=patience))
    group = anygemm.ExpertGroup(impatient, num_experts=4, **SIZES, transport=transport)
    _doomed.append(group)  # Symmetric memory cannot be freed once its barrier has timed out.
    meet(process_group)
    if group.rank == 1:
        time.sleep(0.5)  # Until the other has left the meeting.
        return os._exit(0) if exits else None
    began = time.monotonic()
    with anygemm.override(deterministic=True), pytest.raises(RuntimeError) as raised:
        run(group, layer).cpu()
    assert not isinstance(raised.value, anygemm.AnygemmError)
    return time.monotonic() - began >= patience * 0.9


def test_ranks_that_disagree_are_all_told(ranks):
    ranks.run(check_setting_up, size=2)


def test_ranks_give_up_symmetric_memory_together(ranks):
    ranks.run(check_obstacles, size=2)


@pytest.mark.gpu
def test_all_to_all_refuses_capture(ranks):
    ranks.run(check_capture_is_refused, size=2)


@pytest.mark.parametrize(("transport", "exits"), [(ALL_TO_ALL, True), (ALL_TO_ALL, False), on_gpu(SYMMETRIC, True)])
def test_a_lost_rank_ends_in_an_error(transport, exits):
    with Ranks(2) as pair:
        waited, _ = pair.run(check_lost_rank, transport, exits)
    assert waited or (transport, exits) == (ALL_TO_ALL, True)  # Gloo notices a closed connection at once.


def test_a_group_needs_torch_distributed():
    with pytest.raises(anygemm.ArgumentError, match=r"torch\.distributed to be initialised"):
        anygemm.ExpertGroup(num_experts=4, **SIZES)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_refused_call_sends_nothing(ranks, transport):
    ranks.run(check_refusals, transport, size=2)
