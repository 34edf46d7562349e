"""Tiles and arguments for the activation's kernel."""

from anygemm.core.activations import kernel_form, projections
from anygemm.core.integers import align, ceil_div, lowest_bit
from anygemm.core.views import MAX_LENGTH, View
from anygemm.experts.backends.portable.permutation import vector_registers
from anygemm.experts.records import Activator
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
BIAS_REGISTERS = 128
CTAS_PER_SM = 14  # Twice as many as are resident with REGISTERS.


def plan_activate(
    plan: Plan,
    gate_up: View,
    data: View,
    scales: View | None,
    groups: Groups | None,
    activator: Activator,
    scheme: Scheme,
    awaits_only_rows: bool = False,
) -> None:
    activation, interleaved, bias = activator
    (batches, rows, _), columns = data.shape, gate_up.shape[2] // projections(activation)
    narrowest, widest = WIDTHS
    tile_columns = min(lowest_bit(align(columns, narrowest)), widest)
    tile_rows, column_tiles = TILE // tile_columns, ceil_div(columns, tile_columns)
    tiles = batches * ceil_div(rows, tile_rows) * column_tiles
    if groups is None:
        layout = Layout(None, None, None, batches, None, rows, None, column_tiles)
    else:
        layout = Layout.of(groups, bias.shape[0] if bias else MAX_LENGTH, rows, None, column_tiles)
        tiles = min(tiles, CTAS_PER_SM * plan.device.sms)
    form, alpha, beta, clamp = kernel_form(activation)
    gates = None if projections(activation) == 1 else "interleaved" if interleaved else "first"
    name = {None: "ungated ", "interleaved": "interleaved ", "first": ""}[gates] + form + " with a bias" * bool(bias)
    arguments = {
        "gate_up": Matrices.vectorised(gate_up),
        "bias": Matrices.optional(bias),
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
        "GATES": gates,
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
        registers=vector_registers(plan, gate_up, columns, REGISTERS if bias is None else BIAS_REGISTERS),
        summary=f"{name}{' and quantise' if scales else ''} in {tile_rows}x{tile_columns} tiles",
    )
    plan.launch(call)
