"""`activate`: its checks and plan."""

from typing import Any

import torch

from anygemm.core.activations import Activation, SwiGLU, Ungated, projections
from anygemm.core.checks import check_dtype, check_flag, check_lengths, is_number
from anygemm.core.dtypes import FLOAT_DTYPES, FP8
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, Quantized, split_pair
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import View
from anygemm.experts.backends import BACKENDS
from anygemm.experts.records import Activator
from anygemm.formats.functions import allocate_quantized, check_float_input
from anygemm.formats.records import BLOCKS
from anygemm.formats.scheme import Scheme
from anygemm.gemm.grouped import check_alignment
from anygemm.gemm.problem import Groups, LayoutKind
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

SILU = SwiGLU()


def activate(
    gate_up: torch.Tensor,
    *,
    row_experts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    counts: torch.Tensor | None = None,
    alignment: int = 128,
    activation: Activation = SILU,
    interleaved: bool = False,
    bias: torch.Tensor | None = None,
    block: int = 128,
    power_of_two: bool = False,
    out: Pair | None = None,
) -> Quantized:
    """Compute `silu(gate) * up`, or another activation, in FP32 and quantise each row to FP8.

    At most one of `row_experts`, `ends` and `counts` says which rows are live, as for `grouped_linear`. The other
    rows are neither read nor written. With none of them, all rows are live.

    Args:
        gate_up: [M, 2I] in BF16, FP16 or FP32, gates first. [G, M, 2I] with `counts`, and [..., 2I] with no layout.
            With an `Ungated` activation, it is only I wide.
        row_experts: [M], each row's expert or -1.
        ends: [G], the end of each expert's rows.
        counts: [G], the number of live rows in each matrix.
        alignment: With `row_experts` or `ends`, each expert's first row is a multiple of it.
        activation: A `SwiGLU`, `SiTU`, `GeGLU` or `Ungated`.
        interleaved: The columns are gate, up, gate, up, and so on.
        bias: [G, 2I] in a float type, or [2I] with no layout. It is added first. A row with no such expert is dead.
        block: Columns that share a scale, a power of two up to 128.
        power_of_two: Round the scales up to powers of two.
        out: A pair of FP8 data [..., I] and FP32 scales.

    Returns:
        `out`, or contiguous FP8 data with FP32 column-major scales (with `counts`, column-major in each matrix).
    """
    if out is None:
        tensors = gate_up, row_experts, ends, counts, bias, None, None
        return Quantized(*_activate(tensors, alignment, activation, interleaved, block, power_of_two, False))
    data, scales = split_pair("activate", "out", out)
    options = alignment, activation, interleaved, block, power_of_two, True
    _activate.into_all((data, scales), (gate_up, row_experts, ends, counts, bias), options)
    return Quantized(data, scales)


def check_activation(operation: str, activation: object, interleaved: object) -> None:
    if not isinstance(activation, Activation):
        raise bad_argument(operation, "activation", "be a SwiGLU, SiTU, GeGLU or Ungated", repr(activation))
    if check_flag(operation, "interleaved", interleaved) and isinstance(activation, Ungated):
        raise bad_argument(operation, "interleaved", f"be False for {activation}, which has no gate", interleaved)


def check_bias(operation: str, name: str, bias: View, shape: tuple[int, ...]) -> None:
    check_dtype(operation, name, bias.dtype, FLOAT_DTYPES)
    if bias.shape != shape:
        raise bad_argument(operation, name, f"have shape {list(shape)}", list(bias.shape))


def _describe_bias(plan: Plan, bias: View, columns: int, groups: Groups | None) -> View:
    """With a row for each expert."""
    if groups is None or groups.layout is None:
        check_bias(plan.operation, "bias", bias, (columns,))
        return plan.flatten("bias", bias)
    experts = (bias.shape[0] if bias.ndim == 2 else 1) if groups.kind == "row_experts" else groups.layout.shape[0]
    check_bias(plan.operation, "bias", bias, (experts, columns))
    check_lengths(plan.operation, "bias", bias.shape)
    return bias


