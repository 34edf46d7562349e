"""The records that the steps of a layer pass on. A slot is one of a token's top-k choices of expert."""

from typing import Any, NamedTuple

from anygemm.core.views import View
from anygemm.runtime.kernels import Long, Pointer


class Arrivals(NamedTuple):
    """Tokens from several ranks, of which rank r's lie from row `r * capacity`. Only the device knows their counts.

    They are taken rank by rank, and a chunk is at most `limit` of them after the `first`. On the host the fields are
    kernel arguments, and in a kernel their values.
    """

    counts: Any
    ranks: Any
    capacity: Any
    first: Any
    limit: Any


class Peers(NamedTuple):
    """A kernel's way to the memory of the other ranks."""

    distances: Any  # From this rank's memory to each one's.
    rank: Any
    ranks: Any
    capacity: Any


class Choices(NamedTuple):
    """What the router chose. The tensors may hold anything: a slot that leads to no local expert is dead."""

    ids: View  # [T, top-k]
    expert_map: View | None  # Each id's local expert.
    experts: int  # Local ones.
    expected_tokens: int | None = None  # Kernels are chosen for so many, if given, and not for T.
    arrivals: Arrivals | None = None  # Which rows of `ids` are the tokens, if not all are.
    all_experts: int | None = None  # Among which the slots are spread, if other ranks have taken theirs.

    @property
    def expected_slots(self) -> int:
        return (self.expected_tokens or self.ids.shape[0]) * self.ids.shape[1]

    @property
    def expected_rows(self) -> float:
        """Of an expert, on average."""
        return self.expected_slots / max(self.all_experts or self.id_limit, 1)

    @property
    def awaits_others(self) -> bool:
        """Other ranks send tokens, and may have far more than the host expects."""
        return self.expected_tokens is not None and (self.all_experts or self.id_limit) > self.experts

    @property
    def id_limit(self) -> int:
        return self.experts if self.expert_map is None else self.expert_map.shape[0]


class Routes(NamedTuple):
    """The live slots as rows, sorted by expert and then by slot. All views are contiguous int32."""

    alignment: int  # Of each expert's first row.
    ends: View  # [experts]
    slot_rows: View  # [T, top-k], with -1 for a dead slot.
    run_counts: (
        View | None
    )  # Scratch memory, of the shape that `routing.run_counts_shape` gives, or None to allocate it.
    sources: View | None = None  # Each live row's token. Dead rows are not written.
    first_token: int = 0  # Where `sources` starts to count.
    expert_rows: int | None = None  # If given, expert g starts at g times this, and `ends` gets its count.
    statistics: View | None = None  # [experts], with any stride: each expert's slots are added to it.


class Slots(NamedTuple):
    """`Choices` for a kernel. On the host its fields are kernel arguments, and in a kernel their values."""

    ids: Any
    token_stride: Any
    slot_stride: Any
    top_k: Any
    total: Any
    expert_map: Any
    map_stride: Any
    id_limit: Any
    experts: Any

    @classmethod
    def of(cls, choices: Choices, total: int) -> "Slots":
        ids, expert_map, experts, *_ = choices
        return cls(
            Pointer(ids, hinted=False),
            Long(ids.strides[0]),
            Long(ids.strides[1]),
            ids.shape[1],
            total,
            expert_map and Pointer(expert_map, hinted=False),
            Long(expert_map.strides[0] if expert_map else 0),
            choices.id_limit,
            experts,
        )


class Labels(NamedTuple):
    """What a kernel needs to turn `ends` into each row's expert."""

    row_experts: Any
    rows: Any
    ends: Any
    experts: Any
    alignment: Any
    first_step: Any  # Of a binary search in `ends`.
