"""The records that the steps of a layer pass to each other.

A slot is one of a token's top-k choices of expert. It is dead if its id leads to no local expert, and else live.
"""

from typing import Any, NamedTuple

from anygemm.core.activations import Activation, projections
from anygemm.core.views import View
from anygemm.formats.operands import Operand
from anygemm.formats.scheme import Scheme
from anygemm.gemm.problem import GATED_BLOCK

ROW_SCHEME = Scheme((1, GATED_BLOCK))  # How a layer quantises its tokens and its activation.


class RecvTokens(NamedTuple):
    """The tokens in a receive buffer, where rank r's start at row `r * capacity`. Only the device knows their counts.

    They are numbered rank by rank, without gaps. On the host the fields are kernel arguments, and in a kernel their
    values.
    """

    counts: Any  # The tokens that each rank has sent.
    ranks: Any
    capacity: Any
    chunk_start: Any  # The number of the chunk's first token.
    chunk_size: Any  # The most tokens that the chunk holds.


class Router(NamedTuple):
    """The options of `route`."""

    top_k: int
    scoring: str
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = False
    scale: float = 1.0


class Routing(NamedTuple):
    """The router's choice of experts for a chunk of tokens. The tensors may hold anything."""

    topk_ids: View  # [T, top-k]
    expert_map: View | None  # Each id's local expert.
    local_experts: int
    expected_tokens: int | None = None  # If given, kernels are chosen for this many tokens and not for T.
    recv: RecvTokens | None = None  # Which rows of `topk_ids` hold tokens, if not all do.
    global_experts: int | None = None  # The experts of all ranks, if the sender has already made the ids local.
    statistics: View | None = None  # [local experts], with any stride. Each expert's slot count is added to it.

    @property
    def id_limit(self) -> int:
        """An id at or above this is dead."""
        return self.local_experts if self.expert_map is None else self.expert_map.shape[0]

    @property
    def expected_slots(self) -> int:
        return (self.expected_tokens or self.topk_ids.shape[0]) * self.topk_ids.shape[1]

    @property
    def expected_rows(self) -> float:
        """The rows that an expert gets on average."""
        return self.expected_slots / max(self.global_experts or self.id_limit, 1)

    @property
    def has_remote_tokens(self) -> bool:
        """Other ranks send tokens too, and they may have far more than the host expects."""
        return self.expected_tokens is not None and (self.global_experts or self.id_limit) > self.local_experts


class Permutation(NamedTuple):
    """The result of the sort: a row for each live slot, by expert and then by slot. All views are contiguous int32."""

    alignment: int  # Each expert's first row is a multiple of it.
    ends: View  # [local experts]: where each one's rows end.
    slot_rows: View  # [T, top-k]: each slot's row, or -1 for a dead slot.
    row_tokens: View | None = None  # The inverse map, for a GEMM that gathers. Dead rows are not written.
    first_token: int = 0  # It is added to every entry of `row_tokens`.
    rows_per_expert: int | None = None  # The masked layout: expert g starts at g times this, and `ends` gets counts.
    scratch: View | None = None  # For the sort's histograms. With None, the back end allocates what it needs.


class Activator(NamedTuple):
    """All that lies between the first GEMM's result and the second one's input, but for quantising."""

    activation: Activation
    interleaved: bool = False  # Gates and ups alternate. Otherwise the gates come first.
    bias: View | None = None  # [experts, the GEMM's columns]. It is added first.

    @property
    def is_fusable(self) -> bool:
        """Whether a GEMM's epilogue, or the matrix-vector kernel, can do it."""
        return projections(self.activation) == 2 and not self.interleaved and self.bias is None


class SlotBias(NamedTuple):
    """What is added to each live slot's result before it is weighted."""

    rows: View  # [local experts, H]
    routing: Routing


class GemvLayer(NamedTuple):
    """The operands of a layer that has so few tokens that each slot streams its own expert."""

    x: View  # [T, H], in floating point.
    w13: Operand
    w2: Operand
    topk_weights: View
    activated: View  # Scratch memory: FP32 [slots, I].
    out: View
    quantises: bool  # The tokens and the activation, as the layer would with more tokens.
