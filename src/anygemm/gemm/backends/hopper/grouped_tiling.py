"""Choose the Hopper kernel's tile for a grouped GEMM, from the rows that an expert is expected to have.

Times are in microseconds, as in `tiling`.
"""

import functools
import math
from typing import NamedTuple

from anygemm.core.integers import align, ceil_div
from anygemm.gemm.backends.hopper.records import Tile
from anygemm.gemm.backends.hopper.tiling import (
    BYTES_PER_MICROSECOND,
    Demands,
    Tiling,
    busy_share,
    fitted_tiles,
    overlapped,
    store_time,
    tile_overhead,
    traffic,
)
from anygemm.gemm.problem import GATED_BLOCK, Groups

_SPREAD = (0.76, 0.88, 1.0, 1.12, 1.24)  # Of experts' rows around their mean.
_DEAD = (0.25, 0.75)  # Of an expert's last block.
_QUANTILES = (-1.28, -0.52, 0.0, 0.52, 1.28)  # Of a normal distribution, in deviations: the middle of each fifth.
_SHARPNESS = 6  # Of `overlapped`.
_TAIL = 0.1  # Of a tile's time: how long the last blocks run alone.
_PAIRED_DEPTH = 2048  # The least K at which pairs pay for their shared loads alone.
_DRIFTING_WAVES = 6  # The fewest at which blocks with uneven tiles are paired whatever K is.
_PAIRED_TIME = 0.98  # Of a K block's time.
_SWAPPED_TIME = 0.99  # Of the time to move the same bytes.
_OVERFLOW_TIME = 0.3  # Added to that for each further tile of an expert, whose block asks DRAM for nothing new.
_BUSY_ROWS = 100  # Of an expert. With fewer, its products wait for memory.
_SORTED_COLUMNS = 1536  # From here on, an eighth of a row's product outlasts writing the row and reading it again.
_ACTIVATION_TIME = 2.5  # Of the launch that fusing saves, besides its traffic.

_Counts = tuple[tuple[int, float], ...]  # Of an expert's rows, each with its chance.


class Load(NamedTuple):
    experts: int
    rows: float  # Of an expert, on average.
    alignment: int
    n: int
    k: int
    gathers: bool = False
    is_padded: bool = False  # `rows` counts the dead ones of live blocks too, so the number of tiles is known.

    @classmethod
    def of(cls, groups: Groups, experts: int, n: int, k: int, gathers: bool = False) -> "Load":
        """With no hint, the buffer tells. Engines give "row_experts" only live blocks, and "ends" the worst case."""
        rows, alignment = groups.expected_rows, groups.alignment
        if groups.is_capacity and groups.kind == "ends":
            rows = max(rows - (alignment - 1), rows / alignment)
        return cls(experts, rows, alignment, n, k, gathers, groups.is_capacity and groups.kind == "row_experts")


def candidate_tiles(demands: Demands, gathers: bool = False) -> dict[Tile, float]:
    """The warp that copies the column scales may have to gather too, which leaves it registers for 64 of them.

    A stacked tile has too many rows to gather.
    """
    tiles = fitted_tiles(demands)
    return {
        tile: time
        for tile, time in tiles.items()
        if (tile.column_scales <= 64 or not tile.is_scaled) and not (gathers and tile.stacked)
    }


@functools.lru_cache(maxsize=4096)
def choose_tile(load: Load, demands: Demands, sms: int) -> Tile:
    tiles = candidate_tiles(demands, load.gathers)
    return min(tiles, key=lambda tile: _time(tile, tiles[tile], load, sms))


def gathering_pays(rows: float, n: int) -> bool:
    """Gathering takes shared memory's bandwidth, and slows a product that is bound by it by an eighth."""
    return rows < _BUSY_ROWS or n < _SORTED_COLUMNS


