"""The GEMMs with groups along K, which give the gradients of the experts' weights."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from anygemm.compat.arguments import (
    Sharing,
    define,
    describe_addend,
    describe_matrices,
    refuse_given,
    sharing,
)
from anygemm.compat.recipes import Block, Recipe, split_recipe, stored_block
from anygemm.compat.settings import get_mk_alignment_for_contiguous_layout
from anygemm.core.checks import check_count, check_dtype, check_flag, check_output
from anygemm.core.dtypes import FP4_DTYPES, FP8, PACKED_UE8M0, SCALES_PER_WORD
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import View
from anygemm.formats.operands import Operand, check_formats, refuse_nvfp4_bytes, value_shape
from anygemm.formats.records import BLOCKS
from anygemm.gemm.k_grouped import check_k_group_layout, plan_k_grouped
from anygemm.gemm.problem import K_BLOCK, GemmOperand, KGroups
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

Sizes = Sequence[int] | None


def _define_fp8(order: str) -> Callable[..., None]:
    name = f"k_grouped_fp8_gemm_{order}_contiguous"
    operation = _define(name, is_flat=order == "nt")

    def gemm(
        a: Pair,
        b: Pair,
        d: torch.Tensor,
        ks_cpu: Sizes = None,
        grouped_layout: torch.Tensor | None = None,
        c: torch.Tensor | None = None,
        recipe: Recipe = (1, 1, 128),
        compiled_dims: str = "mn",
        use_psum_layout: bool = False,
        use_padded_sf_layout: bool | None = False,
        epilogue: None = None,
        *,
        ks: Sizes = None,
    ) -> None:
        """Write `c[g]` plus the product of group g's run of K into `d[g]`.

        An empty group gives `c[g]`, or zeros. What lies between groups may hold anything. For nt, each matrix's rows
        are padded to the alignment. For tn, data that is not contiguous along K is copied in each call. The scales of
        `a` and `b` must both be packed or neither, and each group's packed scales start a new word.

        Sizes are read on the device, so a group that runs past the end of the data or scales is cut short. Only
        `ks_cpu` can make that an error, and with `use_psum_layout` only for the data.

        Args:
            a: A pair `(data, scales)`. For tn, [K, M] and [blocks, M]. For nt, the groups' row-major [M, K_g]
                matrices one after another in a vector, and [M, blocks]. Each group has scale blocks of its own.
            b: Likewise, with N for M.
            d: [G, M, N], in BF16, FP16 or FP32.
            ks_cpu: The groups' sizes. They are only checked, and may be left out.
            grouped_layout: int32 [G]: the sizes, which are multiples of the alignment setting. With
                `use_psum_layout`, where each group ends; the next starts on the following multiple.
            c: Like `d`, and may be `d`.
            recipe: The scale blocks `(gran_m, gran_n, gran_k)`.
            compiled_dims: Has no effect.
            use_psum_layout: Which of its two forms `grouped_layout` has.
            use_padded_sf_layout: A group has scales for its size rounded up to the alignment, not for its size.
            epilogue: Must be None.
            ks: Another name for `ks_cpu`.
        """
        tensors = (*split_pair(name, "a", a), *split_pair(name, "b", b), d, c, grouped_layout)
        is_padded = False if use_padded_sf_layout is None else use_padded_sf_layout  # Some forks put epilogue there.
        _call(operation, tensors, ks_cpu, ks, use_psum_layout, is_padded, recipe, epilogue)

    gemm.__name__ = gemm.__qualname__ = name
    return gemm


def k_grouped_fp4_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: torch.Tensor,
    ks_cpu: Sizes = None,
    grouped_layout: torch.Tensor | None = None,
    c: torch.Tensor | None = None,
    recipe: Recipe = (1, 1, 32),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: None = None,
    *,
    ks: Sizes = None,
) -> None:
    """`k_grouped_fp8_gemm_tn_contiguous` for FP4 data of shapes [M, K / 2] and [N, K / 2]. Scales are as there."""
    tensors = (*split_pair(_fp4.name, "a", a), *split_pair(_fp4.name, "b", b), d, c, grouped_layout)
    _call(_fp4, tensors, ks_cpu, ks, use_psum_layout, False, recipe, epilogue)


def k_grouped_bf16_gemm_tn_contiguous(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    ks_cpu: Sizes = None,
    grouped_layout: torch.Tensor | None = None,
    c: torch.Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: None = None,
    *,
    ks: Sizes = None,
) -> None:
    """`k_grouped_fp8_gemm_tn_contiguous` for BF16 tensors of shapes [K, M] and [K, N]."""
    _call(_bf16, (a, None, b, None, d, c, grouped_layout), ks_cpu, ks, use_psum_layout, False, None, epilogue)


def _call(operation: Operation, tensors: Sequence[Any], ks_cpu: Sizes, ks: Sizes, *options: Any) -> None:
    is_psum, is_padded, recipe, epilogue = options
    refuse_given(operation.name, epilogue=epilogue)
    if ks is not None and ks_cpu is not None:
        raise bad_argument(operation.name, "ks", "be None when ks_cpu is given, as they are one argument", ks)
    sizes: Any = ks if ks_cpu is None else ks_cpu
    recipe = tuple(recipe) if type(recipe) is list else recipe
    operation(tensors, sizes, get_mk_alignment_for_contiguous_layout(), is_psum, is_padded, recipe)


def _adapt(
    name: str, tensors: Sequence[Any], sizes: Sizes, alignment: int, is_psum: bool, *options: Hashable
) -> tuple[Hashable, ...]:
    """Only the count and the sum of the sizes reach the plan, as the sizes change with each batch."""
    if not check_flag(name, "use_psum_layout", is_psum):
        alignment = math.gcd(alignment, K_BLOCK)  # DeepGEMM takes multiples of 128 here whatever the setting.
    if not isinstance(sizes, (list, tuple, type(None))):
        raise bad_argument(name, "ks_cpu", "be a list of integers or None", type(sizes).__name__)
    counted = [check_count(name, "each of ks_cpu", size) for size in sizes or ()]
    if not is_psum and any(size % alignment for size in counted):
        raise bad_argument(name, "ks_cpu", f"hold multiples of {alignment}, unless use_psum_layout is True", counted)
    return sharing(tensors), len(counted), sum(counted), alignment, is_psum, *options


def _plan(
    is_flat: bool,
    dtypes: Sequence[torch.dtype],
    plan: Plan,
    a_data: View,
    a_scales: View | None,
    b_data: View,
    b_scales: View | None,
    d: View,
    c: View | None,
    layout: View,
    shared: Sharing,
    listed_groups: int,
    listed_depth: int,
    alignment: int,
    is_psum: bool,
    is_padded: bool,
    recipe: Recipe | None,
) -> tuple[()]:
    name = plan.operation
    check_k_group_layout(name, "grouped_layout", layout)
    (groups,), depths = layout.shape, KGroups("ends" if is_psum else "sizes", layout, alignment, is_flat=is_flat)
    if d.ndim != 3 or d.shape[0] != groups:
        raise bad_argument(name, "d", f"have shape [G, M, N] with G = {groups} like grouped_layout", list(d.shape))
    if listed_groups not in (0, groups):
        raise bad_argument(name, "ks_cpu", f"have {groups} sizes like grouped_layout", listed_groups)
    if is_flat and d.numel == 0:
        return ()  # With no rows, the flat data cannot give K, and there is nothing to write.
    a: GemmOperand
    b: GemmOperand
    if a_scales is None or b_scales is None:
        a_name, a = describe_matrices(name, "a", a_data, None, None, k_first=True)
        b_name, b = describe_matrices(name, "b", b_data, None, None, k_first=True)
    else:
        check_dtype(name, "the data of a", a_data.dtype, dtypes)
        check_dtype(name, "the data of b", b_data.dtype, dtypes)
        a_name, b_name = ("a", "b") if is_flat or a_data.dtype != FP8 else ("a.T", "b.T")
        a_block, b_block = split_recipe(name, recipe)
        if (a_scales.dtype == PACKED_UE8M0) != (b_scales.dtype == PACKED_UE8M0):
            raise bad_argument(name, "the scales of a and b", "both be packed or neither", a_scales.dtype)
        scale_alignment = a_block[1] * (SCALES_PER_WORD if a_scales.dtype == PACKED_UE8M0 else 1)
        pads_scales = check_flag(name, "use_padded_sf_layout", is_padded)
        depths = depths._replace(scale_alignment=scale_alignment, pads_scales=pads_scales)
        least_depth = 0 if is_psum else listed_depth
        a = _describe_pair(name, "a", a_data, a_scales, a_block, d.shape[1], depths, least_depth)
        b = _describe_pair(name, "b", b_data, b_scales, b_block, d.shape[2], depths, least_depth)
    (m, k), n = a.shape, b.shape[0]
    if b.shape[1] != k:
        raise bad_argument(name, "b", f"have K = {k} like a of shape {list(a_data.shape)}", list(b_data.shape))
    if listed_depth > (align(k, alignment) if is_psum else k):
        raise bad_argument(name, "the sum of ks_cpu", f"be at most the operands' K = {k}", listed_depth)
    check_output(name, "d", d, (groups, m, n))
    plan_k_grouped(plan, (a_name, b_name), a, b, d, depths, describe_addend(plan, c, d, shared))
    return ()


def _describe_pair(
    operation: str, name: str, data: View, scales: View, block: Block, rows: int, depths: KGroups, least_depth: int
) -> Operand:
    """With K last. Only the device knows how many scale blocks the groups have, so their count is held to bounds."""
    if data.dtype in FP4_DTYPES:
        refuse_nvfp4_bytes(operation, f"the scales of {name}", scales.dtype, block[1], block[1])
    data, scales = check_formats(operation, name, data, scales)
    given = f"shape {list(scales.shape)}"
    if scales.ndim != 2:
        raise bad_argument(operation, f"the scales of {name}", "have 2 dimensions", given)
    if depths.is_flat:
        vector = data._replace(shape=(*data.shape, 1), strides=(*data.strides, 1)).flattened(1)
        if vector is None or data.numel % (rows * depths.alignment):
            expected = f"be a vector of {rows} rows, like d, times a multiple of {depths.alignment}"
            raise bad_argument(operation, f"the data of {name}", expected, f"shape {list(data.shape)}")
        k, step = data.numel // rows, vector.strides[0]
        data = data._replace(shape=(rows, k), strides=(k * step, step))
    elif data.ndim == 2:
        data, scales = data.transposed() if data.dtype == FP8 else data, scales.transposed()
    else:
        raise bad_argument(operation, f"the data of {name}", "have 2 dimensions", f"shape {list(data.shape)}")
    (rows, k), span = value_shape(data), depths.scale_alignment
    block = stored_block(block, rows, scales.shape, scales.dtype)
    least, most = ceil_div(least_depth, span), ceil_div(align(k, depths.alignment), span) + depths.layout.numel + 1
    if scales.shape[0] != ceil_div(rows, block[0]) or not least <= scales.shape[1] <= most:
        counts = f"{ceil_div(rows, block[0])} across K and {least} to {most} along it"
        raise bad_argument(operation, f"the scales of {name}", f"number {counts}, for blocks of {list(block)}", given)
    if scales.dtype != PACKED_UE8M0 and depths.alignment % span == 0:  # Every group then has whole scale blocks.
        needed = align(k, depths.alignment) // span
        if scales.shape[1] > needed and any(scales.shape[1] == ceil_div(k, finer) for finer in BLOCKS):
            expected = f"number {needed} along K for blocks of {span}, or come with the recipe of their finer blocks"
            raise bad_argument(operation, f"the scales of {name}", expected, given)
    return Operand.of(data, scales, block)


def _define(name: str, is_flat: bool = False, dtypes: Sequence[torch.dtype] = (FP8,)) -> Operation:
    """`dtypes` are those of a pair's data. BF16 has none."""
    planner, adapt = functools.partial(_plan, is_flat, dtypes), functools.partial(_adapt, name)
    return define(name, ("c", "grouped_layout"), planner, adapt, is_scaled=bool(dtypes))


_bf16 = _define("k_grouped_bf16_gemm_tn_contiguous", dtypes=())
_fp4 = _define("k_grouped_fp4_gemm_nt_contiguous", dtypes=FP4_DTYPES)
k_grouped_fp8_gemm_nt_contiguous = _define_fp8("nt")
k_grouped_fp8_gemm_tn_contiguous = _define_fp8("tn")
