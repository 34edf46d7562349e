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
    passes: int = 1
    widen: int = 0
    depth: int = 128
    clamp: bool = True


def choose_tiling(m, n, k, scale_depth, device, sms, deterministic):
    if scale_depth < 32:
        return Tiling(32, 32, stages=1)
    if m <= 32 and not deterministic:
        return Tiling(64, 32, swapped=True, style=1, splits=max(1, min(8, k // 512)))
    return Tiling(64, 128, style=1) if device.capability >= 89 else Tiling(128, 64, style=1, widen=int(m > 200))
