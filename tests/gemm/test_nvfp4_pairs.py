"""NVFP4 times a quantised operand, which the portable back end multiplies in FP16."""

import pytest
import torch

import anygemm
from anygemm.core import settings
from anygemm.core.dtypes import FP4, FP8
from anygemm.gemm.backends.portable.tiling import PortableConfig
from fp4 import fp4_values, random_fp4, random_nvfp4, stored
from oracle import Guarded, assert_exact_product, exact_values, random_pair


@pytest.fixture
def device(device):
    if settings.current().backend == "hopper":
        pytest.skip("the Hopper kernel takes NVFP4 only with float tokens")
    return device


def random_operand(kind, shape, device, seed):
    """The pair, and its values."""
    if kind == "nvfp4":
        return random_nvfp4(shape, device, seed)
    if kind == "mxfp4":
        pair = random_fp4(shape, device, seed)
        return stored(pair, "words"), fp4_values(pair)
    pair = random_pair(shape, (1, kind), device, seed)
    return pair, exact_values(pair, (1, kind))


@pytest.mark.parametrize(
    ("tokens", "weight", "k"),
    [
        (128, "nvfp4", 208),
        (32, "nvfp4", 160),
        (8, "nvfp4", 48),
        ("mxfp4", "nvfp4", 256),
        ("nvfp4", "nvfp4", 144),
        ("nvfp4", 128, 192),
    ],
)
def test_each_pairing(device, tokens, weight, k):
    (x, a), (w, b) = random_operand(tokens, (19, k), device, 1), random_operand(weight, (70, k), device, 2)
    out = Guarded((19, 70), torch.float32, device)
    anygemm.linear(x, w, out=out.tensor)
    out.check()
    assert_exact_product(out.tensor, a, b)


def test_split_k_finds_the_global_scales(device):
    (x, a), (w, b) = random_operand(128, (3, 320), device, 1), random_operand("nvfp4", (20, 320), device, 2)
    with settings.scoped(tiling=PortableConfig(64, 16, swap_ab=True, splits=3)):
        assert_exact_product(anygemm.linear(x, w, out_dtype=torch.float32), a, b)


def test_every_scale(device):
    scales = torch.arange(256, device=device).to(torch.uint8)[:, None].repeat(1, 2).view(FP8)
    data = (torch.arange(16, device=device) % 8 * 0x22 + 0x10).to(torch.uint8).repeat(256, 1)
    weight = anygemm.prepare((data, scales), anygemm.Format(FP4, FP8, (1, 16), 0.25))
    x = torch.eye(32, device=device).to(FP8), torch.ones(32, 1, device=device)
    y = anygemm.linear(x, weight, out_dtype=torch.float32)
    torch.testing.assert_close(y.double(), fp4_values((data, scales), (1, 16)).T / 4, rtol=0, atol=0, equal_nan=True)


def test_experts(device):
    (x, a), (w, b) = random_operand(128, (3, 20, 192), device, 1), random_operand("nvfp4", (3, 40, 192), device, 2)
    counts = [20, 0, 5]
    y = anygemm.grouped_linear(x, w, counts=torch.tensor(counts, device=device).int(), out_dtype=torch.float32)
    for expert, count in enumerate(counts):
        assert_exact_product(y[expert, :count], a[expert, :count], b[expert])
