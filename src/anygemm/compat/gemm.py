"""The dense GEMMs in FP8, FP4 and BF16, in DeepGEMM's four operand orders."""

import functools
from collections.abc import Callable, Sequence

import torch

from anygemm.compat.arguments import (
    Sharing,
    define,
    describe_addend,
    describe_matrices,
    hashable_recipes,
    paired_along_k,
    refuse_fp4,
    refuse_given,
    with_sharing,
)
from anygemm.compat.recipes import Recipe, operand_blocks
from anygemm.core.checks import check_count, check_fp32, check_output
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.core.views import View
from anygemm.gemm.functions import plan_gemm
from anygemm.gemm.problem import HeadSplits
from anygemm.runtime.plan import Plan


def _define_fp8(order: str) -> Callable[..., None]:
    """`order` has a letter for a and one for b. "nt" is K last in both."""
    name = f"fp8_gemm_{order}"
    operation = define(name, ("c",), functools.partial(_plan, order), with_sharing)

    def gemm(
        a: Pair,
        b: Pair,
        d: torch.Tensor,
        c: torch.Tensor | None = None,
        recipe: Recipe | None = None,
        recipe_a: Recipe | None = None,
        recipe_b: Recipe | None = None,
        compiled_dims: str = "nk" if order[0] == "n" else "mn",
        disable_ue8m0_cast: bool = False,
        alpha: float | None = None,
        epilogue: None = None,
    ) -> None:
        """Write `c + alpha * a @ b` into `d`.

        Packed scales with a row for each row of data are applied by row, even if the recipe names the block of rows
        from which they were repeated. FP8 that is not contiguous along K is copied in each call, and FP4 is repacked. A
        new `alpha` costs a new plan, but no new kernel.

        Args:
            a: A pair `(data, scales)`: [M, K] for nt and nn, [K, M] for tn and tt.
            b: A pair: [N, K] for nt and tt, [K, N] for nn and tn. Scales are transposed with their data.
                Either may be FP4, which has two values in each byte along its contiguous axis.
            d: [M, N], in BF16, FP16 or FP32.
            c: Like `d`, and may be `d` or overlap it.
            recipe: The scale blocks `(gran_m, gran_n, gran_k)`. By default the shapes of the scales give them.
            recipe_a: `(gran_m, gran_k)`, with `recipe_b` and in place of `recipe`.
            recipe_b: `(gran_n, gran_k)`.
            compiled_dims: Has no effect: it only tells DeepGEMM what to specialise for.
            disable_ue8m0_cast: Has no effect: scales are never rounded.
            alpha: A number, 1 by default.
            epilogue: Must be None.
        """
        if epilogue is not None:
            refuse_given(name, epilogue=epilogue)
        (a_data, a_scales), (b_data, b_scales) = split_pair(name, "a", a), split_pair(name, "b", b)
        if not (recipe is recipe_a is recipe_b is None):
            recipe, recipe_a, recipe_b = hashable_recipes(recipe, recipe_a, recipe_b)
        operation((a_data, a_scales, b_data, b_scales, d, c), alpha, None, recipe, recipe_a, recipe_b)

    gemm.__name__ = gemm.__qualname__ = name
    return gemm


def _define_bf16(order: str) -> Callable[..., None]:
    name = f"bf16_gemm_{order}"
    operation = define(name, ("c",), functools.partial(_plan, order), with_sharing, is_scaled=False)

    def gemm(
        a: torch.Tensor,
        b: torch.Tensor,
        d: torch.Tensor,
        c: torch.Tensor | None = None,
        compiled_dims: str = "nk" if order[0] == "n" else "mn",
        alpha: float | None = None,
        epilogue: None = None,
    ) -> None:
        """The FP8 GEMM of the same order, for BF16 tensors. Either axis of each may be the contiguous one."""
        if epilogue is not None:
            refuse_given(name, epilogue=epilogue)
        operation((a, None, b, None, d, c), alpha, None, None, None, None)

    gemm.__name__ = gemm.__qualname__ = name
    return gemm


