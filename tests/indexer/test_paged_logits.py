"""`paged_indexer_logits`. Each shape, dtype and flag costs a kernel, so most tests keep to one with 2 queries."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm
from indexing import (
    EXAMPLES,
    GARBAGE,
    UNTOUCHED,
    Paged,
    assert_paged,
    causal_lengths,
    guarded_logits,
    many_sms,
    nan_cache,
    random_keys,
    random_paged,
    stepped,
    write_slots,
)
from oracle import FP8, restride, same_bits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INT32, INT64 = torch.int32, torch.int64

LENGTHS = [[63, 64], [0, 0], [129, 3]]

# Queries of a request, heads, head size, page size; the dtypes of the result, the weights and the indices; fill.
KERNELS = [
    (2, 0, 128, 64, FP32, FP32, INT32, True),
    (1, 16, 128, 64, FP32, FP32, INT32, False),
    (1, 200, 64, 16, BF16, FP32, INT32, True),
    (2, 1, 1, 1, FP32, FP32, INT32, False),
    (3, 64, 128, 64, FP32, FP32, INT32, False),
    (4, 32, 128, 256, BF16, BF16, INT32, False),
    (5, 24, 64, 48, FP16, FP32, INT64, True),
    (6, 32, 32, 4, FP32, FP16, INT32, False),
    (7, 7, 20, 3, FP32, FP32, INT64, True),
    (8, 128, 128, 16, FP32, FP32, INT32, False),
    (9, 16, 100, 2, FP16, FP32, INT32, False),
    (17, 32, 128, 64, FP32, FP32, INT32, True),
    (2, 300, 192, 16, FP32, BF16, INT32, False),
]


def check(call, max_length=None, fill=False, **layout):
    columns = call.page_table.shape[1] * call.cache.shape[1] if max_length is None else max_length
    shape = call.q.shape[0] * call.q.shape[1], columns
    out = guarded_logits(anygemm.paged_indexer_logits, call, shape, max_length=max_length, fill=fill, **layout)
    assert_paged(out, call, -math.inf if fill else UNTOUCHED, max_length)
    return out


def full_cache(pages, page_size, head_size, device):
    cache = nan_cache(pages, page_size, head_size, device)
    write_slots(
        cache, torch.arange(pages * page_size, device=device), *random_keys(pages * page_size, head_size, device)
    )
    return cache


@pytest.mark.parametrize(
    ("queries", "heads", "head_size", "page_size", "dtype", "weight_dtype", "index", "fill"), KERNELS, ids=str
)
def test_any_queries_heads_and_page_size(
    device, queries, heads, head_size, page_size, dtype, weight_dtype, index, fill
):
    in_no_order = [(query * 29 + 64) % 65 for query in range(queries)]
    lengths = [*causal_lengths([max(page_size, 64) + 3, 0], queries), in_no_order]
    call = random_paged(lengths, device, heads, head_size, page_size, index)
    check(call._replace(weights=call.weights.to(weight_dtype)), fill=fill, dtype=dtype)


@pytest.mark.parametrize("queries", [1, 2, 3])
def test_one_length_for_a_request_is_that_of_its_last_query(device, queries):
    call = random_paged(causal_lengths([65, 0, 1], queries), device)
    check(call._replace(lengths=call.lengths[:, -1]), max_length=64)


@pytest.mark.parametrize("fill", [False, True])
def test_a_batch_of_32_lengths_of_zero(device, fill):
    assert check(random_paged([[0, 0]] * 32, device), fill=fill).unique().numel() == 1


def test_one_request_of_2049_keys(device):
    with many_sms(device, 2):
        check(random_paged([[2049]], device))


def test_work_is_balanced_over_hundreds_of_mostly_empty_requests(device):
    lengths = [[0, 0]] * 800
    for request in (0, 32, 255, 256, 383, 384, 799):
        lengths[request] = [request % 150, request % 150 + 1]
    with many_sms(device, 2):
        check(random_paged(lengths, device))


@pytest.mark.parametrize("sms", [1, 3, pytest.param(131, marks=pytest.mark.gpu)])
def test_any_budget_of_sms_gives_the_same_bits(device, sms):
    call = random_paged([[199, 200], [0, 0], [1, 2]], device)
    with many_sms(device, 132), anygemm.override(num_sms=sms):
        out = check(call, fill=True)
    assert same_bits(out, anygemm.paged_indexer_logits(*call, fill=True))


@pytest.mark.parametrize("sms", [1, 2])
def test_fewer_blocks_than_a_request_has_tiles_of_queries(device, sms):
    with many_sms(device, 132), anygemm.override(num_sms=sms):
        check(random_paged(causal_lengths([40, 0], 17), device, heads=32), fill=True)


@settings(max_examples=EXAMPLES)
@given(
    lengths=st.lists(st.lists(st.integers(-2, 200), min_size=2, max_size=2), min_size=1, max_size=5),
    max_length=st.none() | st.integers(0, 300),
    fill=st.booleans(),
    sms=st.integers(1, 3),
)
def test_random_lengths(device, lengths, max_length, fill, sms):
    with many_sms(device, sms):
        check(random_paged(lengths, device), max_length, fill)


@pytest.mark.parametrize("layout", [{"gap": 1 << 20}, {"gap": 48, "offset": 16}, {"gap": 7}, {"offset": 1}], ids=str)
def test_any_page_stride_and_alignment(device, layout):
    check(random_paged(LENGTHS, device, **layout))


def test_a_cache_of_three_axes_and_weights_of_three(device):
    call = random_paged(LENGTHS, device)
    check(call._replace(cache=call.cache[:, :, 0], weights=call.weights.view(3, 2, 64)))


def test_queries_weights_lengths_and_tables_with_any_strides(device):
    q, cache, weights, lengths, table = random_paged(LENGTHS, device)
    check(Paged(q, cache, restride(weights, "stepped"), restride(lengths, "columns"), restride(table, "stepped")))
    q, weights = (part.transpose(0, 1).contiguous().transpose(0, 1) for part in (q, weights.view(3, 2, 64)))
    check(Paged(q, cache, weights, stepped(lengths[:, 1]), restride(table, "columns")))


def test_requests_may_share_their_pages(device):
    call = random_paged([[100, 101], [7, 90]], device)
    check(call._replace(page_table=call.page_table[:1].expand(2, -1)))


@pytest.mark.parametrize(("strides", "offset"), [((259, 1), 1), ((1, 11), 0)])
def test_out_with_any_strides(device, strides, offset):
    check(random_paged(LENGTHS, device), fill=True, strides=strides, offset=offset)


@pytest.mark.parametrize("has_one_length", [False, True])
@pytest.mark.parametrize(
    ("queries", "heads", "head_size", "page_size", "dtype", "weight_dtype", "index", "fill"),
    [(2, 64, 128, 64, FP32, FP32, INT32, False), KERNELS[6]],
    ids=str,
)
def test_garbage_lengths_and_page_numbers_are_clamped(
    device, queries, heads, head_size, page_size, dtype, weight_dtype, index, fill, has_one_length
):
    call = random_paged([[0] * queries] * 5, device, heads, head_size, page_size, index)
    garbage = torch.tensor(GARBAGE[index], dtype=index, device=device)
    lengths = garbage if has_one_length else torch.stack([garbage.roll(query) for query in range(queries)], dim=1)
    table = garbage.roll(2)[:, None]
    table[0] = 7  # Just past the cache.
    cache = full_cache(7, page_size, head_size, device)
    check(Paged(call.q, cache, call.weights.to(weight_dtype), lengths, table), fill=fill, dtype=dtype)


@pytest.mark.parametrize(("max_length", "fill"), [(1, False), (100, True), (2500, True)])
def test_max_length_cuts_or_widens_the_result(device, max_length, fill):
    check(random_paged(LENGTHS, device), max_length, fill)


def test_a_huge_max_length_and_table_cost_nothing(device):
    call, columns = random_paged([[60, 61]], device), 1 << 27
    huge = call._replace(page_table=call.page_table[:, :1].expand(1, columns // 64))
    out = torch.empty(2, columns, device=device)  # The CPU maps only the memory that is touched.
    out[:, :4096] = out[:, -4096:] = UNTOUCHED
    anygemm.paged_indexer_logits(*huge, max_length=columns, out=out)
    assert_paged(out[:, :4096], call, UNTOUCHED, 4096)
    assert (out[:, -4096:] == UNTOUCHED).all()
    told = [anygemm.explain(anygemm.paged_indexer_logits, *given_call) for given_call in (huge, call)]
    assert (told[0].steps, told[0].scratch_bytes) == (told[1].steps, 0)


@pytest.mark.parametrize("fill", [False, True])
@pytest.mark.parametrize("missing", ["requests", "queries", "pages", "table columns", "columns"])
def test_sizes_of_zero(device, missing, fill):
    q, cache, weights, lengths, table = call = random_paged(LENGTHS, device)
    call = {
        "requests": Paged(q[:0], cache, weights[:0], lengths[:0], table[:0]),
        "queries": Paged(q[:, :0], cache, weights[:0], lengths[:, :0], table),
        "pages": call._replace(cache=cache[:0]),
        "table columns": call._replace(page_table=table[:, :0]),
        "columns": call,
    }[missing]
    for max_length in (0,) if missing == "columns" else (None, 9):
        out = check(call, max_length, fill)
        assert anygemm.paged_indexer_logits(*call, max_length=max_length, fill=fill).shape == out.shape


def test_small_integers_in_a_cache_of_plain_bytes_are_exact(device):
    generator = torch.Generator().manual_seed(0)
    q, data, weights, scales = (
        torch.randint(-3, 4, shape, generator=generator) for shape in ((2, 64, 128), (192, 128), (2, 64), (192,))
    )
    expected = scales * (weights[:, :, None] * (q @ data.T).relu()).sum(1)
    q, data, weights, scales = (part.to(device, FP32) for part in (q, data, weights, scales))
    pages = torch.cat([part.view(3, -1).view(torch.uint8) for part in (data.to(FP8), scales)], dim=1)
    lengths, table = (torch.tensor([row], dtype=INT32, device=device) for row in ([192, 192], [2, 1, 0]))
    out = anygemm.paged_indexer_logits(q.to(FP8)[None], pages.flip(0).view(3, 64, 1, 132), weights, lengths, table)
    assert torch.equal(out.cpu(), expected.float())


@pytest.mark.parametrize(("max_length", "row_stride"), [(None, 256), (1, 256), (257, 512)])
def test_a_new_result_is_fp32_with_rows_1024_bytes_apart(device, max_length, row_stride):
    call = random_paged([[20]], device)
    out = anygemm.paged_indexer_logits(*call, max_length=max_length)
    assert_paged(out, call, None, max_length)
    assert (out.dtype, out.stride()) == (FP32, (row_stride, 1))
