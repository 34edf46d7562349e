"""Choose the Ampere kernel's tile: pure functions of the problem and the device.

The SM budget plays no part, so that changing it compiles nothing.
"""

import functools
import math
from typing import NamedTuple

from anygemm.core.device import Device
from anygemm.core.integers import align, ceil_div, next_power_of_two
from anygemm.gemm.backends.ampere.spec import OCTET, AmpereConfig, Operands
from anygemm.gemm.backends.portable.tiling import MAX_SPLITS


class Cost(NamedTuple):
    """Microseconds of one SM."""

    step: float  # For each stage of each of its tiles.
    tile: float  # For each of its tiles.
    latency: float  # For each stage, however many tiles run side by side.


# Fitted to the SM80 code on an H100. An A100 has about 0.6 of its bandwidth, and half of its rate in `mma.sync`.
DENSE_TILES = {
    AmpereConfig(8, 16, 512, 3, 1, 4, ctas=4): Cost(0.105, 0.35, 0.265),
    AmpereConfig(8, 32, 256, 4, 2, 2, ctas=4): Cost(0.040, 0.71, 0.248),
    AmpereConfig(8, 128, 128, 4, 4, 1, ctas=3): Cost(0.310, 0.96, 0.128),
    AmpereConfig(16, 16, 512, 3, 1, 4, ctas=3): Cost(0.114, 0.55, 0.291),
    AmpereConfig(16, 32, 256, 4, 2, 2, ctas=3): Cost(0.076, 0.90, 0.229),
    AmpereConfig(16, 128, 128, 4, 4, 1, ctas=2): Cost(0.287, 1.51, 0.212),
    AmpereConfig(32, 16, 512, 3, 1, 4, ctas=1): Cost(0.305, 1.28, 0.181),
    AmpereConfig(32, 32, 256, 4, 2, 2, ctas=2): Cost(0.219, 0.94, 0.189),
    AmpereConfig(32, 128, 128, 4, 4, 1, ctas=2): Cost(0.383, 1.31, 0.240),
    AmpereConfig(32, 32, 512, 3, 2, 4, ctas=1): Cost(0.374, 1.74, 0.299),
    AmpereConfig(32, 64, 256, 3, 2, 2, ctas=2): Cost(0.392, 1.11, 0.271),
    AmpereConfig(64, 64, 256, 3, 2, 2, ctas=1): Cost(0.513, 2.09, 0.441),
    AmpereConfig(64, 128, 128, 2, 4, 1, ctas=3): Cost(0.641, 0.95, 0.414),
    AmpereConfig(64, 128, 256, 2, 4, 2, ctas=1): Cost(0.885, 2.55, 0.772),
    AmpereConfig(128, 128, 128, 3, 4, 2, ctas=1): Cost(0.755, 3.18, 0.680),
    AmpereConfig(128, 128, 128, 2, 4, 1, ctas=2): Cost(1.138, 1.85, 0.438),
    AmpereConfig(128, 256, 128, 2, 8, 1, ctas=1): Cost(1.367, 4.90, 1.216),
}
_BYTES_PER_US = 3.2e6
_SPLIT_US = 2.0
_SPLIT_BYTES_PER_US = 3.0e6

# It stands in for the largest tile where that does not fit. Only the slower tensor cores of such cards can be kept busy
# by one CTA of four warps.
_SMALL_CARDS_TILE = AmpereConfig(128, 128, 128, 2, 4, ctas=2)
_LARGE_SHARED_MEMORY = 1 << 17
_SHORTEST_SPLIT = 512
_MOST_PARTIAL_BYTES = 1 << 26

# A row's bits depend on the K warps, the split and the way of scaling, so one tile serves every batch.
DETERMINISTIC_TILE = AmpereConfig(64, 128, 128, 2, 4, heights=3, ctas=3)

GROUPED_TILES = {
    "8 narrow": AmpereConfig(8, 32, 512, 3, 1, 4, ctas=3),
    "8": AmpereConfig(8, 128, 128, 3, 4, ctas=4),
    "32 narrow": AmpereConfig(32, 64, 256, 3, 2, 2, heights=2, ctas=2),
    "32": AmpereConfig(32, 128, 128, 3, 4, heights=3, ctas=3),
    "32 deep": AmpereConfig(32, 128, 256, 2, 4, heights=3, ctas=3),  # FP4's rows then fill a cache line.
    "64": DETERMINISTIC_TILE,
    "128 narrow": _SMALL_CARDS_TILE._replace(heights=3),
    "128": AmpereConfig(128, 256, 128, 2, 8, heights=3),
}


