"""`linear` on a few float tokens, which Hopper quantises inside the GEMM."""

import math

import pytest
import torch

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.gemm.backends.hopper.streaming import StreamingSpec
from anygemm.runtime import compiler
from oracle import FP8, Guarded, assert_product, random_pair, random_values, restride, same_bits
from planning import empty, pair, plan

TOKENS, WEIGHTS = (1, 128), (128, 128)
STREAMED, SEPARATE = ["hopper_streaming_gemm"], ["quantize_blocks", "hopper_dense_gemm"]
TILES = [(4, 16), (8, 16), (8, 32)]


def planned(m, n, k, block=WEIGHTS, dtype=torch.bfloat16, **changes):
    return plan(anygemm.linear, empty(m, k, dtype=dtype), pair(n, k, block), changes=changes).steps


def names(steps):
    return [step.name for step in steps]


def test_up_to_eight_tokens_take_one_launch():
    for n, k in (5120, 2048), (2048, 4096), (2112, 7168), (7168, 256), (32768, 512), (17, 16):
        assert [names(planned(m, n, k)) for m in (1, 4, 5, 8, 9)] == [STREAMED] * 4 + [SEPARATE]


def test_what_it_cannot_run_or_would_lose_is_quantised_first():
    assert names(planned(1, 256, 16384)) == SEPARATE  # 16 SMs would read all of it.
    assert names(planned(1, 4096, 2048, (64, 64))) == SEPARATE
    assert names(planned(1, 4096, 2048, dtype=torch.float32)) == SEPARATE
    assert names(planned(1, 4096, 2048, deterministic=True)) == SEPARATE


def test_an_sm_budget_caps_the_grid_of_the_same_kernel():
    (whole,), (capped,) = planned(2, 4096, 2048), planned(2, 4096, 2048, num_sms=5)
    assert (whole.grid, capped.grid) == (256, 5)
    assert compiler.variant(whole, TARGETS["sm90"]) == compiler.variant(capped, TARGETS["sm90"])


@pytest.mark.gpu
@pytest.mark.parametrize("warps", [2, 4, 8, 16])
@pytest.mark.parametrize(("tokens", "rows"), TILES)
@pytest.mark.parametrize("block", [WEIGHTS, (1, 128)])
def test_every_tile_on_ragged_shapes(card, tokens, rows, warps, block):
    shapes = [(1, 1, 16), (2, 17, 80), (3, 130, 144), (4, 333, 2448), (5, 64, 400), (8, 257, 9232)]
    for (m, n, k), sms in zip(shapes, (0, 0, 1, 3, 0, 2), strict=True):
        x = restride(random_values((min(m, tokens), k), "cuda", seed=k), "padded rows")
        data, scales = random_pair((n, k), block, "cuda", seed=n)
        weight, out = (
            (restride(data, "padded rows"), restride(scales, "stepped")),
            Guarded((len(x), n), x.dtype, "cuda"),
        )
        with settings.scoped(tiling=StreamingSpec(tokens, rows, warps, block[0] >= rows), num_sms=sms):
            assert "streaming" in anygemm.explain(anygemm.linear, x, weight).steps[0]
            anygemm.linear(x, weight, out=out.tensor)
        assert_product(out.tensor, anygemm.quantize(x), weight, TOKENS, block)
        out.check()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 4, 7])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_its_codes_and_scales_are_those_of_quantize(card, m, dtype):
    x = (random_values((m, 1024), "cuda", dtype=torch.float32) * torch.logspace(-7, 4, 1024, device="cuda")).to(dtype)
    x[0, 256:384] = 0
    identity = torch.eye(1024, device="cuda").to(FP8), torch.ones(8, 8, device="cuda")
    assert "streaming" in anygemm.explain(anygemm.linear, x, identity).steps[0]
    assert torch.equal(anygemm.linear(x, identity, out_dtype=torch.float32), anygemm.dequantize(anygemm.quantize(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 6])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_token_that_is_not_finite_spoils_only_itself(card, m, poison):
    x, weight = random_values((m, 1024), "cuda"), random_pair((300, 1024), WEIGHTS, "cuda")
    clean = anygemm.linear(x, weight)
    x[1, 200] = poison
    spoiled, others = anygemm.linear(x, weight), [0, *range(2, m)]
    assert spoiled[1].isnan().all()
    assert same_bits(spoiled[others], clean[others])


@pytest.mark.gpu
@pytest.mark.parametrize("block", [WEIGHTS, (1, 1 << 20), (1 << 20, 1 << 20)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_bias_and_an_addend_in_a_strided_result(card, block, dtype):
    x, weight = random_values((2, 3, 1536), "cuda"), random_pair((777, 1536), block, "cuda")
    bias, old = random_values((1554,), "cuda", 1)[::2], random_values((2, 3, 777), "cuda", 2, dtype)
    out = Guarded(old.shape, dtype, "cuda", strides=(3, 1, 7))
    assert "streaming" in anygemm.explain(anygemm.linear, x, weight, bias, out=out.tensor).steps[0]
    anygemm.linear(x, weight, bias, out=out.tensor.copy_(old), accumulate=True)
    addend = old.flatten(0, 1).double() + bias.double()
    assert_product(out.tensor.flatten(0, 1), anygemm.quantize(x.flatten(0, 1)), weight, TOKENS, block, addend)
    out.check()
