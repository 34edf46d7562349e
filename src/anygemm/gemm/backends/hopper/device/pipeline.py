"""The pipeline between producers and consumers: its barriers, the addresses in a stage, and the K that a CTA covers.

A stage's full barrier completes when its operands and scales have landed. Its empty barrier completes when every
consumer warp has released it, in both CTAs if they multicast.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import MainloopArgs, SmemArgs
from anygemm.gemm.backends.hopper.device.records import ConsumerThread, WorkTile
from anygemm.gemm.backends.hopper.device.schedulers import tile_queue
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.primitives import memory, sm90, wgmma


@gluon.jit
def with_addresses(offsets: SmemArgs) -> SmemArgs:
    base = memory.smem_base()
    regions = base + offsets.operands, base + offsets.staging, base + offsets.split_k, base + offsets.packed
    return SmemArgs(offsets.stages, base, *regions)


@gluon.jit
def init_barriers(mainloop: MainloopArgs, smem: SmemArgs, warp: gl.tensor, SPEC: gl.constexpr) -> None:
    """Each of the first four warps initialises a quarter of the CTA's barriers."""
    STAGES: gl.constexpr = smem_spec.MAX_STAGES
    if warp < 4:
        for stage in gl.static_range(0, STAGES, 4):
            sm90.init_barrier(full_barrier(smem, stage + warp), SPEC.warps.full_arrivals)
            sm90.init_barrier(empty_barrier(smem, stage + warp), SPEC.warps.consumers * mainloop.multicast)
            if stage < SPEC.smem.packed.stages:
                sm90.init_barrier(packed_full_barrier(smem, stage + warp), 1 + 32)  # TMA, and each lane's scales.
                sm90.init_barrier(packed_empty_barrier(smem, stage + warp), 4)  # The warps of one warpgroup.
        if SPEC.schedule.can_split_k:
            sm90.init_barrier(split_k_barrier(smem, warp), 1)
        if SPEC.grouping.is_grouped:
            tile_queue.init_barriers(smem, warp, SPEC)
        sm90.fence_barrier_init()


@gluon.jit
def full_barrier(smem: SmemArgs, stage: gl.tensor) -> gl.tensor:
    return smem.base + smem_spec.FULL_BARRIERS + 8 * stage


@gluon.jit
def empty_barrier(smem: SmemArgs, stage: gl.tensor) -> gl.tensor:
    return smem.base + smem_spec.EMPTY_BARRIERS + 8 * stage


@gluon.jit
def release(thread: ConsumerThread, stage: gl.tensor) -> None:
    """A consumer warp arrives on the stage's empty barrier."""
    sm90.arrive(thread.empty_barriers + 8 * stage, thread.signals)


@gluon.jit
def packed_full_barrier(smem: SmemArgs, stage: gl.tensor) -> gl.tensor:
    return smem.base + smem_spec.PACKED_FULL_BARRIERS + 8 * stage


@gluon.jit
def packed_empty_barrier(smem: SmemArgs, stage: gl.tensor) -> gl.tensor:
    return smem.base + smem_spec.PACKED_EMPTY_BARRIERS + 8 * stage


@gluon.jit
def split_k_barrier(smem: SmemArgs, slot: gl.tensor) -> gl.tensor:
    """There is one for each warp whose rows this CTA reduces, which is at most half of them."""
    return smem.base + smem_spec.SPLIT_K_BARRIERS + 8 * slot


@gluon.jit
def operands(smem: SmemArgs, stage: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The address of a stage's A tile, which its B tiles follow."""
    return smem.operands + stage * SPEC.smem.operand_bytes


@gluon.jit
def descriptors(
    smem: SmemArgs,
    stage: gl.tensor,
    warpgroup: gl.tensor,
    BYTE: gl.constexpr,
    SUBTILE: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The MMA descriptors of A and B for a warpgroup's part of a subtile, from this BYTE of each row."""
    tiles = wgmma.descriptor(smem.operands) + stage * (SPEC.smem.operand_bytes // 16) + BYTE // 16
    ROW: gl.constexpr = mainloop_spec.ROW_BYTES // 16
    a = tiles + warpgroup * (64 * ROW) + SUBTILE * SPEC.tile.step_m * ROW
    return a, tiles + (SPEC.smem.a_bytes // 16 + SUBTILE * SPEC.tile.step_n * ROW)


@gluon.jit
def scales(smem: SmemArgs, stage: gl.tensor, scale_block: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The address of A's scales for one scale block of a stage. B's follow them."""
    return (
        smem.base + SPEC.smem.scales_start + scale_block * SPEC.smem.scale_block_bytes + stage * SPEC.smem.scale_bytes
    )


@gluon.jit
def fine_scales(smem: SmemArgs, stage: gl.tensor, word: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The address of one set of the expanded weights' own scales, which has a word for each row."""
    return scales(smem, stage, SPEC.mainloop.scale_blocks, SPEC) + word * SPEC.smem.fine_set_bytes


@gluon.jit
def is_clustered(mainloop: MainloopArgs) -> gl.tensor:
    return mainloop.split_k * mainloop.multicast > 1


@gluon.jit
def k_blocks(mainloop: MainloopArgs) -> tuple[gl.tensor, gl.tensor]:
    """The first and the end of this CTA's K blocks: all of them, or its share with split-K."""
    split = gl.where(mainloop.split_k > 1, sm90.cluster_rank(), 0)
    first = split * mainloop.k_blocks_per_split + gl.minimum(split, mainloop.longer_splits)
    return first, first + mainloop.k_blocks_per_split + (split < mainloop.longer_splits).to(gl.int32)


@gluon.jit
def k_range(mainloop: MainloopArgs, tile: WorkTile, SPEC: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The same in elements. In a K-grouped GEMM it depends on the tile."""
    first, end = k_blocks(mainloop)
    return first * SPEC.mainloop.block_k, end * SPEC.mainloop.block_k if SPEC.grouping.k_layout is None else tile.k
