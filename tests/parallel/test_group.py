"""`ExpertGroup` on real processes. Each `check_` function runs on every rank.

Without a GPU, mapped files and gloo's barrier stand in for symmetric memory, and its kernels are interpreted.
"""

import contextlib
import functools
import gc
import os
import tempfile
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory

import anygemm
from anygemm.experts.layer import run_layer
from anygemm.experts.parallel import all_to_all, joining
from anygemm.experts.parallel.launch import Memory
from anygemm.experts.parallel.wire import Wire
from anygemm.runtime import compile_mode, compiler, operation, program
from anygemm.runtime.kernels import KernelCall
from layers import assert_layer, random_layer
from oracle import assert_within
from ranks import Ranks

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
SYMMETRIC, ALL_TO_ALL = TRANSPORTS = joining.TRANSPORTS
SIZES = {"top_k": 3, "hidden": 160, "capacity": 6}
TOKENS = (5, 0, 6, 2)  # Of each rank.

_doomed = []


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4) as started:
        yield started


@contextlib.contextmanager
def joined(process_group, transport, kind=anygemm.ExpertGroup, **changes):
    """A group with two experts on each rank, under a back end that suits its transport."""
    sizes = {"num_experts": 2 * process_group.size(), **SIZES, **changes}
    with contextlib.ExitStack() as stack:
        if transport == SYMMETRIC and not HAS_GPU:
            stack.enter_context(anygemm.override(backend="portable"))
            stack.enter_context(mapped_files())
        group = stack.enter_context(contextlib.closing(kind(process_group, **sizes, transport=transport)))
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
            joining,
            _out_of_reach=lambda *_: None,
            _no_peer_access=lambda *_: None,
            _allocate=lambda size, _: torch.from_file(file.name, True, size, **as_bytes),
            _share=share,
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
    whole = random_layer(DEVICE, 0, experts=experts, hidden=hidden)
    own = random_layer(DEVICE, tokens, SIZES["top_k"], experts, hidden, seed=10 + 4 * seed + group.rank)
    for slot, dead in zip(range(1, own.topk_ids.numel(), 5), (-1, experts, 1 << 32), strict=False):
        own.topk_ids.view(-1)[slot], own.topk_weights.view(-1)[slot] = dead, torch.nan
    return own._replace(w13=whole.w13, w2=whole.w2)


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


def assert_like_one_process(out, group, layer):
    """Only the rounding of each rank's sum, and of their total, lies between the two."""
    count, local = len(layer.w13[0]), len(group.local_experts)
    owners = torch.arange(count, device=DEVICE) // local
    maps = [torch.arange(count, device=DEVICE).masked_fill(owners != rank, -1) for rank in range(group.ranks)]
    sums = torch.stack([anygemm.moe(*layer._replace(expert_map=each)) for each in maps]).double()
    assert_within(out, sums.sum(0), sums.abs().sum(0) / 128 + sums.sum(0).abs() / 256)


def slots_received(process_group, group, ids):
    everyone = [None] * group.ranks
    dist.all_gather_object(everyone, ids.flatten().tolist(), process_group)
    return [sum(ids.count(expert) for ids in everyone) for expert in group.local_experts]


def check_layer(process_group, transport, settings):
    with joined(process_group, transport) as group, anygemm.override(**settings):
        layer = own_layer(group, TOKENS[group.rank])
        out = run(group, layer)
        assert_right(out, layer)

        # The worst routing, in chunks: every slot of every rank on one expert.
        crowded = own_layer(group, group.capacity, seed=1)
        crowded.topk_ids.fill_(2 * group.ranks - 1)
        crowded.topk_weights.nan_to_num_(1.0)
        size = anygemm.moe_workspace_size(2 * group.ranks + 1, SIZES["top_k"], 2, SIZES["hidden"], 128)
        with mock.patch.object(all_to_all, "CHUNK_TOKENS", 2 + group.rank):
            workspace = torch.empty(size, dtype=torch.uint8, device=DEVICE)
            assert_right(run(group, crowded, workspace=workspace), crowded)
            assert torch.equal(run(group, layer, workspace=workspace), out)
        assert run(group, own_layer(group, 0)).shape == (0, SIZES["hidden"])


