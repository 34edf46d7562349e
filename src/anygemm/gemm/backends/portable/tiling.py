"""Choose the portable kernel's tiling: a pure function of the problem and the device."""

import math
from typing import NamedTuple

from anygemm.core.device import Device
from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.gemm.problem import K_BLOCK, MMA_DEPTH

MAX_SPLITS = 16
BF16_DEPTH = 64  # As many bytes as the deepest step in FP8.
_BLOCKS_PER_SM = 2  # As many CTAs as an SM's registers hold.


class PortableConfig(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    stages: int = 4
    swap_ab: bool = False  # Swap-AB: the weights are the MMA's M side, which suits few tokens.
    splits: int = 1  # Split-K.
    slabs: int = 0  # If not 0, a first kernel decodes the left operand to FP16, and a tile has this many slabs of rows.

    def __str__(self) -> str:
        sides = f"{self.columns}x{self.rows} tiles, swap-AB" if self.swap_ab else f"{self.rows}x{self.columns} tiles"
        return f"{sides}, {self.stages} stages" + (f", split-K {self.splits}" if self.splits > 1 else "")

    def tiles(self, m: int, n: int) -> int:
        rows, columns = (n, m) if self.swap_ab else (m, n)
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)


# The SM80 code on one SM of an H200: microseconds for 2^20 products, and a tile's overhead as a length of K.
PRODUCT_TIMES = {
    PortableConfig(128, 64, stages=3): (0.83, 128),
    PortableConfig(64, 128, stages=2, swap_ab=True, slabs=2): (0.79, 64),
    PortableConfig(64, 128, stages=4, swap_ab=True, slabs=4): (0.74, 208),
}
_BYTE_TIME = 1 / 4e6
_LAUNCH_TIME = 2.5
_SPLIT_BYTES = 60_000_000
_WIDENED_BYTES = 1 << 28


def choose_tiling(
    m: int, n: int, k: int, scale_depth: int, device: Device, deterministic: bool, is_bf16: bool = False
) -> PortableConfig:
    """The SM budget plays no part, so that changing it compiles nothing."""
    if scale_depth < MMA_DEPTH:
        return PortableConfig(32, 32, stages=1)
    tiling = _tile(m, n, device, deterministic, is_bf16)
    decodes = device.capability < 89 and not is_bf16
    if not deterministic and decodes and tiling.tiles(m, n) > device.sms and not tiling.swap_ab:
        tiling = _without_fp8(m, n, k, device)
    elif not deterministic:
        tiling = tiling._replace(splits=_splits(tiling.tiles(m, n), k, device))
    return _fit_stages(tiling, scale_depth, device)


def choose_grouped_tiling(
    rows: float, experts: int, n: int, scale_depth: int, device: Device, deterministic: bool, is_bf16: bool = False
) -> PortableConfig:
    """For experts of `rows` rows on average."""
    if scale_depth < MMA_DEPTH:
        return PortableConfig(32, 32, stages=1)
    tiling = _tile(*_as_dense(rows, experts, n), device, deterministic, is_bf16)
    return _fit_stages(tiling, scale_depth, device)