def choose_dense(m: int, n: int, k: int, operands: Operands, device: Device, deterministic: bool) -> AmpereConfig:
    if deterministic:
        return _fitted(operands, device, (DETERMINISTIC_TILE,))[DETERMINISTIC_TILE]
    # Eight sizes in each octave, so that a warm-up's samples meet every tile.
    return _fastest_dense(align(m, max(next_power_of_two(m) // 16, OCTET)), n, k, operands, device)


@functools.lru_cache(maxsize=4096)
def _fastest_dense(m: int, n: int, k: int, operands: Operands, device: Device) -> AmpereConfig:
    tokens, weight_bytes, options = next_power_of_two(m), n * k // (2 if operands.is_fp4 else 1), {}
    for tile, config in _fitted(operands, device, tuple(DENSE_TILES)).items():
        if min(tokens, 32) <= tile.tokens <= tokens:
            tiles = ceil_div(m, tile.tokens) * ceil_div(n, tile.rows)
            most = min(k // _SHORTEST_SPLIT, MAX_SPLITS, _MOST_PARTIAL_BYTES // (4 * m * n))
            for splits in {max(min(waves * device.sms // tiles, most), 1) for waves in (0, 1, 2)}:
                timed = config._replace(splits=splits, ctas=operands.resident(config, device))
                time = dense_time(m, n, k, weight_bytes, timed, DENSE_TILES[tile], device.sms)
                options[config._replace(splits=splits)] = time
    return min(options, key=options.__getitem__)


def dense_time(m: int, n: int, k: int, weight_bytes: int, config: AmpereConfig, cost: Cost, sms: int) -> float:
    """In microseconds, less the launch."""
    steps = ceil_div(ceil_div(k, config.splits), config.depth)
    splits = ceil_div(k, steps * config.depth)
    tiles = ceil_div(ceil_div(m, config.tokens) * ceil_div(n, config.rows) * splits, sms)
    busy = tiles * (steps * cost.step + cost.tile) + ceil_div(tiles, config.ctas) * steps * cost.latency
    summing = _SPLIT_US + 4 * splits * m * n / _SPLIT_BYTES_PER_US if splits > 1 else 0
    return math.hypot(busy, weight_bytes / _BYTES_PER_US) + summing


def choose_grouped(
    rows: float, experts: int, n: int, k: int, operands: Operands, device: Device, deterministic: bool
) -> AmpereConfig:
    """For experts of `rows` rows on average: the first of some tiles that gives each SM one, or else the last."""
    if deterministic:
        names = ["64"]
    elif rows <= 2:
        names = ["8 narrow" if k >= 2048 else "8"]
    elif rows <= 24:
        names = ["32 deep" if operands.is_fp4 and device.shared_memory > _LARGE_SHARED_MEMORY else "32", "32 narrow"]
    else:  # With a short K, an SM needs several tiles at once, to hide their starts and ends.
        names = ["128", "128 narrow"] * (rows > 90 and k > 512) + ["64", "32 narrow"]
    *wider, narrowest = _fitted(operands, device, tuple(GROUPED_TILES[name] for name in names)).values()
    for config in wider:
        if experts * expected_tiles(rows, config.tokens) * ceil_div(n, config.rows) >= device.sms:
            return config
    return narrowest


def expected_tiles(rows: float, tokens: int) -> float:
    """Down an expert that has this many rows on average: one if it has any, and half of one more once it overflows."""
    return max(-math.expm1(-rows), rows / tokens + 0.5 * min(rows / tokens, 1) ** 2)


@functools.lru_cache(maxsize=256)
def _fitted(operands: Operands, device: Device, tiles: tuple[AmpereConfig, ...]) -> dict[AmpereConfig, AmpereConfig]:
    is_large = device.shared_memory > _LARGE_SHARED_MEMORY
    offered = [tile for tile in tiles if not (is_large and tile._replace(heights=1) == _SMALL_CARDS_TILE)]
    return {tile: config for tile in offered if (config := operands.fit(tile, device))}
