"""The steps that one chunk of tokens goes through: the sort, the first GEMM, the activation and the second GEMM."""

import torch

from anygemm.core.views import ALIGNMENT, View
from anygemm.experts.arguments import LayerOptions
from anygemm.experts.backend import ExpertsBackend
from anygemm.experts.records import ROW_SCHEME, Routing
from anygemm.experts.weights import PreparedExperts
from anygemm.experts.workspace import ChunkBuffers
from anygemm.formats.functions import quantize_into
from anygemm.formats.operands import Operand
from anygemm.gemm.grouped import plan_grouped
from anygemm.gemm.problem import GatedEpilogue, GemmOperand, Groups, RowOrder, Unscaled
from anygemm.runtime.plan import Plan


def plan_chunk(
    plan: Plan,
    backend: ExpertsBackend,
    experts: PreparedExperts,
    options: LayerOptions,
    x: View | GemmOperand,
    routing: Routing,
    buffers: ChunkBuffers,
) -> None:
    """Leave each live slot's result in its row of `buffers.y`.

    A `View` is the chunk's own tokens, which are yet to be quantised. A `GemmOperand` holds the tokens of all chunks.
    """
    (gemm, w13, w2, activator), permutation, activated = experts, buffers.permutation, buffers.activated
    layout = permutation.ends, permutation.alignment, routing.expected_rows
    groups = Groups("ends", *layout, is_guess=routing.has_remote_tokens, zeroes_padding=False)
    is_weight_only = isinstance(x, Unscaled) and isinstance(w13, Operand)
    if isinstance(x, Unscaled) and isinstance(w13, Operand):  # The buffer of sorted tokens has no padding along K.
        gathers = x.shape[1] != buffers.permuted_x.shape[1] or gemm.gathers_floats(w13, groups)
    else:
        gathers = gemm.gathers(w13, groups)
    x, row_tokens = _plan_sorted_input(plan, backend, x, routing, buffers, gathers)

    names, order = ("x", "w13"), RowOrder(*options.w13_order)
    scales = activated.scales if isinstance(activated, Operand) else None
    if is_weight_only and activator.is_fusable:
        result, activated = activated.data, _widened(activated, w2.shape[2])
        if activated.data != result:
            plan.compute("pad the activation with zeros", torch.Tensor.zero_, activated.data)
        plan_grouped(
            plan, names, x, w13, result, groups, row_tokens, GatedEpilogue(options.activation, None), backend=gemm
        )
    elif (
        isinstance(x, Operand) and scales and activator.is_fusable and gemm.fuses_gating(plan, x.block[-1], w13, groups)
    ):
        epilogue = GatedEpilogue(options.activation, scales)
        plan_grouped(plan, names, x, w13, activated.data, groups, row_tokens, epilogue, order=order, backend=gemm)
    else:
        plan_grouped(plan, names, x, w13, buffers.gate_up, groups, row_tokens, order=order, backend=gemm)
        activated = _widened(activated, w2.shape[2])
        gate_up, data = (plan.flatten("gate_up", view, 2) for view in (buffers.gate_up, activated.data))
        scales = scales and plan.flatten("gate_up", scales, 2)
        backend.plan_activate(plan, gate_up, data, scales, groups, activator, ROW_SCHEME, awaits_only_rows=True)

    names, order = ("the activation", "w2"), RowOrder(*options.w2_order)
    plan_grouped(plan, names, activated, w2, buffers.y, groups, order=order, backend=gemm, awaits_only_a=True)


def _plan_sorted_input(
    plan: Plan, backend: ExpertsBackend, x: View | GemmOperand, routing: Routing, buffers: ChunkBuffers, gathers: bool
) -> tuple[GemmOperand, View | None]:
    """Sort the slots, and give the first GEMM's A: permuted rows and None, or unsorted tokens and their index.

    Quantised tokens that miss the permuted buffer's scale blocks or alignment are gathered, even if that is slower.
    """
    permutation, permuted = buffers.permutation, buffers.permuted_x
    chunk = permutation.first_token, routing.topk_ids.shape[0]
    if isinstance(permuted, Operand):
        gathers |= permuted.shape[1] % ALIGNMENT != 0 or (isinstance(x, Operand) and x.block != permuted.block)
    if gathers and isinstance(x, View):
        assert isinstance(buffers.quantized_x, Operand)
        quantize_into(plan, x, buffers.quantized_x, ROW_SCHEME)  # First, so that the longer sort can run beside it.
        backend.plan_sort(plan, routing, permutation, is_independent=True)
        return buffers.quantized_x, permutation.row_tokens
    backend.plan_sort(plan, routing, permutation)
    if isinstance(x, View):
        backend.plan_permute(plan, x, permutation, permuted if isinstance(permuted, Operand) else permuted.data)
    elif gathers:
        return x, permutation.row_tokens
    elif isinstance(x, Operand):
        assert isinstance(permuted, Operand)
        tokens = Operand.of(x.data.rows(*chunk), x.scales.rows(*chunk), x.block)
        backend.plan_permute(plan, tokens, permutation, permuted, recv=routing.recv)
    else:
        backend.plan_permute(plan, x.data.rows(*chunk), permutation, permuted.data, recv=routing.recv)
    return permuted, None


def _widened(activated: GemmOperand, padded_k: int) -> GemmOperand:
    """Extend the rows to w2's padded K if their pitch has room. The activation then writes the zeros, saving a copy."""
    data = activated.data
    if not data.shape[1] < padded_k <= data.strides[0]:
        return activated
    return activated._replace(data=data._replace(shape=(data.shape[0], padded_k)))
