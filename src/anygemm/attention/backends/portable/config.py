"""Choose the attention kernel's tiles and its split of the keys: pure functions of the problem and the device."""

from typing import NamedTuple

from anygemm.attention.caches import Cache
from anygemm.core.device import Device
from anygemm.core.integers import align, ceil_div, next_power_of_two

MAX_SPLITS = 32
_MIN_VALUE_COLUMNS = 64
_MAX_VALUE_COLUMNS = 512
_MAX_CHUNK = 128  # A wider load would give each thread more slots whose addresses it must compute.
_MIN_TAIL_COLUMNS = 16
_MAX_TAIL_COLUMNS = 64
_SMEM_OVERHEAD = 8192  # Bytes that a CTA needs for the probabilities and the reductions.
_MAX_SPLIT_WAVES = 4  # Bounds the memory of partial results.
# Estimated fixed costs, each as the number of keys that take as long:
_TILE_COST = 96
_COMBINE_COST = 96


class AttentionConfig(NamedTuple):
    """Heads lie along the MMA's M, and keys along its N. Swapping them gains nothing."""

    block_heads: int
    block_keys: int
    warps: int = 4
    stages: int = 2  # Triton gives wgmma this many buffers of keys, and mma.sync one fewer.
    loads_early: bool = False  # Start loading the next tile of keys before the MMAs of this one.
    splits_scores: bool = False  # Two warpgroups each compute the scores of half of a tile's keys.
    prefetches: bool = False  # Prefetch the next tile of keys to L2. On Hopper that gains nothing.
    splits: int = 1  # Split-KV: this many CTAs take a part of a token's keys each.

    def __str__(self) -> str:
        tile = f"{self.block_heads} heads x {self.block_keys} keys"
        return f"{tile}, {self.stages} stages" + (f", keys split {self.splits} ways" if self.splits > 1 else "")


class SlotColumns(NamedTuple):
    """Triton's tensors have power-of-two sizes, so a slot is loaded in equal chunks and a tail: 576 is 4 x 128 + 64."""

    chunk: int
    chunks: int  # They serve as key and as value.
    tail: int  # The rest, which is MLA's RoPE part.
    tail_is_value: bool = False
    quantized: bool = False  # Each chunk is then a block of FP8 codes with its own scale.
    # For slots that do not fit those. A CTA then sums the scores `tail` columns at a time, and computes only `value`
    # columns of the output.
    streamed: bool = False

    @property
    def width(self) -> int:
        return self.chunk * self.chunks + self.tail

    @property
    def value(self) -> int:
        return self.width if self.tail_is_value else self.chunk * self.chunks

    def are_exactly(self, width: int) -> bool:
        return not self.streamed and self.width == width


STREAMED = SlotColumns(128, 1, 32, streamed=True)


def choose_columns(width: int, value_size: int) -> SlotColumns:
    """For a cache of 16-bit rows."""
    value = max(next_power_of_two(value_size), next_power_of_two(max(width - _MAX_TAIL_COLUMNS, 0)), _MIN_VALUE_COLUMNS)
    if value > _MAX_VALUE_COLUMNS:
        return STREAMED
    chunk, tail = min(value, _MAX_CHUNK), max(next_power_of_two(width - value), _MIN_TAIL_COLUMNS)
    return SlotColumns(chunk, value // chunk, tail if width > value else 0)


def record_columns(cache: Cache, value_size: int) -> SlotColumns:
    codes, block = cache.codes.items, cache.scale_block
    return SlotColumns(block, codes // block, cache.tail.items, tail_is_value=value_size > codes, quantized=True)


def choose_config(
    tokens: int, heads: int, k: int, columns: SlotColumns, device: Device, deterministic: bool
) -> AttentionConfig:
    """The SM budget plays no part, so that changing it compiles nothing."""
    config = AttentionConfig(16, 32, stages=1) if columns.streamed else _choose_tile(heads, columns, device)
    if deterministic:  # A split would make a token's bits depend on the batch.
        return config
    fits_twice = config.warps == 4 and 2 * _smem_bytes(config, columns) <= device.shared_memory
    resident_ctas = device.sms * (2 if fits_twice else 1)
    tiles = tokens * ceil_div(heads, config.block_heads)
    return config._replace(splits=_choose_splits(tiles, k, config.block_keys, resident_ctas))


def _choose_tile(heads: int, columns: SlotColumns, device: Device) -> AttentionConfig:
    if device.kind != "nvidia":
        return AttentionConfig(16, 32)
    if device.capability == 90 and heads > 32:
        return AttentionConfig(64, 64, warps=8, loads_early=True, splits_scores=True)
    if device.capability < 90:
        return _choose_ampere_tile(heads, columns, device)
    if columns.quantized:  # Decoding frees a buffer before the MMAs, so the next tile can load into it during them.
        options = [AttentionConfig(32, keys, 8, loads_early=True) for keys in (64, 32)]
        if heads <= 16:
            options = [
                AttentionConfig(16, 64, 8, stages=3),
                AttentionConfig(16, 64, 8, loads_early=True),
                AttentionConfig(16, 32, 8, stages=3),
            ]
    elif heads > 16:
        options = [
            AttentionConfig(32, 64, 8, stages=3),
            AttentionConfig(32, 64, 8, prefetches=True),
            AttentionConfig(32, 32, 8, prefetches=True),
        ]
    else:
        options = [AttentionConfig(16, 64, 8, stages=3), AttentionConfig(16, 32, stages=3)]
    return next((option for option in options if _smem_bytes(option, columns) <= device.shared_memory), options[-1])


def _choose_ampere_tile(heads: int, columns: SlotColumns, device: Device) -> AttentionConfig:
    """Timed on an H100 with no more CTAs resident than an A100 or an A10 holds. Small CTAs win, two to an A100's SM."""
    if heads <= 16:
        return AttentionConfig(16, 32, loads_early=True)
    large = AttentionConfig(32, 64, 8, loads_early=True)
    fits = _smem_bytes(large, columns) <= device.shared_memory
    return large if columns.quantized and fits else AttentionConfig(32, 32)


def _smem_bytes(config: AttentionConfig, columns: SlotColumns) -> int:
    """For a kernel that uses mma.sync."""
    codes = columns.chunk * columns.chunks if columns.quantized else 0
    loaded = 2 * columns.width - codes + (4 * columns.chunks if codes else 0)
    key_bytes = loaded * (config.stages - 1) + 2 * codes  # Decoded codes take a buffer of their own.
    return 2 * columns.width * config.block_heads + key_bytes * config.block_keys + _SMEM_OVERHEAD


def _choose_splits(tiles: int, k: int, block_keys: int, resident_ctas: int) -> int:
    """The split with the least estimated time, counted in whole waves."""

    def time(splits: int) -> int:
        keys_per_split = align(ceil_div(k, splits), block_keys)
        waves = ceil_div(tiles * splits, resident_ctas)
        return waves * (keys_per_split + _TILE_COST) + (_COMBINE_COST if splits > 1 else 0)

    return min(range(1, max(min(_MAX_SPLIT_WAVES * resident_ctas // tiles, MAX_SPLITS), 1) + 1), key=time)
