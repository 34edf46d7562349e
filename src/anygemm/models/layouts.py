"""The ways in which callers of DeepGEMM's functions lay out a batch. Each engine's record holds a `Layouts`."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from anygemm.core.integers import align
from anygemm.gemm.grouped import representative_buffer_rows
from anygemm.gemm.problem import LayoutKind

EXPERT_ALIGNMENT = 128  # Each expert's rows start on a multiple of this, by default.
EXPERT_KINDS: tuple[LayoutKind, ...] = ("row_experts", "ends", "counts")  # DeepGEMM's contiguous, psum and masked.

# Of the activations' scales: row-major, column-major, or column-major with each column on a 16-byte boundary.
ScaleLayout = Literal["rows", "columns", "padded_columns"]


class ExpertRows(NamedTuple):
    """The buffer that holds the experts' tokens in a grouped GEMM."""

    kind: LayoutKind
    shape: tuple[int, ...]  # Its leading axes: (rows,), or (experts, capacity) for "counts".
    hint: float | None = None  # The rows that the caller expects an expert to have.

    def layout_length(self, experts: int) -> int:
        """Entries in the int32 tensor that says which rows are whose."""
        return self.shape[0] if self.kind == "row_experts" else experts


class Logits(NamedTuple):
    """How the indexer's logits are asked for."""

    fp8_fp4_names: bool  # Through `fp8_fp4_mqa_logits` and its paged twin, rather than `fp8_mqa_logits`.
    compressed: bool = False  # In prefill, each row's logits start at column 0.
    fill: bool = False  # DeepGEMM's `clean_logits`.
    page_size: int = 64
    weights_dtype: torch.dtype = torch.float32
    dtype: torch.dtype | None = None  # Only the fp8_fp4 names take one.


class Layouts(NamedTuple):
    scales: ScaleLayout  # In dense GEMMs.
    expert_scales: tuple[ScaleLayout, ScaleLayout]  # In the experts' first and second GEMM.
    expert_kinds: tuple[LayoutKind, ...]  # All that `expert_rows` returns.
    expert_rows: Callable[[int, int, int], ExpertRows]  # Takes the tokens, the top-k and the local experts.
    logits: Logits | None = None  # None if the caller gives its indexer to no DeepGEMM.


def worst_case_rows(slots: int, experts: int) -> int:
    """Rows that hold this many (token, expert) pairs however they are routed, with each expert's padding."""
    return slots + min(slots, experts) * (EXPERT_ALIGNMENT - 1)


def hinted_expert_rows(kind: LayoutKind, experts: int, mean: float, alignment: int = EXPERT_ALIGNMENT) -> ExpertRows:
    """A buffer with room for `mean` rows an expert. The hint picks the tile, not the buffer's size."""
    each = align(int(mean) + 1, alignment)
    return ExpertRows(kind, (experts, each) if kind == "counts" else (experts * each,), mean)


def unhinted_expert_rows(kind: LayoutKind, experts: int, alignment: int = EXPERT_ALIGNMENT) -> list[ExpertRows]:
    """Buffers of enough sizes to meet the tiles that are picked with no hint. The masked layout always has one."""
    return (
        []
        if kind == "counts"
        else [ExpertRows(kind, (rows,)) for rows in representative_buffer_rows(experts, alignment)]
    )