def check_formats(process_group, transport):
    hidden = 1184  # More than a tile, with a partial scale block.
    with joined(process_group, transport, hidden=hidden) as group:
        layer = own_layer(group, (4, 0)[group.rank % 2], hidden=hidden)
        layer = layer._replace(x=anygemm.quantize(layer.x, (2, 128)), topk_weights=layer.topk_weights.bfloat16())
        tokens = len(layer.topk_ids)
        x, ids, weights = layer.x, layer.topk_ids, layer.topk_weights
        addend = torch.randn(hidden, tokens, device=DEVICE).T
        out, statistics = addend.clone(), torch.ones(2, dtype=torch.int32, device=DEVICE)
        arguments = x, *share_of(layer, group.local_experts), ids, weights, group
        run_layer(*arguments, addend=out, statistics=statistics, out=out)
        assert_right(out - addend, layer, x_block=(2, 128))
        assert (statistics - 1).tolist() == slots_received(process_group, group, ids)


def check_autograd_hears_of_writes(process_group, transport):
    with joined(process_group, transport) as group:
        layer = own_layer(group, 2)
        rows = group.dispatch(layer.x, layer.topk_ids, layer.topk_weights)
        y, out = torch.zeros(rows.x.data.shape, device=DEVICE), torch.zeros_like(layer.x)
        for write in (functools.partial(run, group, layer), functools.partial(group.combine, y, rows)):
            loss = (torch.ones_like(out, requires_grad=True) * out).sum()
            anygemm.explain(write, out=out)
            loss.backward(retain_graph=True)
            write(out=out)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def check_bf16(process_group, transport):
    class Unquantised(anygemm.ExpertGroup):
        _is_bf16 = True

    with joined(process_group, transport, Unquantised) as group:
        layer = own_layer(group, TOKENS[2 * group.rank])
        whole = [anygemm.dequantize(pair, torch.bfloat16) for pair in (layer.w13, layer.w2)]
        routing, own = (layer.topk_ids, layer.topk_weights), slice(2 * group.rank, 2 * group.rank + 2)
        out = run_layer(layer.x, *(weight[own] for weight in whole), *routing, group)
        with anygemm.override(backend="reference"):
            expected = run_layer(layer.x, *whole, *routing).double()
        assert_within(out, expected, expected.abs().amax(1, keepdim=True).expand_as(out) / 32)


def check_odd_shapes(process_group, transport):
    """Rows that kernels cannot load as they are, and leading axes that do not merge."""
    with joined(process_group, transport, hidden=70) as group:
        layer = own_layer(group, 4, hidden=70)
        batched = {name: getattr(layer, name).unflatten(0, (2, 2)) for name in ("x", "topk_ids", "topk_weights")}
        out = torch.full((2, 2, 70), torch.nan, device=DEVICE).transpose(0, 1)
        assert run(group, layer._replace(**batched), out=out) is out
        assert_right(out.flatten(0, 1), layer)


def check_steps(process_group, transport):
    with joined(process_group, transport) as group:
        first, second = (own_layer(group, TOKENS[(group.rank + seed) % 4], seed) for seed in (0, 1))
        second.topk_ids.fill_(0)  # More slots than a masked matrix has rows.
        second.topk_weights.nan_to_num_(1.0)
        routed = [(layer.x, layer.topk_ids, layer.topk_weights) for layer in (first, second)]
        rows, masked = group.dispatch(*routed[0]), group.dispatch(*routed[1], masked=True)
        low, high = slots_received(process_group, group, first.topk_ids)
        assert (rows.ends.tolist(), rows.counts) == ([low, high + (128 if low else 0)], None)
        assert (masked.counts.tolist(), masked.ends) == (slots_received(process_group, group, routed[1][1][:, 0]), None)
        assert_right(through_experts(group, second, masked), second)
        assert_right(through_experts(group, first, rows), first)
        third = own_layer(group, TOKENS[group.rank], seed=2)
        assert_right(in_steps(group, third, masked=True), third)


