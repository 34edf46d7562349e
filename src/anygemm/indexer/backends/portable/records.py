"""Arguments of the portable kernel. On the host their fields are kernel arguments, and in a kernel their values."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Tile:
    """The compile-time shape of a block's work. A product's rows are keys, and its columns the heads of queries."""

    keys: int
    queries: int
    heads: int  # A power of two. More are taken in steps.
    depth: int  # Likewise, of the head size.
    warps: int = 4
    stages: int = 3
    blocks_per_sm: int = 2
    products: int = 1  # Of a tile. They share the queries out, and one decoding of the keys serves them all.

    @property
    def registers(self) -> int:
        return min(2048 // (self.warps * self.blocks_per_sm) // 8 * 8, 255)


@dataclass(frozen=True)
class Mode:
    """The kernel's other compile-time values."""

    head_size: int
    key_bytes: int
    page_size: int
    key_alignment: int  # Bytes.
    whole_scales: bool  # They can be loaded as words.
    in_pairs: bool  # Codes are loaded and decoded two at a time, which suits 16-bit MMA.
    in_steps: bool  # A query does not fit the tile.
    compressed: bool
    is_mx: bool  # Queries and keys have a scale for every 32 values, and are decoded to BF16 with it.
    is_fp4: bool
    widens: bool  # Triton's interpreter cannot multiply BF16.


class KeySource(NamedTuple):
    data: Any
    page_stride: Any  # In units of `Mode.key_alignment`, which tells Triton how wide its loads may be.
    stride: Any  # Likewise.
    scales: Any  # Bytes, as are their strides.
    scale_page_stride: Any
    scale_stride: Any
