"""What the consumers do with one pipeline stage."""

from typing import NamedTuple

from anygemm.gemm.backends.hopper.spec.operands import OperandSpec
from anygemm.gemm.backends.hopper.spec.tile import TileShape

ROW_BYTES = 128  # One row of an operand tile in shared memory: the width of TMA's swizzle.


class MainloopSpec(NamedTuple):
    block_k: int  # The K of one stage, called a K block.
    b_tiles: int  # Tiles of B in a stage, one after the other along K.
    scale_blocks: int  # Runs of `OperandSpec.scale_k` in a stage, each with its own scales. 0 in BF16.
    expands_in_registers: bool  # The weights are A, and the consumers expand them to FP8.
    expands_in_smem: bool  # The weights are B, and further warps expand them into the stage.
    ping_pong: bool  # The two consumer warpgroups issue their MMAs in strict alternation.
    reuses_b_scales: bool  # The second subtile takes B's scales from the registers of the first.

    @classmethod
    def of(cls, tile: TileShape, operands: OperandSpec, partial_buffers: int) -> "MainloopSpec":
        weights = operands.weights
        in_registers = weights.needs_expansion and tile.swap_ab
        b_tiles = 2 if in_registers else 1  # A row of packed weights is as long in K as two rows of tokens.
        block_k = b_tiles * ROW_BYTES // weights.mma_bytes
        # Two warpgroups with one partial accumulator each would fall into step, and leave the tensor cores idle
        # together. With a scale to load for each column, the tensor cores bound only a stacked tile.
        falls_into_step = weights.is_scaled and tile.subtile_m == 128 and partial_buffers == 1
        return cls(
            block_k,
            b_tiles,
            scale_blocks=block_k // operands.scale_k if weights.is_scaled else 0,
            expands_in_registers=in_registers,
            expands_in_smem=weights.needs_expansion and not tile.swap_ab,
            ping_pong=falls_into_step and (tile.stacked or not operands.separate_scales),
            # Loading a scale for each column takes a third of shared memory's bandwidth.
            reuses_b_scales=tile.stacked and operands.scale_n == 1,
        )