def _describe_groups(name: str, gate_up: View, layouts: dict[LayoutKind, View | None], alignment: int) -> Groups | None:
    given = {kind: layout for kind, layout in layouts.items() if layout is not None}
    if not given:
        return None
    if len(given) > 1:
        raise bad_argument(name, "at most one of row_experts, ends and counts", "be given", list(given))
    ((kind, layout),) = given.items()
    rank, shape = 3 if kind == "counts" else 2, list(gate_up.shape)
    if gate_up.ndim != rank:
        raise bad_argument(name, "gate_up", f"have {rank} dimensions with {kind}", f"shape {shape}")
    check_dtype(name, kind, layout.dtype, (torch.int32,))
    if layout.ndim != 1:
        raise bad_argument(name, kind, "have 1 dimension", f"shape {list(layout.shape)}")
    if kind != "ends" and layout.shape[0] != shape[0]:
        raise bad_argument(name, kind, f"have shape [{shape[0]}] for gate_up of shape {shape}", list(layout.shape))
    check_lengths(name, kind, layout.shape)
    return Groups(kind, layout, 1 if rank == 3 else check_alignment(name, alignment), 0.0)


def _checked_out(operation: str, name: str, part: View | None, shape: tuple[int, ...], dtype: torch.dtype) -> View:
    if part is None:
        raise bad_argument(operation, name, "be a tensor", None)
    check_dtype(operation, name, part.dtype, (dtype,))
    if part.shape != shape:
        raise bad_argument(operation, name, f"have shape {list(shape)}", list(part.shape))
    if part.overlaps_itself or not part.flattened(2):
        expected = "have its own memory for each element, and batch axes that merge"
        raise bad_argument(operation, name, expected, f"strides {list(part.strides)}")
    return part


def _allocate_result(
    plan: Plan, gate_up: View, counts: View | None, activation: Activation, block: int
) -> tuple[View, View]:
    leading, columns = gate_up.shape[:-1], gate_up.shape[-1] // projections(activation)
    if counts is None:
        return allocate_quantized(plan, (*leading, columns), Scheme((1, block)))[:2]
    pitch, blocks = align(max(leading[1], 1), 4), ceil_div(columns, block)
    data = plan.allocate((*leading, columns), FP8)
    return data, plan.allocate((*leading, blocks), torch.float32, (pitch * blocks, 1, pitch))


def _plan_activate(
    plan: Plan,
    gate_up: View,
    row_experts: View | None,
    ends: View | None,
    counts: View | None,
    bias: View | None,
    out_data: View | None,
    out_scales: View | None,
    alignment: int,
    activation: Activation,
    interleaved: bool,
    block: int,
    power_of_two: bool,
    has_out: bool,
) -> tuple[View, ...]:
    name, backend = plan.operation, plan.choose(BACKENDS)
    check_float_input(name, "gate_up", gate_up)
    check_activation(name, activation, interleaved)
    if gate_up.shape[-1] % projections(activation):
        raise bad_argument(name, "gate_up", "have as many ups as gates in each row", f"shape {list(gate_up.shape)}")
    if not is_number(block) or block not in BLOCKS:
        raise bad_argument(name, "block", "be a power of two up to 128", repr(block))
    scheme = Scheme((1, int(block)), power_of_two=check_flag(name, "power_of_two", power_of_two))
    groups = _describe_groups(name, gate_up, {"row_experts": row_experts, "ends": ends, "counts": counts}, alignment)
    activator = Activator(activation, bool(interleaved), bias and _describe_bias(plan, bias, gate_up.shape[-1], groups))

    leading, columns = gate_up.shape[:-1], gate_up.shape[-1] // projections(activation)
    blocks = ceil_div(columns, scheme.block[1])
    if has_out:
        data = _checked_out(name, "the data of out", out_data, (*leading, columns), FP8)
        scales = _checked_out(name, "the scales of out", out_scales, (*leading, blocks), torch.float32)
    else:
        data, scales = _allocate_result(plan, gate_up, counts, activation, scheme.block[1])
    if data.numel and all(view is None or view.numel for view in (row_experts, ends, counts, bias)):
        views = [gate_up, data, scales]
        if groups is None and all(view.flattened(1) for view in views):
            views = [plan.flatten("gate_up", view) for view in views]
        check_lengths(name, "gate_up", views[0].shape)
        gate_up, flat_data, flat_scales = (plan.flatten("gate_up", view, 2) for view in views)
        backend.plan_activate(plan, gate_up, flat_data, flat_scales, groups, activator, scheme)
    return () if has_out else (data, scales)


def _traced_results(
    plan: Plan, gate_up: View, _rows: View, _ends: View, counts: View | None, *rest: Any
) -> tuple[View, View]:
    *_, activation, _interleaved, block, _power_of_two, _has_out = rest
    return _allocate_result(plan, gate_up, counts, activation, block)


_OUT = ("the data of out", "the scales of out")
_OPTIONAL = ("row_experts", "ends", "counts", "bias", *_OUT)
_activate = Operation(
    "activate", ("gate_up", *_OPTIONAL), _plan_activate, _OPTIONAL, writes=_OUT, results=_traced_results
)
