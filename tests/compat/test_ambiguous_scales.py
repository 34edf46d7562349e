"""Scales whose shape and dtype fit several formats are read rightly or refused, never guessed at."""

import math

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
        has_default = gran_k == 128 and (kind == "fp8" or k > 128)
        for form in (words, compat.pack_ue8m0_to_int(scales), torch.stack([words, words])[1]):
            found = outcome((data, form))
            if isinstance(found, str):
                assert "to state their" in found
                assert k <= 4 * gran_k or (kind, gran_k) == ("fp4", 16)
                assert not (has_default and form is words)
            else:
                assert same_bits(found, expected)


@pytest.mark.parametrize("kind", CASTS)
@pytest.mark.parametrize("leading", [(), (1,), (0,), (5,), (3, 5), (2, 1, 4)])
def test_a_default_cast_has_deepgemms_stride_along_k_and_is_contiguous(device, kind, leading):
    x = uneven(math.prod(leading), 256, device).view(*leading, 256)
    data, words = CASTS[kind](x, True, 128, True)
    assert words.is_contiguous()
    assert words.stride(-1) % 4 == 0
    if len(leading) == 1 and len(x):
        assert words.stride() == (1, compat.get_tma_aligned_size(len(x), 4))
    assert same_bits(anygemm.dequantize((data, words)), anygemm.dequantize(CASTS[kind](x, True)))
    assert CASTS[kind](x, True, 64, True)[1].stride(-1) == 1


@pytest.mark.parametrize(("k", "gran_k"), [(128, 32), (128, 128), (256, 128)])
def test_the_layouts_of_a_single_word_have_deepgemms_strides(k, gran_k):
    x = uneven(10, k).view(2, 5, k)
    scales, words = (CASTS["fp8"](x, True, gran_k, is_packed)[1] for is_packed in (False, True))
    for laid_out in (
        compat.get_mn_major_tma_aligned_tensor(words),
        compat.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales),
    ):
        assert laid_out.stride() == (8, 1, 8)
    transformed = compat.transform_sf_into_required_layout(words, 5, k, (1, gran_k), 2)
    assert transformed.stride() == (8, 1, 8 if gran_k == 128 else 1)


@pytest.mark.parametrize(("k", "gran_k"), [(128, 32), (128, 64), (256, 64)])
def test_a_transformed_word_in_finer_blocks_needs_its_recipe(device, k, gran_k):
    x, a, d = uneven(8, k, device), random_pair((5, k), (1, 128), device), torch.empty(5, 8, device=device)
    data, scales = CASTS["fp8"](x, True, gran_k)
    for words in (compat.pack_ue8m0_to_int(scales), compat.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)):
        b = data, compat.transform_sf_into_required_layout(words, 8, k, (1, gran_k))
        with pytest.raises(anygemm.ArgumentError, match=NO_BLOCK):
            compat.fp8_gemm_nt(a, b, d)
        compat.fp8_gemm_nt(a, b, d, recipe_a=(1, 128), recipe_b=(1, gran_k))
        assert_plain_product(d, exact_values(a, (1, 128)), anygemm.dequantize((data, scales)))


@pytest.mark.parametrize(("kind", "k"), [("fp8", 128), ("fp8", 256), ("fp4", 256)])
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


@pytest.mark.parametrize("gran_k", [32, 128])
def test_fp4_up_to_128_needs_a_recipe_in_deepgemms_layout_too(gran_k):
    x, a, d = uneven(8, 128), random_pair((5, 128), (1, 128), DEVICE), floats(5, 8, dtype=torch.float32)
    data, scales = CASTS["fp4"](x, True, gran_k)
    b = data, compat.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    with pytest.raises(anygemm.ArgumentError, match=NO_BLOCK):
        compat.fp8_fp4_gemm_nt(a, b, d)
    compat.fp8_fp4_gemm_nt(a, b, d, recipe_a=(1, 128), recipe_b=(1, gran_k))
    assert_plain_product(d, exact_values(a, (1, 128)), anygemm.dequantize((data, scales)))


@pytest.mark.parametrize("kind", CASTS)
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_shard_of_a_single_word_keeps_its_block(kind, dim):
    pair = CASTS[kind](uneven(12, 256).view(2, 6, 256), True, 128, True)
    shard = anygemm.shard(pair, 1, 2, dim=dim)
    assert shard.scales.dtype == (UE8M0 if dim == 2 else torch.int32)
    assert torch.equal(anygemm.dequantize(shard), anygemm.dequantize(pair).chunk(2, dim)[1])


def test_a_cached_plan_does_not_serve_a_word_with_another_stride():
    data, words = CASTS["fp8"](uneven(4, 128), True, 128, True)
    for _ in range(3):
        anygemm.dequantize((data, words))
    with pytest.raises(anygemm.ArgumentError, match=NO_BLOCK):
        anygemm.dequantize((data, words.flatten()[:, None]))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.compiler)])
@pytest.mark.parametrize("groups", [(), (2,)])
def test_compiled_casts_state_their_block_in_one_graph(backend, groups):
    def restored(x):
        pairs = [cast(x, True, 128, True) for cast in CASTS.values()]
        return [(pair, anygemm.dequantize(pair)) for pair in (*pairs, anygemm.shard(pairs[0], 0, 1, dim=0))]

    torch.compiler.reset()
    compiled = torch.compile(restored, backend=backend, fullgraph=True)
    for rows, stance in ((5, "default"), (8, "fail_on_recompile"), (3, "fail_on_recompile")):
        x = uneven(math.prod(groups) * rows, 256).view(*groups, rows, 256).clone()
        torch._dynamo.mark_dynamic(x, len(groups))
        with torch.compiler.set_stance(stance):
            results = compiled(x)
        for (pair, values), (_, expected) in zip(results, restored(x), strict=True):
            assert same_bits(values, expected)
            assert same_bits(anygemm.dequantize(pair), expected)


def test_the_indexer_does_not_take_a_default_cast_for_mx():
    keys, bounds = CASTS["fp4"](uneven(256, 128), True, 128, True), (integers([0] * 4), integers([9] * 4))
    q = CASTS["fp4"](uneven(4, 128)[:, None], True, 32, True)
    with pytest.raises(anygemm.ArgumentError, match="to be MX scales"):
        anygemm.indexer_logits(q, keys, floats(4, 1, dtype=torch.float32), *bounds)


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


@pytest.mark.parametrize(("form", "k"), [("uint8", 32), ("uint8", 96), ("words", 160)])
def test_a_shard_of_mxfp4_in_blocks_of_16_states_its_format(form, k):
    pair = random_fp4((4, k), DEVICE)
    shard = anygemm.shard(stored(pair, form), 1, 2, dim=-1)
    assert shard.scales.dtype == UE8M0
    assert torch.equal(anygemm.dequantize(shard), fp4_values(pair)[:, k // 2 :].float())


@pytest.mark.parametrize("k", [16, 128])
def test_casting_back_tells_nvfp4s_words_from_exponents(device, k):
    x = uneven(8, k, device)
    with pytest.raises(anygemm.ArgumentError, match="those of NVFP4"):
        compat.cast_back_from_fp4(*compat.per_token_cast_to_nvfp4(x, use_packed_e4m3=True), 16, True)
    restored = compat.cast_back_from_fp4(*CASTS["fp4"](x, True, 16, True), 16, True)
    assert same_bits(restored, anygemm.dequantize(CASTS["fp4"](x, True, 16)))
