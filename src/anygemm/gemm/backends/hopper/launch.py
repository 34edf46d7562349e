"""Build the arguments that the dense, grouped and K-grouped launches have in common."""

from typing import Any

import torch

from anygemm.core.activations import Activation, kernel_form
from anygemm.core.integers import align, log2, lowest_bit
from anygemm.core.views import ALIGNMENT, MAX_LENGTH, View
from anygemm.formats.nvfp4 import global_scales
from anygemm.formats.operands import Operand
from anygemm.gemm.backends.hopper.arguments import INTERLEAVED_ROWS, OperandArgs, OutputArgs, WeightOnlyOutputArgs
from anygemm.gemm.backends.hopper.heuristics.config import ProblemTraits
from anygemm.gemm.backends.hopper.spec.kernel import KernelSpec
from anygemm.gemm.backends.hopper.spec.mainloop import ROW_BYTES
from anygemm.gemm.backends.hopper.spec.operands import MXFP4_WEIGHTS, WeightKind, weight_kind
from anygemm.gemm.backends.hopper.spec.smem import MN_MAJOR_BOX, PACKED_ROWS
from anygemm.gemm.backends.hopper.spec.warps import PRODUCER_WARPS
from anygemm.gemm.problem import K_BLOCK, GemmOperand, HeadSplits, RowOrder, Unscaled, scale_depth
from anygemm.runtime.kernels import Hinted, KernelCall, Long, Matrices, Pointer, TensorMap, cache_policy
from anygemm.runtime.plan import Plan

STORES = {  # What `explain` says of each epilogue.
    **dict.fromkeys(("store_tma", "add_tma"), "TMA stores"),
    **dict.fromkeys(("store_direct", "store_weight_only"), "direct stores"),
    "store_transposed": "transposed stores",
}


def tma_store_itemsize(out: View) -> int:
    """The bytes of an element, or 0 where TMA cannot address the output."""
    size = out.dtype.itemsize
    return size if out.has_aligned_rows and out.shape[-1] * size % ALIGNMENT == 0 else 0


def adds_by_tma(out: View, addend: View | None) -> bool:
    """Whether a TMA reduction can add to the output, so that the kernel need not load it."""
    return addend == out and out.dtype == torch.float32 and tma_store_itemsize(out) > 0


def is_mn_major(operand: GemmOperand) -> bool:
    return isinstance(operand, Unscaled) and operand.is_transposed


def problem_traits(
    tokens: GemmOperand,
    weights: GemmOperand,
    store_itemsize: int,
    *,
    heavy_epilogue: bool,
    epilogue_loads: bool = False,
    allow_swap_ab: bool = False,
    deterministic: bool = False,
    channel_scales: bool = False,
) -> ProblemTraits:
    weight_format = weights.format
    kind = weight_kind(tokens.format, weight_format)
    if kind.is_weight_only:
        return ProblemTraits(kind, weight_scale_rows=1, tma_store_itemsize=0)
    scale_k, can_fold = scale_depth(tokens, tokens if kind.needs_expansion else weights), False
    if kind.needs_expansion:
        # With swap-AB the consumers expand the weights. They round differently from the expanding warps. Unless they
        # fold the scales, they apply all of a word's, though one that lies past K may be NaN.
        allow_swap_ab &= not deterministic
        has_words = tokens.shape[-1] % 4 == 0 and tokens.data.strides[-2] <= MAX_LENGTH
        can_fold = allow_swap_ab and kind == MXFP4_WEIGHTS and scale_k == K_BLOCK and has_words
        allow_swap_ab &= kind.scales_per_word == 1 or weights.shape[-1] % K_BLOCK == 0
    scale_rows, mn_major = min(weight_format.block[-2], 128), (is_mn_major(tokens), is_mn_major(weights))
    epilogue = store_itemsize, epilogue_loads, heavy_epilogue
    return ProblemTraits(kind, scale_k, scale_rows, *epilogue, allow_swap_ab, mn_major, channel_scales, can_fold)


