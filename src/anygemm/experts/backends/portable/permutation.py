"""Tiles and arguments for the kernels of `experts.kernels`. They are bound by memory, so Hopper uses them too."""

from anygemm.core.integers import ceil_div, log2, next_power_of_two
from anygemm.core.views import View
from anygemm.experts.records import Arrivals, Labels, Routes
from anygemm.formats.operands import Operand
from anygemm.formats.scheme import Scheme
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan

SLOTS = 8  # Of one token, whose rows are in flight together.

SPREAD_COLUMNS = 1024
SPREAD_WARPS = 2
SPREAD_LABELS = 256

SUM_COLUMNS = 1024
SUM_WARPS = 2
SUM_REGISTERS = 96
SUM_BLOCKS_PER_SM = 60  # With more tiles than this, each block takes several.

RESIDENT_BLOCKS = 8  # On an SM, of either kernel. They keep memory busy if the host cannot count the tiles.


def spread(
    plan: Plan,
    x: View | Operand,
    routes: Routes,
    out: View | Operand,
    row_experts: View | None,
    scheme: Scheme,
    arrivals: Arrivals | None,
) -> None:
    """`scheme` is for an `x` that is not quantised yet, where `out` is."""
    data, scales = out[:2] if isinstance(out, Operand) else (out, None)
    values, x_scales = x[:2] if isinstance(x, Operand) else (x, None)
    token_block, block = x.block if isinstance(x, Operand) else scheme.block
    (tokens, columns), (experts,), rows = values.shape, routes.ends.shape, row_experts.numel if row_experts else 0
    label_tiles = ceil_div(rows, SPREAD_LABELS)
    tiles = label_tiles + tokens * ceil_div(columns, SPREAD_COLUMNS)
    ends, first_step = Pointer(routes.ends, hinted=False), next_power_of_two(experts + 1) // 2
    arguments = {
        "x": Matrices.vectorised(values),
        "x_scales": x_scales and Matrices.scattered(x_scales),
        "data": Matrices.vectorised(data),
        "scales": scales and Matrices.scattered(scales),
        "labels": row_experts and Labels(Pointer(row_experts), rows, ends, experts, routes.alignment, first_step),
        "arrivals": arrivals,
        "slot_rows": Pointer(routes.slot_rows, hinted=False),
        "top_k": routes.slot_rows.shape[1],
        "token_shift": log2(token_block),
        "floor": scheme.floor,
        "label_tiles": label_tiles,
        "tiles": tiles,
        "columns": Hinted(columns, wide=False),
        "scale_columns": scales.shape[1] if scales else 0,
    }
    constants = {
        "BLOCK": min(block, SPREAD_COLUMNS),
        "SLOTS": SLOTS,
        "LABELS": SPREAD_LABELS,
        "COLUMNS": SPREAD_COLUMNS,
        "ARCH": plan.device.capability,
    }
    call = KernelCall(
        "anygemm.experts.backends.portable.device.permutation:spread_tokens",
        arguments,
        constants,
        grid=plan.grid(min(tiles, 2 * RESIDENT_BLOCKS * plan.device.sms) if arrivals else tiles),
        warps=SPREAD_WARPS,
        summary=f"copy each token to its rows, {SPREAD_COLUMNS} columns at a time",
    )
    plan.launch(call)


def sum_slots(
    plan: Plan, y: View, slot_rows: View, weights: View | None, out: View, scale: float, addend: View | None
) -> None:
    tokens, columns = out.shape
    tiles = tokens * ceil_div(columns, SUM_COLUMNS)
    slots = SLOTS if weights else min(next_power_of_two(slot_rows.shape[1]), SLOTS)  # Unweighted slots are ranks.
    span = ceil_div(tiles, SUM_BLOCKS_PER_SM * plan.device.sms)
    arguments = {
        "y": Matrices.vectorised(y),
        "slot_rows": Matrices.by_rows(slot_rows),
        "weights": weights and Matrices.by_rows(weights),
        "addend": Matrices.optional(addend),
        "out": Matrices.vectorised(out),
        "scale": scale,
        "rows": y.shape[0],
        "top_k": slot_rows.shape[1],
        "span": span,
        "tiles": tiles,
        "columns": Hinted(columns, wide=False),
    }
    call = KernelCall(
        "anygemm.experts.backends.portable.device.permutation:sum_slots",
        arguments,
        {"SLOTS": slots, "COLUMNS": SUM_COLUMNS, "ARCH": plan.device.capability},
        grid=plan.grid(ceil_div(tiles, span)),
        warps=SUM_WARPS,
        registers=vector_registers(plan, y, columns, SUM_REGISTERS),
        summary=f"{'weight and add' if weights else 'add'} each token's rows, {SUM_COLUMNS} columns at a time",
    )
    plan.launch(call)


def vector_registers(plan: Plan, source: View, columns: int, count: int) -> int | None:
    """Left to itself, ptxas saves registers by waiting for each load before the next. `count` suits 16-bit vectors."""
    is_vectorised = source.has_aligned_rows and columns % 16 == 0
    return count if is_vectorised and source.dtype.itemsize == 2 and plan.device.kind == "nvidia" else None
