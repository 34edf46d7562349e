"""The layout of shared memory, in bytes.

    full, empty and split-K barriers
    the tile queue                      grouped kernels
    two tensor maps being edited        K-grouped kernels
    the packed stages' barriers         expansion in shared memory
    each stage's scales                 from `SmemLayout.scales_start`
    each stage's A tile and B tiles     from `SmemArgs.operands`, a multiple of 1024 for the swizzle
    the packed stages                   expansion in shared memory
    the epilogue's staging buffer       TMA stores and transposed stores
    other CTAs' accumulators            split-K

The number of stages is a run-time value, so `heuristics.stages` places the regions after the scales.
"""

from typing import NamedTuple

from anygemm.core.integers import align, ceil_div
from anygemm.gemm.backends.hopper.spec.mainloop import ROW_BYTES, MainloopSpec
from anygemm.gemm.backends.hopper.spec.operands import OperandSpec
from anygemm.gemm.backends.hopper.spec.schedule import Grouping
from anygemm.gemm.backends.hopper.spec.tile import TileShape
from anygemm.gemm.problem import K_BLOCK

MAX_STAGES = 16
QUEUE_SLOTS = 8
QUEUE_SLOT_BYTES = 48  # Two barriers, and the words that describe a tile.
TENSOR_MAP_BYTES = 128
MN_MAJOR_BOX = 64  # An MN-major BF16 operand is loaded in square boxes with this side.
TRANSPOSED_BYTES = 16 * 16 * 2  # A warp's staging buffer with swap-AB: one chunk in 16 bits.
PACKED_ROWS = 128  # Rows of packed weights in a tile: one for each thread of an expanding warpgroup.

FULL_BARRIERS = 0
EMPTY_BARRIERS = FULL_BARRIERS + 8 * MAX_STAGES
SPLIT_K_BARRIERS = EMPTY_BARRIERS + 8 * MAX_STAGES
QUEUE = SPLIT_K_BARRIERS + 8 * 4
TENSOR_MAPS = align(QUEUE + QUEUE_SLOTS * QUEUE_SLOT_BYTES, TENSOR_MAP_BYTES)
PACKED_FULL_BARRIERS = TENSOR_MAPS  # No kernel has both.
PACKED_EMPTY_BARRIERS = PACKED_FULL_BARRIERS + 8 * MAX_STAGES


class PackedLayout(NamedTuple):
    """Where weights need expansion. Otherwise all are 0."""

    scale_words: int = 0  # For each row of weights in a stage, as loaded.
    # Expansion in shared memory has a pipeline of its own, whose stages hold the packed values and then their scales:
    stages: int = 0
    data_bytes: int = 0
    stage_bytes: int = 0

    @classmethod
    def of(cls, tile: TileShape, operands: OperandSpec, mainloop: MainloopSpec) -> "PackedLayout":
        weights = operands.weights
        if not weights.needs_expansion:
            return cls()
        words = ceil_div(mainloop.block_k, weights.scale_k * weights.scales_per_word)
        if mainloop.expands_in_registers:
            return cls(words)
        # An even count gives each stage to one expanding warpgroup, which then sees every phase of its barriers.
        stages = {64: 8, 128: 6, 256: 4}[tile.block_m]
        data_bytes = int(PACKED_ROWS * K_BLOCK * weights.stored_bytes)
        return cls(words, stages, data_bytes, data_bytes + 4 * words * PACKED_ROWS)


class SmemLayout(NamedTuple):
    """A stage's scales are A's and then B's for each scale block, followed by any fine scales of expanded weights."""

    scales_start: int
    a_scales: int  # FP32 words in each scale block.
    b_scales: int
    scale_block_bytes: int
    fine_set_bytes: int  # A word for each row of weights.
    scale_bytes: int  # These three are for each stage.
    a_bytes: int
    operand_bytes: int
    packed: PackedLayout

    @classmethod
    def of(cls, tile: TileShape, operands: OperandSpec, mainloop: MainloopSpec, grouping: Grouping) -> "SmemLayout":
        packed = PackedLayout.of(tile, operands, mainloop)
        start = QUEUE + QUEUE_SLOTS * QUEUE_SLOT_BYTES * grouping.is_grouped
        a_scales, b_scales = tile.block_m, tile.block_n // operands.scale_n
        fine_words = 0  # For each row of weights.
        if mainloop.expands_in_smem:
            start, fine_words = PACKED_EMPTY_BARRIERS + 8 * MAX_STAGES, K_BLOCK // operands.weights.scale_k
        elif mainloop.expands_in_registers:
            a_scales, fine_words = 0, packed.scale_words
        elif grouping.k_layout:
            start = TENSOR_MAPS + 2 * TENSOR_MAP_BYTES
        block_bytes = align(4 * (a_scales + b_scales), 16)
        fine_set_bytes = 4 * (tile.block_m if tile.swap_ab else tile.block_n)
        scale_bytes = mainloop.scale_blocks * block_bytes + fine_words * fine_set_bytes
        a_bytes = tile.block_m * mainloop.a_row_bytes
        operand_bytes = a_bytes + mainloop.b_tiles * tile.block_n * ROW_BYTES
        return cls(start, a_scales, b_scales, block_bytes, fine_set_bytes, scale_bytes, a_bytes, operand_bytes, packed)
