"""`select_topk`, `indexer_topk` and `paged_indexer_topk`, each held to exact equality with a stable sort."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm
from anygemm.core.settings import scoped
from anygemm.indexer.selection import functions
from anygemm.indexer.selection.backends.hopper.launch import HistogramConfig
from anygemm.indexer.selection.backends.portable.config import TopKConfig
from anygemm.runtime import operation
from anygemm.runtime.program_cache import ProgramCache
from indexing import (
    EXAMPLES,
    GARBAGE,
    INT32_MIN,
    assert_paged_topk,
    assert_prefill_topk,
    causal_lengths,
    clamped,
    many_sms,
    random_paged,
    random_prefill,
    sorted_topk,
    stepped,
)
from oracle import FP8, Guarded, restride
from planning import empty, plan

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered:RuntimeWarning")

LARGEST = torch.finfo(torch.float32).max


@pytest.fixture
def device(device):
    """With small CTAs, for which rows of a few thousand logits take every path."""
    with scoped(tiling=TopKConfig(capacity=512, warps=1, ctas_per_sm=1)):
        yield device


def drawn_from(*values):
    return lambda noise: torch.tensor(values)[noise.argsort() % len(values)]


PATTERNS = {
    "normal": lambda noise: noise,
    "rising": lambda noise: noise.sort().values,
    "falling": lambda noise: noise.sort(descending=True).values,
    "rising in ties": lambda noise: (noise.sort().values * 2).round(),
    "constant": drawn_from(-2.5),
    "heavily tied": lambda noise: noise.round(),
    "neighbouring floats": lambda noise: 1 + (noise * 3).round().abs() * 2.0**-23,
    "every magnitude": lambda noise: (noise * 30).clamp(-140, 127).exp2() * noise.roll(1).sign(),
    "both zeros": drawn_from(0.0, -0.0, -1.0),
    "subnormal": lambda noise: (noise * 20).round() * 2.0**-149,
    "extreme": drawn_from(math.inf, LARGEST, -LARGEST, -math.inf, math.nan),
    "a few infinite": lambda noise: torch.where(noise.abs() > 2, noise * math.inf, noise),
    "nan and minus infinity": drawn_from(math.nan, -math.nan, -math.inf),
    "mostly nan": lambda noise: torch.where(noise > 2.2, -noise, math.nan),
}


def rows_of(patterns, columns, device):
    noise = torch.randn(len(patterns), columns, generator=torch.Generator().manual_seed(columns))
    return torch.stack([PATTERNS[name](row) for name, row in zip(patterns, noise, strict=True)]).to(device)


def bounds_of(ranges, device, index=torch.int32):
    return [torch.tensor([pair[side] for pair in ranges], dtype=index, device=device) for side in (0, 1)]


def select(logits, k, *bounds, strides=None):
    """Guard bands hold NaN, so they are floats that the call sees as integers."""
    out = Guarded((len(logits), k), torch.float32, logits.device, strides)
    indices = out.tensor.view(torch.int32)
    assert anygemm.select_topk(logits, k, *bounds, out=indices) is indices
    out.check()
    return indices


def check(logits, k, ranges=None, index=torch.int32):
    """Outside its range a row is +inf, which would win if it were read."""
    ranges, logits = ranges or [(0, logits.shape[1])] * len(logits), logits.clone()
    live = [clamped(start, end, logits.shape[1]) for start, end in ranges]
    for row, (start, end) in zip(logits, live, strict=True):
        row[:start] = row[end:] = math.inf
    assert torch.equal(select(logits, k, *bounds_of(ranges, logits.device, index)), sorted_topk(logits, k, live))


def assert_sliced(function, *args, **options):
    told = anygemm.explain(function, *args, **options)
    assert any(step.startswith(("select_in_slices", "hopper_topk", "sort")) for step in told.steps)


def test_ties_go_to_the_earliest_and_nan_is_minus_infinity(device):
    nan, inf = math.nan, math.inf
    rows = [[1, 3, 2, 3, 2, 2], [-0.0, 0.0, -1, -0.0, 0.0, 0.0], [nan, -inf, nan, -inf, nan, 0], [9, 9, 1, 2, 9, 9]]
    bounds = bounds_of([(0, 6), (0, 6), (0, 6), (2, 4)], device)
    indices = anygemm.select_topk(torch.tensor(rows, device=device), 3, *bounds)
    assert (indices.dtype, indices.tolist()) == (torch.int32, [[1, 2, 3], [0, 1, 3], [0, 1, 5], [0, 1, -1]])


@pytest.mark.parametrize("k", [0, 1, 7, 512, 2048, 8192])
def test_any_k_of_short_rows_and_of_rows_longer_than_a_block_holds(device, k):
    longest = min(max(4 * k, 4096), 16384) + 1000
    with scoped(tiling=None):
        check(rows_of(["normal"] * 2, longest, device), k, [(5, 4 + k), (7, longest)])


def test_rows_of_about_k_logits(device):
    check(rows_of(["normal"] * 4, 50, device), 40, [(3, 3), (5, 44), (1, 41), (0, 41)])


@pytest.mark.parametrize("pattern", PATTERNS)
def test_any_pattern_of_logits(device, pattern):
    check(rows_of([pattern], 1100, device), 100)


@pytest.mark.parametrize("k", [1, 256])
def test_rows_that_end_around_a_blocks_capacity(device, k):
    check(rows_of(["rising"] * 3, 800, device), k, [(1, 513), (1, 514), (1, 770)])


@pytest.mark.parametrize(
    ("k", "patterns"), [(7, ["normal", "nan and minus infinity"]), (256, ["rising in ties", "constant"])]
)
def test_long_rows_are_sliced(device, k, patterns):
    logits, ranges = rows_of([*patterns, "normal"], 2100, device), [(0, 2100), (9, 524), (7, 7)]
    with many_sms(device, 9):
        assert_sliced(anygemm.select_topk, logits, k, *bounds_of(ranges, device))
        check(logits, k, ranges)


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "columns"), [(1, 4097), (512, 16384), (2048, 32768), (8192, 65536)])
@pytest.mark.parametrize("is_sliced", [False, True])
def test_every_pattern_at_full_size(device, k, columns, is_sliced):
    logits = rows_of(PATTERNS, 8 * columns + 5 if is_sliced else columns, device)
    with scoped(tiling=None):
        if is_sliced:
            assert_sliced(anygemm.select_topk, logits, k)
        check(logits, k)


@pytest.mark.gpu
@pytest.mark.parametrize(("warps", "cluster"), [(8, 1), (16, 1), (16, 2), (16, 4), (16, 8)])
@pytest.mark.parametrize("k", [1, 2048, 8192])
def test_every_pattern_in_every_cluster(card, warps, cluster, k):
    """Each cluster takes several rows: some for all its CTAs, some for the first alone, and some shorter than k."""
    ranges = [(0, 70001), (1, 16386), (2, 16386), (3, 40000), (5, 5 + k), (69000, 70001), (6, 69999)]
    for turn in range(3):
        logits = rows_of(PATTERNS, 70001 + turn, "cuda")
        with scoped(tiling=HistogramConfig(warps, cluster), num_sms=0 if turn == 0 else 2 * cluster):
            assert "hopper_topk" in anygemm.explain(anygemm.select_topk, logits, k).steps[0]
            check(logits, k, [ranges[(row + 3 * turn) % len(ranges)] for row in range(len(logits))])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 140])
def test_rows_of_a_million_logits(device, rows):
    logits = rows_of(["normal"], 1 << 20, device).repeat(rows, 1)
    with scoped(tiling=None):
        assert torch.equal(select(logits, 2048), sorted_topk(logits[:1], 2048, [(0, 1 << 20)]).expand(rows, -1))


@pytest.mark.gpu
def test_a_row_of_the_greatest_length():
    logits = torch.zeros(1, 1, device="cuda").expand(1, (1 << 31) - (1 << 16))
    with scoped(tiling=None):
        assert sorted(anygemm.select_topk(logits, 4)[0].tolist()) == [0, 1, 2, 3]


@pytest.mark.parametrize("sms", [1, 3, 131])
def test_any_budget_of_sms(device, sms):
    with many_sms(device, 132), anygemm.override(num_sms=sms):
        check(rows_of(["heavily tied"] * 2, 2100, device), 40, [(0, 600), (2080, 2100)])


@settings(max_examples=EXAMPLES)
@given(data=st.data(), columns=st.integers(1, 2600), k=st.integers(1, 256), sms=st.integers(1, 6))
def test_random_ranges(device, data, columns, k, sms):
    bound = st.integers(-5, columns + 5)
    row = st.tuples(st.sampled_from(list(PATTERNS)), st.tuples(bound, bound).map(sorted))
    patterns, ranges = zip(*data.draw(st.lists(row, min_size=1, max_size=3)), strict=True)
    with many_sms(device, sms):
        check(rows_of(patterns, columns, device), k, ranges)


@pytest.mark.parametrize("index", GARBAGE, ids=str)
def test_garbage_bounds_are_clamped(device, index):
    garbage = GARBAGE[index]
    ranges = [(garbage[0], garbage[-1]), (garbage[1], 9), (9, garbage[1]), (garbage[3], 50), (9, garbage[3])]
    check(rows_of(["normal"] * 5, 50, device), 7, ranges, index)


def test_either_bound_may_be_left_out_and_logits_may_have_16_bits(device):
    logits = rows_of(["normal", "extreme"], 300, device)
    starts, ends = bounds_of([(5, 200), (298, 9)], device)
    for dtype, bounds, ranges in (
        (torch.bfloat16, (None, None), [(0, 300), (0, 300)]),
        (torch.float16, (starts, None), [(5, 300), (298, 300)]),
        (torch.float32, (None, ends), [(0, 200), (0, 9)]),
    ):
        assert torch.equal(select(logits.to(dtype), 70, *bounds), sorted_topk(logits.to(dtype), 70, ranges))


@pytest.mark.parametrize(("layout", "strides"), [("odd rows", (10, 1)), ("columns", (1, 5))])
def test_logits_bounds_and_out_with_any_strides(device, layout, strides):
    logits, ranges = rows_of(["normal"] * 3, 99, device), [(0, 99), (1, 50), (90, 95)]
    indices = select(restride(logits, layout), 7, *map(stepped, bounds_of(ranges, device)), strides=strides)
    assert torch.equal(indices, sorted_topk(logits, 7, ranges))


@pytest.mark.parametrize("shape", [(0, 9), (3, 0), (0, 0)])
def test_no_rows_or_no_columns(device, shape):
    assert anygemm.select_topk(torch.ones(shape, device=device), 2).tolist() == [[-1, -1]] * shape[0]


@pytest.mark.parametrize(("max_length", "as_slots"), [(None, False), (45, True)])
def test_indexer_topk_selects_from_its_own_back_ends_logits(device, max_length, as_slots):
    call = random_prefill([(0, 5), (3, 120), (70, 9), (-4, 60), (90, 999)], 130, device)
    indices = anygemm.indexer_topk(*call, 20, max_length=max_length, as_slots=as_slots)
    assert_prefill_topk(indices, call, 20, max_length, as_slots)


@pytest.mark.parametrize(("max_length", "as_slots", "has_one_length"), [(None, False, False), (70, True, True)])
def test_paged_indexer_topk_selects_from_its_own_back_ends_logits(device, max_length, as_slots, has_one_length):
    call = random_paged([[99, 100], [0, 0], [0, 1]], device)
    call = call._replace(lengths=call.lengths[:, 1]) if has_one_length else call
    indices = anygemm.paged_indexer_topk(*call, 20, max_length=max_length, as_slots=as_slots)
    assert_paged_topk(indices, call, 20, max_length, as_slots)


def test_slots_lie_in_the_cache_whatever_the_lengths_and_the_table_hold(device):
    call = random_paged([[64, 64]], device)
    call.lengths[0] = torch.tensor(GARBAGE[torch.int32][::4])
    call.page_table[0, 1] = GARBAGE[torch.int32][-1]  # Clamped to the last page, which is NaN.
    indices = anygemm.paged_indexer_topk(*call, 70, as_slots=True)
    assert indices.tolist() == [[-1] * 70, list(range(64, 134))]


def test_slots_of_sliced_rows(device):
    call = random_paged([[3, 520]], device)
    call = call._replace(page_table=call.page_table.repeat(1, 4))  # Slices follow the table's width.
    with many_sms(device, 4):
        assert_sliced(anygemm.paged_indexer_topk, *call, 20, as_slots=True)
        indices = anygemm.paged_indexer_topk(*call, 20, as_slots=True)
    assert_paged_topk(indices, call, 20, as_slots=True)


@pytest.fixture
def little_memory(monkeypatch):
    """Room for four rows of 256 logits. A plan is not keyed by that limit, so these get a cache of their own."""
    monkeypatch.setattr(functions, "LOGITS_BYTES", 4 * 256 * 4)
    monkeypatch.setattr(operation, "_programs", ProgramCache())


def chunks(function, *args):
    return sum(
        step.startswith(("select_in_rows", "hopper_topk", "sort")) for step in anygemm.explain(function, *args).steps
    )


@pytest.mark.usefixtures("little_memory")
def test_a_prefill_goes_in_chunks_through_one_buffer(device):
    call = random_prefill([(0, 60), (5, 50), (9, 40), (30, 33), (8, 8)], 60, device)
    assert chunks(anygemm.indexer_topk, *call, 7) == 2
    assert_prefill_topk(anygemm.indexer_topk(*call, 7, as_slots=True), call, 7, as_slots=True)


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_prefill_gives_slots_of_the_pages_that_its_keys_came_from(device, is_shared):
    call = random_prefill([(0, 60), (5, 50), (9, 40), (30, 33), (8, 8)], 60, device)
    table = torch.arange(15, device=device).flip(0).view(5, 3)
    table = table[:1].expand(5, 3) if is_shared else table
    offsets = anygemm.indexer_topk(*call, 7, max_length=48).long()
    slots = table.gather(1, offsets.clamp(min=0) // 16) * 16 + offsets % 16
    assert (
        anygemm.indexer_topk(*call, 7, page_table=table, page_size=16).tolist()
        == slots.where(offsets >= 0, -1).tolist()
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_table": torch.zeros(3, 1, dtype=torch.int32)}, r"page_table to have shape \[2, pages\]"),
        ({"page_table": torch.zeros(2, 1)}, "page_table to have dtype"),
        ({"page_size": 0}, "page_size to be at least 1"),
        ({"as_slots": True}, "as_slots to be false with a page_table"),
    ],
)
def test_a_prefills_page_table_is_checked(changes, message):
    options = {"page_table": torch.zeros(2, 1, dtype=torch.int32)} | changes
    with pytest.raises(ValueError, match=message):
        anygemm.indexer_topk(*random_prefill([(0, 5), (3, 9)], 9, "cpu"), 4, **options)


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize(("table_columns", "expected"), [(2, 2), (5, 3), (17, 6)], ids=["4 rows", "2 rows", "no row"])
def test_requests_go_in_chunks_through_one_buffer(device, table_columns, expected):
    call = random_paged([[59, 60], [0, 0], [3, 20]], device)
    call = call._replace(page_table=call.page_table[:, :1].repeat(1, table_columns))
    assert chunks(anygemm.paged_indexer_topk, *call, 7) == expected
    assert_paged_topk(anygemm.paged_indexer_topk(*call, 7, as_slots=True), call, 7, as_slots=True)


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("has_one_length", [False, True])
def test_a_request_with_too_many_queries_goes_in_chunks_of_them(device, has_one_length):
    call = random_paged(causal_lengths([10, 3, 0], 5), device, page_size=16)
    if has_one_length:
        call = call._replace(lengths=call.lengths[:, -1])
    call.lengths[2] = INT32_MIN  # Subtracting the later queries must not wrap it around.
    assert chunks(anygemm.paged_indexer_topk, *call, 7) == 6
    assert_paged_topk(anygemm.paged_indexer_topk(*call, 7, as_slots=True), call, 7, as_slots=True)


def test_queries_with_no_heads_choose_the_first_keys(device):
    call = random_prefill([(2, 9), (4, 6)], 9, device, heads=0)
    assert anygemm.indexer_topk(*call, 3, as_slots=True).tolist() == [[2, 3, 4], [4, 5, -1]]


@pytest.mark.parametrize(("rows", "count", "k", "max_length"), [(0, 9, 3, 9), (2, 0, 3, 9), (2, 9, 0, 9), (2, 9, 3, 0)])
def test_no_queries_keys_or_k(device, rows, count, k, max_length):
    prefill = random_prefill([(0, 9)] * 2 * rows, count, device)
    q, cache, weights, lengths, table = random_paged([[9, 9]] * 2, device)
    paged = q[:rows], cache[:count], weights[: 2 * rows], lengths[:rows], table[:rows]
    for function, call in ((anygemm.indexer_topk, prefill), (anygemm.paged_indexer_topk, paged)):
        out = torch.full((2 * rows, k), 5, dtype=torch.int32, device=device)
        assert function(*call, k, max_length=max_length, as_slots=True, out=out) is out
        assert (out == -1).all()


@pytest.mark.parametrize("target", ["sm80", "sm90", "gfx942"])
@pytest.mark.parametrize("k", [2048, 8192])
def test_8192_queries_over_a_million_keys_need_under_a_gib(target, k):
    rows, count, bounds = 8192, 1 << 20, empty(8192, dtype=torch.int32)
    q, weights = empty(rows, 64, 128, dtype=FP8), empty(rows, 64)
    cache, table = empty(1 << 14, 64, 1, 132, dtype=torch.uint8), empty(rows, count // 64, dtype=torch.int32)
    for planned in (
        plan(
            anygemm.indexer_topk,
            q,
            (empty(count, 128, dtype=FP8), empty(count)),
            weights,
            bounds,
            bounds,
            k,
            target=target,
        ),
        plan(anygemm.paged_indexer_topk, q[:, None], cache, weights, bounds, table, k, target=target),
        plan(anygemm.paged_indexer_topk, q[None], cache, weights, bounds[:1], table[:1], k, target=target),
    ):
        assert (
            sum(view.numel * view.dtype.itemsize for view in planned.buffers if view not in planned.results) < 1 << 30
        )
        assert planned.slow_paths == []
