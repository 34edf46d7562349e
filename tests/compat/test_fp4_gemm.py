"""DeepGEMM's GEMMs with FP4 operands."""

import pytest
import torch

import anygemm
from anygemm import compat
from fp4 import UE8M0, fp4_values, random_fp4, stored
from groups import grouped_operands
from oracle import Guarded, assert_plain_product, exact_values, random_pair, random_values

RECIPES = {"recipe_a": (1, 128), "recipe_b": (1, 32)}


@pytest.mark.parametrize(
    ("gran_k", "use_ue8m0", "is_packed"), [(32, True, True), (128, True, True), (32, False, False)]
)
def test_the_casts_feed_the_gemm(device, gran_k, use_ue8m0, is_packed):
    a = compat.per_token_cast_to_fp8(random_values((5, 384), device), use_ue8m0, 128, is_packed)
    b = compat.per_token_cast_to_fp4(random_values((40, 384), device, 1), use_ue8m0, gran_k, is_packed)
    values = compat.cast_back_from_fp8(*a, 128, is_packed), compat.cast_back_from_fp4(*b, gran_k, is_packed)
    for recipes in ({}, {"recipe_a": (1, 128), "recipe_b": (1, gran_k)}):
        d = random_values((5, 40), device, 2, torch.float32)
        addend = d.clone()
        compat.fp8_fp4_gemm_nt(a, b, d, d, alpha=0.5, **recipes)
        assert_plain_product(d, values[0] / 2, values[1], addend)


@pytest.mark.parametrize("order", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("is_k_major", [True, False])
def test_codes_are_paired_along_the_contiguous_axis(device, order, is_k_major):
    pairs = random_fp4((6, 64), device, 1), random_fp4((10, 64), device, 2)
    given = []
    for (data, scales), is_k_first in zip(pairs, (order[0] == "t", order[1] == "n"), strict=True):
        held = data if is_k_major else compat.transpose_packed_fp4(data).T
        given.append((held.T, scales.T) if is_k_first else (held, scales))
    d = Guarded((6, 10), torch.bfloat16, device)
    getattr(compat, f"fp8_fp4_gemm_{order}")(*given, d.tensor, recipe=(1, 1, 32))
    assert_plain_product(d.tensor, *map(fp4_values, pairs))
    d.check()


@pytest.mark.parametrize("kind", ["row_experts", "ends", "counts"])
def test_grouped(device, kind):
    case, weight = grouped_operands(kind, [4, 9], 24, 256, device), random_fp4((2, 24, 256), device)
    data, exponents = stored(weight, "uint8", torch.int8)
    b = data, compat.transform_sf_into_required_layout(exponents, 24, 256, (1, 32), 2)
    d = torch.empty(case.out_shape, dtype=torch.bfloat16, device=device)
    if kind == "counts":
        compat.m_grouped_fp8_fp4_gemm_nt_masked(case.x, b, d, case.layout, 6, **RECIPES)
    elif kind == "ends":
        compat.m_grouped_fp8_fp4_gemm_nt_contiguous(case.x, b, d, case.layout, use_psum_layout=True)
    else:
        compat.m_grouped_fp8_fp4_gemm_nn_contiguous(case.x, [part.mT for part in b], d, case.layout, **RECIPES)
    for expert, first, end, _ in case.runs:
        rows = (expert, slice(first, end)) if kind == "counts" else slice(first, end)
        assert_plain_product(d[rows], exact_values(case.x, (1, 128))[rows], fp4_values(weight)[expert])


@pytest.mark.parametrize(("is_psum", "is_packed"), [(False, True), (True, False)])
def test_k_grouped(device, is_psum, is_packed):
    """Each group has scales for its own size alone."""
    compat.set_mk_alignment_for_contiguous_layout(256)
    runs = [(0, 70), (256, 256), (256, 289)] if is_psum else [(0, 256), (256, 256), (256, 512)]
    sizes = [end - start for start, end in runs]
    layout = torch.tensor([end for _, end in runs] if is_psum else sizes, dtype=torch.int32, device=device)
    pairs, given = (random_fp4((8, 512), device, 1), random_fp4((12, 512), device, 2)), []
    for data, scales in pairs:
        rows = torch.cat([scales[:, start // 32 : -(-end // 32)] for start, end in runs], 1).T.contiguous()
        if is_packed:
            rows = compat.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(rows, layout, sizes, 32)
        given.append((data.view(torch.int8), rows))
    d = random_values((3, 8, 12), device, dtype=torch.float32)
    held = d.clone()
    compat.k_grouped_fp4_gemm_nt_contiguous(*given, d, None if is_psum else sizes, layout, d, use_psum_layout=is_psum)
    for group, (start, end) in enumerate(runs):
        assert_plain_product(d[group], *(fp4_values(pair)[:, start:end] for pair in pairs), held[group])


@pytest.mark.parametrize("form", ["uint8", "e8m0", "words", "float32"])
@pytest.mark.parametrize("k", [96, 160, 512])
def test_transformed_scales_keep_their_values(form, k):
    pair = random_fp4((2, 6, k), "cpu", spread="wide")
    scales = compat.transform_sf_into_required_layout(stored(pair, form)[1], 6, k, (1, 1, 32), 2, is_sfa=False)
    needs_recipe = form == "words" and k <= 128
    values = (
        compat.cast_back_from_fp4(pair[0], scales, 32, True) if needs_recipe else anygemm.dequantize((pair[0], scales))
    )
    assert torch.equal(values, fp4_values(pair).float())
    if k > 128:
        assert (scales.dtype, scales.stride()[1:]) == (torch.float32 if form == "float32" else torch.int32, (1, 8))
    else:
        assert scales.dtype == {"float32": torch.float32, "words": torch.int32}.get(form, UE8M0)


@pytest.mark.parametrize("k", [2, 34, 96, 128])
def test_the_unused_bytes_of_a_single_word_are_not_read(device, k):
    a, b, d = random_pair((5, k), (1, 128), device), random_fp4((40, k), device), torch.empty(5, 40, device=device)
    compat.fp8_fp4_gemm_nt(a, stored(b, "words"), d, recipe_a=(1, 128), recipe_b=(1, 32))
    assert_plain_product(d, exact_values(a, (1, 128)), fp4_values(b))


def test_functions_without_fp4_say_so():
    a, b, d = random_pair((4, 128), (1, 128), "cpu"), random_fp4((8, 128), "cpu"), torch.empty(4, 12)
    with pytest.raises(anygemm.ArgumentError, match="does not support FP4"):
        compat.fp8_gemm_nt_skip_head_mid(a, b, d, (4, 4, 4))
    with pytest.raises(anygemm.ArgumentError, match="does not support FP4"):
        compat.fp8_einsum("bhr,hdr->bhd", [part[:, None] for part in a], [part[None] for part in b], d[:, None, :8])
    with pytest.raises(anygemm.ArgumentError, match=r"data of a to have dtype torch\.float4"):
        compat.k_grouped_fp4_gemm_nt_contiguous(a, b, d[None, :, :8], None, torch.tensor([128], dtype=torch.int32))
