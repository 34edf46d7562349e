"""The Hopper loop that folds MXFP4's scales into E5M2 weights: the ends of its window, and what lies outside it."""

import pytest
import torch

import anygemm
from anygemm.core import settings
from anygemm.gemm.backends.hopper.heuristics.candidates import FOLDING_SPEC
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig
from fp4 import UE8M0, fp4_values, random_fp4, stored
from oracle import FP8, Guarded, assert_plain_product, exact_values, random_pair, same_bits

TOKENS = (1, 128)
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]


def multiply(x, weight, out=None):
    """As the only expert of a grouped product."""
    counts = torch.tensor([len(x[0])], dtype=torch.int32, device="cuda")
    operands = [[part[None] for part in pair] for pair in (x, weight)]
    options = {"out_dtype": torch.float32} if out is None else {"out": out[None]}
    with settings.scoped(tiling=HopperConfig(FOLDING_SPEC)):
        return anygemm.grouped_linear(*operands, counts=counts, **options)[0]


def random_exponents(n, k):
    data, scales = random_fp4((n, k), "cuda")
    return data, stored((data, scales), "uint8")[1]


def assert_weights_come_out_exactly(data, exponents):
    k = 2 * data.shape[1]
    x = torch.eye(k, device="cuda").to(FP8), torch.ones(k, -(-k // 128), device="cuda")
    weight = data, exponents.view(UE8M0)
    assert torch.equal(multiply(x, weight), fp4_values(weight).T.float())


@pytest.mark.parametrize("distance", [-14, -13, 13, 14])
@pytest.mark.parametrize("first", [20, 120, 230])
def test_a_scale_at_or_just_past_the_end_of_the_window(first, distance):
    data, exponents = random_exponents(136, 1024)
    for row, block in ((0, 1), (15, 7), (63, 8), (72, 20), (135, 31)):
        exponents.fill_(first)[row, block] = first + distance
        assert_weights_come_out_exactly(data, exponents)


def test_scales_at_both_ends_of_the_window_in_one_mma():
    data, exponents = random_exponents(136, 512)
    exponents[:] = torch.tensor([120, 107, 133, 120] * 4, device="cuda")
    assert_weights_come_out_exactly(data, exponents)


def test_each_row_has_its_own_window():
    data, exponents = random_exponents(200, 768)
    assert_weights_come_out_exactly(
        data, exponents - 100 + torch.arange(200, device="cuda", dtype=torch.uint8)[:, None]
    )


@pytest.mark.parametrize("exponent", [0, 254])
@pytest.mark.parametrize("blocks", [slice(0, 1), slice(5, 6), slice(8, 16), slice(26, 32)])
def test_blocks_of_zeros_with_any_scale(blocks, exponent):
    data, exponents = random_exponents(136, 1024)
    data.view(136, 32, 16)[::3, blocks], exponents[::3, blocks] = 0x80, exponent
    assert_weights_come_out_exactly(data, exponents)


@pytest.mark.parametrize("byte", range(16))
def test_one_value_among_zeros_keeps_its_tiny_scale(byte):
    data, exponents = random_exponents(64, 512)
    block = data.view(64, 16, 16)[9, 11].zero_()
    block[byte], exponents[9, 11] = 0x30 if byte % 3 else 0x0D, 40
    assert_weights_come_out_exactly(data, exponents)


@pytest.mark.parametrize(("token_exponent", "weight_exponent"), [(118, -110), (-120, 110), (64, -60), (-63, 60)])
@pytest.mark.parametrize(("token", "block"), [(0, 0), (7, 1), (31, 2), (36, 5)])
def test_one_token_block_with_an_extreme_scale(token, block, token_exponent, weight_exponent):
    x, (data, scales) = random_pair((37, 768), TOKENS, "cuda"), random_fp4((136, 768), "cuda")
    x[1].mul_(2.0 ** (token_exponent // 3))[token] = 0
    x[1][token, block], weight = 2.0**token_exponent, (data, scales * 2.0**weight_exponent)
    assert_plain_product(multiply(x, stored(weight, "e8m0")), exact_values(x, TOKENS), fp4_values(weight))


def test_a_nan_scale_on_zeros_is_nan():
    data, exponents = random_exponents(40, 512)
    data[7, 144:160], exponents[7, 9] = 0, 255
    out = multiply(random_pair((5, 512), TOKENS, "cuda"), (data, exponents.view(UE8M0)))
    assert out.isnan().any(0).nonzero().tolist() == [[7]]
    assert out[:, 7].isnan().all()


@pytest.mark.parametrize("spread", ["close", "wide"])
@pytest.mark.parametrize("k", [288, 320, 416, 496])
def test_exponents_past_the_end_of_k_may_be_nan(k, spread):
    x, weight = random_pair((20, k), TOKENS, "cuda"), random_fp4((136, k), "cuda", spread=spread)
    data, words = stored(weight, "row-major words")
    words.view(torch.uint8)[:, -(-k // 32) :] = 255
    prepared = anygemm.prepare((data, words), anygemm.Format(torch.float4_e2m1fn_x2, torch.int32, (1, 32)))
    for pair in (prepared, (prepared.data, words)):
        assert_plain_product(multiply(x, pair), exact_values(x, TOKENS), fp4_values(weight))


@pytest.mark.parametrize("k", [132, 272, 640])
def test_what_follows_a_row_of_tokens_is_not_read(k):
    (codes, scales), weight = random_pair((37, k), TOKENS, "cuda"), random_fp4((136, k), "cuda")
    rows = torch.full((37, 1024), torch.nan, device="cuda").to(FP8)
    rows[:, :k] = codes
    out = multiply((rows[:, :k], scales), anygemm.prepare(stored(weight, "e8m0")))
    assert_plain_product(out, exact_values((codes, scales), TOKENS), fp4_values(weight))


@pytest.mark.parametrize(("dtype", "n"), [(torch.bfloat16, 328), (torch.float16, 328), (torch.bfloat16, 327)])
def test_outputs(dtype, n):
    x, weight = random_pair((141, 512), TOKENS, "cuda"), random_fp4((n, 512), "cuda")
    out = Guarded((141, n), dtype, "cuda")
    multiply(x, stored(weight, "words"), out=out.tensor)
    assert_plain_product(out.tensor, exact_values(x, TOKENS), fp4_values(weight))
    out.check()


def test_a_token_gets_the_same_bits_in_any_batch():
    x, weight = random_pair((300, 2048), TOKENS, "cuda"), stored(random_fp4((328, 2048), "cuda", 1, "mixed"), "words")
    whole = multiply(x, weight)
    for rows in (1, 30, 100):
        assert same_bits(multiply([part[:rows] for part in x], weight), whole[:rows])
