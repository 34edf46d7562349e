"""The dense FP8 GEMMs, in DeepGEMM's four operand orders."""

import functools
from collections.abc import Callable
from typing import Literal

import torch

from anygemm.compat.arguments import TENSOR_NAMES, describe_matrices, hashable_recipes, refuse_given
from anygemm.compat.recipes import Recipe, operand_blocks
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, check_dtype, check_output, split_pair
from anygemm.core.views import View
from anygemm.gemm.functions import plan_gemm
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

# What c has in common with d. A plan cannot see this, as it knows no addresses.
Sharing = Literal["nothing", "storage", "address"]


def _define(order: str) -> Callable[..., None]:
    """`order` has a letter for a and one for b. "nt" is K last in both."""
    name = f"fp8_gemm_{order}"
    operation = Operation(name, (*TENSOR_NAMES, "c"), functools.partial(_plan, order), optional=("c",))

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
        alpha: None = None,
        epilogue: None = None,
    ) -> None:
        """Write `c + a @ b` into `d`.

        Args:
            a: A pair `(data, scales)`: [M, K] for nt and nn, [K, M] for tn and tt.
            b: A pair: [N, K] for nt and tt, [K, N] for nn and tn. Scales are transposed with their data.
            d: [M, N], in BF16, FP16 or FP32. It must not overlap a or b.
            c: Like `d`, and may be `d` or overlap it.
            recipe: The scale blocks `(gran_m, gran_n, gran_k)`. By default the shapes of the scales give them.
            recipe_a: `(gran_m, gran_k)`, with `recipe_b` and in place of `recipe`.
            recipe_b: `(gran_n, gran_k)`.
            compiled_dims: Has no effect: it only tells DeepGEMM what to specialise for.
            disable_ue8m0_cast: Has no effect: scales are never rounded.
            alpha: Must be None.
            epilogue: Must be None.
        """
        if alpha is not None or epilogue is not None:
            refuse_given(name, alpha=alpha, epilogue=epilogue)
        operation(
            (*split_pair(name, "a", a), *split_pair(name, "b", b), d, c),
            "nothing" if c is None else _sharing(c, d),
            *hashable_recipes(recipe, recipe_a, recipe_b),
        )

    gemm.__name__ = gemm.__qualname__ = name
    return gemm


def _sharing(c: torch.Tensor, d: torch.Tensor) -> Sharing:
    try:
        if c is d or c.data_ptr() == d.data_ptr():
            return "address"
        return "storage" if c.untyped_storage().data_ptr() == d.untyped_storage().data_ptr() else "nothing"
    except (AttributeError, RuntimeError):
        return "nothing"  # One is no dense tensor, and the operation's checks say which.


def _plan(
    order: str,
    plan: Plan,
    a_data: View,
    a_scales: View,
    b_data: View,
    b_scales: View,
    d: View,
    c: View | None,
    sharing: Sharing,
    *recipes: Recipe | None,
) -> tuple[()]:
    a_block, b_block = operand_blocks(plan.operation, *recipes)
    a_name, a = describe_matrices(plan.operation, "a", a_data, a_scales, a_block, k_first=order[0] == "t")
    b_name, b = describe_matrices(plan.operation, "b", b_data, b_scales, b_block, k_first=order[1] == "n")
    (m, k), n = a.data.shape, b.data.shape[0]
    if b.data.shape[1] != k:
        expected = f"have K = {k} like a of shape {list(a_data.shape)}"
        raise bad_argument(plan.operation, "b", expected, f"shape {list(b_data.shape)}")
    check_output(plan.operation, "d", d, (m, n))
    plan_gemm(plan, (a_name, b_name), a, b, d, None if c is None else _addend(plan, c, d, sharing))
    return ()


def _addend(plan: Plan, c: View, d: View, sharing: Sharing) -> View:
    check_dtype(plan.operation, "c, like d,", c.dtype, (d.dtype,))
    if c.shape != d.shape:
        raise bad_argument(plan.operation, "c", f"have shape {list(d.shape)} like d", list(c.shape))
    if sharing == "nothing":
        return c
    if sharing == "address" and c.strides == d.strides:
        return d
    copy = plan.allocate(c.shape, c.dtype)
    plan.copy("copy c, which writing d could change", copy, c)
    return copy


fp8_gemm_nt = fp8_fp4_gemm_nt = fp4_gemm_nt = _define("nt")
fp8_gemm_nn = fp8_fp4_gemm_nn = _define("nn")
fp8_gemm_tn = fp8_fp4_gemm_tn = _define("tn")
fp8_gemm_tt = fp8_fp4_gemm_tt = _define("tt")
