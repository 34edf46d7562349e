"""Tiles and arguments for the kernels that quantise and convert."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from anygemm.core.dtypes import FP4, PACKED_UE8M0
from anygemm.core.integers import ceil_div, log2
from anygemm.core.views import View
from anygemm.formats.operands import Operand
from anygemm.formats.scheme import Scheme
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices
from anygemm.runtime.plan import Plan

_WIDE_TILE_ROWS = 1024  # From here on bandwidth counts, not latency, so each thread keeps more loads in flight.


def plan_quantize(plan: Plan, x: View, data: View, scales: View, scheme: Scheme) -> None:
    block_rows, block_columns = scheme.block
    column_major = x.strides[1] == 1 and x.strides[2] > 1 and x.shape[1] > 1
    tile = max(block_rows, 64 if column_major else 16), max(128, block_columns * scheme.format.scales_per_item)
    if tile == (16, 128) and x.shape[2] % 256 == 0 and x.shape[0] * x.shape[1] >= _WIDE_TILE_ROWS:
        tile = 16, 256
    if scheme.scale_dtype == PACKED_UE8M0:
        scales = scales.as_bytes()._replace(strides=(*scales.as_bytes().strides[:2], 1))
    arguments = {
        "x": Matrices.vectorised(x),
        "data": Matrices.vectorised(data),
        "scales": Matrices.scattered(scales),
        "scale_columns": scales.shape[2] * scheme.format.scales_per_item,
        "floor": scheme.floor,
    }
    constants = {"BLOCK_ROWS": block_rows, "BLOCK_COLUMNS": block_columns, "POWER_OF_TWO": scheme.power_of_two}
    constants["FP4"] = scheme.dtype == FP4
    summary = f"{block_rows}x{block_columns} scale blocks"
    _launch(plan, "quantize_blocks", summary, x.shape, tile, arguments, constants, vectors_down=column_major)


def plan_dequantize(plan: Plan, operand: Operand, out: View) -> None:
    batch_block, row_block, column_block = operand.block
    arguments = {
        "data": Matrices.vectorised(operand.data),
        "scales": Matrices.scattered(operand.scales),
        "out": Matrices.vectorised(out),
        "batch_shift": log2(batch_block),
        "row_shift": log2(row_block),
    }
    constants = {"COLUMN_SHIFT": log2(column_block), "FP4": operand.format.element == FP4}
    _launch(plan, "dequantize_blocks", "apply the scales", out.shape, (16, 128), arguments, constants)


def plan_widen_scales(plan: Plan, summary: str, scales: View, out: View) -> None:
    arguments = {"codes": Matrices.scattered(scales.as_bytes()), "out": Matrices.scattered(out)}
    constants = {"PACKING": torch.int32.itemsize if scales.dtype == PACKED_UE8M0 else 1}
    _launch(plan, "widen_ue8m0", summary, (1, *out.shape)[-3:], (32, 16), arguments, constants)


def plan_copy(plan: Plan, summary: str, source: View, out: View) -> None:
    arguments: dict[str, Any] = {"source": Matrices.vectorised(source), "out": Matrices.vectorised(out)}
    arguments["source_columns"] = Hinted(source.shape[-1], wide=False)
    constants = {"WHOLE_VECTORS": source.strides[-2] == 1 and source.shape[-2] % 16 == 0}
    _launch(plan, "copy_matrix", summary, (1, *out.shape)[-3:], (64, 128), arguments, constants)


def _launch(
    plan: Plan,
    kernel: str,
    summary: str,
    shape: Sequence[int],
    tile: tuple[int, int],
    arguments: dict[str, Any],
    constants: dict[str, Any],
    vectors_down: bool = False,
) -> None:
    (batches, rows, columns), (tile_rows, tile_columns) = shape, tile
    tiles = batches * ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns)
    height = Hinted(rows, wide=False) if vectors_down else rows
    extent = {"tiles": tiles, "rows": height, "columns": Hinted(columns, wide=False)}
    tiling: dict[str, Hashable] = {"ROWS": tile_rows, "COLUMNS": tile_columns, "ARCH": plan.device.capability}
    call = KernelCall(
        f"anygemm.formats.backends.portable.device.kernels:{kernel}",
        arguments | extent,
        constants | tiling,
        grid=plan.grid(tiles),
        warps=8 if tile_rows * tile_columns > 8192 else 4,
        summary=f"{summary} in {tile_rows}x{tile_columns} tiles",
    )
    plan.launch(call)
