"""`quantize` with a scale for each row or matrix, and to NVFP4."""

import math

import pytest
import torch

import anygemm
from fp4 import FP4
from oracle import FP8, same_bits

NVFP4 = {"dtype": FP4, "scale_dtype": FP8}
OPTIONS = [{"block": (1, None)}, {"block": (None, None)}, NVFP4]


def weights(*shape, device="cpu"):
    """No two rows or matrices are alike in size."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return (values * torch.linspace(1, 9, math.prod(shape[:-1])).view(*shape[:-1], 1)).to(device)


@pytest.mark.parametrize("shape", [(300,), (5, 7), (2, 3, 130, 200)], ids=str)
@pytest.mark.parametrize("block", [(1, None), (None, None)], ids=str)
def test_fp8_scales_cover_whole_axes(device, block, shape):
    x = weights(*shape, device=device)
    data, scales = anygemm.quantize(x, block)
    largest = x.abs().amax((-1,) if block[0] or x.ndim == 1 else (-2, -1), keepdim=True).cpu()
    assert same_bits(scales.cpu(), largest / 448)
    assert same_bits(data.cpu(), (x.cpu() * (1 / (largest / 448))).to(FP8))


@pytest.mark.parametrize("shape", [(64,), (5, 6), (2, 3, 9, 200)], ids=str)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_nvfp4_is_the_nearest_value_under_its_scales(device, shape, power_of_two):
    x = weights(*shape, device=device)
    pair, rows = anygemm.quantize(x, **NVFP4, power_of_two=power_of_two), torch.atleast_2d(x.cpu())
    outer = rows.abs().amax((-2, -1), keepdim=True) / (6 * 448)
    outer = outer.log2().ceil().exp2() if power_of_two else outer
    maxima = torch.stack([block.abs().amax(-1) for block in rows.split(16, -1)], -1)
    steps = ((maxima / 6 / outer).to(FP8).float() * outer).repeat_interleave(16, -1)[..., : shape[-1], None]
    options = steps * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nearest = options.gather(-1, (options - rows.abs()[..., None]).abs().argmin(-1, keepdim=True))[..., 0]
    assert torch.equal(anygemm.dequantize(pair).cpu(), (nearest * rows.sign()).view(shape))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_only_its_nvfp4_block(bad):
    x = weights(4, 64)
    x[0, 16:32], x[1] = 0, 0
    expected, x[0, 20] = anygemm.dequantize(anygemm.quantize(x, **NVFP4)), bad
    assert not expected[1].any()
    expected[0, 16:32] = math.nan
    torch.testing.assert_close(
        anygemm.dequantize(anygemm.quantize(x, **NVFP4)), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_strides_chunks_zeros_and_compiling_change_nothing(options):
    def values(x):
        return anygemm.dequantize(anygemm.quantize(x, **options))

    x = weights(2, 1100, 2048).bfloat16()
    whole = values(x.mT.contiguous().mT)
    assert same_bits(whole[1], values(x[1]))
    assert same_bits(torch.compile(values, fullgraph=True, backend="aot_eager")(x[:, :9]), values(x[:, :9]))
    assert not values(torch.zeros(3, 32)).any()
    assert [values(torch.zeros(shape)).shape for shape in ((0, 32), (3, 0))] == [(0, 32), (3, 0)]
    assert not anygemm.explain(anygemm.quantize, x, **options).warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": (None, 1)}, r"as \(1, None\) or \(None, None\)"),
        ({"block": (1, None), "dtype": FP4}, "only for FP8"),
        ({"scale_dtype": FP8}, r"scale_dtype\) to have dtype"),
        (NVFP4 | {"block": (1, 32)}, r"\(1, 16\) for NVFP4"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        anygemm.quantize(weights(4, 64), **options)
