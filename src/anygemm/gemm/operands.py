"""Bring a product's operands into the form that its back end needs. A copy is far cheaper than loading bytewise."""

from typing import Literal

import torch

from anygemm.core.dtypes import FP8, PACKED_UE8M0
from anygemm.core.views import ALIGNMENT, MAX_LENGTH, View
from anygemm.formats.backends import BACKENDS as FORMAT_BACKENDS
from anygemm.formats.conversions import align_rows, flatten_operand, gatherable
from anygemm.formats.operands import Operand
from anygemm.gemm.backend import Needs
from anygemm.gemm.problem import GemmOperand, Unscaled
from anygemm.runtime.plan import Plan

Order = Literal["either", "k_last", "k_first"]  # Which axis of BF16 matrices a kernel needs to be contiguous.


def merge_leading_axes(plan: Plan, name: str, factor: GemmOperand, needs: Needs, keep: int = 1) -> GemmOperand:
    """BF16 operands come with no axes to merge."""
    return flatten_operand(plan, name, factor, keep, needs.words) if isinstance(factor, Operand) else factor


def loadable(plan: Plan, name: str, factor: GemmOperand, needs: Needs, order: Order = "either") -> GemmOperand:
    """The factor itself, or a copy whose K may be padded with zeros."""
    if not needs.contiguous:
        return factor
    if isinstance(factor, Unscaled):
        return _loadable_values(plan, name, factor, order)
    data = factor.data
    if data.strides[-1] != 1 and data.shape[-1] > 1:
        fault, remedy = "is not contiguous along K", "Store it with unit stride along K"
    elif factor.shape[-1] % needs.k_multiple:
        fault, remedy = f"has a K that is not a multiple of {needs.k_multiple}", "Pad K with zeros"
    elif needs.aligned_rows and not data.has_aligned_rows:
        fault, remedy = "has rows that are not 16-byte aligned, or that overlap", "Make it contiguous and aligned"
    else:
        return factor
    plan.miss_tuned_path(f"{name} {fault}, so each call copies it first", remedy)
    multiple = max(needs.k_multiple // factor.format.values_per_item, ALIGNMENT)
    copy = align_rows(plan, f"copy {name} into aligned rows", data, multiple)
    return factor._replace(
        data=copy if needs.aligned_rows else copy._replace(shape=data.shape)
    )  # Padding has no scale.


def loadable_experts(plan: Plan, name: str, weight: GemmOperand, needs: Needs, order: Order = "either") -> GemmOperand:
    """For weights that several products of one call read. Their shape gives K, so padding shows only if needed."""
    weight = merge_leading_axes(plan, name, weight, needs, 2)
    copy = loadable(plan, name, weight, needs, order)
    return copy._replace(data=copy.data._replace(shape=weight.data.shape)) if needs.k_multiple == 1 else copy


def gatherable_tokens(plan: Plan, name: str, tokens: Operand, needs: Needs) -> GemmOperand:
    """Likewise for tokens that are gathered from where they lie."""
    copy = loadable(plan, name, merge_leading_axes(plan, name, tokens, needs), needs)
    return copy._replace(data=gatherable(plan, copy.data)) if needs.gathers_vectors else copy


def abutting(plan: Plan, name: str, weight: GemmOperand) -> GemmOperand:
    """With no gaps between the experts' matrices."""
    if weight.data.flattened(1):
        return weight
    plan.miss_tuned_path(f"the experts of {name} lie apart, so each call copies it", "Make it contiguous")
    copy = align_rows(plan, f"copy {name} into one matrix", weight.data)
    return weight._replace(data=copy._replace(shape=weight.data.shape))


def _loadable_values(plan: Plan, name: str, values: Unscaled, order: Order) -> Unscaled:
    data = values.data
    has_aligned_columns = values.is_transposed and data.transposed().has_aligned_rows
    if (order != "k_first" and data.has_aligned_rows) or (order != "k_last" and has_aligned_columns):
        return values
    along = {"either": "either axis", "k_last": "K", "k_first": "the axis other than K"}[order]
    plan.miss_tuned_path(
        f"{name} has no contiguous, 16-byte aligned runs along {along}, so each call copies it first",
        "Make it contiguous and aligned",
    )
    source = data.transposed() if order == "k_first" else data
    copy = align_rows(plan, f"copy {name} into aligned rows", source)._replace(shape=source.shape)
    return Unscaled(copy.transposed() if order == "k_first" else copy)


def float_tokens(plan: Plan, name: str, x: View, weight: GemmOperand) -> Unscaled:
    """For a weight-only product with a loadable weight: aligned rows in 16 bits, as long as the weight's.

    FP32 is rounded to BF16. So is FP16 for FP4 or packed exponents, as those scales do not fit FP16.
    """
    rows, k = plan.flatten(name, x), weight.shape[-1]
    fits_fp16 = weight.format.element == FP8 and weight.format.scale != PACKED_UE8M0
    dtype = x.dtype if x.dtype == torch.float16 and fits_fp16 else torch.bfloat16
    has_short_stride = rows.shape[0] == 1 or 2 * rows.strides[0] <= MAX_LENGTH
    if rows.dtype == dtype and rows.shape[1] == k and rows.has_aligned_rows and has_short_stride:
        return Unscaled(rows)
    copy = plan.allocate((rows.shape[0], k), dtype)
    plan.choose(FORMAT_BACKENDS).plan_copy(plan, f"copy {name} into aligned rows of 16-bit floats", rows, copy)
    return Unscaled(copy)