def paired(tile: Tile, load: Load, sms: int) -> Tiling:
    """Two blocks load half of their common weights each, and so keep in step. That costs a little at each tile."""
    across = ceil_div(load.n, tile.columns)
    has_pairs = sms % 2 == across % 2 == 0 and load.rows * _SPREAD[-1] > tile.height
    # Uneven tiles gain from pairs, probably as a block with short ones would run ahead and share no weights in L2.
    drifts = load.alignment < tile.height and load.experts * across >= _DRIFTING_WAVES * sms
    return Tiling(tile, sharers=2 if has_pairs and tile.can_pair and (load.k >= _PAIRED_DEPTH or drifts) else 1)


def gating_tile(demands: Demands) -> Tile | None:
    """The tile that holds a block of gates and one of ups, if these scales leave it the registers."""
    return next((tile for tile in fitted_tiles(demands) if (tile.passes, tile.columns) == (2, 2 * GATED_BLOCK)), None)


def gating_pays(load: Load, demands: Demands, sms: int) -> bool:
    """It does not where the wide tile leaves most SMs without work."""
    tiles, fused = candidate_tiles(demands, True), gating_tile(demands)
    apart = min(_time(tile, time, load, sms) for tile, time in tiles.items())
    activation = _ACTIVATION_TIME + 2.5 * load.experts * load.rows * load.n / BYTES_PER_MICROSECOND
    return fused is not None and _time(fused, tiles[fused], load, sms) < apart + activation


def _time(tile: Tile, block_time: float, load: Load, sms: int) -> float:
    """A last wave of few tiles takes as long to compute as a full one, so this averages over their likely numbers."""
    experts, mean, alignment, n, k, _, is_padded = load
    block_time *= _PAIRED_TIME if paired(tile, load, sms).sharers > 1 else 1
    busy, counts = _spread(experts, mean, alignment, is_padded)
    height, variance, share = _tiles_down(tile, counts, alignment)
    across, down = ceil_div(n, tile.features), busy * height
    rows = busy * sum(count * chance for count, chance in counts)
    computing = ceil_div(k, tile.depth) * block_time * share + tile_overhead(tile)
    moving = traffic(tile, rows, n, k, weights=busy) / (down * across * BYTES_PER_MICROSECOND)
    if tile.swapped:
        moving *= _SWAPPED_TIME + (0 if tile.fp4 else _OVERFLOW_TIME * (height - 1))
    deviation = 0 if is_padded else math.sqrt(busy * (variance + height**2 * max(1 - busy / experts, 0)))
    outcomes = [max(round(down + quantile * deviation), 1) for quantile in (_QUANTILES if deviation else (0,))]
    full_wave, total = overlapped(computing, sms * moving, _SHARPNESS), 0.0
    for outcome in outcomes:
        waves, rest = divmod(outcome * across, sms)
        total += waves * full_wave + (overlapped(computing, rest * moving, _SHARPNESS) if rest else 0)
    return total / len(outcomes) + _TAIL * computing + store_time(tile)


@functools.lru_cache(maxsize=16)
def _spread(experts: int, mean: float, alignment: int, is_padded: bool) -> tuple[float, _Counts]:
    """How many experts have rows, and the likely counts of those."""
    if is_padded:
        blocks = max(round(experts * mean / alignment), 1)
        busy = min(experts, blocks)
        fewer, longer = blocks // busy, blocks % busy / busy
        lengths = (fewer, 1 - longer), (fewer + 1, longer)
        return busy, tuple(
            (math.ceil((length - dead) * alignment), chance / len(_DEAD))
            for length, chance in lengths
            for dead in _DEAD
        )
    expected = max(experts * -math.expm1(-mean), 1)
    return expected, tuple((max(round(experts * mean / expected * factor), 1), 1 / len(_SPREAD)) for factor in _SPREAD)


def _tiles_down(tile: Tile, counts: _Counts, alignment: int) -> tuple[float, float, float]:
    """The mean and the variance of an expert's, and their mean `busy_share`."""
    mean = square = busy = 0.0
    for count, chance in counts:
        height = ceil_div(align(count, alignment), tile.tokens)
        mean += chance * height
        square += chance * height * height
        busy += chance * height * busy_share(tile, count, True)
    return mean, max(square - mean * mean, 0), busy / mean
