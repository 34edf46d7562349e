"""Choose the portable kernel's tiling: a pure function of the problem and the device."""

import math
from typing import NamedTuple

from anygemm.core.device import Device
from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.gemm.problem import MMA_DEPTH

MAX_SPLITS = 16
_BLOCKS_PER_SM = 2  # What their registers allow.
_WIDEN_FROM = 1024  # Rows of the other operand, which is how often each widened value is used.
_SCRATCH_BYTES = 60_000_000
# Microseconds, of the SM80 code on an H200.
_PRODUCT_TIME = 0.86 / (1 << 20)  # Of one SM, for two elements.
_BYTE_TIME = 1 / 4e6
_LAUNCH_TIME = 2.5


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    stages: int = 4
    swapped: bool = False  # The weights are the accumulator's rows.
    splits: int = 1
    widened: bool = False  # A first kernel decodes the operand of the rows to FP16.
    registers: int | None = None

    def __str__(self) -> str:
        sides = f"{self.columns}x{self.rows} tiles, transposed" if self.swapped else f"{self.rows}x{self.columns} tiles"
        return f"{sides}, {self.stages} stages" + (f", K split {self.splits} ways" if self.splits > 1 else "")

    def widened_bytes(self, m: int, n: int, k: int) -> int:
        return 2 * (n if self.swapped else m) * k * self.widened

    def tiles(self, m: int, n: int) -> int:
        rows, columns = (n, m) if self.swapped else (m, n)
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)


def choose_tiling(m: int, n: int, k: int, scale_depth: int, device: Device, deterministic: bool) -> Tiling:
    """The SM budget plays no part, so that changing it compiles nothing."""
    if scale_depth < MMA_DEPTH:
        return Tiling(32, 32, stages=1)
    tiling = _tile(m, n, device, deterministic)
    if not deterministic:
        tiling = _widened(m, n, k, device) or tiling
    splits = 1 if deterministic else _splits(tiling, m, n, k, device)
    return _fit_stages(tiling, scale_depth, device)._replace(splits=splits)


def choose_grouped_tiling(
    rows: float, experts: int, n: int, scale_depth: int, device: Device, deterministic: bool
) -> Tiling:
    """For experts of `rows` rows on average."""
    if scale_depth < MMA_DEPTH:
        return Tiling(32, 32, stages=1)
    busy_experts = math.ceil(experts * min(rows, 1))
    return _fit_stages(_tile(math.ceil(1.3 * rows), n * busy_experts, device, deterministic), scale_depth, device)


def _fit_stages(tiling: Tiling, scale_depth: int, device: Device) -> Tiling:
    stage_bytes = (tiling.rows * (2 if tiling.widened else 1) + tiling.columns) * scale_depth
    stages = min(tiling.stages, (device.shared_memory - 4096) // stage_bytes)  # The rest holds scales.
    return tiling._replace(stages=min(stages, 2) if device.kind == "amd" else stages)


def _tile(m: int, n: int, device: Device, deterministic: bool) -> Tiling:
    has_fp8 = device.capability >= 89
    general = Tiling(64, 128) if has_fp8 else Tiling(128, 64, stages=3)
    if deterministic:  # Another tile may sum a K block in another order.
        return general
    if m <= 64:
        rows = 64 if has_fp8 or n < 32 * device.sms - 256 else 128  # A taller tile decodes the tokens less often.
        return Tiling(rows, max(next_power_of_two(m), 16), swapped=True)
    return general


def _widened(m: int, n: int, k: int, device: Device) -> Tiling | None:
    """Decode one operand ahead, the weights for choice, if it fits the scratch memory and is used often enough."""
    if device.kind == "nvidia" and device.capability < 89 and m >= _WIDEN_FROM // 4:
        for swapped, uses in ((True, m), (False, n)):
            tiling = Tiling(64, 128, stages=3, swapped=swapped, widened=True)
            if uses >= _WIDEN_FROM and tiling.widened_bytes(m, n, k) <= _SCRATCH_BYTES:
                return tiling
    return None


def _splits(tiling: Tiling, m: int, n: int, k: int, device: Device) -> int:
    """Fill the GPU, but with runs long enough to pay for the kernel that sums them."""
    tiles = tiling.tiles(m, n)
    if tiles > device.sms and device.capability < 89:
        return _evening_splits(tiling, m, n, k, device)
    shortest_run = 512 if 4 * tiles < device.sms else 1024
    return max(min(_BLOCKS_PER_SM * device.sms // tiles, k // shortest_run, MAX_SPLITS), 1)


def _evening_splits(tiling: Tiling, m: int, n: int, k: int, device: Device) -> int:
    """16-bit MMA is slow enough for a split to pay by evening out the last wave."""

    def time(splits: int) -> float:
        waves = ceil_div(tiling.tiles(m, n) * splits, device.sms) / splits
        summing = _LAUNCH_TIME + 8 * splits * m * n * _BYTE_TIME if splits > 1 else 0
        return waves * tiling.rows * tiling.columns * k * _PRODUCT_TIME + summing

    room = _SCRATCH_BYTES - tiling.widened_bytes(m, n, k)
    return min(range(1, max(min(room // (4 * m * n), k // 1024, 4), 1) + 1), key=time)