def bytes_moved(process_group, transport, capacity):
    """Those that arrive at this rank for 8 tokens of each."""
    with joined(process_group, transport, capacity=capacity) as group:
        layer = own_layer(group, 8)
        layer.topk_ids[:, :2] = layer.topk_ids[:, 2:]
        layer.topk_ids[:3] = 0  # Rank 1 needs none of these.
        layer.topk_weights.nan_to_num_(1.0)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            run(group, layer)
        meet(process_group)
        needs = ((layer.topk_ids // 2)[:, :, None] == torch.arange(group.ranks, device=DEVICE)).any(1)
        arriving = slots_received(process_group, group, needs.nonzero()[:, 1] * 2)[0], int(needs.sum())
        if transport == ALL_TO_ALL:
            received = [call.args[0] for call in exchange.call_args_list]
            assert tuple(map(len, received[1:])) == arriving
            return sum(tensor.nbytes for tensor in received)
        memory = group._transport.memory
        layout = Memory.cut(0, Wire(group.ranks, 2 * group.ranks, **SIZES | {"capacity": capacity}))
        rows = [view.bind([memory]).view(torch.uint8) for view in (layout.inbox.data, layout.returns)]
        assert tuple(int((part != 255).any(1).sum()) for part in rows) == arriving
        return int((memory != 255).sum())


def check_traffic(process_group, transport):
    assert bytes_moved(process_group, transport, 8) == bytes_moved(process_group, transport, 8192 if HAS_GPU else 200)


def check_new_routing_needs_no_plan(process_group):
    """From 49 to 64 tokens arrive at rank 1, and each rank gets 57 to 64 sums back."""
    with joined(process_group, ALL_TO_ALL, capacity=32) as group:
        layer = own_layer(group, 32)
        layer.topk_weights.nan_to_num_(1.0)
        with mock.patch.object(operation, "Program", wraps=operation.Program) as planning:
            for travelling in (32, 29, 25):
                planning.reset_mock()
                layer.topk_ids.fill_(0)
                layer.topk_ids[:travelling, 0] = 2
                outs = run(group, layer), in_steps(group, layer)
                assert not planning.called or travelling == 32
                for out in outs:
                    assert_right(out, layer)


def check_sorted_rows(process_group, transport):
    """As Hopper does for wide, busy experts: in chunks, from FP8 tokens that lie where they arrived."""
    with (
        joined(process_group, transport, capacity=7) as group,
        anygemm.override(backend=None if HAS_GPU else "portable"),
        mock.patch("anygemm.experts.steps.gathering_pays", return_value=False),
    ):
        layer = own_layer(group, TOKENS[2 * group.rank])
        size = anygemm.moe_workspace_size(7, SIZES["top_k"], 2, SIZES["hidden"], 128)
        workspace = torch.full((size,), 255, dtype=torch.uint8, device=DEVICE)
        with operation.record_plans() as plans:
            run(group, layer, workspace=workspace)
        assert any("copy each token to its rows" in step.summary for plan in plans for step in plan.steps)
        assert_right(run(group, layer, workspace=workspace), layer)


def check_compiling_comes_first(process_group, transport):
    """Rank 1 has no tokens, and gets more slots than it would sort in one launch if it knew."""
    events = []

    def noting(function, describe):
        return lambda *arguments, **options: (events.append(describe(*arguments)), function(*arguments, **options))[1]

    def variant(step, plan, *_):
        return compiler.variant(step, plan.device) if isinstance(step, KernelCall) else None

    with (
        joined(process_group, transport) as group,
        anygemm.override(backend=None if HAS_GPU else "portable"),
        mock.patch("anygemm.experts.routing.ONE_LAUNCH_SLOTS", 8),
        mock.patch.object(program, "_prepare", noting(program._prepare, variant)),
    ):
        owner, name = (dist, "all_to_all_single") if transport == ALL_TO_ALL else (group._transport, "barrier")
        layer = own_layer(group, TOKENS[group.rank])
        layer.topk_ids[:, 0] = 2
        layer.topk_weights.nan_to_num_(1.0)
        operation._programs.clear()
        compile_mode._seen.clear()
        events.clear()
        with mock.patch.object(owner, name, noting(getattr(owner, name), lambda *_: "wait")):
            out = run(group, layer)
        first_wait = events.index("wait")
        names = " ".join(map(str, events[:first_wait]))
        last = "sum_slots" if transport == ALL_TO_ALL else "return_sums"  # With no tokens, nothing follows that.
        assert all(name in names for name in ("place_slots", "grouped_gemm", last))
        assert set(events[first_wait:]) - {"wait", None} <= set(events[:first_wait])
        assert_right(out, layer)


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
    assert joining._timeout(process_group, DEVICE) < dist.constants.default_pg_timeout
    if HAS_GPU:
        with mock.patch.dict(os.environ, {joining.SHARING: "0"}):
            assert build(**sizes).transport == ALL_TO_ALL
            with anygemm.override(strict=True), pytest.raises(anygemm.SlowPathError, match="the same GPU index"):
                build(**sizes)


def check_obstacles(process_group):
    """Whichever rank meets one, all take all-to-all or are told why symmetric memory cannot serve."""
    build = functools.partial(anygemm.ExpertGroup, process_group, num_experts=4, **SIZES)
    allocation = mock.patch.object(joining, "_allocate", lambda size, device: torch.empty(size, device=device))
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
            for patch in (mock.patch.object(joining, "_out_of_reach", return_value=None), *patches):
                stack.enter_context(patch)
            stack.enter_context(mock.patch.object(joining, "_no_peer_access", return_value=None))
            with pytest.raises(anygemm.ArgumentError, match=message):
                build(transport=SYMMETRIC)
            with anygemm.override(strict=True), pytest.raises(anygemm.SlowPathError, match=message):
                build()
            with anygemm.override(strict=False):
                assert build().transport == ALL_TO_ALL


def check_tracing(process_group, transport):
    with joined(process_group, transport) as group:
        layer = own_layer(group, 5)
        (w13, w2), routing = share_of(layer, group.local_experts), (layer.topk_ids, layer.topk_weights)

        def twice(x):
            anygemm.moe(-x, w13, w2, *routing, group=group)  # Other ranks count on this call, though nothing reads it.
            return anygemm.moe(x, w13, w2, *routing, group=group)

        with mock.patch.object(group._transport, "moe", wraps=group._transport.moe) as calls:
            out = torch.compile(twice, fullgraph=True, backend="aot_eager")(layer.x)
        assert [torch.equal(call.args[0].x, layer.x) for call in calls.call_args_list] == [False, True]
        assert torch.equal(out, run(group, layer))
        assert torch.equal(torch.compile(in_steps, backend="eager")(group, layer), in_steps(group, layer))


def check_many_tokens(process_group, transport):
    with joined(process_group, transport, capacity=4096, hidden=1184) as group:
        for counts in ((4096, 700, 0, 2500), (3, 4096, 1, 0)):
            layer = own_layer(group, counts[group.rank], hidden=1184)
            out = run(group, layer)
            assert torch.equal(run(group, layer), out)
            if len(out):
                assert_like_one_process(out, group, layer)
            assert_right(in_steps(group, layer), layer)


def check_replay(process_group):
    for pdl in (False, True):
        with joined(process_group, SYMMETRIC, capacity=8192) as group, anygemm.override(pdl=pdl):
            layer = own_layer(group, (8, 3, 0, 40)[group.rank])
            calls = [functools.partial(run, group, layer), functools.partial(in_steps, group, layer, masked=True)] * 2
            for call in calls:
                call()
            gc.collect()
            meet(process_group)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                outs = [call() for call in calls]
            for seed in range(1, 5):
                fresh = own_layer(group, len(layer.x), seed)
                for name in ("x", "topk_ids", "topk_weights"):
                    getattr(layer, name).copy_(getattr(fresh, name))
                if seed == 2:
                    layer.topk_ids.clamp_(max=1)
                    layer.topk_weights.nan_to_num_(1.0)
                for out in outs:
                    out.fill_(torch.nan)
                graph.replay()
                for out in outs:
                    assert_right(out, layer)
            meet(process_group)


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


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("size", "transport", "settings"),
    [
        (1, ALL_TO_ALL, {}),
        on_gpu(1, SYMMETRIC, {}),
        (3, ALL_TO_ALL, {}),
        (3, SYMMETRIC, {}),
        (4, ALL_TO_ALL, {}),
        on_gpu(4, SYMMETRIC, {}),
        (2, ALL_TO_ALL, {}),
        on_gpu(2, SYMMETRIC, {}),
        on_gpu(2, SYMMETRIC, {"backend": "portable", "arch": 80}),
    ],
)
def test_the_layer(ranks, size, transport, settings):
    ranks.run(check_layer, transport, settings, size=size)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    "check",
    [
        check_formats,
        check_autograd_hears_of_writes,
        check_bf16,
        check_odd_shapes,
        check_traffic,
        check_sorted_rows,
        check_compiling_comes_first,
        check_refusals,
    ],
)
def test_two_ranks(ranks, check, transport):
    ranks.run(check, transport, size=2)


