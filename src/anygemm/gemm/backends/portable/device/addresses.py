"""Where the portable main loops find an operand's rows and scales."""

import triton
import triton.language as tl

from anygemm.gemm.backends.portable.records import OperandArgs, RowRange
from anygemm.gemm.device.row_order import interleaved, shuffled
from anygemm.primitives.fp8 import decode_ue8m0


@triton.jit
def stored_rows(side: OperandArgs, run: RowRange, COUNT: tl.constexpr) -> tl.tensor:
    """Rows past the end repeat the last one, which is cheaper than masking them, and are never stored."""
    rows = tl.minimum(run.first + tl.arange(0, COUNT), run.end - 1)
    if side.sources is not None:
        rows = tl.load(side.sources + rows)
    return rows


@triton.jit
def row_offsets(side: OperandArgs, run: RowRange, rows: tl.tensor) -> tl.tensor:
    if side.data_run is not None:
        rows = interleaved(rows, side.rows // 2, side.data_run)
    return tl.cast(run.expert, tl.int64) * side.expert_stride + rows.to(tl.int64) * side.row_stride


@triton.jit
def scales_at(side: OperandArgs, run: RowRange, rows: tl.tensor, along: tl.tensor) -> tl.tensor:
    if side.scale_run is not None:
        rows = interleaved(rows, side.rows // 2, side.scale_run)
    if side.shuffles_scales is not None:
        rows = shuffled(rows)
    offsets = (rows >> side.row_shift).to(tl.int64) * side.scale_row_stride
    offsets += (tl.cast(run.expert, tl.int64) >> side.expert_shift) * side.scale_expert_stride
    return side.scales + offsets + (tl.cast(along, tl.int64) >> side.k_shift) * side.scale_k_stride


@triton.jit
def load_data(addresses: tl.tensor, inside_k: tl.tensor, exists: tl.tensor, MASKS_K: tl.constexpr) -> tl.tensor:
    """`exists` masks rows, unless it is None."""
    if MASKS_K:
        values = tl.load(addresses, inside_k if exists is None else inside_k & exists, other=0.0)
    elif exists is not None:
        values = tl.load(addresses, exists, other=0.0)
    else:
        values = tl.load(addresses)
    return values


@triton.jit
def load_scales(side: OperandArgs, run: RowRange, rows: tl.tensor, along: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """In FP32, from either form. `inside` is a mask or None."""
    addresses = scales_at(side, run, rows, along)
    scales = tl.load(addresses) if inside is None else tl.load(addresses, inside, other=0)
    if side.scales.dtype.element_ty == tl.int32:
        scales = decode_ue8m0((scales >> (along // 32 % 4 * 8)) & 0xFF)
    return scales
