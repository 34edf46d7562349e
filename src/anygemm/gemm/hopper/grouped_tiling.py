"""Choose the Hopper kernel's tile for a grouped GEMM, from the rows that an expert is expected to have.

Times are in microseconds, as in `tiling`.
"""

import functools
import math
from typing import NamedTuple

from anygemm.core.integers import align, ceil_div
from anygemm.gemm.hopper.records import Tile
from anygemm.gemm.hopper.tiling import BYTES_PER_MICROSECOND, Demands, fitted_tiles, tile_overhead, with_traffic
from anygemm.gemm.problem import GATED_BLOCK

_SPREAD = (0.76, 0.88, 1.0, 1.12, 1.24)  # Of experts' rows around their mean.
_HALF_TILE = 0.7  # The time of a tile in which one of two warpgroups stands by.
_TAIL = 0.4  # Of a tile's time: how long the last blocks run alone.
_ACTIVATION_TIME = 2.5  # Of the launch that fusing saves, besides its traffic.


class Load(NamedTuple):
    experts: int
    rows: float  # Of an expert, on average.
    alignment: int
    n: int
    k: int


def candidate_tiles(demands: Demands) -> dict[Tile, float]:
    """The warp that copies the column scales may have to gather too, which leaves it registers for 64 of them."""
    tiles = fitted_tiles(demands._replace(can_swap=False))
    return {tile: time for tile, time in tiles.items() if tile.column_scales <= 64 or not tile.is_scaled}


@functools.lru_cache(maxsize=4096)
def choose_tile(load: Load, demands: Demands, sms: int) -> Tile:
    tiles = candidate_tiles(demands)
    return min(tiles, key=lambda tile: _time(tile, tiles[tile], load, sms))


def gating_tile(demands: Demands) -> Tile | None:
    """The tile that holds a block of gates and one of ups, if these scales leave it the registers."""
    return next((tile for tile in fitted_tiles(demands) if (tile.passes, tile.width) == (2, GATED_BLOCK)), None)


def gating_pays(load: Load, demands: Demands, sms: int) -> bool:
    """It does not where the wide tile leaves most SMs without work."""
    tiles, fused = candidate_tiles(demands), gating_tile(demands)
    apart = min(_time(tile, time, load, sms) for tile, time in tiles.items())
    activation = _ACTIVATION_TIME + 2.5 * load.experts * load.rows * load.n / BYTES_PER_MICROSECOND
    return fused is not None and _time(fused, tiles[fused], load, sms) < apart + activation


def _time(tile: Tile, block_time: float, load: Load, sms: int) -> float:
    experts, mean, alignment, n, k = load
    busy = max(experts * -math.expm1(-mean), 1)
    counts = [max(round(experts * mean / busy * factor), 1) for factor in _SPREAD]
    down = sum(ceil_div(align(count, alignment), tile.rows) for count in counts) / len(counts)
    halves = sum(tile.rows == 128 and count <= 64 for count in counts) / len(counts)
    tiles = busy * down * ceil_div(n, tile.columns)
    tile_time = ceil_div(k, tile.depth) * block_time * (1 - (1 - _HALF_TILE) * halves / down)
    tile_time += tile_overhead(tile)
    computing = max(tiles / sms, 1) * tile_time
    return with_traffic(computing, tile, experts * mean, n, k, weights=busy) + _TAIL * tile_time * (tiles > sms)