def test_all_to_all_keeps_its_plans_as_the_routing_changes(ranks):
    ranks.run(check_new_routing_needs_no_plan, size=2)


def test_ranks_that_disagree_are_all_told(ranks):
    ranks.run(check_setting_up, size=2)


def test_ranks_give_up_symmetric_memory_together(ranks):
    ranks.run(check_obstacles, size=2)


@pytest.mark.gpu
def test_all_to_all_refuses_capture(ranks):
    ranks.run(check_capture_is_refused, size=2)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4])
def test_a_graph_follows_new_tokens(ranks, size):
    ranks.run(check_replay, size=size)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_many_tokens_equal_the_one_process_layer(ranks, transport):
    ranks.run(check_many_tokens, transport, size=4)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_dispatch_and_combine(ranks, transport):
    ranks.run(check_steps, transport, size=4 if HAS_GPU else 3)


def test_a_compiled_graph_keeps_each_call_in_order(ranks):
    ranks.run(check_tracing, SYMMETRIC if HAS_GPU else ALL_TO_ALL, size=1)


@pytest.mark.gpu
def test_one_rank_over_nccl():
    with Ranks(1, "nccl") as alone:
        for transport in TRANSPORTS:
            alone.run(check_layer, transport, {})
            alone.run(check_steps, transport)


@pytest.mark.parametrize(("transport", "exits"), [(ALL_TO_ALL, True), (ALL_TO_ALL, False), on_gpu(SYMMETRIC, True)])
def test_a_lost_rank_ends_in_an_error(transport, exits):
    with Ranks(2) as pair:
        waited, _ = pair.run(check_lost_rank, transport, exits)
    assert waited or (transport, exits) == (ALL_TO_ALL, True)  # Gloo notices a closed connection at once.


def test_a_group_needs_torch_distributed():
    with pytest.raises(anygemm.ArgumentError, match=r"torch\.distributed to be initialised"):
        anygemm.ExpertGroup(num_experts=4, **SIZES)
