"""The Hopper kernel's own tile schedulers, run on the CPU with the arguments of real plans."""

import collections
import itertools
from typing import NamedTuple

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import anygemm
from anygemm.core.device import TARGETS
from anygemm.core.integers import align
from anygemm.gemm.backends.hopper.device import pipeline, schedulers
from anygemm.gemm.backends.hopper.device.loads import group_maps
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.device.schedulers import tile_queue
from anygemm.gemm.backends.hopper.heuristics import dense
from anygemm.gemm.backends.hopper.heuristics.candidates import kernel_specs
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig, ProblemTraits
from anygemm.gemm.backends.hopper.spec.operands import FP8_WEIGHTS, MXFP4_WEIGHTS
from depths import Runs
from fp4 import FP4
from groups import KINDS, grouped_operands
from planning import empty, pair, plan, plan_linear
from warps import Warp, device_value, lanes

SPECS = {spec.name: spec for kind in (FP8_WEIGHTS, MXFP4_WEIGHTS) for spec in kernel_specs(ProblemTraits(kind))}
WIDE = HopperConfig(SPECS["fp8 128x256"], multicast=2)
GROUPED_CONFIGS = [
    *(HopperConfig(SPECS[name]) for name in ("fp4 128x48 swap-AB", "fp8 64x96", "fp4 256x128")),
    WIDE,
]
few_examples = hypothesis.settings(max_examples=3)


class Visit(NamedTuple):
    """A tile as the TMA warp of one CTA sees it."""

    tile: WorkTile
    k_range: tuple
    tensor_maps: list  # In a K-grouped GEMM, the fields that were replaced in A's and in B's.


def run_scheduler(call, scheduler, entries=()):
    """Each CTA's visits. The queue is read as late as possible, so that the scheduler warp runs far ahead."""
    warp, spec = Warp(call, entries), call.constants["SPEC"]
    a, b, _, schedule, mainloop, smem = map(device_value, call.arguments.values())
    scheduler, take_tile = warp.translate(scheduler), warp.translate(schedulers.take_tile)
    ctas = []

    def read_tile():
        iteration = lanes(len(ctas[-1]))
        if not scheduler.has_tile(schedule, smem, iteration):
            return False
        tile = take_tile(schedule, mainloop, smem, iteration, scheduler, spec)
        k_range = warp.translate(pipeline.k_range)(mainloop, tile, spec)
        maps = warp.translate(group_maps.acquire)(mainloop, tile.map_index, -1) if spec.grouping.k_layout else ()
        maps = [warp.tensor_maps[int(address)] for address in maps]
        ctas[-1].append(Visit(WorkTile(*map(int, tile)), tuple(map(int, k_range)), maps))
        for _ in range(spec.warps.tile_readers - 1 if scheduler.release else 0):
            scheduler.release(smem, iteration)
        return True

    for cta in range(call.grid):
        ctas.append([])
        warp.enter(cta, read_tile)
        if scheduler.fill_queue:
            for index in range(4):
                warp.translate(tile_queue.init_barriers)(smem, lanes(index), spec)
            scheduler.fill_queue(a, b, schedule, mainloop, smem, spec)
        warp.on_block = None
        while read_tile():
            assert len(ctas[-1]) < 10_000, "the tiles do not end"
    if call.arguments["mainloop"].split_k == 1 or spec.grouping.is_grouped:
        assert_multicasts_agree(ctas, call.cluster)
    return ctas


def assert_multicasts_agree(ctas, cluster):
    """The CTAs of a cluster release each other's stages, so they must run equally many and agree on sharing B."""
    for first, second in zip(ctas[::2], ctas[1::2], strict=True) if cluster > 1 else ():
        for one, other in zip(first, second, strict=True):
            assert (one.k_range, one.tile.multicast) == (other.k_range, other.tile.multicast)
            shares_b = (one.tile.expert, one.tile.column) == (other.tile.expert, other.tile.column)
            assert shares_b == (one.tile.multicast == 2)


