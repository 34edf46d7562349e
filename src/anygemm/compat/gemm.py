"""The dense FP8 GEMMs, in DeepGEMM's four operand orders."""

import functools
from collections.abc import Callable
from typing import Literal

import torch

from anygemm.compat.recipes import Block, Recipe, operand_blocks, stored_block
from anygemm.core.errors import bad_argument
from anygemm.core.formats import FP8, Operand, Pair, check_dtype, describe_operand, split_pair
from anygemm.core.views import View
from anygemm.gemm.functions import check_output, plan_gemm
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

_TENSOR_NAMES = ("the data of a", "the scales of a", "the data of b", "the scales of b", "d", "c")
_FP4_DTYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)

# What c has in common with d. A plan cannot see this, as it knows no addresses.
Sharing = Literal["nothing", "storage", "address"]


def _define(order: str) -> Callable[..., None]:
    """`order` has a letter for a and one for b. "nt" is K last in both."""
    name = f"fp8_gemm_{order}"
    operation = Operation(name, _TENSOR_NAMES, functools.partial(_plan, order), optional=("c",))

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
            argument, value = ("epilogue", epilogue) if alpha is None else ("alpha", alpha)
            raise bad_argument(name, argument, "be None, as anygemm does not support it", repr(value))
        operation(
            (*split_pair(name, "a", a), *split_pair(name, "b", b), d, c),
            "nothing" if c is None else _sharing(c, d),
            tuple(recipe) if type(recipe) is list else recipe,
            tuple(recipe_a) if type(recipe_a) is list else recipe_a,
            tuple(recipe_b) if type(recipe_b) is list else recipe_b,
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
    a_name, a = _describe(plan.operation, "a", a_data, a_scales, a_block, k_first=order[0] == "t")
    b_name, b = _describe(plan.operation, "b", b_data, b_scales, b_block, k_first=order[1] == "n")
    (m, k), n = a.data.shape, b.data.shape[0]
    if b.data.shape[1] != k:
        expected = f"have K = {k} like a of shape {list(a_data.shape)}"
        raise bad_argument(plan.operation, "b", expected, f"shape {list(b_data.shape)}")
    check_output(plan.operation, "d", d, (m, n))
    plan_gemm(plan, (a_name, b_name), a, b, d, None if c is None else _addend(plan, c, d, sharing))
    return ()


def _describe(
    operation: str, name: str, data: View, scales: View, block: Block | None, k_first: bool
) -> tuple[str, Operand]:
    """The operand with K last, and what messages call it in that form."""
    if data.dtype in _FP4_DTYPES:
        raise bad_argument(operation, f"the data of {name}", f"be {FP8}, as anygemm does not support FP4", data.dtype)
    if data.ndim != 2:
        raise bad_argument(operation, f"the data of {name}", "have 2 dimensions", f"shape {list(data.shape)}")
    if k_first:
        name, data, scales = f"{name}.T", data.transposed(), scales.transposed() if scales.ndim == 2 else scales
    if block is not None:
        block = stored_block(block, data.shape[0], scales.shape, scales.dtype)
    return name, describe_operand(operation, name, data, scales, block)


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
