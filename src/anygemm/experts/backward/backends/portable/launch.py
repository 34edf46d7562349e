"""Tiles and arguments for the backward pass's own kernels."""

from anygemm.core.activations import kernel_form
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.experts.backward.records import BLOCK, GatingGradients
from anygemm.experts.records import ROW_SCHEME
from anygemm.formats.operands import Operand
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices
from anygemm.runtime.plan import Plan

GATHER_COLUMNS = 32
STRIP_ROWS = 32
STRIP_COLUMNS = 32
STRIP_REGISTERS = 128  # So that an SM holds four CTAs. With FP8 in software, that would spill.


def plan_gather_columns(plan: Plan, x: View, row_tokens: View, out: Operand) -> None:
    blocks = row_tokens.numel // BLOCK
    tiles = blocks * ceil_div(x.shape[1], GATHER_COLUMNS)
    arguments = {
        "x": Matrices.vectorised(x),
        "row_tokens": Matrices.by_rows(row_tokens),
        **_pair_arguments("out", out),
        "floor": ROW_SCHEME.floor,
        "tokens": x.shape[0],
        "columns": Hinted(x.shape[1], wide=False),
        "blocks": blocks,
        "tiles": tiles,
    }
    call = KernelCall(
        "anygemm.experts.backward.backends.portable.device.kernels:gather_columns",
        arguments,
        {"COLUMNS": GATHER_COLUMNS, "ARCH": plan.device.capability},
        grid=plan.grid(tiles),
        summary=f"gather, transpose and quantise in {BLOCK}x{GATHER_COLUMNS} tiles",
    )
    plan.launch(call)


def plan_gating_gradients(plan: Plan, problem: GatingGradients) -> None:
    form, alpha, beta, clamp = kernel_form(problem.activation)
    strips = BLOCK // STRIP_ROWS + (BLOCK // STRIP_COLUMNS if problem.columns else 0)
    tiles = problem.grad.numel // BLOCK**2 * strips
    arguments = {
        "grad": Matrices.vectorised(problem.grad),
        **_pair_arguments("gate_up", problem.gate_up),
        **_pair_arguments("h", problem.h),
        "row_tokens": Matrices.by_rows(problem.row_tokens),
        "row_weights": Matrices.by_rows(problem.row_weights),
        "dots": Matrices.by_rows(problem.dots),
        **_pair_arguments("rows", problem.rows),
        **_pair_arguments("columns", problem.columns),
        **_pair_arguments("h_columns", problem.h_columns),
        "alpha": alpha,
        "beta": beta,
        "clamp": clamp,
        "floor": ROW_SCHEME.floor,
        "across": problem.grad.shape[1] // BLOCK,
        "tiles": tiles,
    }
    call = KernelCall(
        "anygemm.experts.backward.backends.portable.device.kernels:gating_gradients",
        arguments,
        {"FORM": form, "ROWS": STRIP_ROWS, "COLUMNS": STRIP_COLUMNS, "ARCH": plan.device.capability},
        grid=plan.grid(tiles),
        registers=STRIP_REGISTERS if plan.device.capability >= 89 else None,
        summary=f"differentiate {form}, and quantise by rows{' and by columns' if problem.columns else ''}",
    )
    plan.launch(call)


def _pair_arguments(name: str, pair: Operand | None) -> dict[str, Matrices | None]:
    return {name: pair and Matrices.vectorised(pair.data), f"{name}_scales": pair and Matrices.scattered(pair.scales)}
