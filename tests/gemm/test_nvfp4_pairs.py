"""NVFP4 with quantised tokens, which the portable kernel multiplies on tensor cores with the scales as stored."""

import pytest
import torch

import anygemm
from fp4 import FP4, fp4_values, random_fp4, random_nvfp4
from groups import KINDS, grouped_operands
from oracle import FP8, Guarded, assert_plain_product, exact_values, random_pair
from planning import plan

FP8_BLOCKS = {"fp8": (1, 128), "fp8 rows": (1, 1 << 20), "mxfp8": (1, 32), "fine fp8": (1, 8)}


def operand(form, shape, device, seed):
    if form == "nvfp4":
        return random_nvfp4(shape, device, seed)
    pair = random_fp4(shape, device, seed) if form == "mxfp4" else random_pair(shape, FP8_BLOCKS[form], device, seed)
    return pair, fp4_values(pair) if form == "mxfp4" else exact_values(pair, FP8_BLOCKS[form])


def check_linear(forms, shape, device):
    m, n, k = shape
    (a, left), (b, right) = operand(forms[0], (m, k), device, 1), operand(forms[1], (n, k), device, 2)
    out = Guarded((m, n), torch.bfloat16, device)
    anygemm.linear(a, b, out=out.tensor)
    out.check()
    assert_plain_product(out.tensor, left, right)


@pytest.mark.parametrize(
    "forms", [*((form, "nvfp4") for form in (*FP8_BLOCKS, "nvfp4", "mxfp4")), ("nvfp4", "fp8")], ids=str
)
def test_any_other_operand(device, forms):
    check_linear(forms, (19, 70, 288), device)


@pytest.mark.parametrize("tokens", ["fp8", "nvfp4"])
@pytest.mark.parametrize("k", [16, 80, 192, 1120])
def test_a_k_that_ends_anywhere_in_a_word(device, tokens, k):
    check_linear((tokens, "nvfp4"), (3, 40, k), device)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", ["fp8", "nvfp4"])
@pytest.mark.parametrize("m", [8, 700])
def test_model_shapes(device, tokens, m):
    check_linear((tokens, "nvfp4"), (m, 4096, 7168), device)


@pytest.mark.parametrize("block", [(1, 128), (1, 32)])
def test_one_hot_tokens_pick_every_code_times_every_scale(device, block):
    codes = torch.arange(256, device=device).to(torch.uint8)
    data, scales = (codes[:64] % 8 * 34 + 16).repeat(256, 1), codes[:, None].repeat(1, 8).view(FP8)
    weight = anygemm.prepare((data, scales), anygemm.Format(FP4, FP8, (1, 16), 0.5))
    x = torch.eye(16, 128, device=device).to(FP8), torch.ones(16, 128 // block[1], device=device)
    out, exact = anygemm.linear(x, weight, out_dtype=torch.float32), fp4_values((data, scales), (1, 16)) / 2
    torch.testing.assert_close(out.double(), exact.T[:16], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_experts(device, kind):
    case = grouped_operands(kind, [40, 0, 3], 72, 160, device, alignment=16, spare=5)
    (weight, values), out = random_nvfp4((3, 72, 160), device), Guarded(case.out_shape, torch.bfloat16, device)
    anygemm.grouped_linear(case.x, weight, **case.options, out=out.tensor)
    out.check()
    x = exact_values(case.x, (1, 128))
    for expert, first, end, reach in case.runs:
        rows, results = (x[expert], out.tensor[expert]) if kind == "counts" else (x, out.tensor)
        assert_plain_product(results[first:end], rows[first:end], values[expert])
        assert (results[end:reach] == 0).all()


@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100", "gfx942"])
def test_one_kernel_reads_the_scales_in_place(target):
    x, weight = random_pair((512, 256), (1, 128), "cpu"), random_nvfp4((64, 256), "cpu")[0]
    planned = plan(anygemm.linear, x, weight, target=target)
    assert [step.name for step in planned.steps] == ["portable_gemm"]
    assert not planned.steps[0].constants["MODE"].fine_scales
    assert bool(planned.slow_paths) == (target == "sm90")  # There, float tokens have a faster kernel.
