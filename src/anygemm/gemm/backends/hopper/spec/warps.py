"""How many warps a CTA has in each role, and their registers. The package's docstring describes the roles."""

from typing import NamedTuple

from anygemm.gemm.backends.hopper.spec.mainloop import MainloopSpec
from anygemm.gemm.backends.hopper.spec.operands import OperandSpec
from anygemm.gemm.backends.hopper.spec.tile import TileShape

PRODUCER_WARPS = 4  # A whole warpgroup, as `setmaxnreg` needs, even where some of its warps have nothing to do.


class Registers(NamedTuple):
    """For each thread: at launch, and in each role after `setmaxnreg`."""

    launch: int
    consumer: int
    producer: int
    expander: int = 0


class WarpRoles(NamedTuple):
    consumers: int
    expanders: int  # With 8, two warpgroups take alternate K blocks.
    tile_readers: int  # Warps of any role that ask the scheduler for tiles.
    full_arrivals: int  # The count of a stage's full barrier.
    gathers_a: bool  # The TMA warp also gathers half of A's rows.
    registers: Registers
    ctas: int = 1  # That share an SM.

    @classmethod
    def of(cls, tile: TileShape, operands: OperandSpec, mainloop: MainloopSpec, gathers: bool) -> "WarpRoles":
        consumers = tile.subtile_m // 16
        expanders = 0 if not mainloop.expands_in_smem else 4 if tile.stacked else 8
        gathers_a = gathers and not tile.swap_ab
        producers, arrivals = 1, 1  # The TMA warp, which arrives once.
        if operands.weights.is_weight_only:  # One warp copies A's scales, and another may gather.
            producers = 2 + gathers
            registers = Registers(168, 216, 72)  # That one holds the sources of up to 128 tokens.
            return cls(consumers, 0, consumers + producers, 1 + 32 * (producers - 1), False, registers)
        if operands.weights.is_scaled:
            # Each lane that issues `cp.async` arrives for itself, and each expanding warp once.
            for_b = 4 if expanders else 32 if gathers else min(tile.block_n // operands.scale_n, 32)
            producers, arrivals = 3, 1 + 32 + for_b + 32 * gathers_a
        readers = consumers + producers + expanders
        if mainloop.folds_scales:  # Its warps wait too often for eight to keep an SM busy.
            return cls(consumers, 0, readers, arrivals, gathers_a, Registers(80, 96, 40), ctas=2)
        return cls(consumers, expanders, readers, arrivals, gathers_a, _registers(consumers, expanders))


def _registers(consumers: int, expanders: int) -> Registers:
    """With one consumer warpgroup and no expanders, the registers of two CTAs fit an SM."""
    if expanders == 4:
        return Registers(128, 216, 40, 40)
    if expanders:
        return Registers(128, 232, 56, 112) if consumers == 4 else Registers(96, 168, 48, 48)
    return Registers(128, 216, 40) if consumers == 4 else Registers(168, 232, 40)
