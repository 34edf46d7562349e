"""The scratch memory of `moe`: its size, the chunks of tokens that fit it, and the buffers cut from it."""

import bisect
import copy
from typing import NamedTuple

import torch

from anygemm.core.checks import check_count, check_dtype
from anygemm.core.dtypes import FP8
from anygemm.core.errors import bad_argument
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import ALIGNMENT, View, row_major
from anygemm.experts.records import Routes
from anygemm.experts.routing import check_expert_count, most_rows, run_counts_shape
from anygemm.formats.operands import Operand
from anygemm.gemm.problem import GATED_BLOCK, Factor, Unscaled
from anygemm.runtime.plan import Plan

MAX_BYTES = 1 << 31
ROW_ALIGNMENT = 16  # Of each expert's first row.

_BUFFER_ALIGNMENT = 256


class Sizes(NamedTuple):
    top_k: int
    experts: int
    hidden: int
    intermediate: int
    is_bf16: bool = False  # Nothing is quantised.


class Cutter:
    """Cuts aligned buffers, one after another, from the aligned tensor in a call's slot."""

    def __init__(self, slot: int) -> None:
        self._slot = slot
        self.used = 0  # Bytes.

    def take(self, shape: tuple[int, ...], dtype: torch.dtype, pitch: int = 1) -> View:
        """Rows are a multiple of `pitch` elements apart."""
        strides = row_major((1, *shape[:-1], align(shape[-1], pitch)))
        view = View(self._slot, shape, strides[1:], dtype, offset=self.used)
        self.used += align(strides[0] * dtype.itemsize, _BUFFER_ALIGNMENT)
        return view


class Buffers(NamedTuple):
    """What one chunk of tokens passes through."""

    x: Factor
    routes: Routes
    activated: Factor
    gate_up: View
    sorted_x: Factor  # A row for each live slot.
    y: View  # In the memory of the two above, which have been read by the time that this is written.
    size: int  # In bytes.


def moe_workspace_size(tokens: int, top_k: int, local_experts: int, hidden: int, intermediate: int) -> int:
    """The bytes of `workspace` with which `moe` runs at full speed on up to `tokens` tokens.

    They serve any dtype, back end and routing. They are at most 2 GiB, unless a single token needs more.
    """
    name = "moe_workspace_size"
    given = {"top_k": top_k, "local_experts": local_experts, "hidden": hidden, "intermediate": intermediate}
    top_k, experts, hidden, intermediate = (check_count(name, argument, value) for argument, value in given.items())
    sizes = Sizes(top_k, experts, hidden, intermediate)
    check_expert_count(name, sizes.experts)
    return _bounded_size(check_count(name, "tokens", tokens), sizes)


def check_workspace(operation: str, workspace: View) -> None:
    check_dtype(operation, "workspace", workspace.dtype, (torch.uint8,))
    flat = workspace._replace(shape=(*workspace.shape, 1), strides=(*workspace.strides, 1)).flattened(1)
    if workspace.numel > 1 and not (flat and flat.strides[0] == 1):
        raise bad_argument(operation, "workspace", "be contiguous", f"strides {list(workspace.strides)}")
    if not workspace.aligned:
        raise bad_argument(operation, "workspace", f"start on a multiple of {ALIGNMENT} bytes", "an unaligned address")


def plan_chunks(plan: Plan, tokens: int, sizes: Sizes, workspace: View | None) -> tuple[View, int]:
    """The memory to carve, and the tokens of a chunk: chunks are as few as fit it, and even."""
    budget = _bounded_size(tokens, sizes)
    if workspace is not None:
        budget = min(budget, workspace.numel)
    most = bisect.bisect_right(range(1, tokens + 1), budget, key=lambda count: _size(count, sizes))
    if most == 0:
        expected = f"have at least {_size(1, sizes)} bytes, and {_bounded_size(tokens, sizes)} for full speed"
        raise bad_argument(plan.operation, "workspace", expected, f"{budget} bytes")
    chunk = ceil_div(tokens, ceil_div(tokens, most))
    return workspace or plan.allocate((_size(chunk, sizes),), torch.uint8), chunk


def carve(slot: int, tokens: int, sizes: Sizes) -> Buffers:
    """Cut the buffers from the aligned tensor in a call's `slot`. Fewer tokens never need more bytes."""
    top_k, experts, hidden, intermediate, is_bf16 = sizes
    rows, cutter = most_rows(tokens * top_k, experts, ROW_ALIGNMENT), Cutter(slot)
    take = cutter.take

    def take_factor(height: int, width: int, is_scattered: bool = False) -> Factor:
        if is_bf16:
            return Unscaled(take((height, width), torch.bfloat16, ALIGNMENT))
        blocks = ceil_div(width, GATED_BLOCK)  # Rows that arrive scattered have their scales together.
        scales = (
            take((height, blocks), torch.float32)
            if is_scattered
            else take((blocks, height), torch.float32, 4).transposed()
        )
        return Operand.of(take((height, width), FP8, ALIGNMENT), scales, (1, GATED_BLOCK))

    counts_shape = run_counts_shape(tokens * top_k, experts)
    routes = Routes(
        ROW_ALIGNMENT,
        ends=take((experts,), torch.int32),
        slot_rows=take((tokens, top_k), torch.int32),
        run_counts=take(counts_shape, torch.int32) if counts_shape else None,
        sources=take((rows,), torch.int32),
    )
    x, activated = take_factor(tokens, hidden), take_factor(rows, intermediate)
    later = copy.copy(cutter)
    gate_up = take((rows, 2 * intermediate), torch.bfloat16, ALIGNMENT)
    sorted_x = take_factor(rows, hidden, is_scattered=True)
    y = later.take((rows, hidden), torch.bfloat16, ALIGNMENT)
    return Buffers(x, routes, activated, gate_up, sorted_x, y, max(cutter.used, later.used))


def _size(tokens: int, sizes: Sizes) -> int:
    return carve(0, tokens, sizes).size


def _bounded_size(tokens: int, sizes: Sizes) -> int:
    return max(min(_size(tokens, sizes), MAX_BYTES), _size(1, sizes)) if tokens and all(sizes[:4]) else 0