def assert_dense_cover(call, m, n, k):
    spec, ctas = call.constants["SPEC"], run_scheduler(call, schedulers.DENSE)
    k_blocks = collections.defaultdict(list)
    for tile, k_range, _ in itertools.chain(*ctas):
        assert k_range[0] < k_range[1]
        k_blocks[tile.row, tile.column] += range(*k_range, spec.mainloop.block_k)
    rows, columns = (n, m) if spec.tile.swap_ab else (m, n)
    origins = itertools.product(range(0, rows, spec.tile.block_m), range(0, columns, spec.tile.block_n))
    expected = {origin: list(range(0, k, spec.mainloop.block_k)) for origin in origins}
    assert {origin: sorted(blocks) for origin, blocks in k_blocks.items()} == expected
    assert call.arguments["mainloop"].split_k == 1 or {len(visits) for visits in ctas} == {1}


@hypothesis.settings(max_examples=20)
@hypothesis.given(
    m=st.integers(1, 300) | st.integers(1, 7000),
    n=st.integers(1, 1500),
    k=st.integers(1, 1200).map(lambda x: 16 * x),
    num_sms=st.sampled_from([0, 1, 7, 64, 120]),
    block=st.sampled_from([1, 32, 128]),
)
def test_dense_tiles_cover_every_output_and_k_block_once(m, n, k, num_sms, block):
    (call,) = plan_linear(m, n, k, block=(block, max(block, 32)), num_sms=num_sms).steps
    assert_dense_cover(call, m, n, k)


@pytest.mark.parametrize(("shape", "sms"), [((13, 200, 2448), 132), ((4600, 300, 4096), 6)])
def test_every_dense_cluster_covers_them_once(shape, sms):
    """The first shape has uneven splits of K, and the second has multicast and a last band that is not full."""
    configs = [each for each in dense.configs(*shape, ProblemTraits(), TARGETS["sm90"], sms) if max(each[1:]) > 1]
    assert configs
    for config in {each[1:]: each for each in configs}.values():
        assert_dense_cover(plan_linear(*shape, tiling=config, num_sms=sms).steps[0], *shape)


def grouped_call(config, case, n, num_sms):
    experts, x = len(case.runs), [part.to("meta") for part in case.x]
    if config.spec.operands.weights.needs_expansion:
        weight = empty(experts, n, 64, dtype=FP4), empty(experts, n, 4, dtype=torch.uint8)
    else:
        weight = [part.repeat(experts, 1, 1) for part in pair(n, 128, (128, 128))]
    options = {case.kind: case.layout.to("meta"), "alignment": case.alignment}
    return plan(anygemm.grouped_linear, x, weight, **options, changes={"tiling": config, "num_sms": num_sms}).steps[-1]


def grouped_spans(call, entries):
    """Each tile's expert, first feature, first token, and the ends of its live and its stored tokens."""
    shape = call.constants["SPEC"].tile
    for tile, _, _ in itertools.chain(*run_scheduler(call, schedulers.GROUPED, entries)):
        token, feature = (tile.column, tile.row) if shape.swap_ab else (tile.row, tile.column)
        live_end = tile.column_end if shape.swap_ab else tile.row_end
        assert tile.padded_end <= token + shape.tokens
        assert tile.mma_end >= tile.row_end
        yield tile.expert, feature, token, live_end, tile.padded_end


