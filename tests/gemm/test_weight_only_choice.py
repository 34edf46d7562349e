"""On Hopper, `wgmma` gets only the weight-only products whose results its 8-byte stores can write."""

import pytest
import torch

import anygemm
from anygemm.models.sample_calls import bf16, empty, integers, nvfp4, routing
from anygemm.runtime.kernels import KernelCall
from planning import plan


def gemms(function, *args, **options):
    kernels = (step.name for step in plan(function, *args, **options).steps if isinstance(step, KernelCall))
    return [name.partition("_")[0] for name in kernels if name.endswith("gemm")]


@pytest.mark.parametrize(
    ("out", "options", "kernel"),
    [
        (bf16(512, 1024), {}, "hopper"),
        (empty(512, 1032, dtype=torch.float16)[:, :1028], {}, "hopper"),
        (bf16(32, 8192), {}, "ampere"),
        (bf16(512, 96), {}, "ampere"),
        (empty(512, 1024), {}, "ampere"),
        (bf16(512, 1032)[:, :1026], {}, "ampere"),
        (bf16(512, 1026)[:, :1024], {}, "ampere"),
        (bf16(512, 1032)[:, 2:1026], {}, "ampere"),
        (bf16(1024, 512).T, {}, "ampere"),
        (bf16(512, 1024), {"accumulate": True}, "ampere"),
        (bf16(512, 1024), {"changes": {"deterministic": True}}, "ampere"),
    ],
)
def test_linear(out, options, kernel):
    m, n = out.shape
    assert gemms(anygemm.linear, bf16(m, 256), nvfp4(n, 256), out=out, **options) == [kernel]


@pytest.mark.parametrize(
    ("tokens", "scales", "kernel"),
    [(512, integers(1024, 8), "hopper"), (512, empty(1024, 32), "ampere"), (8, integers(1024, 8), "ampere")],
)
def test_mxfp8_needs_its_exponents_in_words(tokens, scales, kernel):
    weight = empty(1024, 1024, dtype=torch.float8_e4m3fn), scales
    assert gemms(anygemm.linear, bf16(tokens, 1024), weight, changes={"weight_only": True}) == [kernel]


@pytest.mark.parametrize(
    ("tokens", "intermediate", "kernels"),
    [(192, 768, ["ampere", "ampere"]), (193, 768, ["hopper", "hopper"]), (4096, 766, ["ampere", "hopper"])],
)
def test_each_product_of_moe(tokens, intermediate, kernels):
    w13, w2 = nvfp4(128, 2 * intermediate, 2048), nvfp4(128, 2048, intermediate)
    assert gemms(anygemm.moe, bf16(tokens, 2048), w13, w2, *routing(tokens, 8)) == kernels
