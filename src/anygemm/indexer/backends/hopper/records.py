"""What the host and the Hopper kernel agree on: the tile, the shared-memory map and the arguments."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from anygemm.core.integers import align

ROW_BYTES = 128  # Of a key or a head in shared memory, and so the largest head size.
MAX_WIDTH = 256  # Of an MMA.
MAX_STAGES = 16
MAX_SLOTS = 4
WARPGROUPS = 2  # That multiply, in turns.
WARPS = 4 * WARPGROUPS
LOADER_WARPS = 4
REGISTERS = 168  # Of each thread at launch. The loaders then give their spare ones to the others.
LOADER_REGISTERS = 40
CONSUMER_REGISTERS = REGISTERS + (REGISTERS - LOADER_REGISTERS) // WARPGROUPS // 8 * 8
FILLING_WARPS = 2

# Byte offsets in shared memory. A stage holds keys, and a slot the queries of one run of keys.
STAGE_FULL = 0
STAGE_EMPTY = STAGE_FULL + 8 * MAX_STAGES
SLOT_FULL = STAGE_EMPTY + 8 * MAX_STAGES
SLOT_EMPTY = SLOT_FULL + 8 * MAX_SLOTS
WARP_COSTS = SLOT_EMPTY + 8 * MAX_SLOTS
NOTES = WARP_COSTS + 4 * 32  # For each slot: the fields below, then each row's start and length, then the weights.
FIRST_KEY, END_KEY, FIRST_ROW, ROW_RANGES = 0, 4, 8, 16


@dataclass(frozen=True)
class Tile:
    """The compile-time shape of a block's work. An MMA's 64 rows are keys, and its columns the heads of queries."""

    heads: int  # A multiple of 8.
    queries: int  # Of one warpgroup.
    depth: int  # The head size, as a multiple of 32.
    shares_keys: bool  # The warpgroups have different queries. Otherwise they have different keys.
    box: int  # Keys of one TMA load.
    steps: int = 1  # MMAs of each warpgroup in a stage.
    stages: int = 4
    slots: int = 2

    @property
    def width(self) -> int:
        return self.heads * self.queries

    @property
    def rows(self) -> int:
        """Of the result."""
        return self.queries * (WARPGROUPS if self.shares_keys else 1)

    @property
    def keys(self) -> int:
        """Of a stage."""
        return 64 * self.steps * (1 if self.shares_keys else WARPGROUPS)

    @property
    def weights_in_notes(self) -> int:
        return ROW_RANGES + 8 * self.rows

    @property
    def notes_bytes(self) -> int:
        return self.weights_in_notes + 4 * align(self.rows * self.heads, 32)

    @property
    def slot_bytes(self) -> int:
        return self.rows * self.heads * ROW_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.keys * ROW_BYTES

    @property
    def scales_start(self) -> int:
        return NOTES + self.slots * self.notes_bytes

    @property
    def slots_start(self) -> int:
        return align(self.scales_start + self.stages * 4 * self.keys, 1024)

    @property
    def stages_start(self) -> int:
        return self.slots_start + self.slots * self.slot_bytes

    @property
    def shared_memory(self) -> int:
        return self.stages_start + self.stages * self.stage_bytes


class KeySource(NamedTuple):
    map: Any
    policy: Any  # For L2.
    page_size: Any
    scales: Any  # Bytes, as are their strides.
    scale_page_stride: Any
    scale_stride: Any


class QuerySource(NamedTuple):
    map: Any
    policy: Any
    heads: Any
    weights: Any
    weight_row_stride: Any
    weight_stride: Any
