"""A backward pass through a utility in plain PyTorch raises, as it does through an operation."""

import pytest
import torch

import anygemm
from anygemm import compat
from calls import floats
from oracle import same_bits

CASTS = {
    "FP8 data": lambda x: compat.per_custom_dims_cast_to_fp8(x, (0,), False)[0].float(),
    "FP8 scales": lambda x: compat.per_custom_dims_cast_to_fp8(x, (0,), True)[1],
    "FP4": lambda x: compat.cast_back_from_fp4(*compat.per_token_cast_to_fp4(x, True)),
    "NVFP4": lambda x: compat.cast_back_from_fp4(*compat.per_token_cast_to_nvfp4(x), 16),
    "UE4M3": compat.cast_to_ue4m3,
}


def gathered_rows(x):
    d, rows = x.new_empty(8, 32), torch.arange(8, dtype=torch.int32, device=x.device)
    compat.legacy.a_fused_m_grouped_bf16_gemm_nt_contiguous_tl(x, x.new_ones(1, 32, 32), d, (rows * 0, rows))
    return d


def gathered_runs(x):
    d, rows = x.new_empty(1, 32, 32), torch.arange(8, dtype=torch.int32, device=x.device)
    compat.legacy.b_fused_k_grouped_bf16_gemm_tn_contiguous_tl(x, x, d, (rows, rows[:1], rows[-1:]), False)
    return d


UTILITIES = {**CASTS, "rows": gathered_rows, "runs": gathered_runs}


def prepared(function, is_compiled):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True) if is_compiled else function


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", UTILITIES)
def test_the_forward_pass_works_and_the_backward_pass_raises(name, is_compiled):
    x = floats(8, 32).requires_grad_()
    y = prepared(UTILITIES[name], is_compiled)(x)
    assert same_bits(y.detach(), UTILITIES[name](x.detach()))
    with pytest.raises(anygemm.AnygemmError, match=r"has no gradient\. Train with anygemm\.nn"):
        (x.sum() + y.sum()).backward()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", CASTS)
def test_a_cast_of_a_parameter_is_a_constant(name, is_compiled):
    assert not prepared(CASTS[name], is_compiled)(torch.nn.Parameter(floats(8, 32))).requires_grad
