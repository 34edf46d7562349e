"""The choice of tiles is plain arithmetic, checked for GPUs that are not at hand. A GPU runs every choice."""

import itertools
from functools import partial

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.core.integers import align, reciprocal
from anygemm.gemm.backends.hopper.heuristics import dense, grouped
from anygemm.gemm.backends.hopper.heuristics.candidates import FOLDING_SPEC, kernel_specs
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig, ProblemTraits
from anygemm.gemm.backends.hopper.heuristics.grouped import GroupedShape, grouped_specs
from anygemm.gemm.backends.hopper.heuristics.h200 import H200
from anygemm.gemm.backends.hopper.spec.operands import (
    BF16_WEIGHTS,
    FP4_WEIGHTS,
    FP8_WEIGHTS,
    MXFP4_WEIGHTS,
    WEIGHT_KINDS,
    WEIGHT_ONLY_KINDS,
)
from anygemm.gemm.backends.portable import tiling as portable
from anygemm.gemm.grouped import representative_buffer_rows
from anygemm.runtime import compiler
from groups import KINDS, assert_grouped_product, grouped_operands
from oracle import Guarded, assert_product, random_pair
from planning import empty, pair, plan, plan_grouped, plan_linear

SHAPES = st.tuples(st.integers(1, 9000), st.integers(1, 40000), st.integers(1, 1200).map(lambda x: 16 * x))
WEIGHTS = [(576, 7168), (4096, 7168), (7168, 2048), (32768, 512), (129280, 7168)]
ROW_COUNTS = [*range(1, 600, 7), *range(600, 16385, 211)]


def kernels(planned):
    return {compiler.variant(step, planned.device) for step in planned.steps}


@hypothesis.settings(max_examples=200)
@hypothesis.given(shape=SHAPES, num_sms=st.sampled_from([0, 1, 7, 64, 120]), block=st.sampled_from([1, 32, 128]))
def test_a_hopper_launch_fits_the_device(shape, num_sms, block):
    (call,) = plan_linear(*shape, block=(block, max(block, 32)), num_sms=num_sms).steps
    assert call.arguments["mainloop"].k_blocks_per_split >= 1
    assert call.grid <= (num_sms or 132)
    assert call.grid % call.cluster == 0
    assert call.arguments["smem"].stages >= 3
    assert call.shared_memory <= TARGETS["sm90"].shared_memory


@hypothesis.given(
    shape=SHAPES,
    weights=st.sampled_from([FP8_WEIGHTS, BF16_WEIGHTS, MXFP4_WEIGHTS, FP4_WEIGHTS]),
    deterministic=st.booleans(),
)
def test_the_pruned_search_finds_the_fastest_hopper_config(shape, weights, deterministic):
    sizes, traits, device = (dense.round_m(shape[0]), *shape[1:]), ProblemTraits(weights), TARGETS["sm90"]
    times = {
        config: dense.estimate_time(H200, config, *sizes, device.sms)
        for config in dense.configs(*sizes, traits, device, device.sms)
        if config.split_k == 1 or not deterministic
    }
    assert dense.choose_config(H200, *shape, traits, device, device.sms, deterministic) == min(times, key=times.get)


def test_a_refitted_cost_model_changes_the_choice_and_not_the_original():
    traits, device, before = ProblemTraits(), TARGETS["sm90"], H200.constants()
    changes = {"k_block_times.fp8 128x256": 5.0, "tile.fixed_time": 0.05, "tile.stacked_factor": 3.0}
    refitted = H200.with_constants(changes)
    assert (refitted.constants(), H200.constants()) == (before | changes, before)
    for model in (H200, refitted):
        chosen = (
            dense.choose_config(model, 4096, 7168, 7168, traits, device, device.sms, False),
            grouped.choose_config(model, GroupedShape(8, 4096, 128, 7168, 7168), traits, device.sms, device.sms),
        )
        assert [config.spec.name == "fp8 128x256" for config in chosen] == [model is H200] * 2
    with pytest.raises(KeyError, match="fp8 128x512"):
        H200.with_constants({"k_block_times.fp8 128x512": 1.0})


def test_the_cost_model_has_a_time_for_each_kernel_and_no_other():
    weights = itertools.product((*WEIGHT_KINDS.values(), *WEIGHT_ONLY_KINDS.values()), (1, 128))
    traits = [ProblemTraits(kind, weight_scale_rows=rows) for kind, rows in weights]
    specs = [spec for each in (*traits, ProblemTraits(channel_scales=True)) for spec in kernel_specs(each)]
    assert {spec.name for spec in (*specs, FOLDING_SPEC)} == H200.k_block_times.keys()


