"""What an `ExpertGroup` computes. Each `check_` function runs on every rank."""

import functools
import gc
from unittest import mock

import pytest
import torch

import anygemm
from anygemm.experts.layer import run_layer
from anygemm.experts.parallel import all_to_all
from anygemm.runtime import operation
from expert_groups import (
    ALL_TO_ALL,
    DEVICE,
    HAS_GPU,
    SIZES,
    SYMMETRIC,
    TOKENS,
    TRANSPORTS,
    assert_right,
    in_steps,
    joined,
    meet,
    on_gpu,
    own_layer,
    run,
    share_of,
    slots_received,
    through_experts,
    workspace_size,
)
from layers import never_gathering, random_biases
from oracle import assert_within
from ranks import Ranks


def assert_like_one_process(out, group, layer):
    """Only the rounding of each rank's sum, and of their total, lies between the two."""
    count, local = len(layer.w13[0]), len(group.local_experts)
    owners = torch.arange(count, device=DEVICE) // local
    maps = [torch.arange(count, device=DEVICE).masked_fill(owners != rank, -1) for rank in range(group.ranks)]
    sums = torch.stack([anygemm.moe(*layer._replace(expert_map=each)) for each in maps]).double()
    assert_within(out, sums.sum(0), sums.abs().sum(0) / 128 + sums.sum(0).abs() / 256)


def check_layer(process_group, transport, settings):
    with joined(process_group, transport) as group, anygemm.override(**settings):
        layer = own_layer(group, TOKENS[group.rank])
        out = run(group, layer)
        assert_right(out, layer)

        # The worst routing, in chunks: every slot of every rank on one expert.
        skewed = own_layer(group, group.capacity, seed=1)
        skewed.topk_ids.fill_(2 * group.ranks - 1)
        skewed.topk_weights.nan_to_num_(1.0)
        with mock.patch.object(all_to_all, "CHUNK_TOKENS", 2 + group.rank):
            workspace = torch.empty(workspace_size(2 * group.ranks + 1), dtype=torch.uint8, device=DEVICE)
            assert_right(run(group, skewed, workspace=workspace), skewed)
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
        layer = own_layer(group, 1)
        rows = group.dispatch(layer.x, layer.topk_ids, layer.topk_weights)
        y, out = torch.zeros(rows.x.data.shape, device=DEVICE), torch.zeros_like(layer.x)
        for write in (functools.partial(run, group, layer), functools.partial(group.combine, y, rows)):
            loss = (torch.ones_like(out, requires_grad=True) * out).sum()
            anygemm.explain(write, out=out)
            loss.backward(retain_graph=True)
            write(out=out)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def check_backward_is_refused(process_group, transport):
    with joined(process_group, transport) as group:
        layer = own_layer(group, 1)
        layer.topk_weights.requires_grad_()
        rows = group.dispatch(layer.x, layer.topk_ids, layer.topk_weights)
        combined = group.combine(torch.zeros(rows.x.data.shape, device=DEVICE), rows)
        for y in (combined, run(group, layer), run(group, layer, out=torch.empty_like(layer.x))):
            with pytest.raises(anygemm.AnygemmError, match="has no gradient"):
                y.sum().backward()


def check_dispatch_while_another_thread_compiles(process_group, transport):
    with joined(process_group, transport) as group, mock.patch.object(torch.compiler, "_is_compiling_flag", True):
        layer = own_layer(group, 1)
        rows = group.dispatch(layer.x, layer.topk_ids, layer.topk_weights)
        assert not group.combine(torch.zeros(rows.x.data.shape, device=DEVICE), rows).any()


def check_bf16(process_group, transport):
    with joined(process_group, transport, token_dtype=torch.bfloat16) as group:
        layer = own_layer(group, TOKENS[2 * group.rank])
        whole = [anygemm.dequantize(pair, torch.bfloat16) for pair in (layer.w13, layer.w2)]
        routing, own = (layer.topk_ids, layer.topk_weights), slice(2 * group.rank, 2 * group.rank + 2)
        out = anygemm.moe(layer.x, *(weight[own] for weight in whole), *routing, group=group)
        with anygemm.override(backend="reference"):
            expected = anygemm.moe(layer.x, *whole, *routing).double()
        assert_within(out, expected, expected.abs().amax(1, keepdim=True).expand_as(out) / 32)
        with pytest.raises(anygemm.ArgumentError, match="token_dtype"):
            run(group, layer)
        with pytest.raises(anygemm.ArgumentError, match="token_dtype"):
            group.dispatch(layer.x, *routing)


def check_biases(process_group, transport):
    with joined(process_group, transport) as group:
        layer = own_layer(group, 2 + group.rank)
        biases, own = random_biases(layer), slice(2 * group.rank, 2 * group.rank + 2)
        out = run(group, layer, interleaved=True, **{name: bias[own] for name, bias in biases.items()})
        assert_right(out, layer, interleaved=True, **biases)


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


def check_permuted_rows(process_group, transport):
    """As Hopper does for wide, busy experts: in chunks, from the FP8 tokens in the receive buffer."""
    with (
        joined(process_group, transport, capacity=7) as group,
        anygemm.override(backend=None if HAS_GPU else "portable"),
        never_gathering(),
    ):
        layer = own_layer(group, TOKENS[2 * group.rank])
        workspace = torch.full((workspace_size(7),), 255, dtype=torch.uint8, device=DEVICE)
        with operation.record_plans() as plans:
            run(group, layer, workspace=workspace)
        assert any("copy each token to its rows" in step.summary for plan in plans for step in plan.steps)
        assert_right(run(group, layer, workspace=workspace), layer)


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
        check_backward_is_refused,
        check_dispatch_while_another_thread_compiles,
        check_bf16,
        check_biases,
        check_odd_shapes,
        check_permuted_rows,
    ],
)
def test_two_ranks(ranks, check, transport):
    ranks.run(check, transport, size=2)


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
