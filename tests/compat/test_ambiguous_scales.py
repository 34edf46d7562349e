"""Scales whose shape and dtype fit several formats are read rightly or refused, never guessed at."""

import pytest
import torch

import anygemm
from anygemm import compat
from calls import DEVICE, floats, integers
from fp4 import UE8M0, fp4_values, random_fp4, stored
from oracle import assert_plain_product, exact_values, pack_scales, random_pair, random_values, same_bits

CASTS = {"fp8": compat.per_token_cast_to_fp8, "fp4": compat.per_token_cast_to_fp4}
NO_BLOCK = "to state their block, .* recipe, or pass the scales unpacked"
NO_FORMAT = "to state their format, .* view exponents as torch.float8_e8m0fnu"


def uneven(rows, k, device=DEVICE):
    """Each 8 columns are larger than those before, so a misread scale shows."""
    return random_values((rows, k), device, dtype=torch.float32) * 2 ** (torch.arange(k, device=device) // 8 / 2)


def outcome(pair):
    try:
        return anygemm.dequantize(pair)
    except anygemm.ArgumentError as error:
        return str(error)


def products(weight, k):
    """A call of each function that takes a pair of shape [128, K] with no recipe."""
    x, d, counts = random_pair((4, k), (1, 128), DEVICE), floats(4, 128), integers([4])
    experts, tokens, ids = [part[None] for part in weight], [part[None] for part in x], integers([0] * 128)[:, None]
    w2 = random_pair((1, k, 64), (128, 128), DEVICE)
    return [
        lambda: anygemm.dequantize(weight),
        lambda: anygemm.shard(weight, 0, 2, dim=0),
        lambda: anygemm.linear(x, weight),
        lambda: anygemm.linear(weight, x),
        lambda: anygemm.grouped_linear(tokens, experts, counts=counts),
        lambda: anygemm.k_grouped_linear(x, weight, sizes=counts),
        lambda: anygemm.moe(x, experts, w2, ids[:4], floats(4, 1)),
        lambda: anygemm.permute(weight, ids, 1),
        lambda: compat.fp8_gemm_nt(x, weight, d),
        lambda: compat.fp8_gemm_nn(x, [part.T for part in weight], d),
        lambda: compat.m_grouped_fp8_gemm_nt_contiguous(x, experts, d, ids[:4, 0]),
        lambda: compat.m_grouped_fp8_gemm_nt_masked(tokens, experts, d[None], counts, 4),
    ]


@pytest.mark.parametrize("kind", CASTS)
@pytest.mark.parametrize("gran_k", [4, 16, 32, 64, 128])
def test_every_packed_cast_is_read_rightly_or_refused(kind, gran_k):
    for rows, k in ((1, 16), (3, 32), (4, 64), (1, 128), (4, 128), (3, 130), (4, 256), (3, 258)):
        x = uneven(rows, k)
        data, scales = CASTS[kind](x, True, gran_k)
        words, expected = CASTS[kind](x, True, gran_k, True)[1], anygemm.dequantize((data, scales))
        laid_out = [
            words,
            compat.get_mn_major_tma_aligned_tensor(words),
            compat.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales),
            compat.transform_sf_into_required_layout(words, rows, k, (1, gran_k)),
            compat.pack_ue8m0_to_int(scales),
            torch.stack([words, words])[1],
        ]
        for place, form in enumerate(laid_out):
            found = outcome((data, form))
            if isinstance(found, str):
                assert "to state their" in found
                assert k <= 4 * gran_k or (kind, gran_k) == ("fp4", 16)
                assert gran_k < 128 or (kind, k) == ("fp4", 16) or place > (3 if kind == "fp8" else 1)
            else:
                assert same_bits(found, expected)


@pytest.mark.parametrize("k", [128, 256])
@pytest.mark.parametrize("kind", CASTS)
def test_casts_with_their_default_block_need_no_recipe(device, kind, k):
    x, weight, d = uneven(5, k, device), uneven(8, k, device), torch.empty(5, 8, device=device)
    compat.fp8_fp4_gemm_nt(CASTS["fp8"](x, True, use_packed_ue8m0=True), CASTS[kind](weight, True, 128, True), d)
    assert_plain_product(d, anygemm.dequantize(CASTS["fp8"](x, True)), anygemm.dequantize(CASTS[kind](weight, True)))


@pytest.mark.parametrize("k", [128, 256])
@pytest.mark.parametrize("rows", [1, 5])
def test_deepgemms_own_layout_states_its_default_recipe(device, rows, k):
    a, b = (random_pair((n, k), (1, 128), device, n, power_of_two=True) for n in (rows, 8))
    given = []
    for data, scales in (a, b):
        columns = torch.empty(1, compat.get_tma_aligned_size(len(data), 4), dtype=torch.int32, device=device)
        given.append((data, columns.T[: len(data)].copy_(pack_scales(scales))))
    d = torch.empty(rows, 8, device=device)
    compat.fp8_gemm_nt(*given, d)
    assert_plain_product(d, exact_values(a, (1, 128)), exact_values(b, (1, 128)))


@pytest.mark.parametrize("kind", CASTS)
def test_every_function_refuses_a_word_that_states_no_block(kind):
    for call in products(CASTS[kind](uneven(128, 128), True, 32, True), 128):
        with pytest.raises(anygemm.ArgumentError, match=NO_BLOCK):
            call()


