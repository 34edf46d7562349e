"""The GEMMs in FP8, FP4 and BF16 that group rows by expert: contiguous and masked."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from anygemm.compat.arguments import define, describe_matrices, hashable_recipes, paired_along_k, refuse_given
from anygemm.compat.recipes import Recipe, operand_blocks
from anygemm.compat.settings import get_mk_alignment_for_contiguous_layout
from anygemm.core.checks import check_flag
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.core.views import View
from anygemm.gemm.grouped import check_grouped_output, describe_groups, plan_grouped, with_coarse_hint
from anygemm.gemm.problem import LayoutKind
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

_NO_RECIPES = (None, None, None)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: torch.Tensor,
    grouped_layout: torch.Tensor,
    recipe: Recipe | None = None,
    recipe_a: Recipe | None = None,
    recipe_b: Recipe | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: None = None,
) -> None:
    """Write each group's rows of `a @ b[g].T` into `d`. Groups start on multiples of the alignment setting.

    Args:
        a: A pair `(data, scales)` of shape [M, K]. Rows of no group may hold anything.
        b: A pair of shape [G, N, K].
        d: [M, N], in BF16, FP16 or FP32.
        grouped_layout: int32. [M], each row's group or -1; with `use_psum_layout`, [G], where each group ends.
        recipe: As in `fp8_gemm_nt`, like the next four.
        use_psum_layout: Which of its two forms `grouped_layout` has.
        ensure_zero_padding: Has no effect: the rest of a group's last block is always zero.
        expected_m_for_psum_layout: A group's rows on average. It only picks the tiles.
        epilogue: Must be None.
    """
    tensors, recipes = (*_split(_nt, a, b), d, grouped_layout), hashable_recipes(recipe, recipe_a, recipe_b)
    _contiguous(_nt, tensors, recipes, use_psum_layout, expected_m_for_psum_layout, epilogue)


def m_grouped_fp8_gemm_nn_contiguous(
    a: Pair,
    b: Pair,
    d: torch.Tensor,
    grouped_layout: torch.Tensor,
    recipe: Recipe | None = None,
    recipe_a: Recipe | None = None,
    recipe_b: Recipe | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    epilogue: None = None,
) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` for a `b` of shape [G, K, N], whose scales are transposed with it."""
    tensors, recipes = (*_split(_nn, a, b), d, grouped_layout), hashable_recipes(recipe, recipe_a, recipe_b)
    _contiguous(_nn, tensors, recipes, use_psum_layout, None, epilogue)


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: torch.Tensor,
    masked_m: torch.Tensor,
    expected_m: int,
    recipe: Recipe | None = None,
    recipe_a: Recipe | None = None,
    recipe_b: Recipe | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    epilogue: None = None,
    *,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: None = None,
) -> None:
    """Write the first `masked_m[g]` rows of `a[g] @ b[g].T` into `d[g]`. Its other rows are unspecified.

    Args:
        a: A pair `(data, scales)` of shape [G, M, K]. Rows past a group's count may hold anything.
        b: A pair of shape [G, N, K].
        d: [G, M, N], in BF16, FP16 or FP32.
        masked_m: int32 [G].
        expected_m: A group's rows on average. It only picks the tiles.
        recipe: As in `fp8_gemm_nt`, like the next four.
        epilogue: Must be None.
        enable_overlap: Must be False.
        max_block_n: Has no effect: it only narrows DeepGEMM's choice of tiles.
        signal: Must be None.
    """
    name = _masked.name
    if enable_overlap is not False and check_flag(name, "enable_overlap", enable_overlap):
        raise bad_argument(name, "enable_overlap", "be False, as anygemm does not support it", enable_overlap)
    refuse_given(name, epilogue=epilogue, signal=signal)
    tensors = (*_split(_masked, a, b), d, masked_m)
    _masked(tensors, expected_m, "counts", 1, *hashable_recipes(recipe, recipe_a, recipe_b))


