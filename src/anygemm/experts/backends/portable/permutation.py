"""Tiles and arguments for the kernels that permute the tokens and sum the experts' results."""

from anygemm.core.integers import ceil_div, log2, next_power_of_two
from anygemm.core.views import View
from anygemm.experts.backends.portable.records import LabelParams, RoutingParams
from anygemm.experts.records import ROW_SCHEME, Permutation, RecvTokens, SlotBias
from anygemm.formats.operands import Operand
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan

SLOTS = 8  # A token's slots whose loads or stores are in flight together.

PERMUTE_COLUMNS = 1024
PERMUTE_WARPS = 2
PERMUTE_CTAS_PER_SM = 64  # At most. A CTA whose token has no row here takes longer to launch than to run.
LABEL_ROWS = 256  # Rows in a tile of `row_experts`.

SUM_COLUMNS = 1024
SUM_WARPS = 2
SPARSE_SHARE = 1 / 4  # If at most this share of slots is live, a sum loads only those, twice as wide.
SUM_REGISTERS = 96
SUM_CTAS_PER_SM = 60  # With more tiles than this, each CTA takes several.

RESIDENT_CTAS = 8  # On one SM, for either kernel. They saturate memory when the host cannot count the tiles.


def plan_permute(
    plan: Plan,
    x: View | Operand,
    permutation: Permutation,
    out: View | Operand,
    row_experts: View | None = None,
    recv: RecvTokens | None = None,
) -> None:
    data, scales = out[:2] if isinstance(out, Operand) else (out, None)
    values, x_scales = x[:2] if isinstance(x, Operand) else (x, None)
    token_block, block = x.block if isinstance(x, Operand) else ROW_SCHEME.block
    tokens, columns = values.shape
    label_tiles = ceil_div(row_experts.numel, LABEL_ROWS) if row_experts else 0
    tiles = label_tiles + tokens * ceil_div(columns, PERMUTE_COLUMNS)
    arguments = {
        "x": Matrices.vectorised(values),
        "x_scales": x_scales and Matrices.scattered(x_scales),
        "data": Matrices.vectorised(data),
        "scales": scales and Matrices.scattered(scales),
        "labels": row_experts and LabelParams.of(row_experts, permutation),
        "recv": recv,
        "slot_rows": Pointer(permutation.slot_rows, hinted=False),
        "top_k": permutation.slot_rows.shape[1],
        "token_shift": log2(token_block),
        "floor": ROW_SCHEME.floor,
        "label_tiles": label_tiles,
        "tiles": tiles,
        "columns": Hinted(columns, wide=False),
        "scale_columns": scales.shape[1] if scales else 0,
    }
    constants = {
        "BLOCK": min(block, PERMUTE_COLUMNS),
        "SLOTS": SLOTS,
        "LABEL_ROWS": LABEL_ROWS,
        "COLUMNS": PERMUTE_COLUMNS,
        "ARCH": plan.device.capability,
    }
    call = KernelCall(
        "anygemm.experts.backends.portable.device.permutation:spread_tokens",
        arguments,
        constants,
        grid=plan.grid(min(tiles, (2 * RESIDENT_CTAS if recv else PERMUTE_CTAS_PER_SM) * plan.device.sms)),
        warps=PERMUTE_WARPS,
        summary=f"copy each token to its rows, {PERMUTE_COLUMNS} columns at a time",
    )
    plan.launch(call)


def plan_weighted_sum(
    plan: Plan,
    y: View,
    slot_rows: View,
    weights: View | None,
    out: View,
    scale: float = 1.0,
    addend: View | None = None,
    bias: SlotBias | None = None,
    live_share: float = 1.0,
) -> None:
    # A sum with no weights is over the ranks of a group, which may be few.
    slots = SLOTS if weights else min(next_power_of_two(slot_rows.shape[1]), SLOTS)
    slots, width = (1, 2 * SUM_COLUMNS) if live_share <= SPARSE_SHARE else (slots, SUM_COLUMNS)
    tokens, columns = out.shape
    tiles = tokens * ceil_div(columns, width)
    tiles_per_cta = ceil_div(tiles, SUM_CTAS_PER_SM * plan.device.sms)
    arguments = {
        "y": Matrices.vectorised(y),
        "slot_rows": Matrices.by_rows(slot_rows),
        "weights": weights and Matrices.by_rows(weights),
        **bias_arguments(bias),
        "addend": Matrices.optional(addend),
        "out": Matrices.vectorised(out),
        "scale": scale,
        "rows": y.shape[0],
        "top_k": slot_rows.shape[1],
        "tiles_per_cta": tiles_per_cta,
        "tiles": tiles,
        "columns": Hinted(columns, wide=False),
    }
    terms = "rows and biases" if bias else "rows"
    call = KernelCall(
        "anygemm.experts.backends.portable.device.permutation:sum_slots",
        arguments,
        {"SLOTS": slots, "COLUMNS": width, "ARCH": plan.device.capability},
        grid=plan.grid(ceil_div(tiles, tiles_per_cta)),
        warps=SUM_WARPS,
        registers=vector_registers(plan, y, columns, SUM_REGISTERS),
        summary=f"{'weight and add' if weights else 'add'} each token's {terms}, {width} columns at a time",
    )
    plan.launch(call)


def bias_arguments(bias: SlotBias | None) -> dict[str, object]:
    if bias is None:
        return {"bias": None, "routing": None}
    return {"bias": Matrices.vectorised(bias.rows), "routing": RoutingParams.of(bias.routing, slots=0)}


def vector_registers(plan: Plan, source: View, columns: int, count: int) -> int | None:
    """The register limit for a kernel that loads `source`: `count` if those are vector loads of 16-bit values.

    With no limit, ptxas saves registers by waiting for each load before it issues the next.
    """
    is_vectorised = source.has_aligned_rows and columns % 16 == 0
    return count if is_vectorised and source.dtype.itemsize == 2 and plan.device.kind == "nvidia" else None
