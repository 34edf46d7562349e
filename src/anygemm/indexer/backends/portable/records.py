"""What the host and the portable kernel agree on: its compile-time values and its arguments."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class LogitsTile:
    """The compile-time shape of a CTA's work. Keys lie along the MMA's M, and the heads of the queries along its N."""

    block_keys: int
    block_queries: int
    block_heads: int  # A power of two. The kernel loops over any further heads.
    block_k: int  # A power of two. The kernel loops over a larger head size.
    warps: int = 4
    stages: int = 3
    ctas_per_sm: int = 2
    dots: int = 1  # The queries are split over this many `tl.dot`s, which share one decoding of the keys.

    @property
    def registers(self) -> int:
        """The most that a thread may use, for `ctas_per_sm` CTAs to be resident."""
        return min(2048 // (self.warps * self.ctas_per_sm) // 8 * 8, 255)


@dataclass(frozen=True)
class Mode:
    """The kernel's other compile-time values."""

    # The format of queries and keys:
    head_size: int
    values_per_byte: int
    mx_block: int  # Values that share a UE8M0 scale, or 0 where each key has one FP32 scale.
    # Where the keys lie:
    page_size: int
    key_alignment: int  # In bytes.
    aligned_scales: bool  # A key's scales can be loaded as one word.
    # How the kernel works:
    decodes_pairs: bool  # FP8 is loaded and converted to FP16 two values at a time, for GPUs with no FP8 MMA.
    loops_over_query: bool  # A query has more heads, or larger ones, than the tile.
    upcasts: bool  # MX operands are decoded to FP32, as Triton's interpreter cannot multiply BF16.
    compressed: bool

    @property
    def key_bytes(self) -> int:
        return self.head_size // self.values_per_byte


class KeySource(NamedTuple):
    data: Any
    page_stride: Any  # These two are in units of `Mode.key_alignment`, which tells Triton how wide its loads may be.
    key_stride: Any
    scales: Any  # A pointer to bytes, so the strides are in bytes too.
    scale_page_stride: Any
    scale_stride: Any
