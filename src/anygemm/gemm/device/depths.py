"""Read a K-grouped layout, in Triton and Gluon kernels alike. Any contents give groups inside the operands.

A kernel calls `read_size` for several groups, and passes the exclusive prefix sums of `strides` to `locate`.
"""

import triton
import triton.language as tl

from anygemm.gemm.device.segments import entry
from anygemm.gemm.layout import KGroupLayout


@triton.jit
def read_size(layout: KGroupLayout, group: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A group's length along K, or 0 for a group past the last."""
    index = tl.minimum(group, layout.groups - 1)
    size = _clamp(entry(layout, index), layout.depth)
    if KIND == "ends":
        size = tl.maximum(size - _start_after_previous(layout, index), 0)
    return tl.where(group < layout.groups, size, 0)


@triton.jit
def strides(layout: KGroupLayout, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The distance along K from a group of this size to the next one, in the data and in the scales."""
    scaled = _round_up(size, layout.scale_padding)
    return _round_up(size, layout.alignment), _round_up(scaled, tl.maximum(layout.scale_alignment, 1))


@triton.jit
def locate(
    layout: KGroupLayout,
    group: tl.tensor,
    size: tl.tensor,
    before: tl.tensor,
    scales_before: tl.tensor,
    KIND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where along K a group's data starts, where its scales start, and its size clamped to fit both."""
    if KIND == "ends":
        start = _start_after_previous(layout, tl.minimum(group, layout.groups - 1))
    else:
        limit = _round_up(layout.depth, layout.alignment)
        start = _clamp(before, limit) // layout.alignment * layout.alignment  # The sum may have wrapped.
    scale_start = tl.where(layout.scale_alignment > 0, _clamp(scales_before, layout.scaled_depth), start)
    room = tl.minimum(layout.depth - start, layout.scaled_depth - scale_start)
    return start, scale_start, _clamp(size, tl.maximum(room, 0))


@triton.jit
def _start_after_previous(layout: KGroupLayout, group: tl.tensor) -> tl.tensor:
    end = tl.where(group > 0, _clamp(entry(layout, tl.maximum(group - 1, 0)), layout.depth), 0)
    return _round_up(end, layout.alignment)


@triton.jit
def _clamp(position: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(position, 0), limit)


@triton.jit
def _round_up(length: tl.tensor, multiple: tl.tensor) -> tl.tensor:
    return (length + multiple - 1) // multiple * multiple
