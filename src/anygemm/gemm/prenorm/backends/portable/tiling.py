"""Choose the prenorm kernel's tiling: a pure function of the problem and the device."""

from typing import NamedTuple

from anygemm.core.device import Device
from anygemm.core.integers import ceil_div

COLUMNS = 32  # As two terms each, they are the 64 rows of a warpgroup's MMA.
_ROWS = (16, 64, 128)
_WEIGHTS_COST = 32  # An estimate of loading and splitting a step's weights, as the rows that take as long.
_MOST_STAGES = 6
_SCRATCH_BYTES = 1 << 14  # Of a block's shared memory, where the terms or the results pass through it.


class PrenormTile(NamedTuple):
    rows: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows} rows x {COLUMNS} columns x {self.depth}, {self.stages} stages"


SCATTERED = PrenormTile(16, 32, warps=4, stages=1)  # Each element has an address of its own, which takes registers.


def count_tiles(m: int, n: int, rows: int) -> int:
    """In each slice of K. With no columns there are still the squares to sum."""
    return ceil_div(m, rows) * max(ceil_div(n, COLUMNS), 1)


def choose_tiling(m: int, n: int, splits: int, device: Device, deterministic: bool) -> PrenormTile:
    """The SM budget plays no part, so that changing it compiles nothing."""

    def time(rows: int) -> int:
        return ceil_div(count_tiles(m, n, rows) * splits, device.sms) * (rows + _WEIGHTS_COST)

    rows = 64 if deterministic else min(_ROWS, key=time)
    depth = 128 if device.shared_memory > 200_000 else 64
    stages = min((device.shared_memory - _SCRATCH_BYTES) // (depth * (2 * rows + 4 * COLUMNS)), _MOST_STAGES)
    return PrenormTile(rows, depth, 4 if rows == 16 else 8, stages if device.kind == "nvidia" else 2)
