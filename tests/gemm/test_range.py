"""Tokens near the manual's limit times tiny weights, and the reverse."""

import pytest
import torch

import anygemm
from anygemm.formats.records import WHOLE_AXIS
from fp4 import FP4, UE8M0
from oracle import FP8

N, K = 40, 1024
FP8_BLOCKS = [(128, 128), (1, 128), (1, 32), (1, WHOLE_AXIS), (WHOLE_AXIS, WHOLE_AXIS)]
HUGE, TINY = 2.0**96, 2.0**-96
pytestmark = [
    pytest.mark.parametrize("kind", [*FP8_BLOCKS, "mxfp8", "mxfp4", "nvfp4"], ids=str),
    pytest.mark.parametrize("tokens", [2, 136]),
]


def constant_pair(rows, block, value, device):
    """Each element is 7/8 of `value`. Its code is the largest, so that sums of codes are too."""
    scales = torch.full((-(-rows // block[0]), -(-K // block[1])), value / 512, device=device)
    return torch.full((rows, K), 448.0, device=device).to(FP8), scales


def constant_weight(kind, value, device):
    """A weight, and the share of `value`, a power of two, that each of its elements has."""
    sixes = torch.full((N, K // 2), 0x77, dtype=torch.uint8, device=device)
    if kind == "mxfp4":
        return (sixes, torch.full((N, K // 32), value / 8, device=device).to(UE8M0)), 0.75
    if kind == "nvfp4":
        scales = torch.full((N, K // 16), 256.0, device=device).to(FP8)
        return anygemm.prepare((sixes, scales), anygemm.Format(FP4, FP8, (1, 16), value / 2048)), 0.75
    if kind == "mxfp8":
        data, scales = constant_pair(N, (1, 32), value, device)
        return anygemm.prepare((data, scales.to(UE8M0))), 0.875
    return constant_pair(N, kind, value, device), 0.875


def check_float_tokens(device, kind, tokens, size):
    weight, share = constant_weight(kind, 1 / size, device)
    out = anygemm.linear(torch.full((tokens, K), 0.875 * size, dtype=torch.bfloat16, device=device), weight)
    assert torch.equal(out, torch.full_like(out, K * 0.875 * share))


def test_quantised_tokens(device, kind, tokens):
    for size in (HUGE, TINY):
        weight, share = constant_weight(kind, 1 / size, device)
        out = anygemm.linear(constant_pair(tokens, (1, 128), size, device), weight, out_dtype=torch.float32)
        assert torch.equal(out, torch.full_like(out, K * 0.875 * share))


def test_tokens_that_the_call_quantises(device, kind, tokens):
    """Tiny ones would be rounded to zero."""
    check_float_tokens(device, kind, tokens, HUGE)


def test_weight_only_on_ampere(ampere, kind, tokens):
    for size in (HUGE, TINY):
        check_float_tokens(ampere, kind, tokens, size)


@pytest.mark.gpu
@pytest.mark.usefixtures("card")
def test_weight_only_on_hopper(kind, tokens):
    with anygemm.override(weight_only=True):
        for size in (HUGE, TINY):
            check_float_tokens("cuda", kind, tokens, size)
