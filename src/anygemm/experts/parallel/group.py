"""`ExpertGroup`: the ranks that share a layer's experts."""

import dataclasses
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from anygemm.core.checks import check_dense, check_dtype, check_flag, check_output
from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, Quantized, split_pair
from anygemm.core.views import View
from anygemm.experts.parallel import joining
from anygemm.experts.parallel.transport import Transport
from anygemm.experts.steps import NAMES, OPTIONAL, WRITES, Arguments, allocate_result, plan_local
from anygemm.gemm.grouped import check_alignment
from anygemm.runtime import gradients
from anygemm.runtime.operation import Operation, is_dry_run

_numbers = itertools.count()
_groups: "weakref.WeakValueDictionary[int, ExpertGroup]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Dispatched:
    """The rows for this rank's experts, and their layout for `grouped_linear` and `activate`."""

    x: Quantized  # [M, H], or [local experts, M, H] if masked. Dead rows are uninitialised.
    ends: torch.Tensor | None  # [local experts], unless masked.
    counts: torch.Tensor | None  # [local experts], if masked.
    _group: int = dataclasses.field(repr=False)
    _shape: tuple[int, ...] = dataclasses.field(repr=False)  # Of the rank's own tokens.
    _way_back: Any = dataclasses.field(repr=False)


class ExpertGroup:
    """Spreads a layer's experts over a process group: rank r holds the r-th run of them.

    All ranks build it together with the same settings, and then make the same calls in the same order, on one stream.
    A group serves every layer of these sizes. Waiting for a rank ends at the process group's timeout.

    Args:
        process_group: By default that of all ranks.
        num_experts: Of all ranks together, a multiple of their number.
        top_k: The slots of a token.
        hidden: The length of a token.
        capacity: The most tokens that one rank passes to a call. Any routing of them fits.
        transport: "symmetric_memory" within a node, "all_to_all" anywhere, or "auto" for the first that can serve.
        device: By default the current GPU, or the CPU where there is none.
    """

    _is_bf16 = False  # A subclass may have tokens travel unquantised, for BF16 weights.

    def __init__(
        self,
        process_group: "dist.ProcessGroup | None" = None,
        *,
        num_experts: int,
        top_k: int,
        hidden: int,
        capacity: int,
        transport: Literal["auto", "symmetric_memory", "all_to_all"] = "auto",
        device: torch.device | str | int | None = None,
    ) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise bad_argument(joining.NAME, "torch.distributed", "be initialised", "no default process group")
        process_group = dist.group.WORLD if process_group is None else process_group
        if not isinstance(process_group, dist.ProcessGroup):
            raise bad_argument(joining.NAME, "process_group", "be a group that holds this rank", repr(process_group))
        self.device = joining.choose_device(device)
        given = {"num_experts": num_experts, "top_k": top_k, "hidden": hidden, "capacity": capacity}
        formats = {"transport": transport, "the use of BF16": self._is_bf16}
        wire = joining.agree(process_group, self.device, given | formats)
        self.rank, self.ranks, self.capacity = process_group.rank(), wire.ranks, wire.capacity
        self.local_experts = range(self.rank * wire.local_experts, (self.rank + 1) * wire.local_experts)
        self._transport: Transport | None
        with torch.inference_mode(False):
            self.transport, self._transport = joining.connect(process_group, self.device, wire, transport)
            # Each call claims to write this, so that `torch.compile` neither drops nor reorders one.
            self._turn = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._number = next(_numbers)
        _groups[self._number] = self

    def dispatch(
        self,
        x: torch.Tensor | Pair,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        masked: bool = False,
        alignment: int = 128,
    ) -> Dispatched:
        """Send each token to the ranks of its experts, and sort what arrives here by expert, then rank, then slot.

        Args:
            x: [..., H]. An FP8 pair, or a float tensor, which is quantised per row in blocks of 128.
            topk_ids: [..., top-k], global, int32 or int64. A slot whose id is no expert's is skipped.
            topk_weights: [..., top-k], in a float type. `combine` applies them.
            masked: Give each expert a matrix of its own. A token that repeats an id then gets one row.
            alignment: Unless masked, each expert's first row is a multiple of it.
        """
        name = "dispatch"
        if is_dynamo_compiling():
            untraced: Dispatched = _outside_the_graph(self.dispatch)(
                x, topk_ids, topk_weights, masked=masked, alignment=alignment
            )
            return untraced
        data, scales = (x, None) if isinstance(x, torch.Tensor) else split_pair(name, "x", x)
        grain = None if check_flag(name, "masked", masked) else check_alignment(name, alignment)
        with torch.no_grad():
            rows, way_back = self._open(name).dispatch((data, scales, topk_ids, topk_weights), grain)
        gradients.block_backward(name, (rows.data, rows.scales), (data, scales, topk_weights))
        ends, counts = (None, rows.layout) if masked else (rows.layout, None)
        return Dispatched(Quantized(rows.data, rows.scales), ends, counts, self._number, tuple(data.shape), way_back)

    def combine(self, y: torch.Tensor, dispatched: Dispatched, *, out: torch.Tensor | None = None) -> torch.Tensor:
        """Weight and add each token's rows where they are, and add the ranks' sums where the token came from.

        Args:
            y: The experts' results in BF16, FP16 or FP32, shaped like the data of `dispatched.x`.
            dispatched: What this group's `dispatch` returned.
            out: Shaped like the `x` that was dispatched, in a float type.

        Returns:
            `out`, or a new contiguous tensor of y's dtype.
        """
        name = "combine"
        if is_dynamo_compiling():
            untraced: torch.Tensor = _outside_the_graph(self.combine)(y, dispatched, out=out)
            return untraced
        if not isinstance(dispatched, Dispatched) or dispatched._group != self._number:
            actual = "that of another" if isinstance(dispatched, Dispatched) else type(dispatched).__name__
            raise bad_argument(name, "dispatched", "be the result of this group's dispatch", actual)
        check_dtype(name, "y", check_dense(name, "y", y).dtype, FLOAT_DTYPES)
        if y.shape != dispatched.x.data.shape:
            raise bad_argument(name, "y", f"have shape {list(dispatched.x.data.shape)} like the rows", list(y.shape))
        out = y.new_empty(dispatched._shape) if out is None else check_dense(name, "out", out)
        check_output(name, "out", View.of(0, out), dispatched._shape)
        gradients.check_writable(name, out)
        with torch.no_grad():
            self._open(name).combine(y, dispatched._way_back, out)
        if not is_dry_run():  # The rows' scales stand for the routing weights, which `dispatch` tied them to.
            gradients.block_backward(name, (out,), (y, dispatched.x.scales, out))
        return out

    def close(self) -> None:
        """Give up the buffers. No graph that captured a call may be replayed afterwards."""
        self._transport = None

    def _open(self, operation: str) -> Transport:
        if self._transport is None:
            raise bad_argument(operation, "the group", "be open", "one that was closed")
        return self._transport


