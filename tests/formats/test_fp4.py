"""`quantize`, `dequantize` and `shard` in FP4."""

import pytest
import torch

import anygemm
from fp4 import E2M1, FP4, SCALE_FORMS, UE8M0, accepted, fp4_values, random_fp4, stored, unscaled
from layers import block_maxima
from oracle import random_values, same_bits


@pytest.mark.parametrize("shape", [(96,), (5, 2), (3, 20, 162)])
def test_values_go_to_the_nearest_code_under_the_least_scale_that_holds_them(device, shape):
    x = random_values(shape, device)
    data, scales = anygemm.quantize(x, dtype=FP4)
    assert (data.dtype, data.shape, scales.dtype) == (FP4, (*shape[:-1], shape[-1] // 2), UE8M0)
    assert scales.is_contiguous()
    each = scales.float().repeat_interleave(32, -1)[..., : shape[-1]]
    reach = block_maxima(x.float(), 32) / each
    assert ((reach > 3) & (reach <= 6)).all()
    distances = ((x / each)[..., None] - torch.tensor(E2M1, device=device)).abs()
    assert torch.equal((unscaled(data) - x / each).abs(), distances.amin(-1))


def test_ties_go_to_the_even_code(device):
    x = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=device)
    rounded = torch.tensor([6.0, 0, 1, 1, 2, 2, 4, 4], device=device)
    assert torch.equal(
        anygemm.dequantize(anygemm.quantize(torch.cat([x, -x]), dtype=FP4)), torch.cat([rounded, -rounded])
    )


@pytest.mark.parametrize(("block", "scale_dtype"), [((1, 32), UE8M0), ((1, 16), torch.float32), ((32, 128), UE8M0)])
def test_every_back_end_gives_the_same_bits(device, block, scale_dtype):
    x = random_values((160, 70), device, dtype=torch.float32).T
    x[0], x[40, 3], x[69, 150] = 0, torch.inf, 1e-38
    found = anygemm.quantize(x, block, dtype=FP4, scale_dtype=scale_dtype)
    with anygemm.override(backend="reference"):
        expected = anygemm.quantize(x, block, dtype=FP4, scale_dtype=scale_dtype)
    assert all(same_bits(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(found, expected, strict=True))
    values = anygemm.dequantize(found)
    assert values[40, :16].isnan().all()
    assert (values[0] == 0).all()


@pytest.mark.parametrize("form", SCALE_FORMS)
def test_dequantize_reads_every_checkpoint_layout(device, form):
    for shape, dtype in (((2, 18, 162), torch.int8), ((3, 96), FP4)):
        pair = random_fp4(shape, device, spread="wide")
        with anygemm.override(strict=True):
            given = stored(pair, accepted(form, shape[-1]), dtype)
            assert torch.equal(anygemm.dequantize(given), fp4_values(pair).float())


@pytest.mark.parametrize("form", SCALE_FORMS)
@pytest.mark.parametrize(
    ("dim", "ranks", "parts"), [(-1, 4, 1), (-1, 8, 1), (-1, 2, (128, 256)), (-2, 2, 2), (0, 2, 1)]
)
def test_shards_hold_exactly_their_values(form, dim, ranks, parts):
    pair = random_fp4((2, 8, 384), "cpu", spread="wide")
    values = fp4_values(pair).float()
    pieces = values.chunk(parts, dim) if isinstance(parts, int) else values.split(parts, dim)
    for rank in (0, ranks - 1):
        part = anygemm.shard(stored(pair, form, FP4), rank, ranks, dim=dim, parts=parts)
        assert part.data.dtype == FP4
        assert torch.equal(
            anygemm.dequantize(part), torch.cat([piece.chunk(ranks, dim)[rank] for piece in pieces], dim)
        )


def test_refusals():
    with pytest.raises(anygemm.ArgumentError, match="even number of columns"):
        anygemm.quantize(torch.ones(2, 33), dtype=FP4)
    with pytest.raises(anygemm.ArgumentError, match=r"data \(dtype\) to have dtype"):
        anygemm.quantize(torch.ones(2, 32), dtype=torch.int8)
    with pytest.raises(anygemm.ArgumentError, match="even number of FP4 values"):
        anygemm.shard(random_fp4((2, 6), "cpu"), 0, 2, dim=-1)
