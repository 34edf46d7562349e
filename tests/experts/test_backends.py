"""The layer asks its back ends what they need, whatever their names."""

import pytest
import torch

import anygemm
from anygemm.core import backends
from anygemm.core.dtypes import FP4
from anygemm.experts import backends as experts_backends
from anygemm.experts.backends.portable.backend import Portable
from anygemm.experts.layer import run_layer
from anygemm.experts.workspace import LayerSizes, partition_workspace
from anygemm.gemm import backends as gemm_backends
from anygemm.gemm.backend import GemmBackend, Needs
from anygemm.runtime.kernels import KernelCall
from layers import never_gathering, random_layer
from oracle import same_bits
from planning import empty, pair, plan, plan_expert_parallel


class RecordingGemm(GemmBackend):
    def __init__(self, k_multiple):
        self.k_multiple, self.problems = k_multiple, []

    def needs(self, a, b):
        return Needs(k_multiple=self.k_multiple)

    def plan_grouped(self, plan, problem):
        self.problems.append(problem)

    plan_dense = plan_k_grouped = plan_grouped


@pytest.fixture
def new_name(monkeypatch):
    monkeypatch.delitem(backends.BACKENDS, "ampere")
    monkeypatch.setitem(backends.BACKENDS, "new", backends.Backend("new", tuned_for=(80,)))
    return "new"


def plan_moe(hidden, intermediate, weight=lambda n, k: pair(n, k, (128, 128)), target="sm80"):
    """For two chunks of tokens."""
    shapes = (2 * intermediate, hidden), (hidden, intermediate)
    w13, w2 = ([part.repeat(4, 1, 1) for part in weight(*shape)] for shape in shapes)
    x, routing = empty(10, hidden, dtype=torch.bfloat16), (empty(10, 2, dtype=torch.int32), empty(10, 2))
    workspace = empty(partition_workspace(0, 5, LayerSizes(2, 4, hidden, intermediate)).size, dtype=torch.uint8)
    return plan(anygemm.moe, x, w13, w2, *routing, workspace=workspace, target=target)


def kernels(planned):
    return [step.name for step in planned.steps if isinstance(step, KernelCall)]


def copies(planned, name):
    return sum(f"copy {name} into aligned rows" in step.summary for step in planned.steps)


# The activation's rows have room for a multiple of 16, and beyond that each chunk copies them.
@pytest.mark.parametrize(("k_multiple", "padded", "activation_copies"), [(16, (208, 80), 0), (64, (256, 128), 2)])
def test_a_new_gemm_back_end_gets_padded_operands(new_name, monkeypatch, k_multiple, padded, activation_copies):
    gemm = RecordingGemm(k_multiple)
    monkeypatch.setitem(gemm_backends.BACKENDS, new_name, gemm)
    planned = plan_moe(hidden=200, intermediate=72)
    assert planned.backend == new_name
    assert [(each.a.shape[-1], each.b.shape[-1]) for each in gemm.problems] == [(k, k) for k in padded] * 2
    assert all(each.a.data.has_aligned_rows and each.b.data.has_aligned_rows for each in gemm.problems)
    assert [copies(planned, name) for name in ("w13", "w2", "the activation")] == [1, 1, activation_copies]
    assert kernels(planned).count("sum_slots") == 2


@pytest.mark.parametrize(("intermediate", "count"), [(56, 0), (40, 1)])
def test_the_activation_pads_its_rows_for_fp4_where_they_have_room(intermediate, count):
    planned = plan_moe(128, intermediate, lambda n, k: (empty(n, k // 2, dtype=FP4), empty(n, -(-k // 32))), "sm120")
    assert copies(planned, "the activation") == count * kernels(planned).count("sum_slots")


def test_a_new_back_end_can_replace_one_step(new_name, monkeypatch):
    class OwnSort(Portable):
        def plan_sort(self, plan, routing, permutation, is_independent=False):
            plan.compute("its own sort", torch.Tensor.zero_, permutation.ends)

    monkeypatch.setitem(experts_backends.BACKENDS, new_name, OwnSort())
    for planned in (plan_moe(128, 128), plan_expert_parallel(8, target="sm80")):
        assert planned.backend == new_name
        assert "its own sort" in [step.summary for step in planned.steps]
        assert {"place_slots", "sum_slots"} & set(kernels(planned)) == {"sum_slots"}


def test_the_steps_name_the_back_end_that_runs():
    rows, ids = empty(8, 256, dtype=torch.bfloat16), empty(8, 2, dtype=torch.int32)
    for call in (anygemm.permute, rows, ids, 4), (anygemm.activate, rows), (anygemm.unpermute, rows, ids, empty(8, 2)):
        assert plan(*call).backend == "portable"
    assert plan_moe(128, 128, target="sm90").backend == "hopper"


def test_symmetric_memory_refuses_the_reference_back_end_with_a_remedy():
    with pytest.raises(anygemm.ArgumentError, match=r'reference: .*transport="all_to_all" serves any'):
        plan_expert_parallel(8, backend="reference")


@pytest.mark.parametrize("is_bf16", [False, True])
def test_permuted_rows_give_the_bits_of_gathered_ones(is_bf16):
    x, *weights, ids, topk_weights, _ = random_layer("cpu")
    weights = [anygemm.dequantize(each, torch.bfloat16) if is_bf16 else each for each in weights]
    gathered = run_layer(x, *weights, ids, topk_weights)
    with never_gathering():
        steps = anygemm.explain(run_layer, x, *weights, ids, topk_weights).steps
        assert any("copy each token to its rows" in step for step in steps)
        assert same_bits(run_layer(x, *weights, ids, topk_weights), gathered)
