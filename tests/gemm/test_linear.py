import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import anygemm
from oracle import FP8, Guarded, assert_product, pack_scales, random_pair, restride, same_bits

TOKENS, WEIGHTS = (1, 128), (128, 128)
LAYOUTS = ["rows", "columns", "padded rows", "padded columns", "odd rows", "shifted", "stepped"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def operands(m, n, k, device, a_block=TOKENS, b_block=WEIGHTS, **options):
    return random_pair((m, k), a_block, device, 1, **options), random_pair((n, k), b_block, device, 2, **options)


def multiply(a, b, device, dtype=torch.bfloat16, **options):
    out = Guarded((len(a[0]), len(b[0])), dtype, device)
    assert anygemm.linear(a, b, out=out.tensor, **options) is out.tensor
    out.check()
    return out.tensor


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (1, 128, 64),  # Tensor-parallel shards that end inside a scale block.
        (1, 128, 192),
        (1, 128, 576),
        (3, 7, 16),
        (16, 200, 400),
        (17, 64, 1152),  # An odd number of K blocks.
        (33, 130, 129),
        (64, 576, 256),
        (129, 264, 384),
        (257, 129, 100),
    ],
)
def test_any_shape(device, shape):
    a, b = operands(*shape, device)
    assert_product(multiply(a, b, device), a, b, TOKENS, WEIGHTS)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 8, 32, 63, 128, 500, 4097])
@pytest.mark.parametrize("weight", [(2112, 7168), (576, 7168), (7168, 1152), (32768, 512), (2624, 6144)])
def test_model_shapes(device, m, weight):
    a, b = operands(m, *weight, device)
    assert_product(multiply(a, b, device), a, b, TOKENS, WEIGHTS)


@pytest.mark.parametrize("m", [5, 140])
@pytest.mark.parametrize(
    "blocks",
    [
        ((1, 128), (1, 128)),
        ((128, 128), (128, 128)),
        ((1, 64), (64, 64)),
        ((1, 32), (32, 32)),
        ((1, 32), (1, 32)),
        ((1, 32), (128, 128)),
        ((4, 128), (8, 64)),
        ((1, 16), (16, 16)),
        ((1, 1), (128, 8)),
        ((1, 1024), (1, 1024)),  # One scale a row.
        ((1024, 1024), (1024, 1024)),  # One scale a tensor.
    ],
)
def test_scale_blocks(device, m, blocks):
    a, b = operands(m, 168, 336, device, *blocks)
    assert_product(multiply(a, b, device), a, b, *blocks)


@pytest.mark.parametrize("m", [6, 133])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_of_data_and_scales(device, m, layout):
    a, b = operands(m, 144, 272, device)
    moved = [[restride(part, layout) for part in pair] for pair in (a, b)]
    assert_product(multiply(*moved, device), a, b, TOKENS, WEIGHTS)


def test_expanded_rows(device):
    (data, scales), b = operands(1, 40, 256, device)
    a = data.expand(70, -1), scales.expand(70, -1)
    assert_product(multiply(a, b, device), a, b, TOKENS, WEIGHTS)


@pytest.mark.parametrize("m", [6, 133])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("strides", "offset"), [((160, 1), 0), ((139, 1), 0), ((136, 1), 1), ((1, 140), 0)])
def test_any_strides_of_the_output(device, m, dtype, strides, offset):
    a, b = operands(m, 136, 128, device)
    out = Guarded((m, 136), dtype, device, strides, offset)
    anygemm.linear(a, b, out=out.tensor)
    out.check()
    assert_product(out.tensor, a, b, TOKENS, WEIGHTS)


def test_a_ragged_row_leaves_its_aligned_padding_alone(device):
    a, b = operands(130, 133, 128, device)
    out = Guarded((130, 133), torch.bfloat16, device, (144, 1))
    anygemm.linear(a, b, out=out.tensor)
    out.check()
    assert_product(out.tensor, a, b, TOKENS, WEIGHTS)


