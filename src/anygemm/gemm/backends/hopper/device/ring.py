"""The ring of stages between the loading warps and the multiplying ones, and the run of work that all share.

A stage's full barrier passes when its operands and scales have landed, and its empty barrier when every warp that
reads it, in both blocks of a sharing pair, is done.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper import records
from anygemm.gemm.backends.hopper.device import tile_queue
from anygemm.gemm.backends.hopper.records import Memory, Place, Work
from anygemm.primitives import sm90, wgmma


@gluon.jit
def locate_memory(offsets: Memory) -> Memory:
    base = sm90.smem_base()
    regions = base + offsets.operands, base + offsets.staging, base + offsets.exchange, base + offsets.fp4
    return Memory(offsets.stages, base, *regions)


@gluon.jit
def init_barriers(work: Work, memory: Memory, warp: gl.tensor, TILE: gl.constexpr) -> None:
    """The first four warps take a quarter each."""
    STAGES: gl.constexpr = records.MAX_STAGES
    if warp < 4:
        for stage in gl.static_range(0, STAGES, 4):
            sm90.init_barrier(full_barrier(memory, stage + warp), TILE.arrivals)
            sm90.init_barrier(empty_barrier(memory, stage + warp), TILE.warps * work.sharers)
            if TILE.expanders > 0 and stage < TILE.fp4_stages:
                sm90.init_barrier(memory.base + records.FP4_FULL_BARRIERS + 8 * (stage + warp), 1 + 32)
                sm90.init_barrier(memory.base + records.FP4_EMPTY_BARRIERS + 8 * (stage + warp), 4)
        if TILE.can_split:
            sm90.init_barrier(split_barrier(memory, warp), 1)
        if TILE.is_grouped:
            tile_queue.init_barriers(memory, warp, TILE)
        sm90.fence_barrier_init()


@gluon.jit
def full_barrier(memory: Memory, stage: gl.tensor) -> gl.tensor:
    return memory.base + records.FULL_BARRIERS + 8 * stage


@gluon.jit
def empty_barrier(memory: Memory, stage: gl.tensor) -> gl.tensor:
    return memory.base + records.EMPTY_BARRIERS + 8 * stage


@gluon.jit
def split_barrier(memory: Memory, slot: gl.tensor) -> gl.tensor:
    """One for each warp whose rows the block sums, which is at most half of them."""
    return memory.base + records.SPLIT_BARRIERS + 8 * slot


@gluon.jit
def descriptors(
    memory: Memory, stage: gl.tensor, warpgroup: gl.tensor, BYTE: gl.constexpr, PASS: gl.constexpr, TILE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Of a warpgroup's left and right rows in a pass, both from this BYTE of each row."""
    tiles = wgmma.descriptor(memory.operands) + stage * (TILE.operand_bytes // 16) + BYTE // 16
    ROW: gl.constexpr = records.ROW_BYTES // 16
    left = tiles + warpgroup * (64 * ROW) + PASS * TILE.pass_rows * ROW
    return left, tiles + (TILE.height + PASS * TILE.pass_columns) * ROW


@gluon.jit
def scales(memory: Memory, stage: gl.tensor, group: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    return memory.base + TILE.scales_start + group * TILE.group_scale_bytes + stage * TILE.scale_bytes


@gluon.jit
def fine_scales(memory: Memory, stage: gl.tensor, block: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """A set of the scales of FP4 weights, where those are not folded into their values."""
    return scales(memory, stage, TILE.groups, TILE) + block * (4 * records.FP4_COLUMNS)


@gluon.jit
def is_clustered(work: Work) -> gl.tensor:
    return work.splits * work.sharers > 1


@gluon.jit
def k_run(work: Work) -> tuple[gl.tensor, gl.tensor]:
    """This block's first K block, and the end of its run."""
    split = gl.where(work.splits > 1, sm90.cluster_rank(), 0)
    first = split * work.blocks_per_split + gl.minimum(split, work.longer_splits)
    return first, first + work.blocks_per_split + (split < work.longer_splits).to(gl.int32)


@gluon.jit
def k_range(work: Work, place: Place, TILE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The same for a tile, along K itself."""
    first, end = k_run(work)
    return first * TILE.depth, end * TILE.depth if TILE.depths is None else place.k
