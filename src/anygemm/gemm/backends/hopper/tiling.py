"""Choose the Hopper kernel's tiling by a cost model: a pure function of the problem and the device.

Times are in microseconds, fitted to an H200. Only their order matters, and that carries over to other SM90 cards.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from anygemm.core.device import Device
from anygemm.core.integers import align, ceil_div, lowest_bit
from anygemm.gemm.backends.hopper.records import FP4_COLUMNS, MAX_STAGES, ROW_BYTES, SQUARE, Fp4Scales, Memory, Tile
from anygemm.gemm.problem import K_BLOCK

# Each tile with its time for one K block. That follows the bytes that cross shared memory, not the tensor work.
BLOCK_TIMES = {
    Tile(64, 16, banks=2, unroll=2, swapped=True): 0.107,
    Tile(64, 32, banks=2, unroll=2, swapped=True): 0.137,
    Tile(64, 32, banks=2, unroll=2): 0.128,
    Tile(64, 64, banks=2, unroll=2): 0.163,
    Tile(64, 96, banks=2, unroll=2): 0.197,
    Tile(64, 128): 0.26,
    Tile(128, 64, banks=2, unroll=4): 0.259,
    Tile(128, 96, banks=2, unroll=4): 0.316,
    Tile(128, 128): 0.373,
    Tile(128, 160): 0.443,
    Tile(128, 192): 0.508,
    Tile(128, 128, passes=2): 0.681,
}
_STACKED_TILE = Tile(128, 128, passes=2, stacked=True, scales_in_turn=True)  # For weights with a scale for each row.
_STACKED_TIME = 0.63  # Beside `BLOCK_TIMES`, all of which such scales lengthen by about half.
FP4_BLOCK_TIMES = {
    Tile(FP4_COLUMNS, 48, banks=3, swapped=True): 0.90,
    Tile(64, FP4_COLUMNS, scale_span=32): 0.40,
    Tile(128, FP4_COLUMNS, scale_span=32): 0.63,
    Tile(128, FP4_COLUMNS, passes=2, stacked=True, scale_span=32): 1.04,
}
BYTES_PER_MICROSECOND = 3.9e6
_SM_BYTES_PER_MICROSECOND = 9.6e4  # What one SM can draw.
_STORE_TIME = 0.64 / 16384  # For each element of the last tile, whose store nothing hides.
_TURN_TIME = 0.045  # For every tile.
_TILE_TIME = 0.594 / 16384  # For each element of every tile.
_ODD_WIDTH = 1.12  # What that is multiplied by where the columns are no multiple of 128.
_WAITING_PASS = 2  # And where the second pass of `_STACKED_TILE` waits until the first has been stored.
_SPLIT_TIME = 0.43
_EXCHANGE_TIME = 1.96 / 65536  # For each byte that a block receives.
_HALF_TILE = 0.76  # Of a K block's time, where one of two warpgroups stands by.
_EXPANDING = 0.56  # Of the time of FP4 on the left: the part that does not follow the tokens.

_DEEP = 4096  # The least K at which pairs gain in a single wave, or with narrower tiles.
_SPLITS = (2, 3, 4, 6, 8)
_MIN_STAGES = 3  # A consumer holds up to two stages while it waits for the next.
_TENSOR_REGISTERS = {64: 152, 128: 192}  # By a tile's rows. Addresses and the epilogue need a consumer's others.
_BYTES_IN_FLIGHT = 1 << 16  # Of weights, for each SM. Asking for more only scatters the reads over DRAM pages.

_time_of = operator.itemgetter(0)


class Demands(NamedTuple):
    """What limits the choice, besides the sizes."""

    scale_depth: int = K_BLOCK
    weight_block: int = 128  # Rows of the weight that share a scale, up to 128.
    staged_size: int = 2  # Bytes of an output element, or 0 where TMA cannot address the output.
    is_crowded: bool = False  # The epilogue loads an addend and more, for which the largest tiles lack registers.
    can_swap: bool = True
    transposes: tuple[bool, bool] | None = None  # In BF16, whether each operand is contiguous across K.
    fp4: Fp4Scales | None = None
    loads_terms: bool = False  # The epilogue loads a bias or an addend.


class Tiling(NamedTuple):
    tile: Tile
    splits: int = 1
    sharers: int = 1

    def __str__(self) -> str:
        tile = self.tile
        sides = (
            f"{tile.columns}x{tile.rows} tiles, transposed" if tile.swapped else f"{tile.height}x{tile.columns} tiles"
        )
        return sides + (f", K split {self.splits} ways" if self.splits > 1 else "") + ", in pairs" * (self.sharers > 1)

    def extent(self, m: int, n: int) -> tuple[int, int]:
        """Clusters' tiles down and across the accumulator."""
        rows, columns = (n, m) if self.tile.swapped else (m, n)
        return ceil_div(rows, self.tile.height * self.sharers), ceil_div(columns, self.tile.columns)