@pytest.mark.parametrize("shape", [(7, 72, 2048), (150, 200, 256)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("biased", "accumulate"), [(True, False), (False, True), (True, True)])
def test_bias_and_accumulation(device, shape, dtype, biased, accumulate):
    a, b = operands(*shape, device)
    generator = torch.Generator(device).manual_seed(3)
    before = (torch.randn(shape[:2], generator=generator, device=device) * 20).to(dtype)
    bias = (torch.randn(shape[1], generator=generator, device=device) * 20).to(dtype)
    out = Guarded(shape[:2], dtype, device)
    if accumulate:
        out.tensor.copy_(before)
    anygemm.linear(a, b, bias if biased else None, out=out.tensor, accumulate=accumulate)
    out.check()
    assert_product(out.tensor, a, b, TOKENS, WEIGHTS, before.double() * accumulate + bias.double() * biased)


@pytest.mark.parametrize("depth", [32, 128])
@pytest.mark.parametrize("formats", [("packed", "fp32"), ("fp32", "packed"), ("packed", "bytes"), ("bytes", "packed")])
def test_ue8m0_scales_mix_with_any_others(device, depth, formats):
    convert = {"fp32": lambda s: s, "packed": pack_scales, "bytes": lambda s: s.to(torch.float8_e8m0fnu)}
    a, b = operands(35, 48, 704, device, (1, depth), (1, depth), power_of_two=True)
    given = [(data, convert[name](scales)) for (data, scales), name in zip((a, b), formats, strict=True)]
    assert same_bits(multiply(*given, device), multiply(a, b, device))
    assert_product(multiply(*given, device), a, b, (1, depth), (1, depth))


@pytest.mark.parametrize(
    ("a_scale", "b_scale", "expected"),
    [(1.5, 1.5, 288.0), (1.0, 0.3, 38.4), (0.0, 0.0, 0.0), (2.0**-120, 2.0**120, 128.0)],
)
def test_scales_apply_exactly_as_given(device, a_scale, b_scale, expected):
    ones = torch.ones(128, 128, device=device).to(FP8)
    a, b = (ones, torch.full((128, 1), a_scale, device=device)), (ones, torch.full((1, 1), b_scale, device=device))
    assert (multiply(a, b, device, torch.float32) == torch.tensor(expected, device=device)).all()


@pytest.mark.parametrize("m", [8, 300])
def test_one_hot_rows_pick_every_code_exactly(device, m):
    codes = torch.arange(256, device=device, dtype=torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    weight = codes[(torch.arange(256)[:, None] + torch.arange(384)) % 256].view(FP8)
    picked = torch.arange(m, device=device) * 37 % 384
    x = torch.nn.functional.one_hot(picked, 384).float().to(FP8)
    (_, x_scales), (_, weight_scales) = operands(m, 256, 384, device, power_of_two=True)
    out = multiply((x, x_scales), (weight, weight_scales), device, torch.float32)
    scales = x_scales.gather(1, picked[:, None] // 128) * weight_scales.repeat_interleave(128, 0)[:, picked // 128].T
    assert torch.equal(out, weight.float()[:, picked].T * scales)


def test_sums_beyond_the_range_of_fp16(device):
    a = torch.full((2, 512), 448.0, device=device).to(FP8), torch.ones(2, 4, device=device)
    assert (multiply(a, a, device, torch.float32) == 448.0 * 448 * 512).all()


@pytest.mark.parametrize(("m", "n"), [(5, 40), pytest.param(2048, 4096, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_fp4", [False, True])
def test_a_nan_code_in_the_data_spoils_its_row_or_column_and_the_largest_code_does_not(device, m, n, is_fp4):
    a, b = operands(m, n, 256, device)
    expected = torch.zeros(m, n, dtype=torch.bool, device=device)
    a[0].view(torch.uint8)[4, :8:2], a[0].view(torch.uint8)[4, 1:8:2] = 0x7E, 0xFE
    for place in range(4):
        a[0].view(torch.uint8)[place, 128 + place] = b[0].view(torch.uint8)[place, place] = 0x7F + 0x80 * (place % 2)
    expected[:, :4] = not is_fp4
    expected[:4] = True
    weight = anygemm.quantize(torch.randn(n, 256, device=device), dtype=torch.float4_e2m1fn_x2) if is_fp4 else b
    y = anygemm.linear(a, weight)
    assert torch.equal(y.isnan(), expected)
    assert y[~expected].isfinite().all()


def test_a_nan_row_stays_in_its_row(device):
    a, b = operands(70, 64, 256, device)
    clean = multiply(a, b, device)
    a[1][69] = torch.nan
    a[0].view(torch.uint8)[69] = 0x7F
    out = multiply(a, b, device)
    assert same_bits(out[:69], clean[:69])
    assert out[69].isnan().all()


@pytest.mark.parametrize("shape", [(0, 16, 128), (5, 0, 128), (0, 0, 0), (5, 16, 0)])
def test_empty_axes(device, shape):
    a, b = operands(*shape, device)
    bias = torch.arange(shape[1], device=device, dtype=torch.float32)
    assert torch.equal(multiply(a, b, device), torch.zeros(shape[:2], device=device, dtype=torch.bfloat16))
    out = torch.ones(shape[:2], device=device)
    anygemm.linear(a, b, bias, out=out, accumulate=True)
    assert torch.equal(out, (bias + 1).expand(shape[:2]))
    assert anygemm.linear(torch.empty(shape[::2], device=device), b).shape == shape[:2]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (2, 1, 3)])
def test_a_float_input_is_quantised_on_the_way(device, dtype, leading):
    b = random_pair((40, 192), (64, 64), device)
    x = torch.randn(*leading, 192, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    y = anygemm.linear(x, b)
    assert (y.shape, y.dtype) == ((*leading, 40), dtype)
    assert_product(y.view(-1, 40), anygemm.quantize(x.view(-1, 192), (1, 64)), b, (1, 64), (64, 64))
    assert same_bits(y, anygemm.linear(anygemm.quantize(x, (1, 64)), b, out_dtype=dtype))


@pytest.mark.parametrize("block", [(1, 1, 128), (1, 4, 128), (2, 128, 64), (128, 128, 128)])
def test_leading_axes_that_do_not_merge(device, block):
    data, scales = random_pair((5, 3, 256), block, device)
    a, block = (data.transpose(0, 1), scales.transpose(0, 1)), (block[1], block[0], block[2])
    b = random_pair((24, 256), WEIGHTS, device)
    out = Guarded((3, 5, 24), torch.float32, device, (24, 80, 1))
    anygemm.linear(a, b, out=out.tensor.fill_(2), accumulate=True)
    out.check()
    assert_product(out.tensor, a, b, block, WEIGHTS, torch.tensor(2))


def test_a_pair_gives_bf16_and_inputs_stay_unchanged(device):
    a, b = operands(9, 32, 128, device)
    copies = [tensor.clone() for tensor in (*a, *b)]
    y = anygemm.linear(a, b, torch.nn.Parameter(torch.zeros(32, device=device)))
    assert y.dtype == torch.bfloat16
    assert all(map(same_bits, (*a, *b), copies))


def test_autograd_learns_that_out_was_overwritten(device):
    a, b = operands(4, 16, 128, device)
    out = torch.ones(4, 16, device=device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    anygemm.linear(a, b, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_output_made_in_inference_mode(device):
    a, b = operands(4, 16, 128, device)
    with torch.inference_mode():
        out = torch.empty(4, 16, device=device)
    assert_product(anygemm.linear(a, b, out=out), a, b, TOKENS, WEIGHTS)


@pytest.mark.parametrize("num_sms", [1, 3, 17])
@pytest.mark.parametrize("shape", [(4, 520, 1024), (270, 300, 256)])
def test_any_sm_budget(device, num_sms, shape):
    a, b = operands(*shape, device)
    with anygemm.override(num_sms=num_sms):
        assert_product(multiply(a, b, device), a, b, TOKENS, WEIGHTS)


def test_deterministic_rows_do_not_depend_on_the_batch(device):
    n = k = 2048 if device.type == "cuda" else 256
    batches = (1, 17, 40, 257, 3000) if device.type == "cuda" else (1, 17, 257)
    (data, scales), b = operands(batches[-1], n, k, device)
    if device.type == "cpu":  # The interpreter's BLAS orders a block's sum by the row's place. Integers sum exactly.
        data, b = data.float().round().to(data.dtype), (b[0].float().round().to(data.dtype), b[1])
    with anygemm.override(deterministic=True):
        whole = multiply((data, scales), b, device, torch.float32)
        for m in batches[:-1]:
            assert same_bits(multiply((data[-m:], scales[-m:]), b, device, torch.float32), whole[-m:])


@hypothesis.given(
    shape=st.tuples(st.integers(1, 200), st.integers(1, 300), st.integers(1, 40).map(lambda x: x * 16 - x % 3 // 2)),
    depth=st.sampled_from([32, 64, 128]),
    weight_rows=st.sampled_from([1, 32, 128]),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
)
def test_random_problems(device, shape, depth, weight_rows, layouts):
    a, b = operands(*shape, device, (1, depth), (weight_rows, depth))
    moved = (restride(a[0], layouts[0]), restride(a[1], layouts[1])), (b[0], restride(b[1], layouts[2]))
    assert_product(multiply(*moved, device), a, b, (1, depth), (weight_rows, depth))
