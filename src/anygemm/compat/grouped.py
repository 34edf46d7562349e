"""The FP8 GEMMs that group rows by expert: contiguous and masked."""

import functools
import math
from typing import Any

import torch

from anygemm.compat.arguments import TENSOR_NAMES, describe_matrices, hashable_recipes, refuse_given
from anygemm.compat.recipes import Recipe, operand_blocks
from anygemm.compat.settings import get_mk_alignment_for_contiguous_layout
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.core.settings import check_flag, is_number
from anygemm.core.views import View
from anygemm.gemm.grouped import check_grouped_output, describe_groups, plan_grouped
from anygemm.gemm.problem import LayoutKind
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

_HINT_BITS = 3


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
        d: [M, N], in BF16, FP16 or FP32. It must not overlap the inputs.
        grouped_layout: int32. [M], each row's group or -1; with `use_psum_layout`, [G], where each group ends.
        recipe: As in `fp8_gemm_nt`, like the next four.
        use_psum_layout: Which of its two forms `grouped_layout` has.
        ensure_zero_padding: Has no effect: the rest of a group's last block is always zero.
        expected_m_for_psum_layout: A group's rows on average. It only picks the tiles.
        epilogue: Must be None.
    """
    recipes = hashable_recipes(recipe, recipe_a, recipe_b)
    _contiguous(_nt, a, b, d, grouped_layout, recipes, use_psum_layout, expected_m_for_psum_layout, epilogue)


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
    recipes = hashable_recipes(recipe, recipe_a, recipe_b)
    _contiguous(_nn, a, b, d, grouped_layout, recipes, use_psum_layout, None, epilogue)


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
        d: [G, M, N], in BF16, FP16 or FP32. It must not overlap the inputs.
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
    tensors = (*split_pair(name, "a", a), *split_pair(name, "b", b), d, masked_m)
    _masked(tensors, "counts", 1, _coarse(expected_m), *hashable_recipes(recipe, recipe_a, recipe_b))


def _contiguous(
    operation: Operation,
    a: Pair,
    b: Pair,
    d: torch.Tensor,
    layout: torch.Tensor,
    recipes: tuple[Any, ...],
    use_psum_layout: bool,
    expected_m: int | None,
    epilogue: None,
) -> None:
    name = operation.name
    refuse_given(name, epilogue=epilogue)
    kind = "ends" if check_flag(name, "use_psum_layout", use_psum_layout) else "row_experts"
    tensors = (*split_pair(name, "a", a), *split_pair(name, "b", b), d, layout)
    operation(tensors, kind, get_mk_alignment_for_contiguous_layout(), _coarse(expected_m), *recipes)


def _coarse(hint: float | None) -> float | None:
    """Engines send a new hint with nearly every batch, and each value would get a plan of its own."""
    if hint is None or not is_number(hint) or not math.isfinite(hint):
        return hint  # The plan's checks judge it.
    fraction, exponent = math.frexp(hint)
    return round(math.ldexp(fraction, _HINT_BITS)) * 2.0 ** (exponent - _HINT_BITS)


def _plan(
    layout_name: str,
    b_is_k_first: bool,
    plan: Plan,
    a_data: View,
    a_scales: View,
    b_data: View,
    b_scales: View,
    d: View,
    layout: View,
    kind: LayoutKind,
    alignment: int,
    expected_m: float | None,
    *recipes: Recipe | None,
) -> tuple[()]:
    name = plan.operation
    a_block, b_block = operand_blocks(name, *recipes)
    a_name, a = describe_matrices(name, "a", a_data, a_scales, a_block, rank=3 if kind == "counts" else 2)
    b_name, b = describe_matrices(name, "b", b_data, b_scales, b_block, b_is_k_first, rank=3)
    groups = describe_groups(name, (a_name, b_name, layout_name), a.data, b.data, kind, layout, alignment, expected_m)
    check_grouped_output(name, (a_name, b_name, "d"), a.data, b.data, d)
    plan_grouped(plan, (a_name, b_name), a, b, d, groups)
    return ()


def _define(name: str, layout_name: str, b_is_k_first: bool = False) -> Operation:
    return Operation(name, (*TENSOR_NAMES, layout_name), functools.partial(_plan, layout_name, b_is_k_first))


_nt = _define("m_grouped_fp8_gemm_nt_contiguous", "grouped_layout")
_nn = _define("m_grouped_fp8_gemm_nn_contiguous", "grouped_layout", b_is_k_first=True)
_masked = _define("m_grouped_fp8_gemm_nt_masked", "masked_m")

m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