@pytest.mark.parametrize("kind", CASTS)
def test_both_remedies_work(device, kind):
    x, a = uneven(8, 128, device), random_pair((5, 128), (1, 128), device)
    (data, words), d = CASTS[kind](x, True, 32, True), torch.empty(5, 8, device=device)
    compat.fp8_fp4_gemm_nt(a, (data, words), d, recipe_a=(1, 128), recipe_b=(1, 32))
    for out in (d, anygemm.linear(a, (data, compat.unpack_ue8m0_from_int(words)[..., :4]))):
        assert_plain_product(out, exact_values(a, (1, 128)), anygemm.dequantize(CASTS[kind](x, True, 32)))


def test_mxfp4_in_our_layouts_needs_no_recipe_and_keeps_its_block_in_a_shard():
    data, scales = random_fp4((8, 96), DEVICE)
    words = compat.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    assert torch.equal(anygemm.dequantize((data, words)), fp4_values((data, scales)).float())
    shard = anygemm.shard((data, words), 1, 2, dim=0)
    assert torch.equal(anygemm.dequantize(shard), fp4_values((data, scales))[4:].float())
    with pytest.raises(anygemm.ArgumentError, match=NO_BLOCK):  # DeepGEMM reads 128 there, and MXFP4 means 32.
        anygemm.dequantize((data, pack_scales(scales)))


def test_a_cached_plan_does_not_serve_a_word_with_another_stride():
    data, words = CASTS["fp8"](uneven(4, 128), True, 128, True)
    for _ in range(3):
        anygemm.dequantize((data, words))
    with pytest.raises(anygemm.ArgumentError, match=NO_BLOCK):
        anygemm.dequantize((data, words.flatten()[:, None]))


def test_compiled_casts_state_their_block_too():
    def restored(x):
        return [anygemm.dequantize(cast(x, True, 128, True)) for cast in CASTS.values()]

    x = uneven(5, 128)
    assert all(map(same_bits, torch.compile(restored, backend="aot_eager", fullgraph=True)(x), restored(x)))


def test_a_word_of_one_scale_does_not_pass_for_four():
    pair, x = CASTS["fp4"](uneven(256, 128), True, 128, True), random_pair((4, 128), (1, 32), DEVICE)
    q = [part[:4, None] for part in pair]
    for call in (
        lambda: compat.fp8_fp4_gemm_nt(x, pair, floats(4, 256), recipe=(1, 1, 32)),
        lambda: compat.cast_back_from_fp4(*pair, 32, True),
        lambda: compat.transform_sf_into_required_layout(pair[1], 256, 128, (1, 32)),
        lambda: compat.transform_weights_for_mega_moe(pair, pair),
        lambda: anygemm.indexer_logits(
            q, pair, floats(4, 1, dtype=torch.float32), integers([0] * 4), integers([9] * 4)
        ),
    ):
        with pytest.raises(anygemm.ArgumentError, match=r"to be 4 in each row, .* packed from 1"):
            call()


def test_default_recipes_do_not_hide_finer_blocks():
    data, words = CASTS["fp8"](uneven(8, 128), True, 32, True)
    with pytest.raises(anygemm.ArgumentError, match=NO_BLOCK):
        compat.fp8_einsum("bhr,hdr->bhd", (data[:, None], words[:, None]), (data[None], words[None]), floats(8, 1, 8))
    pair = compat.per_channel_cast_to_fp8(uneven(128, 8), False, 32)
    with pytest.raises(anygemm.ArgumentError, match="the recipe of their finer blocks"):
        compat.k_grouped_fp8_gemm_tn_contiguous(pair, pair, floats(2, 8, 8), None, integers([128, 0]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_every_function_refuses_what_may_be_nvfp4(dtype):
    data, words = compat.per_token_cast_to_nvfp4(uneven(128, 128), use_packed_e4m3=True)
    weight, recipe = (data, words.view(dtype)), (1, 1, 16)
    by_k, gradient = (data, weight[1].T), floats(1, 128, 128)
    for call in (
        *products(weight, 128),
        lambda: compat.fp4_gemm_nt(weight, weight, gradient[0], recipe=recipe),
        lambda: compat.k_grouped_fp4_gemm_nt_contiguous(by_k, by_k, gradient, None, integers([128]), recipe=recipe),
        lambda: compat.transform_sf_into_required_layout(words.view(torch.uint8), 128, 128, (1, 16)),
    ):
        with pytest.raises(anygemm.ArgumentError, match=NO_FORMAT):
            call()


@pytest.mark.parametrize("k", [16, 32, 64])
def test_short_rows_of_nvfp4_are_refused_too(k):
    data, scales = compat.per_token_cast_to_nvfp4(uneven(4, k))
    words = compat.pack_ue4m3_to_int(scales)
    for form in (
        words,
        words.view(torch.uint8)[:, : k // 16],
        compat.transform_ue4m3_sf_into_required_layout(scales, 4),
    ):
        assert "to state their" in outcome((data, form))
    with pytest.raises(anygemm.ArgumentError, match="gran_k to be 16 unless the scales stay FP32"):
        compat.per_token_cast_to_nvfp4(uneven(4, k), 32, use_packed_e4m3=True)


@pytest.mark.parametrize("form", ["uint8", "words"])
@pytest.mark.parametrize("k", [32, 96])
def test_a_shard_of_mxfp4_in_blocks_of_16_states_its_format(form, k):
    pair = random_fp4((4, k), DEVICE)
    shard = anygemm.shard(stored(pair, form), 1, 2, dim=-1)
    assert shard.scales.dtype == UE8M0
    assert torch.equal(anygemm.dequantize(shard), fp4_values(pair)[:, k // 2 :].float())
