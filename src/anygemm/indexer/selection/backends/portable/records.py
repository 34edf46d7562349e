"""The shape of a selecting block's work."""

from typing import NamedTuple


class Tiling(NamedTuple):
    capacity: int  # Candidates that a block holds in its registers: at least twice k, and 16 for each thread.
    warps: int
    blocks_per_sm: int
