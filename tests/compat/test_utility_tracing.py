"""The utilities in plain PyTorch trace whole, and one graph serves every row count."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from anygemm import compat
from calls import floats, integers
from oracle import same_bits


def fp8_casts(x):
    powers = compat.ceil_to_ue8m0(x[:, :7])
    words = compat.pack_ue8m0_to_int(powers)
    rows = compat.get_tma_aligned_size(x.shape[0], 4)
    return compat.per_custom_dims_cast_to_fp8(x, (0,), True), compat.unpack_ue8m0_from_int(words), x.new_ones(rows)


def fp4_casts(x):
    data, words = compat.per_token_cast_to_fp4(x, True, 32, True)
    return data, words, compat.cast_back_from_fp4(data, words, 32, True), compat.transpose_packed_fp4(data)


def nvfp4_casts(x):
    data, scales = compat.per_token_cast_to_nvfp4(x, global_scale=0.5)
    words = compat.transform_ue4m3_sf_into_required_layout(scales, x.shape[0])
    return data, words, compat.unpack_ue4m3_from_int(words)


def k_grouped_scales(x, ends):
    pack = compat.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    return pack(compat.ceil_to_ue8m0(x), ends, None, 32, None, True)


def legacy(x, indices):
    d, gradient = x.new_empty(x.shape[0], 96), x.new_empty(1, 96, 96)
    compat.legacy.a_fused_m_grouped_bf16_gemm_nt_contiguous_tl(x, x.new_ones(1, 96, 96), d, (indices * 0, indices))
    compat.legacy.b_fused_k_grouped_bf16_gemm_tn_contiguous_tl(x, x, gradient, (indices, indices[:1], indices[-1:]), 0)
    return d, gradient


def probes(x):
    return x + hasattr(compat, "nvfp4_mega_moe") + 2 * hasattr(compat, "fp8_gemm_nt")


@pytest.mark.parametrize("function", [fp8_casts, fp4_casts, nvfp4_casts, k_grouped_scales, legacy, probes])
def test_one_graph_serves_every_row_count(function):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in ((10, "default"), (24, "fail_on_recompile")):
        others = {k_grouped_scales: [integers([100, 128 + 32 * (rows - 4)])], legacy: [integers(range(rows))]}
        arguments = floats(rows, 96), *others.get(function, ())
        torch._dynamo.mark_static(arguments[0], 1)  # As in a model, and several times faster to trace.
        with torch.compiler.set_stance(stance):
            results = compiled(*arguments)
        for ours, eager in zip(tree_leaves(results), tree_leaves(function(*arguments)), strict=True):
            assert same_bits(ours, eager)
            assert ours.stride() == eager.stride()
