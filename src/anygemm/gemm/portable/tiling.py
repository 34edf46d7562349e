from typing import NamedTuple

MAX_SPLITS = 16


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    stages: int = 3
    swapped: bool = False
    splits: int = 1
    style: int = 0
    registers: int | None = None


def choose_tiling(m, n, k, scale_depth, device, sms, deterministic):
    return Tiling(32, 32, stages=1) if scale_depth < 32 else Tiling(64, 16, swapped=True) if m <= 16 else Tiling(64, 128)