def m_grouped_bf16_gemm_nt_contiguous(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    grouped_layout: torch.Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: None = None,
) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` for BF16 tensors."""
    tensors = a, None, b, None, d, grouped_layout
    _contiguous(_bf16_nt, tensors, _NO_RECIPES, use_psum_layout, expected_m_for_psum_layout, epilogue)


def m_grouped_bf16_gemm_nn_contiguous(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    grouped_layout: torch.Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    epilogue: None = None,
) -> None:
    """`m_grouped_fp8_gemm_nn_contiguous` for BF16 tensors."""
    _contiguous(_bf16_nn, (a, None, b, None, d, grouped_layout), _NO_RECIPES, use_psum_layout, None, epilogue)


def m_grouped_bf16_gemm_nt_masked(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    masked_m: torch.Tensor,
    expected_m: int,
    compiled_dims: str = "nk",
    epilogue: None = None,
) -> None:
    """`m_grouped_fp8_gemm_nt_masked` for BF16 tensors."""
    refuse_given(_bf16_masked.name, epilogue=epilogue)
    _bf16_masked((a, None, b, None, d, masked_m), expected_m, "counts", 1, *_NO_RECIPES)


def _split(operation: Operation, a: Pair, b: Pair) -> tuple[torch.Tensor, ...]:
    return *split_pair(operation.name, "a", a), *split_pair(operation.name, "b", b)


def _contiguous(
    operation: Operation,
    tensors: Sequence[Any],
    recipes: tuple[Any, ...],
    use_psum_layout: bool,
    expected_m: int | None,
    epilogue: None,
) -> None:
    refuse_given(operation.name, epilogue=epilogue)
    kind = "ends" if check_flag(operation.name, "use_psum_layout", use_psum_layout) else "row_experts"
    operation(tensors, expected_m, kind, get_mk_alignment_for_contiguous_layout(), *recipes)


def _plan(
    layout_name: str,
    b_is_k_first: bool,
    plan: Plan,
    a_data: View,
    a_scales: View | None,
    b_data: View,
    b_scales: View | None,
    d: View,
    layout: View,
    expected_m: float | None,
    kind: LayoutKind,
    alignment: int,
    *recipes: Recipe | None,
) -> tuple[()]:
    name = plan.operation
    a_block, b_block = operand_blocks(name, *recipes)
    a_data, b_data = paired_along_k(plan, "a", a_data), paired_along_k(plan, "b", b_data, b_is_k_first)
    a_name, a = describe_matrices(name, "a", a_data, a_scales, a_block, rank=3 if kind == "counts" else 2)
    b_name, b = describe_matrices(name, "b", b_data, b_scales, b_block, b_is_k_first, rank=3)
    groups = describe_groups(name, (a_name, b_name, layout_name), a.data, b.data, kind, layout, alignment, expected_m)
    check_grouped_output(name, (a_name, b_name, "d"), a.data, b.data, d)
    plan_grouped(plan, (a_name, b_name), a, b, d, groups)
    return ()


def _define(name: str, layout_name: str, b_is_k_first: bool = False, is_scaled: bool = True) -> Operation:
    planner = functools.partial(_plan, layout_name, b_is_k_first)
    return define(name, (layout_name,), planner, with_coarse_hint, is_scaled)


_nt = _define("m_grouped_fp8_gemm_nt_contiguous", "grouped_layout")
_nn = _define("m_grouped_fp8_gemm_nn_contiguous", "grouped_layout", b_is_k_first=True)
_masked = _define("m_grouped_fp8_gemm_nt_masked", "masked_m")
_bf16_nt = _define("m_grouped_bf16_gemm_nt_contiguous", "grouped_layout", is_scaled=False)
_bf16_nn = _define("m_grouped_bf16_gemm_nn_contiguous", "grouped_layout", b_is_k_first=True, is_scaled=False)
_bf16_masked = _define("m_grouped_bf16_gemm_nt_masked", "masked_m", is_scaled=False)

m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