@hypothesis.given(x=st.integers(0, 2**31 - 1), divisor=st.integers(1, 2**31 - 1))
def test_reciprocals_divide_exactly(x, divisor):
    for dividend in (x, x // divisor * divisor, max(x // divisor * divisor - 1, 0)):
        assert dividend * reciprocal(divisor) >> 62 == dividend // divisor


@pytest.mark.parametrize("target", ["sm90", "sm80", "sm120"])
@hypothesis.given(shape=SHAPES, num_sms=st.integers(1, 100))
def test_the_sm_budget_caps_the_grid_and_needs_no_other_kernel(target, shape, num_sms):
    capped = plan_linear(*shape, target=target, num_sms=num_sms)
    assert max(step.grid for step in capped.steps) <= num_sms
    assert kernels(capped) == kernels(plan_linear(*shape, target=target))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("weight", WEIGHTS)
def test_a_weight_needs_few_kernels_and_little_scratch(target, weight):
    plans = [plan_linear(m, *weight, target=target) for m in ROW_COUNTS]
    assert len(set().union(*map(kernels, plans))) <= 10
    for planned in plans:
        sizes = {view.dtype: view.numel * view.dtype.itemsize for view in planned.buffers}
        assert sizes.pop(torch.float16, 0) < 270e6  # An operand, widened.
        assert sum(sizes.values()) < 64e6


@pytest.mark.parametrize(("target", "arch", "stages"), [("sm80", None, 3), ("sm86", None, 2), ("sm90", 80, 4)])
def test_two_blocks_of_a_widened_product_fit_an_sm(target, arch, stages):
    widen, product = plan_linear(4096, 4096, 7168, target=target, arch=arch).steps
    assert (widen.name, product.stages) == ("widen_tiles", stages)


def run_tiling(tiling, shape, block, dtype=torch.bfloat16, **changes):
    m, n, k = shape
    a, b = random_pair((m, k), (1, block[1]), "cuda", 1), random_pair((n, k), block, "cuda", 2)
    out = Guarded((m, n), dtype, "cuda")
    with settings.scoped(tiling=tiling, **changes):
        anygemm.linear(a, b, out=out.tensor)
    out.check()
    assert_product(out.tensor, a, b, (1, block[1]), block)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block", "spec"),
    [
        (block, spec)
        for block in [(128, 128), (1, 128), (32, 32)]
        for spec in kernel_specs(ProblemTraits(scale_k=block[1], weight_scale_rows=block[0]))
    ],
)
def test_every_hopper_config(card, block, spec):
    traits, swap_ab = ProblemTraits(scale_k=block[1], weight_scale_rows=block[0]), spec.tile.swap_ab
    few_tiles, many_waves = (13 if swap_ab else 150, 328, 2448), (13 if swap_ab else 500, 9000, 656)
    one_pair = (13 if swap_ab else 100, 1000, 656)
    for shape, sms in itertools.product((few_tiles, many_waves, one_pair), (card.sms, 6)):
        for config in dense.cluster_configs(spec, *shape, traits, card, sms):
            run_tiling(config, shape, block, backend="hopper", num_sms=sms)


@pytest.mark.gpu
@pytest.mark.parametrize(("spec", "kind"), list(zip(grouped_specs(ProblemTraits()), itertools.cycle(KINDS))))
def test_every_grouped_hopper_tile(card, spec, kind):
    for k, sms in itertools.product((128, 1168), (0, 3)):
        case = grouped_operands(kind, [300, 0, 1, 64, 65, 128, 2500, 17], 584, k, "cuda", spare=200)
        out = Guarded(case.out_shape, torch.bfloat16, "cuda")
        with settings.scoped(tiling=HopperConfig(spec), backend="hopper", num_sms=sms):
            anygemm.grouped_linear(case.x, case.weight, **case.options, out=out.tensor)
        out.check()
        assert_grouped_product(out.tensor, case)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sms", [0, 2, 6])
def test_grouped_ctas_multicast_only_where_their_tiles_share_weights(card, kind, sms):
    case = grouped_operands(kind, [300, 0, 1, 256, 129, 2500, 17, 384], 840, 2064, "cuda", spare=200)
    out, options = Guarded(case.out_shape, torch.bfloat16, "cuda"), {**case.options, "expected_rows": 4096}
    wide = next(spec for spec in grouped_specs(ProblemTraits()) if spec.schedule.can_multicast)
    with settings.scoped(tiling=HopperConfig(wide, multicast=2), num_sms=sms):
        anygemm.grouped_linear(case.x, case.weight, **options, out=out.tensor)
    out.check()
    assert_grouped_product(out.tensor, case)