def assert_grouped_cover(config, kind, counts, alignment, spare, num_sms):
    case = grouped_operands(kind, counts, 1, 128, "cpu", alignment=alignment, spare=spare)
    width = config.spec.features
    n, rows = 2 * width - 8, case.x[0].shape[-2]
    expected, found = np.zeros((2, 2, len(counts), 2, rows), int)  # Live or stored, expert, tile of features, token.
    for expert, first, end, padded_end in case.runs:
        expected[0, expert, :, first:end] = expected[1, expert, :, first:padded_end] = 1
    for expert, feature, token, live_end, padded_end in grouped_spans(
        grouped_call(config, case, n, num_sms), case.layout
    ):
        assert feature in (0, width)
        assert padded_end <= rows
        found[0, expert, feature // width, token:live_end] += 1
        found[1, expert, feature // width, token:padded_end] += 1
    assert (found == expected).all()


@pytest.mark.parametrize("config", GROUPED_CONFIGS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
@few_examples
@hypothesis.example(counts=[300, 0, 1, 129, 64], alignment=16, spare=40, num_sms=2)
@hypothesis.given(
    counts=st.lists(st.integers(0, 40) | st.integers(0, 300), min_size=1, max_size=5),
    alignment=st.sampled_from([1, 16, 64, 128]),
    spare=st.integers(1, 100),
    num_sms=st.sampled_from([2, 6]),
)
def test_grouped_tiles_cover_every_live_and_padding_row_once(config, kind, counts, alignment, spare, num_sms):
    assert_grouped_cover(config, kind, counts, max(alignment, 16 * (kind == "row_experts")), spare, num_sms)


@pytest.mark.parametrize(("multicast", "mma_ends"), [(1, {128, 256}), (2, {128, 140})])
def test_only_a_cluster_skips_the_dead_rows_of_an_expert_with_several_tiles(multicast, mma_ends):
    case = grouped_operands("counts", [140], 1, 128, "cpu", spare=300)
    call = grouped_call(WIDE._replace(multicast=multicast), case, 512, 2)
    visits = itertools.chain(*run_scheduler(call, schedulers.GROUPED, case.layout))
    assert {visit.tile.mma_end for visit in visits} == mma_ends


@pytest.mark.parametrize("kind", KINDS)
def test_grouped_tiles_cover_several_bands_and_more_segments_than_lanes(kind):
    assert_grouped_cover(WIDE, kind, [300, 0, 1, 129, 2200, 17, 128] + [0, 0, 3] * 10, 128, 200, 6)


@pytest.mark.parametrize("kind", KINDS)
@hypothesis.settings(max_examples=10)
@hypothesis.given(
    values=st.lists(st.integers(-2, 5) | st.integers(0, 400) | st.integers(-(2**31), 2**31 - 1), min_size=1)
)
def test_a_corrupt_layout_gives_tiles_inside_the_buffers(kind, values):
    case = grouped_operands(kind, [100, 0, 130, 5], 1, 128, "cpu", alignment=64)
    call = grouped_call(WIDE, case, 512, 4)
    for expert, _, token, live_end, padded_end in grouped_spans(call, np.resize(values, len(case.layout))):
        assert 0 <= expert < 4
        assert 0 <= token < padded_end <= case.x[0].shape[-2]
        assert live_end <= padded_end


@pytest.mark.parametrize(("config", "kind"), [(HopperConfig(SPECS["fp8 128x192"]), "sizes"), (WIDE, "ends")], ids=str)
@few_examples
@hypothesis.example(sizes=[group * 53 % 300 * (group % 5 > 0) for group in range(35)], m=100, adds=True, num_sms=2)
@hypothesis.example(sizes=[130], m=2300, adds=False, num_sms=6)
@hypothesis.example(sizes=[0, 5, 0], m=130, adds=False, num_sms=14)
@hypothesis.given(
    sizes=st.lists(st.integers(0, 300), min_size=1, max_size=8).filter(any),
    m=st.integers(1, 500),
    adds=st.booleans(),
    num_sms=st.sampled_from([2, 6, 14]),
)
def test_k_grouped_tiles_cover_every_group_once_with_its_own_tensor_maps(config, kind, sizes, m, adds, num_sms):
    runs, n, shape = Runs(sizes), 264, config.spec.tile
    operands = pair(m, runs.starts[-1], (1, 128)), pair(n, runs.starts[-1], (128, 128))
    options = {kind: runs.layout(kind, "meta"), "out": empty(len(sizes), m, n), "accumulate": adds}
    call = plan(anygemm.k_grouped_linear, *operands, **options, changes={"tiling": config, "num_sms": num_sms}).steps[
        -1
    ]
    visits = list(itertools.chain(*run_scheduler(call, schedulers.K_GROUPED, runs.layout(kind, "cpu"))))

    groups = [group for group, size in enumerate(sizes) if size or not adds]  # Adding an empty group changes nothing.
    rows, columns = range(0, align(m, shape.block_m * config.multicast), shape.block_m), range(0, n, shape.block_n)
    found = sorted((tile.expert, tile.row, tile.column) for tile, _, _ in visits)
    assert found == list(itertools.product(groups, rows, columns))
    for tile, k_range, tensor_maps in visits:
        start, size = runs.starts[tile.expert], sizes[tile.expert]
        assert tile.padded_end == min(tile.row + shape.block_m, m)
        if size:
            assert (k_range, tile.scale_start, tile.row_end) == ((0, size), start, tile.padded_end)
            assert tensor_maps == [{"global_address": start, "global_dim": size}] * 2
        else:
            assert (k_range, tile.row_end) == ((0, 1), tile.row)
