"""The choice of tiles is plain arithmetic, checked for GPUs that are not at hand. A GPU runs every choice."""

import itertools

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.core.integers import align, ceil_div, reciprocal
from anygemm.gemm.backends.hopper import tiling as hopper
from anygemm.gemm.backends.hopper.grouped_tiling import candidate_tiles
from anygemm.gemm.backends.portable import tiling as portable
from anygemm.gemm.grouped import telling_buffer_rows
from anygemm.runtime import compiler
from groups import KINDS, assert_grouped_product, grouped_operands
from oracle import Guarded, assert_product, random_pair
from planning import empty, pair, plan, plan_grouped, plan_linear

SHAPES = st.tuples(st.integers(1, 9000), st.integers(1, 40000), st.integers(1, 1200).map(lambda x: 16 * x))
WEIGHTS = [(576, 7168), (4096, 7168), (7168, 2048), (32768, 512), (129280, 7168)]
ROW_COUNTS = [*range(1, 600, 7), *range(600, 16385, 211)]


def kernels(planned):
    return {compiler.variant(step, planned.device) for step in planned.steps}


def hopper_tiles(call):
    """The kernel's scheduler, restated: the first row and column of each block's tile."""
    schedule, work, tile = call.arguments["schedule"], call.arguments["work"], call.constants["TILE"]
    for index, rank in itertools.product(range(schedule.tiles), range(work.sharers)):
        band = index * schedule.by_band_tiles.value >> 62
        within = index - band * schedule.band_tiles
        is_full = band < schedule.full_bands
        across = within * (schedule.by_band if is_full else schedule.by_last_band).value >> 62
        down = band * schedule.band + within - across * (schedule.band if is_full else schedule.last_band)
        yield (down * work.sharers + rank) * tile.height, across * tile.columns


@hypothesis.settings(max_examples=200)
@hypothesis.given(shape=SHAPES, num_sms=st.sampled_from([0, 1, 7, 64, 120]), block=st.sampled_from([1, 32, 128]))
def test_hopper_tiles_cover_every_output_and_k_block_once(shape, num_sms, block):
    (call,) = plan_linear(*shape, block=(block, max(block, 32)), num_sms=num_sms).steps
    tile, work = call.constants["TILE"], call.arguments["work"]
    rows, columns = shape[1::-1] if tile.swapped else shape[:2]
    expected = itertools.product(range(0, rows, tile.height), range(0, columns, tile.columns))
    assert sorted(hopper_tiles(call)) == list(expected)
    assert work.splits * work.blocks_per_split + work.longer_splits == ceil_div(shape[2], 128)
    assert work.blocks_per_split >= 1
    assert call.grid <= (num_sms or 132)
    assert call.grid % call.cluster == 0
    assert call.arguments["memory"].stages >= 3
    assert call.shared_memory <= TARGETS["sm90"].shared_memory


@hypothesis.given(shape=SHAPES, fp4=st.sampled_from([None, None, "words", "floats"]), deterministic=st.booleans())
def test_hopper_passes_over_no_tile_that_would_be_faster(shape, fp4, deterministic):
    (m, n, k), demands, device = (hopper._rounded_rows(shape[0]), *shape[1:]), hopper.Demands(fp4=fp4), TARGETS["sm90"]
    times = {
        way: hopper._time(way, time, m, n, k, device.sms)
        for tile, time in hopper.fitted_tiles(demands).items()
        for way in hopper.tilings(tile, m, n, k, demands, device, device.sms)
        if m <= hopper._most_tokens(tile) and (way.splits == 1 or not deterministic)
    }
    assert hopper.choose_tiling(m, n, k, demands, device, device.sms, deterministic) == min(times, key=times.get)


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
    ("block", "tile"),
    [
        (block, tile)
        for block in [(128, 128), (1, 128), (32, 32)]
        for tile in hopper.fitted_tiles(hopper.Demands(block[1], block[0]))
    ],
)
def test_every_hopper_tiling(card, block, tile):
    demands = hopper.Demands(block[1], block[0])
    few_tiles, many_waves = (13 if tile.swapped else 150, 328, 2448), (13 if tile.swapped else 500, 9000, 656)
    one_pair = (13 if tile.swapped else 100, 1000, 656)
    for shape, sms in itertools.product((few_tiles, many_waves, one_pair), (card.sms, 6)):
        for tiling in hopper.tilings(tile, *shape, demands, card, sms):
            run_tiling(tiling, shape, block, backend="hopper", num_sms=sms)