def fp8_gemm_nt_skip_head_mid(
    a: Pair,
    b: Pair,
    d: torch.Tensor,
    head_splits: Sequence[int],
    recipe: Recipe | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt` into a wider `d`, whose heads of `(left, middle, right)` columns keep what their middles hold.

    Each `left + right` columns of the product make one head.

    The Hopper kernel takes outer parts that are multiples of 64 and a middle that is a multiple of 8. Other splits run
    the portable kernel, with a warning.
    """
    name = _skip_head_mid.name
    if not isinstance(head_splits, (tuple, list)) or len(head_splits) != 3:
        raise bad_argument(name, "head_splits", "be (left, middle, right)", repr(head_splits))
    tensors = (*split_pair(name, "a", a), *split_pair(name, "b", b), d, None)
    _skip_head_mid(tensors, None, tuple(head_splits), *hashable_recipes(recipe, None, None))


def _plan(
    order: str,
    plan: Plan,
    a_data: View,
    a_scales: View | None,
    b_data: View,
    b_scales: View | None,
    d: View,
    c: View | None,
    shared: Sharing,
    alpha: float | None,
    head_splits: Sequence[int] | None,
    *recipes: Recipe | None,
) -> tuple[()]:
    name = plan.operation
    a_block, b_block = operand_blocks(name, *recipes)
    if head_splits is not None:
        refuse_fp4(name, "the data of a", a_data)
        refuse_fp4(name, "the data of b", b_data)
    a_turned, b_turned = order[0] == "t", order[1] == "n"
    a_name, a = describe_matrices(name, "a", paired_along_k(plan, "a", a_data, a_turned), a_scales, a_block, a_turned)
    b_name, b = describe_matrices(name, "b", paired_along_k(plan, "b", b_data, b_turned), b_scales, b_block, b_turned)
    (m, k), n = a.shape, b.shape[0]
    if b.shape[1] != k:
        expected = f"have K = {k} like a of shape {list(a_data.shape)}"
        packed = f", FP4 with K = {b.shape[1]}" * (b.format.values_per_item > 1)
        raise bad_argument(name, "b", expected, f"shape {list(b_data.shape)}" + packed)
    if alpha is not None:
        check_fp32(name, "alpha", alpha)
    gaps = None if head_splits is None else _describe_gaps(name, head_splits, n)
    check_output(name, "d", d, (m, n // (gaps.left + gaps.right) * sum(gaps) if gaps else n))
    factor = None if alpha is None or alpha == 1 else float(alpha)
    plan_gemm(plan, (a_name, b_name), a, b, d, describe_addend(plan, c, d, shared), alpha=factor, gaps=gaps)
    return ()


def _describe_gaps(operation: str, head_splits: Sequence[int], n: int) -> HeadSplits | None:
    gaps = HeadSplits(*(check_count(operation, "each of head_splits", width) for width in head_splits))
    if gaps.left + gaps.right == 0 or n % (gaps.left + gaps.right):
        raise bad_argument(operation, "head_splits", f"have outer parts whose sum divides N = {n}", head_splits)
    return gaps if gaps.middle else None


_skip_head_mid = define("fp8_gemm_nt_skip_head_mid", ("c",), functools.partial(_plan, "nt"), with_sharing)

fp8_gemm_nt = fp8_fp4_gemm_nt = fp4_gemm_nt = _define_fp8("nt")
fp8_gemm_nn = fp8_fp4_gemm_nn = _define_fp8("nn")
fp8_gemm_tn = fp8_fp4_gemm_tn = _define_fp8("tn")
fp8_gemm_tt = fp8_fp4_gemm_tt = _define_fp8("tt")
bf16_gemm_nt = _define_bf16("nt")
bf16_gemm_nn = _define_bf16("nn")
bf16_gemm_tn = _define_bf16("tn")
bf16_gemm_tt = _define_bf16("tt")
