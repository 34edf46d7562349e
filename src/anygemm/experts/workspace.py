"""The scratch memory of `moe`: its size, the chunks of tokens that fit it, and the buffers in it."""

import bisect
import copy
from typing import NamedTuple

import torch

from anygemm.core.checks import check_count, check_dtype
from anygemm.core.dtypes import FP8
from anygemm.core.errors import bad_argument
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import ALIGNMENT, View, row_major
from anygemm.experts.backends.portable.routing import histograms_shape
from anygemm.experts.records import Permutation
from anygemm.experts.routing import check_expert_count, max_permuted_rows
from anygemm.formats.operands import Operand
from anygemm.gemm.problem import GATED_BLOCK, GemmOperand, Unscaled
from anygemm.runtime.plan import Plan

MAX_BYTES = 1 << 31
ROW_ALIGNMENT = 16  # Each expert's first row is a multiple of it.

_BUFFER_ALIGNMENT = 256


class LayerSizes(NamedTuple):
    top_k: int
    experts: int
    hidden: int
    intermediate: int
    is_bf16: bool = False  # Nothing is quantised.
    is_weight_only: bool = False  # Only the weights are.
    is_fusable: bool = True  # A weight-only GEMM then activates too.
    projections: int = 2  # The first GEMM's result is this many times as wide as the activation.


class BumpAllocator:
    """Hands out aligned buffers, one after another, from a call's `slot`-th tensor, which is aligned."""

    def __init__(self, slot: int) -> None:
        self._slot = slot
        self.used = 0  # Bytes.

    def take(self, shape: tuple[int, ...], dtype: torch.dtype, pitch: int = 1) -> View:
        """Rows are a multiple of `pitch` elements apart."""
        strides = row_major((1, *shape[:-1], align(shape[-1], pitch)))
        view = View(self._slot, shape, strides[1:], dtype, offset=self.used)
        self.used += align(strides[0] * dtype.itemsize, _BUFFER_ALIGNMENT)
        return view


class ChunkBuffers(NamedTuple):
    """The intermediate results of one chunk of tokens. It has room for both ways to feed the first GEMM."""

    quantized_x: GemmOperand  # A row for each token, if the first GEMM gathers.
    permutation: Permutation
    activated: GemmOperand
    gate_up: View
    permuted_x: GemmOperand  # A row for each live slot, if it does not.
    y: View  # It may overlap the two above, which are dead by the time that the second GEMM writes it.
    size: int  # In bytes.


def moe_workspace_size(tokens: int, top_k: int, local_experts: int, hidden: int, intermediate: int) -> int:
    """The bytes of `workspace` with which `moe` runs at full speed on up to `tokens` tokens.

    They serve any weights, activation, back end and routing: a slot takes about `6I + 2H` bytes. They are at most
    2 GiB, unless a single token needs more, and a prompt that does not fit runs in even chunks of tokens. Only widened
    scales, and the copies of operands that kernels cannot load as they are, lie outside the workspace.
    """
    name = "moe_workspace_size"
    given = {"top_k": top_k, "local_experts": local_experts, "hidden": hidden, "intermediate": intermediate}
    top_k, experts, hidden, intermediate = (check_count(name, argument, value) for argument, value in given.items())
    sizes = LayerSizes(top_k, experts, hidden, intermediate)
    check_expert_count(name, sizes.experts)
    tokens = check_count(name, "tokens", tokens)
    quantised = quantised_workspace_size(tokens, top_k, experts, hidden, intermediate, is_fusable=False)
    return max(quantised, _bounded_size(tokens, sizes._replace(is_bf16=True)))


def quantised_workspace_size(
    tokens: int, top_k: int, experts: int, hidden: int, intermediate: int, is_fusable: bool = True
) -> int:
    """For quantised weights. With a fusable activation, a slot takes about `max(5I + H, 2I + 2H)` bytes."""
    sizes = LayerSizes(top_k, experts, hidden, intermediate, is_fusable=is_fusable)
    return max(_bounded_size(tokens, sizes._replace(is_weight_only=flag)) for flag in (False, True))