def operand_args(
    symbol: str,
    operand: GemmOperand,
    box_rows: int,
    read_once: bool,
    alignment: int = 128,
    packed: WeightKind | None = None,
    row_bytes: int = ROW_BYTES,
) -> OperandArgs:
    """Tiles start at multiples of `alignment` rows. `packed` is given for weights that are expanded in smem."""
    data, policy = operand.data, cache_policy(read_once)
    is_batched = Hinted(1) if data.ndim == 3 else None
    if isinstance(operand, Unscaled):
        if operand.is_transposed:
            squares = TensorMap(symbol, data.transposed(), (MN_MAJOR_BOX, MN_MAJOR_BOX))
            return OperandArgs(squares, policy, align(box_rows, MN_MAJOR_BOX), is_batched)
        return OperandArgs(TensorMap(symbol, data, (box_rows, ROW_BYTES // 2)), policy, box_rows, is_batched)

    scales = operand.scales._replace(dtype=torch.int32) if operand.format.is_nvfp4 else operand.scales
    block = operand.block
    box, row_multiple = (box_rows, row_bytes), 4
    if packed:
        # The expanding warps look at every row of a tile, so none may be left over from an earlier tile.
        box, row_multiple = (PACKED_ROWS, int(K_BLOCK * packed.stored_bytes)), PACKED_ROWS
    in_bulk = block[-2] == 1 and alignment % 4 == scales.shape[-2] % row_multiple == 0
    in_bulk = in_bulk and scales.transposed().has_aligned_rows
    shifts = log2(block[-2]), log2(block[-1] * operand.format.scales_per_item)
    matrix = Pointer(scales, hinted=False), *map(Long, scales.strides[-2:]), *shifts, int(in_bulk)
    experts = (Long(scales.strides[0]), log2(block[0])) if is_batched else (None, None)
    return OperandArgs(TensorMap(symbol, data, box), policy, box[0], is_batched, *matrix, *experts)


def weight_args(weights: GemmOperand, spec: KernelSpec, box_rows: int, read_once: bool) -> OperandArgs:
    packed = spec.operands.weights if spec.mainloop.expands_in_smem else None
    if spec.tile.swap_ab:
        return operand_args("a_map", weights, box_rows, read_once, row_bytes=spec.mainloop.a_row_bytes)
    return operand_args("b_map", weights, box_rows, read_once, packed=packed)


def with_row_order(args: OperandArgs, order: RowOrder) -> OperandArgs:
    """Read a batch of weights, with no gaps between them, in their stored order. The epilogue sees checkpoint order."""
    data = args.tensor_map.view
    experts, rows, columns = data.shape
    if order.data_run:
        # Each matrix of this tensor map is a run of gates and one of ups. A box takes the same run of several.
        pair = 2 * INTERLEAVED_ROWS
        view = data._replace(
            shape=(experts * rows // pair, pair, columns), strides=(pair * data.strides[1], *data.strides[1:])
        )
        box_rows = min(lowest_bit(args.box_rows), 128)  # So that no box has both gates and ups.
        box = INTERLEAVED_ROWS, args.tensor_map.box[1]
        by_runs = TensorMap(args.tensor_map.symbol, view, box, box_rows // INTERLEAVED_ROWS)
        args = args._replace(tensor_map=by_runs, gate_rows=rows // 2, interleaved_box_rows=box_rows)
    if order.scale_run:
        args = args._replace(gate_rows=rows // 2, scale_run=order.scale_run, bulk_scales=0)
    return args._replace(shuffles_scales=Hinted(1), bulk_scales=0) if order.shuffles_scales else args


def output_map(out: View, spec: KernelSpec) -> TensorMap:
    return TensorMap("output_map", out, (16, spec.tile.store_box_n(out.dtype.itemsize)))


def with_channel_scales(args: OutputArgs, weights: GemmOperand) -> OutputArgs:
    assert isinstance(weights, Operand)
    scales = weights.scales
    args = args._replace(channel_scales=Pointer(scales, hinted=False), channel_stride=Hinted(scales.strides[-2]))
    if scales.ndim == 2:
        return args
    return args._replace(channel_expert_stride=Long(scales.strides[0]), channel_expert_shift=log2(weights.block[0]))


def output_args(
    out: View,
    spec: KernelSpec,
    by_tma: bool,
    addend: View | None = None,
    bias: View | None = None,
    alpha: float | None = None,
    gaps: HeadSplits | None = None,
) -> tuple[OutputArgs, str]:
    """The kernel's argument, and the name of the function in `device.epilogues` that takes it."""
    epilogue, swap_ab = "store_tma" if by_tma else "store_direct", spec.tile.swap_ab
    accumulates = Hinted(1) if by_tma and addend == out else None
    if by_tma and bias is None and adds_by_tma(out, addend):
        epilogue, addend = "add_tma", None
    if spec.mainloop.expands_in_registers and addend is None and tma_store_itemsize(out) == 2:
        epilogue = "store_transposed"
    bias_pointer, _, bias_stride = _strided(bias, False)
    strided = *_strided(out, swap_ab), *_strided(addend, swap_ab), bias_pointer, bias_stride
    experts = _expert_stride(out), _expert_stride(addend)
    spacing = (gaps.left + gaps.right, gaps.left, gaps.middle) if gaps else (None, None, None)
    tensor_map = output_map(out, spec) if by_tma else None
    return OutputArgs(tensor_map, *strided, *experts, alpha, accumulates, *spacing), epilogue


def weight_only_args(
    out: View, weights: GemmOperand, bias: View | None = None, activation: Activation | None = None
) -> tuple[WeightOnlyOutputArgs, str]:
    """Like `output_args`, for BF16 tokens and FP4 or MXFP8 weights."""
    assert isinstance(weights, Operand)
    scales = global_scales(weights.scales)
    expert_stride = Long(scales.strides[0]) if scales.ndim == 3 else None
    biases = bias and Pointer(bias, hinted=False), bias and Long(bias.strides[0])
    result = Pointer(out, hinted=False), Long(out.strides[0] * out.dtype.itemsize)
    factors = (
        Pointer(scales, hinted=False) if weights.format.is_nvfp4 else None,
        Long(scales.strides[-2]),
        expert_stride,
    )
    alpha, beta, clamp = kernel_form(activation)[1:] if activation else (None, None, None)
    return WeightOnlyOutputArgs(*result, *biases, *factors, alpha, beta, clamp), "store_weight_only"


def kernel_call(
    plan: Plan, name: str, arguments: dict[str, Any], epilogue: str, spec: KernelSpec, **launch: Any
) -> KernelCall:
    """Triton is told only of the consumer warps, as only they hold tensors."""
    if plan.starts_early and launch["grid"] <= plan.device.sms:
        # CTAs that start early take the first SMs with room. Two on one SM would leave another idle to the end.
        launch["shared_memory"] = max(launch["shared_memory"], plan.device.shared_memory // 2 + 1024)
    return KernelCall(
        f"anygemm.gemm.backends.hopper.device.kernels:{name}",
        arguments,
        {"EPILOGUE": epilogue, "SPEC": spec},
        warps=spec.warps.consumers,
        registers=spec.warps.registers.launch,
        extra_warps=PRODUCER_WARPS + spec.warps.expanders,
        **launch,
    )


def _strided(view: View | None, transposed: bool) -> tuple[Any, Any, Any]:
    found = Matrices.optional(view, transposed)
    return (found.pointer, found.row_stride, found.column_stride) if found else (None, None, None)


def _expert_stride(view: View | None) -> Long | None:
    return Long(view.strides[0]) if view and view.ndim == 3 else None
