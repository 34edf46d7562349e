import itertools

import pytest
import torch

import anygemm
from anygemm.formats.backends import BACKENDS
from oracle import FP8, exact_values, pack_scales, random_pair, restride, same_bits

UE8M0 = torch.float8_e8m0fnu


def sample(shape, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(shape, generator=generator) * torch.exp2(torch.randn(shape, generator=generator) * 2)).to(
        device, dtype
    )


def by_hand(x, block, power_of_two=False):
    """A matrix quantised one block at a time on the CPU."""
    x = x.float().cpu()
    data = torch.empty_like(x)
    scales = torch.empty([-(-length // size) for length, size in zip(x.shape, block, strict=True)])
    for i, j in itertools.product(*map(range, scales.shape)):
        where = slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1])
        scale = x[where].abs().max().clamp(min=1e-30) / 448
        scales[i, j] = scale.double().log2().ceil().exp2() if power_of_two else scale
        data[where] = x[where] * (1 / scales[i, j])
    return data.to(FP8), scales


def assert_pair(actual, expected):
    assert same_bits(actual.scales.float().cpu(), expected[1])
    assert same_bits(actual.data.cpu(), expected[0])


@pytest.mark.parametrize("block", [(1, 128), (128, 128), (1, 32), (64, 64), (32, 32), (128, 1), (2, 16)])
@pytest.mark.parametrize("shape", [(1, 1), (3, 256), (131, 200)])
def test_every_block_gets_its_own_scale(device, block, shape):
    x = sample(shape, device, torch.bfloat16)
    assert_pair(anygemm.quantize(x, block), by_hand(x, block))


@pytest.mark.parametrize("block", [(1, 128), (1, 32)])
def test_the_wide_tiles_of_a_large_matrix(device, block, monkeypatch):
    monkeypatch.setattr(BACKENDS["portable"], "_WIDE_TILE_ROWS", 0)
    x = sample((19, 512), device, torch.bfloat16)
    assert_pair(anygemm.quantize(x, block), by_hand(x, block))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("layout", ["rows", "columns", "odd rows", "shifted", "stepped"])
def test_any_input_dtype_and_strides(device, dtype, layout):
    x = sample((37, 144), device, dtype)
    assert_pair(anygemm.quantize(restride(x, layout)), by_hand(x, (1, 128)))


@pytest.mark.parametrize("options", [{"power_of_two": True}, {"scale_dtype": UE8M0}])
@pytest.mark.parametrize("block", [(1, 32), (128, 128)])
def test_power_of_two_scales_round_up(device, options, block):
    x = sample((130, 160), device)
    x[0, :32] = 56.0  # Its scale is a power of two already.
    quantized = anygemm.quantize(x, block, **options)
    assert quantized.scales.dtype == options.get("scale_dtype", torch.float32)
    assert_pair(quantized, by_hand(x, block, power_of_two=True))


def test_values_round_to_the_nearest_code_with_ties_to_even(device):
    values = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    middles = (values[1:] + values[:-1]) / 2
    near = [values[:-1], middles, middles.nextafter(values[1:]), middles.nextafter(values[:-1])]
    x = torch.nn.functional.pad(torch.stack(near + [-row for row in near]), (0, 2), value=448.0)
    data, scales = anygemm.quantize(x.to(device))
    assert (scales == 1).all()
    assert same_bits(data.cpu(), x.to(FP8))


@pytest.mark.parametrize("scale_dtype", [torch.float32, UE8M0])
def test_zeros_tiny_values_and_nan(device, scale_dtype):
    x = torch.ones(4, 128, device=device)
    x[0], x[1], x[2, 5], x[3, 7] = 0, 2.0**-70, torch.nan, torch.inf
    restored = anygemm.dequantize(anygemm.quantize(x, scale_dtype=scale_dtype))
    torch.testing.assert_close(restored[:2], x[:2], rtol=1e-6, atol=0)
    assert not restored[2:].isfinite().any()


def test_row_scales_are_column_major_and_aligned_over_all_leading_axes(device):
    x = sample((2, 5, 256), device).transpose(0, 1)
    data, scales = anygemm.quantize(x)
    assert data.is_contiguous()
    assert (scales.shape, scales.stride()) == ((5, 2, 2), (2, 1, 12))
    assert_pair(anygemm.Quantized(data.view(10, 256), scales.view(10, 2)), by_hand(x.reshape(10, 256), (1, 128)))


def test_each_matrix_of_a_batch_has_its_own_blocks(device):
    x = sample((3, 70, 96), device)
    quantized = anygemm.quantize(x, [64, 64])
    for index in range(3):
        assert_pair(anygemm.Quantized(*(part[index] for part in quantized)), by_hand(x[index], (64, 64)))


@pytest.mark.parametrize("block", [(1, 128), (128, 128)])
@pytest.mark.parametrize("shape", [(0,), (200,), (0, 128), (3, 0), (2, 0, 5)])
def test_vectors_and_empty_tensors_round_trip(device, shape, block):
    x = sample(shape, device)
    torch.testing.assert_close(anygemm.dequantize(anygemm.quantize(x, block)), x, rtol=1 / 15, atol=0.01)


@pytest.mark.parametrize("block", [(1, 1, 128), (1, 128, 128), (2, 4, 32), (1, 1, 1), (999, 999, 999)])
def test_dequantize_multiplies_by_each_blocks_scale(device, block):
    pair = random_pair((3, 133, 270), block, device)
    assert same_bits(anygemm.dequantize(pair), exact_values(pair, block).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_dequantize_decodes_every_code(device, dtype):
    data = torch.arange(256, dtype=torch.uint8, device=device).view(FP8)
    restored = anygemm.dequantize((data, torch.tensor(2.0, device=device)), dtype)
    torch.testing.assert_close(restored, data.to(dtype) * 2, rtol=0, atol=0, equal_nan=True)


def test_dequantize_decodes_every_exponent(device):
    ones = torch.ones(1, 256, device=device).to(FP8)
    scales = torch.arange(256, dtype=torch.uint8, device=device).view(UE8M0)[None]
    expected = torch.exp2(torch.arange(-127, 129, dtype=torch.float64))
    expected[255] = torch.nan
    restored = anygemm.dequantize((ones, scales))[0].cpu()
    torch.testing.assert_close(restored, expected.float(), rtol=0, atol=0, equal_nan=True)


def test_dequantize_reads_packed_scales(device):
    data, scales = random_pair((5, 600), (1, 32), device, power_of_two=True)
    assert same_bits(anygemm.dequantize((data, pack_scales(scales))), anygemm.dequantize((data, scales)))


@pytest.mark.gpu
def test_tensors_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    x = torch.zeros(524416, 4096, device="cuda", dtype=torch.bfloat16)
    x[-2:] = sample((2, 4096), "cuda")
    quantized, expected = anygemm.quantize(x), by_hand(x[-2:], (1, 128))
    assert_pair(anygemm.Quantized(*(part[-2:] for part in quantized)), expected)
    assert same_bits(anygemm.dequantize(quantized, x.dtype)[-2:].cpu(), anygemm.dequantize(expected, x.dtype))
    del x, quantized
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"block": (1, 96)}, r"block to be \(rows, columns\).* got \(1, 96\)"),
        ({"block": (1, torch.tensor(128))}, "block to be"),
        ({"block": 128}, "block to be .* got 128"),
        ({"block": (256, 256)}, "up to 128"),
        ({"scale_dtype": torch.float16}, "scale_dtype.* got torch.float16"),
        ({"power_of_two": "yes"}, "power_of_two to be True or False"),
        ({"x": torch.ones(2, 2, dtype=torch.int8)}, "x to have dtype .* got torch.int8"),
        ({"x": [1.0]}, "x to be a tensor, got list"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(anygemm.ArgumentError, match=f"^quantize: .*{message}"):
        anygemm.quantize(**{"x": torch.ones(2, 2), **arguments})
