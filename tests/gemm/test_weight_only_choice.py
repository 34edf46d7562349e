"""On Hopper, `wgmma` gets only the NVFP4 products whose results its 8-byte stores can write."""

import pytest
import torch

import anygemm
from anygemm.models.sample_calls import bf16, empty, nvfp4, routing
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
    ("tokens", "intermediate", "kernels"),
    [(192, 768, ["ampere", "ampere"]), (193, 768, ["hopper", "hopper"]), (4096, 766, ["ampere", "hopper"])],
)
def test_each_product_of_moe(tokens, intermediate, kernels):
    w13, w2 = nvfp4(128, 2 * intermediate, 2048), nvfp4(128, 2048, intermediate)
    assert gemms(anygemm.moe, bf16(tokens, 2048), w13, w2, *routing(tokens, 8)) == kernels
