"""Size the top-k kernels' CTAs, and cut rows into slices: pure functions of the problem and the device."""

import math
from typing import NamedTuple

from anygemm.core.device import Device
from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.indexer.selection.problem import MAX_TOP_K

_MIN_CAPACITY = 4096
_MAX_CAPACITY = 2 * MAX_TOP_K  # Fills an SM's registers.
_CANDIDATES_PER_THREAD = 32


class TopKConfig(NamedTuple):
    capacity: int  # Candidates that a CTA holds in its registers: at least twice k, and 16 for each thread.
    warps: int
    ctas_per_sm: int

    @property
    def registers(self) -> int:
        """The most that a thread may use, for `ctas_per_sm` CTAs to be resident."""
        return min(2048 // (self.warps * self.ctas_per_sm), 255) // 8 * 8


def choose_config(rows: int, max_length: int, k: int, device: Device) -> TopKConfig:
    """Small CTAs on one SM hide each other's latency. With too few rows for that, the largest CTA is best, as it
    needs the fewest threshold searches. So it is where it alone holds a whole row."""
    capacity = min(max(4 * next_power_of_two(k), _MIN_CAPACITY), _MAX_CAPACITY)
    if max_length > capacity and (4 * rows <= device.sms or max_length <= _MAX_CAPACITY == 2 * capacity):
        capacity = _MAX_CAPACITY
    return TopKConfig(capacity, capacity // _CANDIDATES_PER_THREAD // device.warp_size, _MAX_CAPACITY // capacity)


def count_slices(rows: int, max_length: int, k: int, config: TopKConfig, device: Device) -> int:
    """Slices for each row: enough to fill the GPU, unless merging their results would take longer than one slice."""
    if max_length <= 2 * config.capacity:
        return 1
    useful = max(math.isqrt(max_length // k), min(ceil_div(max_length, config.capacity), config.capacity // k))
    return max(min(device.sms * config.ctas_per_sm // rows, useful), 1)
