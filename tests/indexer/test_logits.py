"""`indexer_logits`. Each head shape, dtype and flag costs a kernel, so most tests keep to 64 heads of 128 in FP32."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm
from indexing import (
    EXAMPLES,
    GARBAGE,
    NAN_BYTE,
    UNTOUCHED,
    assert_prefill,
    guarded_logits,
    many_sms,
    random_prefill,
    stepped,
)
from oracle import FP8, restride, same_bits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INT32, INT64 = torch.int32, torch.int64

KEYS = 150
RANGES = [(17, 140), (63, 129), (90, 20), (1, 66), (0, 64), (0, 1), (40, 40), (139, 140), (128, 140), (5, 9)]

# Heads, head size, and the dtypes of the result, the weights and the bounds; then max_length and fill.
KERNELS = [
    (0, 128, FP32, FP32, INT32, None, True),
    (1, 1, FP32, FP32, INT32, None, True),
    (7, 20, FP32, FP16, INT64, 100, False),
    (16, 128, BF16, BF16, INT32, None, True),
    (24, 100, FP16, FP32, INT32, 131, True),
    (32, 64, BF16, FP32, INT64, None, False),
    (128, 32, FP32, BF16, INT32, 250, True),
    (200, 128, FP16, FP32, INT32, None, False),
    (300, 192, FP32, FP32, INT32, 64, True),
]
FORMS = pytest.mark.parametrize("max_length", [None, 150], ids=["absolute", "compressed"])


def check(call, max_length=None, fill=None, **layout):
    """By default only absolute columns are filled."""
    fill = max_length is None if fill is None else fill
    shape = len(call.q), len(call.keys[0]) if max_length is None else max_length
    out = guarded_logits(anygemm.indexer_logits, call, shape, max_length=max_length, fill=fill, **layout)
    assert_prefill(out, call, -math.inf if fill else UNTOUCHED, max_length)
    return out


def causal(requests):
    """Ranges for requests of (cached keys, new queries), whose keys lie end to end."""
    ranges, first = [], 0
    for cached, queries in requests:
        ranges += [(first, first + cached + query + 1) for query in range(queries)]
        first += cached + queries
    return ranges, first


@pytest.mark.parametrize(
    ("heads", "head_size", "dtype", "weight_dtype", "index", "max_length", "fill"), KERNELS, ids=str
)
def test_any_head_count_and_size(device, heads, head_size, dtype, weight_dtype, index, max_length, fill):
    ranges = (RANGES * 2)[: max(600 // max(heads, 1), 3)]  # More rows than a tile has.
    call = random_prefill(ranges, KEYS, device, heads, head_size, index)
    check(call._replace(weights=call.weights.to(weight_dtype)), max_length, fill, dtype=dtype)


@FORMS
def test_several_requests_in_one_prefill(device, max_length):
    check(random_prefill(*causal([(0, 3), (61, 5), (0, 1), (160, 1)]), device), max_length)


def test_few_queries_on_many_keys(device):
    with many_sms(device, 2):
        check(random_prefill([(0, 1025), (7, 1100)], 1200, device))


def test_work_is_balanced_over_thousands_of_mostly_empty_rows(device):
    ranges = [(row % 90, row % 90) for row in range(3300)]
    for row in (0, 511, 512, 2047, 3071, 3072, 3299):
        ranges[row] = row % 37, 40 + row % 101
    with many_sms(device, 2):
        check(random_prefill(ranges, 150, device), max_length=150)


@pytest.mark.parametrize("sms", [1, 3, pytest.param(131, marks=pytest.mark.gpu)])
def test_any_budget_of_sms_gives_the_same_bits(device, sms):
    call = random_prefill([(0, 200), (60, 130), (0, 0), (1090, 1100), (1020, 1030)], 1100, device)
    with many_sms(device, 132), anygemm.override(num_sms=sms):
        out = check(call)
    assert same_bits(out, anygemm.indexer_logits(*call))


@settings(max_examples=EXAMPLES)
@given(data=st.data(), count=st.integers(1, 260), max_length=st.none() | st.integers(0, 270), sms=st.integers(1, 3))
def test_random_ranges(device, data, count, max_length, sms):
    bound = st.integers(-5, count + 5)
    ranges = data.draw(st.lists(st.tuples(bound, bound).map(sorted) | st.tuples(bound, bound), min_size=1, max_size=10))
    with many_sms(device, sms):
        check(random_prefill(ranges, count, device), max_length)


@pytest.mark.parametrize(
    ("heads", "head_size", "dtype", "weight_dtype", "index", "max_length", "fill"),
    [(64, 128, FP32, FP32, INT32, None, True), (64, 128, FP32, FP32, INT32, 50, False), KERNELS[2], KERNELS[5]],
    ids=str,
)
def test_garbage_bounds_are_clamped(device, heads, head_size, dtype, weight_dtype, index, max_length, fill):
    garbage = GARBAGE[index]
    ranges = [(garbage[0], garbage[-1]), (garbage[-1], garbage[0])]
    ranges += [pair for value in garbage for pair in ((value, 9), (9, value))]
    call = random_prefill(ranges, 60, device, heads, head_size, index)
    check(call._replace(weights=call.weights.to(weight_dtype)), max_length, fill, dtype=dtype)


@FORMS
def test_empty_and_reversed_ranges_score_nothing(device, max_length):
    out = check(random_prefill([(0, 0), (9, 9), (70, 3), (80, 80), (85, 99)] * 2, 80, device), max_length)
    assert out.unique().numel() == 1


@pytest.mark.parametrize("fill", [False, True])
@pytest.mark.parametrize(("rows", "count", "max_length"), [(0, 9, None), (0, 0, 4), (3, 0, None), (3, 0, 4), (3, 9, 0)])
def test_no_rows_keys_or_columns(device, rows, count, max_length, fill):
    call = random_prefill([(0, 5)] * rows, count, device)
    out = check(call, max_length, fill)
    assert anygemm.indexer_logits(*call, max_length=max_length, fill=fill).shape == out.shape


def test_heads_of_no_values_score_zero(device):
    assert (check(random_prefill([(0, 5), (0, 5)], 5, device, heads=4, head_size=0)) == 0).all()


def test_one_hot_queries_pick_every_code_exactly(device):
    codes = torch.arange(256, device=device, dtype=torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    data = codes[(torch.arange(256)[:, None] + torch.arange(128)) % 256].view(FP8)
    rows = torch.arange(6, device=device)
    head, depth, sign = rows * 7 % 64, rows * 53 % 128, 1.0 - rows % 2 * 2
    q = torch.zeros(6, 64, 128, device=device).index_put_((rows, head, depth), sign).to(FP8)
    weights, scales = (torch.exp2(torch.arange(size, device=device) % 7 - 3.0) for size in (384, 256))
    weights = weights.view(6, 64) * (1 - rows[:, None] % 3)
    starts = torch.zeros(6, dtype=INT32, device=device)
    out = anygemm.indexer_logits(q, (data, scales), weights, starts, starts + 256)
    picked = data.float().T[depth] * sign[:, None]
    assert torch.equal(out, scales * weights[rows, head][:, None] * picked.relu())


def test_small_integers_are_exact(device):
    generator = torch.Generator().manual_seed(0)
    q, data, weights, scales = (
        torch.randint(-3, 4, shape, generator=generator) for shape in ((5, 64, 128), (130, 128), (5, 64), (130,))
    )
    expected = scales * (weights[:, :, None] * (q @ data.T).relu()).sum(1)
    q, data, weights, scales = (part.to(device, FP32) for part in (q, data, weights, scales))
    starts = torch.zeros(5, dtype=INT32, device=device)
    out = anygemm.indexer_logits(q.to(FP8), (data.to(FP8), scales), weights, starts, starts + 130)
    assert torch.equal(out.cpu(), expected.float())


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_nan_stays_in_its_own_row(device):
    call = random_prefill([(0, 30), (30, 70), (0, 30)] * 3, 70, device)
    call.q.view(torch.uint8)[1::3], call.weights[1::3] = NAN_BYTE, math.nan
    call.keys[0].view(torch.uint8)[30:], call.keys[1][30:] = NAN_BYTE, math.inf
    out = anygemm.indexer_logits(*call)
    out[1::3, 30:] = -math.inf
    call.ends[1::3] = 0
    assert_prefill(out, call, -math.inf)


def test_ue8m0_scales_and_a_column_of_scales(device):
    call = random_prefill([(0, 100), (3, 77)], 100, device)
    data, scales = call.keys[0], call.keys[1].log2().round().exp2()
    expected = check(call._replace(keys=(data, scales)))
    for given_scales in (scales.to(torch.float8_e8m0fnu), scales[:, None], stepped(scales.to(torch.float8_e8m0fnu))):
        assert same_bits(anygemm.indexer_logits(*call._replace(keys=(data, given_scales))), expected)


def test_weights_scales_and_bounds_with_any_strides(device):
    q, (data, scales), weights, starts, ends = call = random_prefill(RANGES[:5], KEYS, device)
    check(call._make((q, (data, stepped(scales)), restride(weights, "columns"), stepped(starts), stepped(ends))))
    shared = scales[:1].expand(KEYS), weights[:1].expand_as(weights), starts[2:3].expand_as(starts)
    check(call._make((q, (data, shared[0]), *shared[1:], ends)))


@pytest.mark.parametrize("layout", ["padded rows", "columns"])
def test_queries_and_keys_with_any_strides(device, layout):
    call = random_prefill(RANGES[:2], 70, device)
    q = restride(call.q.flatten(0, 1), layout).unflatten(0, call.q.shape[:2])
    check(call._replace(q=q, keys=(restride(call.keys[0], layout), call.keys[1])))


def test_queries_that_lie_head_by_head(device):
    call = random_prefill(RANGES[:2], 70, device)
    check(call._replace(q=call.q.transpose(0, 1).contiguous().transpose(0, 1)))


@pytest.mark.parametrize(("strides", "offset"), [((KEYS + 3, 1), 1), ((1, 13), 0), ((512, 2), 3)])
def test_out_with_any_strides(device, strides, offset):
    check(random_prefill(RANGES[:5], KEYS, device), strides=strides, offset=offset)


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (2, 256), (2, 257)])
def test_a_new_result_is_fp32_and_filled_with_rows_1024_bytes_apart(device, rows, count):
    call = random_prefill([(0, 20)] * rows, count, device)
    out = anygemm.indexer_logits(*call)
    assert_prefill(out, call, -math.inf)
    assert (out.dtype, out.stride()) == (FP32, (-(-count // 256) * 256, 1))


def test_out_dtype_chooses_the_type_of_a_new_result(device):
    call = random_prefill(RANGES[:2], KEYS, device, 32, 64, INT64)
    out = anygemm.indexer_logits(*call, fill=False, out_dtype=BF16)
    assert_prefill(out, call, None)
    assert (out.dtype, out.stride()) == (BF16, (512, 1))
