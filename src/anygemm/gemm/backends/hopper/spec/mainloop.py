"""What the consumers do with one pipeline stage."""

from typing import NamedTuple

from anygemm.gemm.backends.hopper.spec.operands import OperandSpec
from anygemm.gemm.backends.hopper.spec.tile import TileShape

ROW_BYTES = 128  # One row of an operand tile in shared memory: the width of TMA's swizzle.
_WEIGHT_ONLY_STAGE_BYTES = 48 << 10  # Four stages fit, with their scales.


class MainloopSpec(NamedTuple):
    block_k: int  # The K of one stage, called a K block.
    a_row_bytes: int  # Of A's tile. Packed weights may have shorter rows than ROW_BYTES, with a narrower swizzle.
    b_tiles: int  # Tiles of B in a stage, one after the other along K.
    scale_blocks: int  # Runs of `OperandSpec.scale_k` in a stage, each with its own scales. 0 for BF16 tokens.
    expands_in_registers: bool  # The weights are A, and the consumers expand them.
    folds_scales: bool  # They expand MXFP4 with its scales, and so need no partial accumulator for each MMA.
    expands_in_smem: bool  # The weights are B, and further warps expand them into the stage.
    ping_pong: bool  # The two consumer warpgroups issue their MMAs in strict alternation.
    reads_scales_early: bool  # Before the MMA is issued, as loads from shared memory would queue behind its own.
    reuses_b_scales: bool  # The second subtile takes B's scales from the registers of the first.

    @classmethod
    def of(cls, tile: TileShape, operands: OperandSpec, partial_buffers: int) -> "MainloopSpec":
        weights = operands.weights
        in_registers = weights.needs_expansion and tile.swap_ab
        b_tiles = 2 if in_registers else 1  # A row of packed weights is as long in K as two rows of FP8 tokens.
        if weights.is_weight_only:
            weight_bytes = ROW_BYTES // weights.mma_bytes * weights.stored_bytes  # In a row, for each B tile.
            tile_bytes = tile.block_m * weight_bytes + tile.block_n * ROW_BYTES
            most = min(ROW_BYTES / weight_bytes, _WEIGHT_ONLY_STAGE_BYTES / tile_bytes)
            b_tiles = next(count for count in (4, 2, 1) if count <= most)
        block_k = b_tiles * ROW_BYTES // weights.mma_bytes
        has_token_scales = weights.is_scaled and not weights.is_weight_only
        # Two warpgroups with one partial accumulator each would fall into step, and leave the tensor cores idle
        # together. With a scale to load for each column, the tensor cores bound only a stacked tile.
        falls_into_step = has_token_scales and tile.subtile_m == 128 and partial_buffers == 1 and not in_registers
        return cls(
            block_k,
            int(block_k * weights.stored_bytes) if in_registers else ROW_BYTES,
            b_tiles,
            scale_blocks=block_k // operands.scale_k if has_token_scales else 0,
            expands_in_registers=in_registers,
            folds_scales=in_registers and has_token_scales and partial_buffers == 1,
            expands_in_smem=weights.needs_expansion and not tile.swap_ab,
            ping_pong=falls_into_step and (tile.stacked or not operands.separate_scales),
            # Two subtiles lose by it, and a scale for each column leaves no registers for it.
            reads_scales_early=tile.subtiles == 1 and operands.scale_n > 1,
            # Loading a scale for each column takes a third of shared memory's bandwidth.
            reuses_b_scales=has_token_scales and tile.stacked and operands.scale_n == 1,
        )