def choose_fp4_tiling(m: int, n: int, k: int, scale_depth: int, device: Device, deterministic: bool) -> PortableConfig:
    """Weights are the accumulator's rows. Each warp decodes all tokens, so it takes as many weights as it can.

    With a `k` of 0, K is not split.
    """
    if scale_depth < MMA_DEPTH:
        return PortableConfig(32, 32, stages=1)
    tiling = PortableConfig(128, 16 if m <= 16 and not deterministic else 32, warps=2, stages=3, swap_ab=True)
    if not deterministic:
        tiling = tiling._replace(splits=_splits(tiling.tiles(m, n) // 2 + 1, k, device))
        if tiling.tiles(m, n) * tiling.splits < device.sms:
            tiling = tiling._replace(rows=64, warps=4)
    # Leave room for the eight warps that an SM's registers allow. The loop has one buffer fewer than it has stages.
    stage_bytes = tiling.rows * (K_BLOCK // 2 + 8) + tiling.columns * K_BLOCK
    buffers = max(device.sm_memory, device.shared_memory) * tiling.warps // 8 // stage_bytes
    return tiling._replace(stages=2 if device.kind == "amd" else min(max(buffers + 1, 3), tiling.stages))


def choose_grouped_fp4_tiling(
    rows: float, experts: int, n: int, scale_depth: int, device: Device, deterministic: bool
) -> PortableConfig:
    return choose_fp4_tiling(*_as_dense(rows, experts, n), 0, scale_depth, device, deterministic)


def choose_k_grouped_tiling(
    m: int, n: int, groups: int, scale_depth: int, device: Device, is_bf16: bool
) -> PortableConfig:
    """K plays no part, so a group's bits never depend on the other groups' sizes."""
    if scale_depth < MMA_DEPTH:
        return PortableConfig(32, 32, stages=1)
    return _fit_stages(_tile(max(m, 128), n * groups, device, False, is_bf16), scale_depth, device)


def _as_dense(rows: float, experts: int, n: int) -> tuple[int, int]:
    """A dense problem with as many tiles: M is a fuller expert's rows, and N spans all experts that have rows."""
    return math.ceil(1.3 * rows), n * math.ceil(experts * min(rows, 1))


def _fit_stages(tiling: PortableConfig, scale_depth: int, device: Device) -> PortableConfig:
    stage_bytes = (tiling.rows * (2 if tiling.slabs else 1) + tiling.columns) * scale_depth
    stages = min(tiling.stages, (device.shared_memory - 4096) // stage_bytes)  # The rest holds scales.
    if tiling.slabs:  # Leave room for a second block. This loop has one buffer fewer than it has stages.
        stages = min(stages, max(device.sm_memory, device.shared_memory) // _BLOCKS_PER_SM // stage_bytes + 1)
    return tiling._replace(stages=min(stages, 2) if device.kind == "amd" else stages)


def _tile(m: int, n: int, device: Device, deterministic: bool, is_bf16: bool) -> PortableConfig:
    is_native = device.capability >= 89 or is_bf16
    general = PortableConfig(64, 128) if is_native else PortableConfig(128, 64, stages=3)
    if deterministic:  # Another tile may sum a K block in another order.
        return general
    if m <= 64:
        rows = 64 if is_native or n < 32 * device.sms - 256 else 128  # A taller tile decodes tokens less often.
        return PortableConfig(rows, max(next_power_of_two(m), 16), swap_ab=True)
    square = PortableConfig(128, 128, warps=8, stages=3)  # With no scales to apply, there is no second accumulator.
    return square if is_bf16 and device.kind != "amd" and square.tiles(m, n) >= device.sms else general


def _splits(tiles: int, k: int, device: Device) -> int:
    """Fill the GPU, but with runs long enough to pay for the kernel that sums them."""
    shortest_run = 512 if 4 * tiles < device.sms else 1024
    return max(min(_BLOCKS_PER_SM * device.sms // tiles, k // shortest_run, MAX_SPLITS), 1)


def _without_fp8(m: int, n: int, k: int, device: Device) -> PortableConfig:
    """16-bit MMA is slow enough for two extra kernels to pay: one to decode an operand, one for split-K."""

    def widened_bytes(tiling: PortableConfig) -> int:
        return 2 * (n if tiling.swap_ab else m) * k if tiling.slabs else 0

    def time(tiling: PortableConfig, product_time: float, overhead: int) -> float:
        waves = ceil_div(tiling.tiles(m, n) * tiling.splits, device.sms)
        multiplying = waves * tiling.rows * tiling.columns * (k / tiling.splits + overhead) * product_time
        widening = _LAUNCH_TIME + 1.5 * widened_bytes(tiling) * _BYTE_TIME if tiling.slabs else 0
        summing = _LAUNCH_TIME + 4 * tiling.splits * m * n * _BYTE_TIME if tiling.splits > 1 else 0
        return multiplying + widening + summing

    options = {
        tile._replace(splits=splits): (product_time / (1 << 20), overhead)
        for tile, (product_time, overhead) in PRODUCT_TIMES.items()
        for splits in range(1, max(min(_SPLIT_BYTES // (4 * m * n), k // 1024, MAX_SPLITS), 1) + 1)
        if widened_bytes(tile) <= (_WIDENED_BYTES if device.kind == "nvidia" else 0)
    }
    return min(options, key=lambda tiling: time(tiling, *options[tiling]))
