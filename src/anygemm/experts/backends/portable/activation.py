"""Tiles and arguments for the activation's kernel."""

from anygemm.core.activations import Activation, kernel_form
from anygemm.core.integers import align, ceil_div, lowest_bit
from anygemm.core.views import MAX_LENGTH, View
from anygemm.experts.backends.portable.permutation import vector_registers
from anygemm.formats.scheme import Scheme
from anygemm.gemm.layout import Layout
from anygemm.gemm.problem import Groups
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices
from anygemm.runtime.plan import Plan

TILE = 4096  # Elements of the result in a tile.
WIDTHS = (256, 1024)  # The narrowest and the widest tile. A wide one has few rows, so small experts waste less of it.
WARPS = 4
SEGMENTS = 256  # Experts, or blocks of rows, whose tiles a CTA counts at a time.
REGISTERS = 72
CTAS_PER_SM = 14  # Twice as many as are resident with that many registers.


def plan_activate(
    plan: Plan,
    gate_up: View,
    data: View,
    scales: View | None,
    groups: Groups | None,
    activation: Activation,
    scheme: Scheme,
    awaits_only_rows: bool = False,
) -> None:
    (batches, rows, _), columns = data.shape, gate_up.shape[2] // 2
    narrowest, widest = WIDTHS
    tile_columns = min(lowest_bit(align(columns, narrowest)), widest)
    tile_rows, column_tiles = TILE // tile_columns, ceil_div(columns, tile_columns)
    tiles = batches * ceil_div(rows, tile_rows) * column_tiles
    if groups is None:
        layout = Layout(None, None, None, batches, None, rows, None, column_tiles)
    else:
        layout = Layout.of(groups, MAX_LENGTH, rows, None, column_tiles)
        tiles = min(tiles, CTAS_PER_SM * plan.device.sms)
    form, alpha, beta, clamp = kernel_form(activation)
    arguments = {
        "gate_up": Matrices.vectorised(gate_up),
        "data": Matrices.vectorised(data),
        "scales": scales and Matrices.scattered(scales),
        "layout": layout,
        "columns": Hinted(columns, wide=False),
        "padded_columns": Hinted(data.shape[2], wide=False),
        "alpha": alpha,
        "beta": beta,
        "clamp": clamp,
        "floor": scheme.floor,
        "awaits_only_rows": int(awaits_only_rows),
    }
    constants = {
        "KIND": groups and groups.kind,
        "FORM": form,
        "BLOCK": scheme.block[1],
        "POWER_OF_TWO": scheme.power_of_two,
        "SEGMENTS": SEGMENTS,
        "ROWS": tile_rows,
        "COLUMNS": tile_columns,
        "ARCH": plan.device.capability,
    }
    call = KernelCall(
        "anygemm.experts.backends.portable.device.activation:activate_rows",
        arguments,
        constants,
        grid=plan.grid(tiles),
        warps=WARPS,
        registers=vector_registers(plan, gate_up, columns, REGISTERS),
        summary=f"{form}{' and quantise' if scales else ''} in {tile_rows}x{tile_columns} tiles",
    )
    plan.launch(call)
