"""The kernel's arguments, its compile-time record, and its shared memory in bytes."""

import dataclasses
from typing import Any, NamedTuple

from anygemm.attention.problem import KeyList
from anygemm.core.integers import reciprocal
from anygemm.runtime.kernels import Long, Pointer

BLOCK_HEADS = 64
BLOCK_KEYS = 64
VALUE_SIZE = 512
STAGES = 2
WARPS = 12
LAUNCH_REGISTERS = 168

MEMBER_BITS = 8  # The low bits of an entry of a union, one for each token of its group.
UNION_WARPS = 32
UNION_HEADER = 256  # Bytes of shared memory before its arrays.

# A tile of queries or keys is a run of chunks: 64 rows of 64 values, with `wgmma`'s 128-byte swizzle.
CHUNK_COLUMNS = 64
CHUNK_BYTES = 8192
TILE_BYTES = 9 * CHUNK_BYTES

KEYS_FULL = 0  # A barrier for each stage. A tile's first also covers its queries.
KEYS_EMPTY = KEYS_FULL + 8 * STAGES
HANDOFF_FULL = KEYS_EMPTY + 8 * STAGES  # A barrier for each pair of warps.
HANDOFF_EMPTY = HANDOFF_FULL + 8 * 4
QUERIES_EMPTY = HANDOFF_EMPTY + 8 * 4
HEADERS = 128  # For each stage: 64 bits for each of the tile's tokens, which mark its keys, and then IS_LAST.
HEADER_BYTES = 128
IS_LAST = 8 * MEMBER_BITS  # Whether the stage ends its tile.
QUERIES = 1024
KEYS = QUERIES + TILE_BYTES
HANDOFF = KEYS + STAGES * TILE_BYTES
HANDOFF_WARP_BYTES = 5 * 16 * 32  # For each lane, four vectors of probabilities and one of factors.
SMEM_BYTES = HANDOFF + 4 * HANDOFF_WARP_BYTES


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """A slot holds `codes` FP8 values, and then 16-bit ones."""

    group: int  # Tokens in a tile, each with an equal share of its rows. With several, the lists are unions.
    chunks: int
    tail_offset: int = 0  # Bytes from the slot's start to its 16-bit values.
    codes: int = 0
    scale_block: int = 0
    has_exponents: bool = False  # Its scales are UE8M0, and not FP32.

    @property
    def registers(self) -> tuple[int, int, int]:
        """For each thread of the scorer, the partner and the producer."""
        return (192, 176, 136) if self.codes else (224, 192, 88)


class ListArgs(NamedTuple):
    """A `KeyList`. The cache's strides are in bytes."""

    memory: Any
    slots: Any
    page_size: Any
    page_reciprocal: Any  # From `core.integers.reciprocal`.
    page_stride: Any
    slot_stride: Any
    scale_offset: Any
    scale_slot_stride: Any
    indices: Any
    token_stride: Any
    index_stride: Any
    k: Any
    lengths: Any = None
    length_stride: Any = None

    @classmethod
    def of(cls, keys: KeyList, shift: int = 0) -> "ListArgs":
        """The indices are slots, shifted left by so much."""
        cache, indices, lengths = keys
        return cls(
            Pointer(cache.memory, hinted=False),
            cache.slots << shift,
            cache.page_size,
            Long(reciprocal(cache.page_size)),
            Long(cache.page_stride),
            Long(cache.tail.slot_stride),
            Long(cache.scales.offset),
            cache.scales.slot_stride,
            Pointer(indices, hinted=False),
            Long(indices.strides[0]),
            Long(indices.strides[1]),
            indices.shape[1],
            lengths and Pointer(lengths, hinted=False),
            Long(lengths.strides[0] if lengths else 0),
        )


class Schedule(NamedTuple):
    """Neighbouring tiles have the same keys. Splits count the first list's blocks, and then the second's."""

    tiles: Any
    head_tiles: Any
    tokens: Any
    heads: Any
    splits: Any
    split_blocks: Any