def choose_tiling(m: int, n: int, k: int, demands: Demands, device: Device, sms: int, deterministic: bool) -> Tiling:
    """The tile is chosen for the whole GPU, so that a change of the SM budget compiles nothing."""
    return _choose(_rounded_rows(m), n, k, demands, device, sms, deterministic)


def _rounded_rows(m: int) -> int:
    """Row counts that round alike have the same tiles, so a sweep need not choose for each."""
    return align(m, 16 if m <= 512 else 64)


@functools.lru_cache(maxsize=4096)
def _choose(m: int, n: int, k: int, demands: Demands, device: Device, sms: int, deterministic: bool) -> Tiling:
    def best(tile: Tile, block_time: float, sms: int) -> tuple[float, Tiling]:
        options = (way for way in tilings(tile, m, n, k, demands, device, sms) if way.splits == 1 or not deterministic)
        return min([(_time(way, block_time, m, n, k, sms), way) for way in options], key=_time_of)

    # Engines sweep thousands of sizes. The large tiles come first, as their times rule out most of the others.
    tiles, least = fitted_tiles(demands), math.inf
    for tile, block_time, most_tokens, element_time in _contenders(demands, k):
        if m <= most_tokens and m * n * element_time <= least * device.sms:
            time, found = best(tile, block_time, device.sms)
            if time <= least:
                least, tiling = time, found
    return tiling if sms == device.sms else best(tiling.tile, tiles[tiling.tile], sms)[1]


@functools.lru_cache(maxsize=256)
def _contenders(demands: Demands, k: int) -> list[tuple[Tile, float, float, float]]:
    """Each tile from the last, with its block time, its most tokens and the least that a result costs an SM."""
    contenders = []
    for tile, time in reversed(fitted_tiles(demands).items()):
        whole = ceil_div(k, tile.depth) * time * busy_share(tile, 0, False) + tile_overhead(tile)
        contenders.append((tile, time, _most_tokens(tile), whole / (tile.height * tile.columns)))
    return contenders


@functools.lru_cache(maxsize=4096)
def choose_batch_tiling(count: int, m: int, n: int, k: int, demands: Demands, device: Device, sms: int) -> Tiling:
    """For `count` products of one shape in one launch, which never splits K."""
    tiles = fitted_tiles(demands)
    tile = min(
        tiles, key=lambda tile: _time(Tiling(tile), tiles[tile], count * align(m, tile.height), n, k, device.sms)
    )
    return Tiling(tile, sharers=2 if _pairs_up(tile, m, n, count, sms) else 1)


@functools.cache
def fitted_tiles(demands: Demands) -> dict[Tile, float]:
    """The tiles that suit these operands and fit the registers, with their times for a K block."""
    if demands.fp4:
        changes: dict[str, Any] = {"fp4": demands.fp4, "scale_depth": demands.scale_depth}
        # A stacked tile has registers for the plainest product only.
        can_stack = (demands.fp4, demands.scale_depth, demands.staged_size) == ("words", K_BLOCK, 2)
        tiles = [tile for tile in FP4_BLOCK_TIMES if demands.can_swap or not tile.swapped]
        tiles = [tile for tile in tiles if (can_stack and not demands.is_crowded) or not tile.stacked]
        return {dataclasses.replace(tile, **changes): FP4_BLOCK_TIMES[tile] for tile in tiles}
    fitted = {}
    for plain, time in BLOCK_TIMES.items():
        tile = _fit_bf16(plain, demands, *demands.transposes) if demands.transposes else _fit_fp8(plain, demands)
        if tile and (demands.can_swap or not tile.swapped):
            fitted[tile] = time
    if any(tile.scales_in_turn for tile in fitted) and not (demands.loads_terms or demands.is_crowded):
        fitted[_STACKED_TILE] = _STACKED_TIME
    return fitted


