"""What the launches of the Hopper kernel have in common."""

from typing import Any

import torch

from anygemm.core.dtypes import PACKED_UE8M0
from anygemm.core.integers import align, log2, lowest_bit
from anygemm.core.views import ALIGNMENT, View
from anygemm.gemm.backends.hopper.records import FP4_COLUMNS, ROW_BYTES, RUN_ROWS, SQUARE, Fp4Scales, Output, Side, Tile
from anygemm.gemm.backends.hopper.tiling import Demands
from anygemm.gemm.problem import K_BLOCK, Factor, Gaps, RowOrder, Unscaled, scale_depth
from anygemm.runtime.kernels import Hinted, KernelCall, Long, Matrices, Pointer, TensorMap, cache_policy


def staged_size(out: View) -> int:
    """The bytes of an element, or 0 where TMA cannot address the output."""
    size = out.dtype.itemsize
    return size if out.has_aligned_rows and out.shape[-1] * size % ALIGNMENT == 0 else 0


def adds_in_l2(out: View, addend: View | None) -> bool:
    """Whether staged stores can add to the output, so that the kernel need not load it."""
    return addend == out and out.dtype == torch.float32 and staged_size(out) > 0


def demands(
    a: Factor, b: Factor, staged_size: int, is_crowded: bool, can_swap: bool = False, loads_terms: bool = False
) -> Demands:
    if isinstance(b, Unscaled):
        return Demands(staged_size=staged_size, can_swap=can_swap, transposes=(is_transposed(a), b.is_transposed))
    if b.is_fp4:
        fp4: Fp4Scales = "words" if b.scales.dtype == PACKED_UE8M0 else "floats"
        can_swap &= fp4 == "floats" or b.shape[-1] % K_BLOCK == 0  # Past K, a byte of a word may be NaN.
        return Demands(scale_depth(a, a), 128, staged_size, is_crowded, can_swap, fp4=fp4)
    return Demands(scale_depth(a, b), min(b.block[-2], 128), staged_size, is_crowded, can_swap, loads_terms=loads_terms)


def side(symbol: str, operand: Factor, box_rows: int, read_once: bool, alignment: int = 128) -> Side:
    """Tiles start at multiples of `alignment`."""
    data, policy = operand.data, cache_policy(read_once)
    by_expert = Hinted(1) if data.ndim == 3 else None
    if is_transposed(operand):
        return Side(TensorMap(symbol, data.transposed(), (SQUARE, SQUARE)), policy, align(box_rows, SQUARE), by_expert)
    if isinstance(operand, Unscaled):
        return Side(TensorMap(symbol, data, (box_rows, SQUARE)), policy, box_rows, by_expert)
    scales, block = operand.scales, operand.block
    # Whether FP4 scales fold must not depend on what an earlier tile left in the rows past the end.
    is_expanded = operand.is_fp4 and symbol == "right_map"
    box, whole = ((FP4_COLUMNS, ROW_BYTES // 2), FP4_COLUMNS) if is_expanded else ((box_rows, ROW_BYTES), 4)
    has_runs = block[-2] == 1 and alignment % 4 == scales.shape[-2] % whole == 0
    has_runs = has_runs and scales.transposed().has_aligned_rows
    if scales.dtype == PACKED_UE8M0:
        block = (*block[:-1], K_BLOCK)  # Of a word.
    matrix = Pointer(scales, hinted=False), *map(Long, scales.strides[-2:]), *map(log2, block[-2:]), int(has_runs)
    experts = (Long(scales.strides[0]), log2(block[0])) if by_expert else (None, None)
    return Side(TensorMap(symbol, data, box), policy, box[0], by_expert, *matrix, *experts)


def reordered(side: Side, order: RowOrder) -> Side:
    """For a batch of weights with no gaps between them."""
    data = side.map.view
    experts, rows, columns = data.shape
    if order.data_run:
        runs = (experts * rows // (2 * RUN_ROWS), 2 * RUN_ROWS, columns)
        view = data._replace(shape=runs, strides=(2 * RUN_ROWS * data.strides[1], *data.strides[1:]))
        box_rows = min(lowest_bit(side.box_rows), 128)  # So that no box has both gates and ups.
        by_runs = TensorMap(side.map.symbol, view, (RUN_ROWS, side.map.box[1]), box_rows // RUN_ROWS)
        side = side._replace(map=by_runs, half=rows // 2, run_box_rows=box_rows)
    if order.scale_run:
        side = side._replace(half=rows // 2, scale_run=order.scale_run, has_runs=0)
    return side._replace(shuffles_scales=Hinted(1), has_runs=0) if order.shuffles_scales else side


def output_map(out: View, tile: Tile) -> TensorMap:
    return TensorMap("output_map", out, (16, tile.strip(out.dtype.itemsize)))


def output(
    out: View,
    tile: Tile,
    staged: bool,
    addend: View | None = None,
    bias: View | None = None,
    alpha: float | None = None,
    gaps: Gaps | None = None,
) -> tuple[Output, str]:
    """The kernel's argument, and the epilogue that takes it."""
    epilogue = "store_staged" if staged else "store_direct"
    is_addend = Hinted(1) if staged and addend == out else None
    if staged and bias is None and adds_in_l2(out, addend):
        epilogue, addend = "add_staged", None
    bias_pointer, _, bias_stride = _strided(bias, False)
    strided = *_strided(out, tile.swapped), *_strided(addend, tile.swapped), bias_pointer, bias_stride
    experts = _expert_stride(out), _expert_stride(addend)
    spacing = (gaps.left + gaps.right, gaps.left, gaps.middle) if gaps else (None, None, None)
    return Output(output_map(out, tile) if staged else None, *strided, *experts, alpha, is_addend, *spacing), epilogue


def kernel_call(name: str, arguments: dict[str, Any], epilogue: str, tile: Tile, **launch: Any) -> KernelCall:
    return KernelCall(
        f"anygemm.gemm.backends.hopper.device.kernels:{name}",
        arguments,
        {"EPILOGUE": epilogue, "TILE": tile},
        warps=tile.warps,
        registers=tile.registers.launch,
        extra_warps=tile.extra_warps,
        **launch,
    )


def _strided(view: View | None, transposed: bool) -> tuple[Any, Any, Any]:
    found = Matrices.optional(view, transposed)
    return (found.pointer, found.row_stride, found.column_stride) if found else (None, None, None)


def _expert_stride(view: View | None) -> Long | None:
    return Long(view.strides[0]) if view and view.ndim == 3 else None


def is_transposed(operand: Factor) -> bool:
    return isinstance(operand, Unscaled) and operand.is_transposed
