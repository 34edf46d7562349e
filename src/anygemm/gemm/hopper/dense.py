"""Turn a dense problem and its tiling into a launch of the Hopper kernel."""

from typing import Any

import torch

from anygemm.core.formats import Operand
from anygemm.core.integers import ceil_div, log2, reciprocal
from anygemm.core.views import ALIGNMENT, View
from anygemm.gemm.hopper.records import LOADER_WARPS, DenseSchedule, Output, Side, Tile, Work
from anygemm.gemm.hopper.tiling import Demands, Tiling, choose_tiling, lay_out_memory
from anygemm.gemm.problem import K_BLOCK, Problem
from anygemm.runtime.kernels import KernelCall, Long, Matrices, Pointer, TensorMap
from anygemm.runtime.plan import Plan

_BAND_ROWS = 2048  # About the side of the square that one wave of the largest tiles covers.
# L2 policies. The normal one that `createpolicy` makes stops requests from being merged, and halves L2 bandwidth.
_EVICT_NORMAL, _EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48


def plan_gemm(plan: Plan, problem: Problem) -> None:
    (m, n, k), a, b, out = problem[:4]
    size = out.dtype.itemsize
    demands = Demands(
        scale_depth=problem.scale_depth,
        weight_block=min(b.block[0], 128),
        staged_size=size if out.has_aligned_rows and n * size % ALIGNMENT == 0 else 0,
    )
    tiling = plan.settings.tiling
    if not isinstance(tiling, Tiling):
        tiling = choose_tiling(m, n, k, demands, plan.device, plan.sms, plan.settings.deterministic)
    tile, splits, sharers = tiling
    left, right = (b, a) if tile.swapped else (a, b)
    rows, columns = (n, m) if tile.swapped else (m, n)
    down, across = tiling.extent(m, n)
    staged = demands.staged_size > 0 and not tile.swapped
    memory, shared_memory = lay_out_memory(tiling, demands, plan.device.shared_memory)
    epilogue, output = _output(problem, tile, staged)

    # TMA fills rows past the end slowly, and the stale rows that a shorter box leaves are never stored.
    left_box = min(tile.rows, rows)
    right_box = min(tile.columns, columns) if sharers == 1 else tile.columns // 2
    stage_bytes = (left_box + right_box * sharers) * K_BLOCK
    arguments = {
        "left": _side("left_map", left, left_box, read_once=across == 1),
        "right": _side("right_map", right, right_box, read_once=down == 1),
        "output": output,
        "schedule": _schedule(rows, columns, down, across, min(down, _BAND_ROWS // (tile.rows * sharers))),
        "work": Work(k, splits, *divmod(ceil_div(k, K_BLOCK), splits), sharers, stage_bytes),
        "memory": memory,
    }
    cluster = splits * sharers
    clusters = down * across if splits > 1 else min(down * across, plan.sms // cluster)  # A split has one tile.
    call = KernelCall(
        "anygemm.gemm.hopper.kernels:hopper_dense_gemm",
        arguments,
        {"EPILOGUE": epilogue, "TILE": tile},
        grid=clusters * cluster,
        warps=tile.warps,
        registers=tile.registers,
        cluster=cluster,
        shared_memory=shared_memory,
        extra_warps=LOADER_WARPS,
        summary=f"{tiling}, {memory.stages} stages, {'TMA' if staged else 'direct'} stores",
    )
    plan.launch(call)


def _output(problem: Problem, tile: Tile, staged: bool) -> tuple[str, Output]:
    """The name of the epilogue, and its arguments."""
    out, addend, bias = problem.out, problem.addend, problem.bias
    epilogue = "store_staged" if staged else "store_direct"
    if staged and addend == out and out.dtype == torch.float32 and bias is None:
        epilogue, addend = "add_staged", None
    tensor_map = TensorMap("output_map", out, (16, tile.strip(out.dtype.itemsize))) if staged else None
    bias_pointer, _, bias_stride = _strided(bias, False)
    return epilogue, Output(
        tensor_map, *_strided(out, tile.swapped), *_strided(addend, tile.swapped), bias_pointer, bias_stride
    )


def _schedule(rows: int, columns: int, down: int, across: int, band: int) -> DenseSchedule:
    full_bands, last_band = divmod(down, band)
    reciprocals = (Long(reciprocal(divisor)) for divisor in (band * across, band, last_band or 1))
    return DenseSchedule(rows, columns, down * across, band, band * across, full_bands, last_band, *reciprocals)


def _strided(view: View | None, transposed: bool) -> tuple[Any, Any, Any]:
    found = Matrices.optional(view, transposed)
    return (found.pointer, found.row_stride, found.column_stride) if found else (None, None, None)


def _side(symbol: str, operand: Operand, box_rows: int, read_once: bool) -> Side:
    data, scales, (block_rows, block_depth) = operand
    return Side(
        TensorMap(symbol, data, (box_rows, K_BLOCK)),
        Pointer(scales, hinted=False),
        Long(scales.strides[0]),
        Long(scales.strides[1]),
        log2(block_rows),
        log2(block_depth),
        Long(_EVICT_FIRST if read_once else _EVICT_NORMAL),
    )