def _fit_fp8(plain: Tile, demands: Demands) -> Tile | None:
    span = min(lowest_bit(plain.width), demands.weight_block)
    span = 1 if plain.swapped or span < 16 else span
    bank_registers = plain.width // 2 + (plain.width // 4 if span == 1 else 0)
    if plain.columns // 2 + plain.banks * bank_registers > _TENSOR_REGISTERS[plain.rows]:
        return None
    if demands.is_crowded and plain.columns > 128:
        return None
    unroll = max(plain.unroll * demands.scale_depth // K_BLOCK, 1)
    # A product of scales for each element reads more registers, but finer blocks along K spill without it.
    in_turn = demands.weight_block < 16 and demands.scale_depth == K_BLOCK
    return dataclasses.replace(
        plain, unroll=unroll, scale_depth=demands.scale_depth, scale_span=span, scales_in_turn=in_turn
    )


def _fit_bf16(plain: Tile, demands: Demands, a_transposed: bool, b_transposed: bool) -> Tile | None:
    """A stage has the bytes and the tensor time of an FP8 one. FP32 is stored in narrower passes, to keep 4 stages."""
    left, right = (b_transposed, a_transposed) if plain.swapped else (a_transposed, b_transposed)
    if right and plain.columns % SQUARE:
        return None
    parts = 2 if plain.passes > 1 and demands.staged_size == 4 else 1
    shape = Tile(plain.rows, plain.width // parts, plain.passes * parts, swapped=plain.swapped)
    return dataclasses.replace(shape, is_scaled=False, left_transposed=left, right_transposed=right)


def tilings(tile: Tile, m: int, n: int, k: int, demands: Demands, device: Device, sms: int) -> Iterator[Tiling]:
    """The ways in which this tile can be run."""
    down, across = Tiling(tile).extent(m, n)
    if _pairs_up(tile, m, n, 1, sms) or (sms % 2 == 0 and _gains_from_pairs(tile, down, k)):
        yield Tiling(tile, sharers=2)  # First, so that it wins the tie: it moves a third less through L2.
    yield Tiling(tile)
    for splits in _SPLITS if 2 * down * across <= sms and _gains_from_splits(tile) else ():
        fits_at_once = down * across <= min(device.clusters[splits - 1], sms // splits)
        if fits_at_once and 2 * splits * tile.depth <= k:
            memory, _ = lay_out_memory(Tiling(tile, splits), demands, device.shared_memory)
            if memory.stages >= _MIN_STAGES:
                yield Tiling(tile, splits)


@functools.lru_cache(maxsize=1024)
def lay_out_memory(tiling: Tiling, demands: Demands, shared_memory: int) -> tuple[Memory, int]:
    """As many stages as fit and help, and the bytes in all."""
    tile = tiling.tile
    staging = 0 if tile.swapped else tile.rows * tile.width * demands.staged_size
    beyond = staging + _exchange_bytes(tiling)
    stages = min(MAX_STAGES, max(_BYTES_IN_FLIGHT // (ROW_BYTES * (tile.rows if tile.swapped else tile.columns)), 8))
    while True:
        operands = align(tile.scales_start + stages * tile.scale_bytes, 1024)
        fp4 = operands + stages * tile.operand_bytes
        end = fp4 + tile.fp4_stages * tile.fp4_stage_bytes
        if end + beyond <= shared_memory:
            return Memory(stages, 0, operands, end, end + staging, fp4), end + beyond
        stages -= 1


def tile_overhead(tile: Tile) -> float:
    """The time of a tile beyond its K blocks."""
    factor = _WAITING_PASS if tile.keeps_column_scales else _ODD_WIDTH if tile.columns % 128 else 1
    return _TURN_TIME + tile.height * tile.columns * _TILE_TIME * factor


def busy_share(tile: Tile, tokens: int, is_grouped: bool) -> float:
    """Of a K block's time, where a matrix has so many tokens."""
    if tile.has_fp4_left:
        return _EXPANDING + (1 - _EXPANDING) * min(align(tokens, 8) / tile.tokens, 1)
    return _HALF_TILE if is_grouped and tile.tokens == 128 and tokens <= 64 else 1


def store_time(tile: Tile) -> float:
    return tile.height * tile.columns * _STORE_TIME


def overlapped(computing: float, moving: float, sharpness: int = 4) -> float:
    """A maximum that is rounded where the two are close."""
    return math.pow(computing**sharpness + moving**sharpness, 1 / sharpness)


def _with_traffic(computing: float, tile: Tile, size: float, tiles: int, depth: int, sms: int) -> float:
    """The time to compute while `size` bytes cross memory. A last wave of few tiles cannot draw all that it gives."""
    moving = size / BYTES_PER_MICROSECOND
    last_wave = moving * ((tiles - 1) % sms + 1) / tiles
    moving += max(tile.features * depth * tile.weight_size / _SM_BYTES_PER_MICROSECOND - last_wave, 0)
    return overlapped(computing, moving)


def traffic(tile: Tile, m: float, n: int, k: int, weights: float = 1) -> float:
    """The bytes of `m` tokens, their results and so many weight matrices."""
    return (m * tile.itemsize + weights * n * tile.weight_size) * k + 2 * m * n


def _most_tokens(tile: Tile) -> float:
    """In a dense product. From 17 tokens, swapping FP8 gains nothing there for the kernel that it costs."""
    return math.inf if not tile.swapped else tile.tokens if tile.fp4 else 16 * (tile.tokens == 16)


def _pairs_up(tile: Tile, m: int, n: int, count: int, sms: int) -> bool:
    down, across = Tiling(tile).extent(m, n)
    if (tile.height, tile.columns) == (64, 128) and not tile.fp4:  # The pair then stands for a tile twice as high.
        return down == 2 and sms % 2 == 0
    return tile.can_pair and down % 2 == 0 and sms % 2 == 0 and count * down * across > sms


def _gains_from_pairs(tile: Tile, down: int, k: int) -> bool:
    """Further pairs, which gain 1% to 5% where FP8 weights have scales in blocks."""
    if tile.scale_span == 1 or tile.fp4:
        return False
    if tile.height == 64:
        return down == 2 and tile.columns >= 64
    return down % 2 == 0 and k >= _DEEP and tile.columns in (128, 160, 256)


def _gains_from_splits(tile: Tile) -> bool:
    """A lone warpgroup with one bank leaves the tensor cores idle while it scales, so a narrower tile does better."""
    return tile.can_split and not (tile.is_scaled and not tile.fp4 and tile.warps == 4 and tile.banks == 1)


def _exchange_bytes(tiling: Tiling) -> int:
    tile, splits = tiling.tile, tiling.splits
    return ceil_div(tile.warps, splits) * (splits - 1) * 16 * tile.width * 4


def _time(tiling: Tiling, block_time: float, m: int, n: int, k: int, sms: int) -> float:
    (tile, splits, sharers), (down, across) = tiling, tiling.extent(m, n)
    tiles, blocks = down * across * sharers * splits, ceil_div(ceil_div(k, tile.depth), splits)
    computing = ceil_div(tiles, sms) * (blocks * block_time * busy_share(tile, m, False) + tile_overhead(tile))
    running = _with_traffic(computing, tile, traffic(tile, m, n, k), tiles, blocks * tile.depth, sms)
    exchanging = _SPLIT_TIME + _exchange_bytes(tiling) * _EXCHANGE_TIME if splits > 1 else 0
    return running + store_time(tile) + exchanging
