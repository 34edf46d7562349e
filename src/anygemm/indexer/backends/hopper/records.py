"""What the host and the Hopper kernel agree on: the tile, the shared-memory map and the arguments."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from anygemm.core.integers import align

ROW_BYTES = 128  # A key or a head takes one swizzled row of shared memory, which limits the head size.
MAX_MMA_N = 256
MAX_KEY_STAGES = 16
MAX_QUERY_STAGES = 4

CONSUMER_WARPGROUPS = 2
CONSUMER_WARPS = 4 * CONSUMER_WARPGROUPS
PRODUCER_WARPS = 4
FILL_WARPS = 2  # The last two of the producer warpgroup load nothing, and write -inf instead.
WARPS = CONSUMER_WARPS + PRODUCER_WARPS
LAUNCH_REGISTERS = 168  # For each thread. The producers then hand their spare ones to the consumers.
PRODUCER_REGISTERS = 40
CONSUMER_REGISTERS = LAUNCH_REGISTERS + (LAUNCH_REGISTERS - PRODUCER_REGISTERS) // CONSUMER_WARPGROUPS // 8 * 8

# Byte offsets in shared memory, which `LogitsTile` continues. Keys and queries have a pipeline each, with a full and
# an empty mbarrier for every stage.
KEY_FULL = 0
KEY_EMPTY = KEY_FULL + 8 * MAX_KEY_STAGES
QUERY_FULL = KEY_EMPTY + 8 * MAX_KEY_STAGES
QUERY_EMPTY = QUERY_FULL + 8 * MAX_QUERY_STAGES
WARP_COSTS = QUERY_EMPTY + 8 * MAX_QUERY_STAGES  # The scheduler's partial sums, one from each warp.
HEADERS = WARP_COSTS + 4 * 32  # Each query stage has a header that describes its work tile.

# Byte offsets in a header. ROW_RANGES holds each row's start and length, and the heads' weights follow it.
FIRST_KEY, END_KEY, FIRST_ROW, ROW_RANGES = 0, 4, 8, 16


@dataclass(frozen=True)
class LogitsTile:
    """The compile-time shape of a CTA's work.

    Keys lie along the MMA's M = 64 and the heads of several queries along its N. A thread thus finds most of what it
    must sum in its own accumulators.
    """

    heads: int  # Padded to a multiple of 8.
    warpgroup_queries: int
    head_size: int  # Padded to a multiple of 32.
    shares_keys: bool  # The warpgroups score the same keys for different queries. Otherwise the reverse.
    box_keys: int  # Keys in one TMA load.
    mmas_per_stage: int = 1  # For each warpgroup.
    key_stages: int = 4
    query_stages: int = 2

    @property
    def mma_n(self) -> int:
        return self.heads * self.warpgroup_queries

    @property
    def block_queries(self) -> int:
        return self.warpgroup_queries * (CONSUMER_WARPGROUPS if self.shares_keys else 1)

    @property
    def block_keys(self) -> int:
        return 64 * self.mmas_per_stage * (1 if self.shares_keys else CONSUMER_WARPGROUPS)

    @property
    def header_weights(self) -> int:
        """The offset of the weights in a header."""
        return ROW_RANGES + 8 * self.block_queries

    @property
    def header_bytes(self) -> int:
        return self.header_weights + 4 * align(self.block_queries * self.heads, 32)

    @property
    def query_stage_bytes(self) -> int:
        return self.block_queries * self.heads * ROW_BYTES

    @property
    def scales_offset(self) -> int:
        return HEADERS + self.query_stages * self.header_bytes

    @property
    def queries_offset(self) -> int:
        return align(self.scales_offset + self.key_stages * 4 * self.block_keys, 1024)

    @property
    def keys_offset(self) -> int:
        return self.queries_offset + self.query_stages * self.query_stage_bytes

    @property
    def shared_memory(self) -> int:
        return self.keys_offset + self.key_stages * self.block_keys * ROW_BYTES


class KeySource(NamedTuple):
    tensor_map: Any
    l2_policy: Any
    page_size: Any
    scales: Any  # A pointer to bytes, so the strides are in bytes too.
    scale_page_stride: Any
    scale_stride: Any


class QuerySource(NamedTuple):
    tensor_map: Any
    l2_policy: Any
    heads: Any
    weights: Any
    weight_row_stride: Any
    weight_head_stride: Any
