"""Turn a dense problem and its tiling into a launch of the Hopper kernel."""

from typing import Any

import torch

from anygemm.core.formats import Operand
from anygemm.core.integers import ceil_div, log2
from anygemm.core.views import ALIGNMENT, View
from anygemm.gemm.hopper.records import DenseSchedule, Output, Side, Work
from anygemm.gemm.hopper.tiling import Demands, Tiling, choose_tiling, fit_tile, lay_out_memory
from anygemm.gemm.problem import K_BLOCK, Problem
from anygemm.quant.operands import align_rows
from anygemm.runtime.kernels import KernelCall, Long, Matrices, Pointer, TensorMap
from anygemm.runtime.plan import Plan

_BAND_ROWS = 2048  # About the side of the square that one wave of the largest tiles covers.
_REGISTERS = {64: 128, 128: 168}  # A thread's at launch, by tile rows. Consumers then take the loaders' spare ones.


def plan_gemm(plan: Plan, problem: Problem, names: tuple[str, str]) -> None:
    a, b = (_addressable(plan, name, operand) for name, operand in zip(names, problem[:2], strict=True))
    out, addend, bias = problem[2:]
    (m, n, k), size = problem.shape, out.dtype.itemsize
    can_stage = out.has_aligned_rows and n * size % ALIGNMENT == 0
    adds_in_place = can_stage and addend == out and out.dtype == torch.float32
    demands = Demands(
        scale_depth=problem.scale_depth,
        weight_block=min(b.block[0], 128),
        staged_size=size if can_stage else 0,
        loads_addend=addend is not None and not adds_in_place,
    )
    tiling = plan.settings.tiling
    if not isinstance(tiling, Tiling):
        tiling = choose_tiling(m, n, k, demands, plan.device, plan.sms, plan.settings.deterministic)
    tile, splits, sharers = fit_tile(tiling, demands), tiling.splits, tiling.sharers

    left, right = (b, a) if tile.swapped else (a, b)
    rows, columns = left.data.shape[0], right.data.shape[0]
    staged = can_stage and not tile.swapped
    epilogue = "store_direct" if not staged else "add_staged" if adds_in_place else "store_staged"
    memory, shared_memory = lay_out_memory(tiling, demands, plan.device)
    down, across = ceil_div(rows, tile.rows * sharers), ceil_div(columns, tile.columns)
    # TMA fills rows past the end slowly, and the stale rows that a shorter box leaves are never stored.
    left_box = min(tile.rows, rows)
    right_box = min(tile.columns, columns) if sharers == 1 else tile.columns // 2
    arguments = {
        "left": _side("left_map", left, left_box, read_once=across == 1 and tile.swapped and tiling.hint),
        "right": _side("right_map", right, right_box, read_once=down == 1 and not tile.swapped and tiling.hint),
        "output": Output(
            TensorMap("output_map", out, (16, tile.strip(size))) if staged else None,
            *_strided(out, tile.swapped),
            *_strided(None if epilogue == "add_staged" else addend, tile.swapped),
            *_strided(bias, False)[::2],
        ),
        "schedule": DenseSchedule(rows, columns, down, across, min(down, tiling.band // (tile.rows * sharers))),
        "work": Work(
            k, splits, *divmod(ceil_div(k, K_BLOCK), splits), sharers, (left_box + right_box * sharers) * K_BLOCK
        ),
        "memory": memory,
    }
    cluster = splits * sharers
    clusters = down * across if splits > 1 else min(down * across, plan.sms * tiling.per_sm // cluster)
    call = KernelCall(
        "anygemm.gemm.hopper.kernels:hopper_dense_gemm",
        arguments,
        {"EPILOGUE": epilogue, "TILE": tile},
        grid=clusters * cluster,
        warps=tile.warps,
        registers=_REGISTERS[tile.rows],
        cluster=cluster,
        shared_memory=shared_memory,
        summary=f"{tiling}, {memory.stages} stages, {epilogue.replace('_', ' ')}",
    )
    plan.launch(call)


def _addressable(plan: Plan, name: str, operand: Operand) -> Operand:
    data = operand.data
    if data.has_aligned_rows:
        return operand
    fault = "is not contiguous along K" if data.strides[1] != 1 else "has rows that are not 16-byte aligned"
    plan.miss_tuned_path(
        f"{name} {fault}, so each call copies it first",
        "Store it with unit stride along K, at an address and a row stride that are multiples of 16",
    )
    return operand._replace(data=align_rows(plan, name, data))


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
        int(read_once),
    )
