"""What the dense and the grouped launch of the Hopper kernel have in common."""

from typing import Any

from anygemm.core.formats import Operand
from anygemm.core.integers import log2
from anygemm.core.views import ALIGNMENT, View
from anygemm.gemm.hopper.records import LOADER_WARPS, Output, Side, Tile
from anygemm.gemm.problem import K_BLOCK
from anygemm.runtime.kernels import KernelCall, Long, Matrices, Pointer, TensorMap, cache_policy


def staged_size(out: View) -> int:
    """The bytes of an element, or 0 where TMA cannot address the output."""
    size = out.dtype.itemsize
    return size if out.has_aligned_rows and out.shape[-1] * size % ALIGNMENT == 0 else 0


def side(symbol: str, operand: Operand, box_rows: int, read_once: bool) -> Side:
    data, scales, block = operand
    experts = (Long(scales.strides[0]), log2(block[0])) if data.ndim == 3 else (None, None)
    return Side(
        TensorMap(symbol, data, (box_rows, K_BLOCK)),
        Pointer(scales, hinted=False),
        Long(scales.strides[-2]),
        Long(scales.strides[-1]),
        log2(block[-2]),
        log2(block[-1]),
        cache_policy(read_once),
        box_rows,
        *experts,
    )


def output_map(out: View, tile: Tile) -> TensorMap:
    return TensorMap("output_map", out, (16, tile.strip(out.dtype.itemsize)))


def output(out: View, addend: View | None, bias: View | None, tile: Tile, staged: bool) -> Output:
    bias_pointer, _, bias_stride = _strided(bias, False)
    strided = *_strided(out, tile.swapped), *_strided(addend, tile.swapped), bias_pointer, bias_stride
    return Output(output_map(out, tile) if staged else None, *strided, Long(out.strides[0]) if out.ndim == 3 else None)


def kernel_call(name: str, arguments: dict[str, Any], epilogue: str, tile: Tile, **launch: Any) -> KernelCall:
    return KernelCall(
        f"anygemm.gemm.hopper.kernels:{name}",
        arguments,
        {"EPILOGUE": epilogue, "TILE": tile},
        warps=tile.warps,
        registers=tile.registers,
        extra_warps=LOADER_WARPS,
        **launch,
    )


def _strided(view: View | None, transposed: bool) -> tuple[Any, Any, Any]:
    found = Matrices.optional(view, transposed)
    return (found.pointer, found.row_stride, found.column_stride) if found else (None, None, None)