def check_workspace(operation: str, workspace: View) -> None:
    check_dtype(operation, "workspace", workspace.dtype, (torch.uint8,))
    flat = workspace._replace(shape=(*workspace.shape, 1), strides=(*workspace.strides, 1)).flattened(1)
    if workspace.numel > 1 and not (flat and flat.strides[0] == 1):
        raise bad_argument(operation, "workspace", "be contiguous", f"strides {list(workspace.strides)}")
    if not workspace.aligned:
        raise bad_argument(operation, "workspace", f"start on a multiple of {ALIGNMENT} bytes", "an unaligned address")


def plan_workspace(plan: Plan, tokens: int, sizes: LayerSizes, workspace: View | None) -> tuple[View, int]:
    """The workspace, allocated unless it is given, and the tokens in a chunk. Chunks are even, and as few as fit."""
    budget = _bounded_size(tokens, sizes)
    if workspace is not None:
        budget = min(budget, workspace.numel)
    most = bisect.bisect_right(range(1, tokens + 1), budget, key=lambda count: _size(count, sizes))
    if most == 0:
        expected = f"have at least {_size(1, sizes)} bytes, and {_bounded_size(tokens, sizes)} for full speed"
        raise bad_argument(plan.operation, "workspace", expected, f"{budget} bytes")
    chunk = ceil_div(tokens, ceil_div(tokens, most))
    return workspace or plan.allocate((_size(chunk, sizes),), torch.uint8), chunk


def partition_workspace(slot: int, tokens: int, sizes: LayerSizes, first_token: int = 0) -> ChunkBuffers:
    """Lay out a chunk's buffers in the call's `slot`-th tensor. Fewer tokens never need more bytes."""
    top_k, experts, hidden, intermediate, is_bf16, is_weight_only, is_fusable, projections = sizes
    rows, allocator = max_permuted_rows(tokens * top_k, experts, ROW_ALIGNMENT), BumpAllocator(slot)
    take = allocator.take

    def take_factor(height: int, width: int, row_major_scales: bool = False) -> GemmOperand:
        if is_bf16 or is_weight_only:  # The pitch has room for the padded K of an FP4 weight.
            return Unscaled(take((height, width), torch.bfloat16, 2 * ALIGNMENT))
        blocks = ceil_div(width, GATED_BLOCK)
        scales = (
            take((height, blocks), torch.float32)
            if row_major_scales
            else take((blocks, height), torch.float32, 4).transposed()
        )
        return Operand.of(take((height, width), FP8, ALIGNMENT), scales, (1, GATED_BLOCK))

    scratch_shape = histograms_shape(tokens * top_k, experts)  # Always reserved, so that one size serves any back end.
    permutation = Permutation(
        ROW_ALIGNMENT,
        ends=take((experts,), torch.int32),
        slot_rows=take((tokens, top_k), torch.int32),
        scratch=take(scratch_shape, torch.int32) if scratch_shape else None,
        row_tokens=take((rows,), torch.int32),
        first_token=first_token,
    )
    staged_tokens = 0 if is_weight_only or is_bf16 else tokens
    quantized_x, activated = take_factor(staged_tokens, hidden), take_factor(rows, intermediate)
    overlay = copy.copy(allocator)
    gate_up = take(
        (0 if is_weight_only and is_fusable else rows, projections * intermediate), torch.bfloat16, ALIGNMENT
    )
    if is_weight_only and not is_fusable and hidden <= intermediate:  # It is dead before the activation is written.
        permuted_x = activated._replace(data=activated.data._replace(shape=(rows, hidden)))
    else:
        permuted_x = take_factor(rows, hidden, row_major_scales=True)  # Its rows are written in scattered order.
    y = overlay.take((rows, hidden), torch.bfloat16, ALIGNMENT)
    return ChunkBuffers(quantized_x, permutation, activated, gate_up, permuted_x, y, max(allocator.used, overlay.used))


def _size(tokens: int, sizes: LayerSizes) -> int:
    return partition_workspace(0, tokens, sizes).size


def _bounded_size(tokens: int, sizes: LayerSizes) -> int:
    return max(min(_size(tokens, sizes), MAX_BYTES), _size(1, sizes)) if tokens and all(sizes[:4]) else 0
