"""Bring a quantised pair of any format into the one that kernels read: merged axes, and FP32 or MX scales."""

from collections.abc import Collection
from typing import Literal

import torch

from anygemm.core.dtypes import FLOAT_DTYPES, FP4, NVFP4_WORDS, PACKED_UE8M0, UE8M0
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import ALIGNMENT, MAX_LENGTH, View
from anygemm.formats import nvfp4
from anygemm.formats.backends import BACKENDS, reference
from anygemm.formats.operands import Operand
from anygemm.formats.records import MX_BLOCK, WHOLE_AXIS
from anygemm.runtime.plan import Plan

Words = Literal["mxfp4", "mxfp8", "nvfp4"]  # The formats whose scales a kernel may read four at a time.


def flatten_operand(plan: Plan, name: str, operand: Operand, keep: int = 1, keeps: Collection[Words] = ()) -> Operand:
    """Merge all but the last `keep` axes of a non-empty operand into one, and make its scales FP32.

    `keeps` names the kinds of words that the reader takes instead, where that takes no copy.
    """
    data, scales, block = operand.data, operand.scales, operand.block
    if ("mxfp4" if operand.format.element == FP4 else "mxfp8") in keeps and (words := _mx_words(operand)):
        scales, block = words, (1,) * (data.ndim - 1) + (MX_BLOCK,)
    elif scales.dtype != torch.float32 and not (operand.format.is_nvfp4 and "nvfp4" in keeps):
        scales = _widen_scales(plan, name, scales, ceil_div(operand.shape[-1], block[-1]))
    leading, counts = data.shape[:-keep], scales.shape[:-keep]
    if counts == leading:
        merged_block = 1
    elif len(leading) == 1:
        merged_block = block[0]
    elif set(counts) == {1}:
        merged_block = WHOLE_AXIS
    else:
        repeated = plan.allocate(leading + scales.shape[-keep:], torch.float32)
        plan.compute(f"repeat the scales of {name} by row", _repeat, repeated, scales, block[:-keep])
        scales, merged_block = repeated, 1
    flat_scales = plan.flatten(f"the scales of {name}", scales, keep)
    return Operand.of(plan.flatten(name, data, keep), flat_scales, (merged_block, *((1,) * keep + block)[-keep:]))


def align_rows(plan: Plan, summary: str, data: View, multiple: int = ALIGNMENT) -> View:
    """Copy matrices into contiguous rows, padded with zeros to a multiple of elements."""
    copy = plan.allocate((*data.shape[:-1], align(data.shape[-1], multiple)), data.dtype)
    plan.choose(BACKENDS).plan_copy(plan, summary, data, copy)
    return copy


def gatherable(plan: Plan, data: View) -> View:
    """For a gather that copies whole vectors, from aligned rows with a 32-bit stride."""
    if data.shape[1] % ALIGNMENT or (data.shape[0] > 1 and data.strides[0] > MAX_LENGTH):
        return align_rows(plan, "copy the tokens into rows of whole vectors", data)
    return data


def _mx_words(operand: Operand) -> View | None:
    """MXFP8's bytes are not taken as words, which would round FP16 tokens to BF16."""
    data, scales, held = operand
    if not (held.block[-1] == MX_BLOCK and scales.shape[:-1] == data.shape[:-1]):
        return None
    if scales.dtype == UE8M0 and held.element == FP4:
        return scales.as_words()
    return scales if scales.dtype == PACKED_UE8M0 else None


def _widen_scales(plan: Plan, name: str, scales: View, columns: int) -> View:
    wide = plan.allocate((*scales.shape[:-1], columns), torch.float32)
    keep = 1 if scales.flattened(1) else 2
    source, destination = plan.flatten(f"the scales of {name}", scales, keep), plan.flatten(name, wide, keep)
    if scales.dtype == NVFP4_WORDS:
        plan.compute(f"widen the NVFP4 scales of {name}", nvfp4.widen_scales, source, destination)
    elif scales.dtype in FLOAT_DTYPES:
        plan.choose(BACKENDS).plan_copy(plan, f"widen the 16-bit scales of {name}", source, destination)
    else:
        plan.choose(BACKENDS).plan_widen_scales(plan, f"widen the UE8M0 scales of {name}", source, destination)
    return wide


def _repeat(out: torch.Tensor, scales: torch.Tensor, block: tuple[int, ...]) -> None:
    out.copy_(reference.repeat_scales(scales, out.shape[: len(block)], block))
