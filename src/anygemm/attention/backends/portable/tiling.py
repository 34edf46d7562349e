"""Choose the attention kernel's tiling: a pure function of the problem and the device."""

from typing import NamedTuple

from anygemm.core.device import Device
from anygemm.core.integers import align, ceil_div, next_power_of_two

MAX_SPLITS = 32
_NARROWEST_FRONT = 64
_NARROWEST_BACK = 16
_WIDEST_FRONT = 512
_WIDEST_BACK = 64
_SCRATCH_BYTES = 8192  # Of a block's shared memory, for the weights and the reductions.
_MOST_SPLIT_WAVES = 4  # Bounds the memory of partial results.
# Estimates, as the number of keys that take as long:
_TILE_COST = 96
_COMBINE_COST = 96


class Tiling(NamedTuple):
    heads: int
    keys: int
    warps: int = 4
    stages: int = 2  # Warpgroup MMA has a buffer of keys for each, and the older MMA one fewer.
    early: bool = False  # Start loading the next tile of keys before working on this one.
    spread: bool = False  # Two warpgroups each compute half of the columns of the scores.
    prefetch: bool = False  # Ask L2 for the next tile of keys before working on this one.
    splits: int = 1

    def __str__(self) -> str:
        tile = f"{self.heads} heads x {self.keys} keys"
        return f"{tile}, {self.stages} stages" + (f", keys split {self.splits} ways" if self.splits > 1 else "")


class Columns(NamedTuple):
    """A slot is loaded as two powers of two. The front serves as key and as value, and the back as key only."""

    front: int
    back: int
    streamed: bool = False  # Instead, the scores are summed `back` columns at a time, for each `front` of values.

    def are_exactly(self, width: int) -> bool:
        return not self.streamed and self.front + self.back == width


STREAMED = Columns(128, 32, streamed=True)


def choose_columns(width: int, value_size: int) -> Columns:
    front = max(next_power_of_two(value_size), next_power_of_two(max(width - _WIDEST_BACK, 0)), _NARROWEST_FRONT)
    if front > _WIDEST_FRONT:
        return STREAMED
    return Columns(front, max(next_power_of_two(width - front), _NARROWEST_BACK) if width > front else 0)


def choose_tiling(tokens: int, heads: int, k: int, columns: Columns, device: Device, deterministic: bool) -> Tiling:
    """The SM budget plays no part, so that changing it compiles nothing."""
    tiling = Tiling(16, 32, stages=1) if columns.streamed else _tile(heads, columns, device)
    if deterministic:
        return tiling
    fits_twice = tiling.warps == 4 and 2 * _shared_bytes(tiling, columns) <= device.shared_memory
    blocks = device.sms * (2 if fits_twice else 1)
    return tiling._replace(splits=_splits(tokens * ceil_div(heads, tiling.heads), k, tiling.keys, blocks))


def _tile(heads: int, columns: Columns, device: Device) -> Tiling:
    if device.kind != "nvidia":
        return Tiling(16, 32)
    if device.capability == 90 and heads > 32:
        return Tiling(64, 64, warps=8, early=True, spread=True)
    if heads > 16:
        options = [Tiling(32, 64, 8, stages=3), Tiling(32, 64, 8, prefetch=True), Tiling(32, 32, 8, prefetch=True)]
    else:
        options = [Tiling(16, 64, 8, stages=3), Tiling(16, 32, stages=3)]
    return next((option for option in options if _shared_bytes(option, columns) <= device.shared_memory), options[-1])


def _shared_bytes(tiling: Tiling, columns: Columns) -> int:
    """For the older MMA."""
    return 2 * (columns.front + columns.back) * (tiling.heads + tiling.keys * (tiling.stages - 1)) + _SCRATCH_BYTES


def _splits(tiles: int, k: int, tile_keys: int, blocks: int) -> int:
    """`blocks` run at once."""

    def time(splits: int) -> int:
        run = align(ceil_div(k, splits), tile_keys)
        return ceil_div(tiles * splits, blocks) * (run + _TILE_COST) + (_COMBINE_COST if splits > 1 else 0)

    return min(range(1, max(min(_MOST_SPLIT_WAVES * blocks // tiles, MAX_SPLITS), 1) + 1), key=time)
