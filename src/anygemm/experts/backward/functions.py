"""`gather_columns` and `gating_gradients`. They take rows as `permute` sorts them, in blocks of 128.

A row is dead if its entry in `row_tokens` is negative, and its inputs may then hold anything. A block whose first row
is dead is skipped, and its results are unspecified. Other dead rows give zeros.
"""

from typing import Any, NamedTuple

import torch

from anygemm.core.activations import SwiGLU
from anygemm.core.checks import check_dtype, check_lengths, check_output
from anygemm.core.dtypes import FLOAT_DTYPES, FP8
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, Quantized
from anygemm.core.views import View
from anygemm.experts.backward.backends import BACKENDS
from anygemm.experts.backward.records import BLOCK, GatingGradients
from anygemm.experts.records import ROW_SCHEME
from anygemm.formats.functions import allocate_quantized
from anygemm.formats.operands import Operand, describe_operand
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan


class Gradients(NamedTuple):
    """Pairs are quantised in blocks of 1x128. Those named columns are transposed, for `k_grouped_linear`."""

    dots: torch.Tensor  # FP32 [I / 128, M]. A column's sum is the gradient of that row's weight.
    rows: Quantized  # [M, 2I]: the gradient of `gate_up`, without the row's weight.
    columns: Quantized | None = None  # [2I, M]: the same, with the weight.
    h_columns: Quantized | None = None  # [I, M]: h, with the weight.


def gather_columns(x: torch.Tensor, row_tokens: torch.Tensor) -> Quantized:
    """`quantize(x[row_tokens].T)`, for float tokens [T, H] and int32 `row_tokens` [M]. One past T is dead too."""
    return Quantized(*_gather_columns((x, row_tokens)))


def gating_gradients(
    grad: torch.Tensor,
    gate_up: Pair,
    h: Pair,
    row_tokens: torch.Tensor,
    row_weights: torch.Tensor,
    activation: SwiGLU,
    with_columns: bool,
) -> Gradients:
    """From the gradient of `h = activation(gate_up)`, make the operands of the products that follow.

    Args:
        grad: [M, I], h's gradient without the router's weights. I is a multiple of 128.
        gate_up: [M, 2I], gates first, in FP8 with FP32 scales in blocks of 1x128.
        h: [M, I], likewise.
        row_tokens: [M], int32.
        row_weights: [M], the router's weight for each row.
        activation: Its clamp passes no gradient to the values beyond it.
        with_columns: Also give the operands of the experts' gradients.
    """
    dots, *parts = _gating_gradients((grad, *gate_up, *h, row_tokens, row_weights), activation, with_columns)
    return Gradients(dots, *[Quantized(parts[first], parts[first + 1]) for first in range(0, len(parts), 2)])


def _check_rows(operation: str, name: str, matrix: View, row_tokens: View) -> None:
    check_dtype(operation, name, matrix.dtype, FLOAT_DTYPES)
    if matrix.ndim != 2:
        raise bad_argument(operation, name, "have 2 dimensions", f"shape {list(matrix.shape)}")
    check_dtype(operation, "row_tokens", row_tokens.dtype, (torch.int32,))
    if row_tokens.ndim != 1 or row_tokens.numel % BLOCK:
        raise bad_argument(operation, "row_tokens", f"be a vector of whole blocks of {BLOCK}", list(row_tokens.shape))
    check_lengths(operation, name, (*matrix.shape, row_tokens.numel))


def _describe_pair(operation: str, name: str, data: View, scales: View, shape: tuple[int, int]) -> Operand:
    check_output(operation, f"the data of {name}", data, shape, (FP8,))
    check_dtype(operation, f"the scales of {name}", scales.dtype, (torch.float32,))
    return describe_operand(operation, name, data, scales, ROW_SCHEME.block)


def _allocate_columns(plan: Plan, x: View, row_tokens: View) -> Operand:
    return allocate_quantized(plan, (x.shape[1], row_tokens.shape[0]), ROW_SCHEME)


def _plan_gather_columns(plan: Plan, x: View, row_tokens: View) -> tuple[View, View]:
    _check_rows(plan.operation, "x", x, row_tokens)
    out = _allocate_columns(plan, x, row_tokens)
    if out.data.numel:
        plan.choose(BACKENDS).plan_gather_columns(plan, x, row_tokens, out)
    return out[:2]


def _allocate_gradients(plan: Plan, grad: View, *arguments: Any) -> list[View]:
    (rows, width), with_columns = grad.shape, arguments[-1]
    views = [plan.allocate((width // BLOCK, rows), torch.float32)]
    for shape in ((rows, 2 * width), (2 * width, rows), (width, rows))[: 3 if with_columns else 1]:
        views += allocate_quantized(plan, shape, ROW_SCHEME)[:2]
    return views


def _plan_gating_gradients(
    plan: Plan,
    grad: View,
    data: View,
    scales: View,
    h_data: View,
    h_scales: View,
    row_tokens: View,
    row_weights: View,
    activation: SwiGLU,
    with_columns: bool,
) -> list[View]:
    name = plan.operation
    _check_rows(name, "grad", grad, row_tokens)
    rows, width = row_tokens.numel, grad.shape[1]
    if grad.shape[0] != rows or width % BLOCK:
        raise bad_argument(name, "grad", f"have {rows} rows of whole blocks of {BLOCK}", f"shape {list(grad.shape)}")
    if type(activation) is not SwiGLU:
        raise bad_argument(name, "activation", "be a SwiGLU", repr(activation))
    gate_up = _describe_pair(name, "gate_up", data, scales, (rows, 2 * width))
    h = _describe_pair(name, "h", h_data, h_scales, (rows, width))
    check_output(name, "row_weights", row_weights, (rows,))
    dots, *parts = results = _allocate_gradients(plan, grad, with_columns)
    if grad.numel:
        pairs = [Operand.of(*pair, ROW_SCHEME.block) for pair in zip(parts[::2], parts[1::2], strict=True)]
        problem = GatingGradients(activation, grad, gate_up, h, row_tokens, row_weights, dots, *pairs)
        plan.choose(BACKENDS).plan_gating_gradients(plan, problem)
    return results


_gather_columns = Operation(
    "gather_columns", ("x", "row_tokens"), _plan_gather_columns, results=lambda *views: _allocate_columns(*views)[:2]
)
_gating_gradients = Operation(
    "gating_gradients",
    (
        "grad",
        *(f"the {part} of {name}" for name in ("gate_up", "h") for part in ("data", "scales")),
        "row_tokens",
        "row_weights",
    ),
    _plan_gating_gradients,
    results=_allocate_gradients,
)
