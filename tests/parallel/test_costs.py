"""What an `ExpertGroup` moves, plans and compiles. Each `check_` function runs on every rank."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anygemm
from anygemm.experts.parallel.config import GroupConfig
from anygemm.experts.parallel.launch import SymmetricBuffers
from anygemm.runtime import compile_mode, compiler, operation, program
from anygemm.runtime.kernels import KernelCall
from expert_groups import (
    ALL_TO_ALL,
    DEVICE,
    HAS_GPU,
    SIZES,
    TOKENS,
    TRANSPORTS,
    assert_right,
    in_steps,
    joined,
    meet,
    own_layer,
    run,
    slots_received,
)


def bytes_moved(process_group, transport, capacity):
    """The bytes that this rank receives when each rank has 8 tokens."""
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
        layout = SymmetricBuffers.of(0, GroupConfig(group.ranks, 2 * group.ranks, **SIZES | {"capacity": capacity}))
        rows = [view.bind([memory]).view(torch.uint8) for view in (layout.recv.data, layout.partial_sums)]
        assert tuple(int((part != 255).any(1).sum()) for part in rows) == arriving
        return int((memory != 255).sum())


def check_traffic(process_group, transport):
    assert bytes_moved(process_group, transport, 8) == bytes_moved(process_group, transport, 8192 if HAS_GPU else 40)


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
        mock.patch("anygemm.experts.backends.portable.routing.ONE_LAUNCH_SLOTS", 8),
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


def test_all_to_all_keeps_its_plans_as_the_routing_changes(ranks):
    ranks.run(check_new_routing_needs_no_plan, size=2)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_traffic_does_not_depend_on_capacity(ranks, transport):
    ranks.run(check_traffic, transport, size=2)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_kernels_compile_before_any_wait(ranks, transport):
    ranks.run(check_compiling_comes_first, transport, size=2)