class _SharedLayer(Operation):
    """`moe` with a group, as one opaque call. A compiled graph knows the group by its number."""

    def run(self, tensors: Sequence[Any], options: tuple[Hashable, ...]) -> Sequence[torch.Tensor]:
        number, activation, orders = options
        with torch.no_grad():
            results = _groups[number]._open("moe").moe(Arguments(*tensors[1:]), activation, orders)  # type: ignore[arg-type, index]
        return results if is_dry_run() else self._block_backward(results, tensors)


def run_shared(group: ExpertGroup, tensors: Sequence[Any], out: torch.Tensor | None, *options: Any) -> torch.Tensor:
    """`tensors` are those of `Arguments` before `out`, and `options` the activation and the `Orders`."""
    if not isinstance(group, ExpertGroup):
        raise bad_argument("moe", "group", "be None or an ExpertGroup", type(group).__name__)
    return _shared_layer.into(out, (group._turn, *tensors), group._number, *options)


def _outside_the_graph(function: Any) -> Any:
    return torch.compiler.disable(function, reason="the rows that arrive depend on the other ranks")


_shared_layer = _SharedLayer(
    "moe with a group",
    ("the group's turn", *NAMES),
    lambda plan, _turn, *rest: plan_local(plan, *rest[:-3], *rest[-2:], None),  # Names the fault in a traced call.
    OPTIONAL,
    writes=("the group's turn", *WRITES),
    results=lambda plan, _turn, *rest: allocate_result(plan, *rest),
)
