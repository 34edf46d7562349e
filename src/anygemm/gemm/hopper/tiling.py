"""Choose the Hopper kernel's tiling by a cost model: a pure function of the problem and the device."""

from typing import NamedTuple

from anygemm.core.device import Device
from anygemm.core.integers import align, ceil_div, lowest_bit
from anygemm.gemm.hopper.records import MAX_STAGES, SCALES, Memory, Tile


class Demands(NamedTuple):
    """What limits the choice, besides the sizes."""

    scale_depth: int = 128
    weight_block: int = 128  # Rows of the weight that share a scale.
    staged_size: int = 2  # Bytes of an output element, or 0 where TMA cannot address the output.
    loads_addend: bool = False


class Tiling(NamedTuple):
    rows: int
    width: int
    passes: int = 1
    swapped: bool = False
    splits: int = 1
    sharers: int = 1
    per_sm: int = 1
    hint: bool = False
    stages: int = 16
    band: int = 2048
    banks: int = 1
    unroll: int = 1
    debug: int = 0
    trace: int = 0


def fit_tile(tiling: Tiling, demands: Demands) -> Tile:
    span = min(lowest_bit(tiling.width), demands.weight_block)
    span = 1 if tiling.swapped or span < 16 else span
    return Tile(tiling.rows, tiling.width, tiling.passes, tiling.swapped, demands.scale_depth, span, tiling.banks, tiling.unroll, tiling.debug, tiling.trace)


def lay_out_memory(tiling: Tiling, demands: Demands, device: Device) -> tuple[Memory, int]:
    """As many stages as fit, and the bytes in all."""
    tile = fit_tile(tiling, demands)
    staging = 0 if tile.swapped else tile.rows * tile.width * demands.staged_size
    exchange = ceil_div(tile.warps, tiling.splits) * (tiling.splits - 1) * 16 * tile.width * 4
    for stages in range(min(MAX_STAGES, tiling.stages), 0, -1):
        operands = align(SCALES + stages * tile.scale_bytes, 1024)
        end = operands + stages * tile.operand_bytes
        if end + staging + exchange <= (device.shared_memory + 1024) // tiling.per_sm - 1024:
            break
    return Memory(stages, 0, operands, end, end + staging), end + staging + exchange


def choose_tiling(m, n, k, demands, device, sms, deterministic):
    if m <= 32:
        t = Tiling(64, 16 if m <= 16 else 32, swapped=True)
    elif m <= 128:
        t = Tiling(64, 64, banks=2, unroll=2)
    elif m <= 512 or demands.weight_block < 16 or not demands.staged_size:
        t = Tiling(128, 64, banks=2, unroll=2)
    else:
        t = Tiling(128, 128, 2, debug=1)
    r, c = (n, m) if t.swapped else (m, n)
    tiles = ceil_div(r, t.rows) * ceil_div(c, t.width * t.passes)
    s = 1 if deterministic or t.passes > 1 else max(1, min(8, ceil_div(k, 128) // 2, sms // tiles))
    return t._replace(splits=s)