@pytest.mark.gpu
@pytest.mark.parametrize(("tile", "kind"), list(zip(candidate_tiles(hopper.Demands()), itertools.cycle(KINDS))))
def test_every_grouped_hopper_tile(card, tile, kind):
    for k, sms in itertools.product((128, 1168), (0, 3)):
        case = grouped_operands(kind, [300, 0, 1, 64, 65, 128, 2500, 17], 584, k, "cuda", spare=200)
        out = Guarded(case.out_shape, torch.bfloat16, "cuda")
        with settings.scoped(tiling=hopper.Tiling(tile), backend="hopper", num_sms=sms):
            anygemm.grouped_linear(case.x, case.weight, **case.options, out=out.tensor)
        out.check()
        assert_grouped_product(out.tensor, case)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sms", [0, 2, 6])
def test_grouped_blocks_in_pairs_share_weights_only_where_their_tiles_do(card, kind, sms):
    case = grouped_operands(kind, [300, 0, 1, 256, 129, 2500, 17, 384], 840, 2064, "cuda", spare=200)
    out, options = Guarded(case.out_shape, torch.bfloat16, "cuda"), {**case.options, "expected_rows": 4096}
    wide = next(tile for tile in candidate_tiles(hopper.Demands()) if tile.can_pair)
    with settings.scoped(tiling=hopper.Tiling(wide, sharers=2), num_sms=sms):
        anygemm.grouped_linear(case.x, case.weight, **options, out=out.tensor)
    out.check()
    assert_grouped_product(out.tensor, case)


@hypothesis.given(
    kind=st.sampled_from(KINDS),
    rows=st.integers(1, 5000),
    n=st.integers(1, 500).map(lambda x: 16 * x),
    num_sms=st.sampled_from([0, 1, 7, 64]),
)
def test_grouped_blocks_are_paired_only_if_each_has_as_many_tiles(kind, rows, n, num_sms):
    (call,) = plan_grouped(kind, 8, rows, n, 4096, num_sms=num_sms).steps
    assert call.grid % call.cluster == call.arguments["layout"].across % call.cluster == 0
    assert call.constants["TILE"].tokens % call.arguments["left"].box_rows == 0 or call.constants["TILE"].swapped


def grouped_call(kind, experts, buffer_rows, n, k, **options):
    weight = [part.repeat(experts, 1, 1) for part in pair(n, k, (128, 128))]
    options[kind] = empty(buffer_rows if kind == "row_experts" else experts, dtype=torch.int32)
    return plan(anygemm.grouped_linear, pair(buffer_rows, k, (1, 128)), weight, **options).steps[0]


@pytest.mark.parametrize(("experts", "blocks", "n", "k"), [(4, 4, 4096, 7168), (8, 8, 3072, 4096), (5, 10, 3072, 5120)])
def test_a_buffer_of_few_blocks_leaves_no_wave_nearly_empty(experts, blocks, n, k):
    call = grouped_call("row_experts", experts, 128 * blocks, n, k)
    tiles = 128 * blocks // call.constants["TILE"].tokens * call.arguments["layout"].across
    assert tiles / align(tiles, TARGETS["sm90"].sms) > 0.9


@pytest.mark.parametrize(("experts", "n", "k"), [(8, 6144, 2048), (12, 7168, 3072), (32, 4096, 7168)])
@pytest.mark.parametrize("rows", [14, 16, 20, 28, 32])
def test_experts_that_wait_for_memory_get_no_narrow_tile_that_their_rows_would_overflow(experts, n, k, rows):
    call = grouped_call("ends", experts, 128 * experts, n, k, expected_rows=rows, alignment=1)
    assert call.constants["TILE"].tokens > 1.2 * rows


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
        return {grouped_call(kind, experts, rows, 3072, 4096).constants["TILE"] for rows in sizes}

    assert tiles(range(128, 128 * 300, 128)) <= tiles(telling_buffer_rows(experts, 128))


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(128, 128), (1, 32)])
@pytest.mark.parametrize("tile", portable.PRODUCT_TIMES)
def test_every_tiling_without_fp8(block, tile):
    for splits in (1, 2):
        tiling = tile._replace(splits=splits)
        run_tiling(tiling, (150, 328, 656), block, backend="portable", arch=80)