@hypothesis.given(
    kind=st.sampled_from(KINDS),
    rows=st.integers(1, 5000),
    n=st.integers(1, 500).map(lambda x: 16 * x),
    num_sms=st.sampled_from([0, 1, 7, 64]),
)
def test_grouped_ctas_form_clusters_only_if_each_has_as_many_tiles(kind, rows, n, num_sms):
    (call,) = plan_grouped(kind, 8, rows, n, 4096, num_sms=num_sms).steps
    assert call.grid % call.cluster == call.arguments["layout"].across % call.cluster == 0
    tile = call.constants["SPEC"].tile
    assert tile.swap_ab or tile.tokens % call.arguments["a"].box_rows == 0


def grouped_call(kind, experts, buffer_rows, n, k, **options):
    weight = [part.repeat(experts, 1, 1) for part in pair(n, k, (128, 128))]
    options[kind] = empty(buffer_rows if kind == "row_experts" else experts, dtype=torch.int32)
    return plan(anygemm.grouped_linear, pair(buffer_rows, k, (1, 128)), weight, **options).steps[0]


@pytest.mark.parametrize(("experts", "blocks", "n", "k"), [(4, 4, 4096, 7168), (8, 8, 3072, 4096), (5, 10, 3072, 5120)])
def test_a_buffer_of_few_blocks_leaves_no_wave_nearly_empty(experts, blocks, n, k):
    call = grouped_call("row_experts", experts, 128 * blocks, n, k)
    tiles = 128 * blocks // call.constants["SPEC"].tile.tokens * call.arguments["layout"].across
    assert tiles / align(tiles, TARGETS["sm90"].sms) > 0.9


@pytest.mark.parametrize(("experts", "n", "k"), [(8, 6144, 2048), (12, 7168, 3072), (32, 4096, 7168)])
@pytest.mark.parametrize("rows", [14, 16, 20, 28, 32])
def test_experts_that_wait_for_memory_get_no_narrow_tile_that_their_rows_would_overflow(experts, n, k, rows):
    call = grouped_call("ends", experts, 128 * experts, n, k, expected_rows=rows, alignment=1)
    assert call.constants["SPEC"].tile.tokens > 1.2 * rows


@pytest.mark.parametrize("experts", [8, 32, 256])
@pytest.mark.parametrize("rows", [4, 20, 96, 1024])
def test_a_buffer_for_the_worst_case_stands_for_a_hint(experts, rows):
    """vLLM gives none with prefix sums."""
    sizes = "ends", experts, experts * (rows + 127), 4096, 2048
    assert grouped_call(*sizes).constants == grouped_call(*sizes, expected_rows=rows).constants


@pytest.mark.parametrize("kind", ["row_experts", "ends"])
@pytest.mark.parametrize("experts", [4, 32])
def test_a_few_buffers_meet_the_tiles_of_all(kind, experts):
    def tiles(sizes):
        return {grouped_call(kind, experts, rows, 3072, 4096).constants["SPEC"] for rows in sizes}

    assert tiles(range(128, 128 * 300, 128)) <= tiles(representative_buffer_rows(experts, 128))


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(128, 128), (1, 32)])
@pytest.mark.parametrize("tile", portable.PRODUCT_TIMES)
def test_every_tiling_without_fp8(block, tile):
    for splits in (1, 2):
        tiling = tile._replace(splits=splits)
        run_tiling(tiling, (150, 328, 656), block, backend="portable", arch=80)


@pytest.mark.parametrize(
    "planner", [partial(plan_linear, 1, 2112, 7168), partial(plan_grouped, "ends", 64, 1, 1536, 2048, alignment=16)]
)
def test_with_dependent_launch_no_two_ctas_of_a_gemm_fit_one_sm(planner):
    plain, dependent = (planner(pdl=pdl).steps[-1] for pdl in (False, True))
    device = TARGETS["sm90"]
    assert 2 * plain.shared_memory < device.shared_memory
    assert 2 * dependent.shared_memory > device.shared_memory + 1024 > dependent.shared_memory
    assert compiler.variant(plain, device) == compiler.variant(dependent, device)
