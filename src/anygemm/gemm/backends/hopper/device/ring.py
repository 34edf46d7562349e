"""The ring of stages between the loading warps and the multiplying ones, and the run of work that all share.

A stage's full barrier passes when its operands and scales have landed, and its empty barrier when every warp that
reads it, in both blocks of a sharing pair, is done.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    MainloopArgs,
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import tile_queue
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.primitives import sm90, wgmma


@gluon.jit
def locate_memory(offsets: SmemArgs) -> SmemArgs:
    base = sm90.smem_base()
    regions = base + offsets.operands, base + offsets.staging, base + offsets.split_k, base + offsets.packed
    return SmemArgs(offsets.stages, base, *regions)


@gluon.jit
def init_barriers(mainloop: MainloopArgs, smem: SmemArgs, warp: gl.tensor, SPEC: gl.constexpr) -> None:
    """The first four warps take a quarter each."""
    STAGES: gl.constexpr = smem_spec.MAX_STAGES
    if warp < 4:
        for stage in gl.static_range(0, STAGES, 4):
            sm90.init_barrier(full_barrier(smem, stage + warp), SPEC.warps.full_arrivals)
            sm90.init_barrier(empty_barrier(smem, stage + warp), SPEC.warps.consumers * mainloop.multicast)
            if SPEC.warps.expanders > 0 and stage < SPEC.smem.packed.stages:
                sm90.init_barrier(smem.base + smem_spec.PACKED_FULL_BARRIERS + 8 * (stage + warp), 1 + 32)
                sm90.init_barrier(smem.base + smem_spec.PACKED_EMPTY_BARRIERS + 8 * (stage + warp), 4)
        if SPEC.schedule.can_split_k:
            sm90.init_barrier(split_barrier(smem, warp), 1)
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
def split_barrier(smem: SmemArgs, slot: gl.tensor) -> gl.tensor:
    """One for each warp whose rows the block sums, which is at most half of them."""
    return smem.base + smem_spec.SPLIT_K_BARRIERS + 8 * slot


@gluon.jit
def descriptors(
    smem: SmemArgs, stage: gl.tensor, warpgroup: gl.tensor, BYTE: gl.constexpr, PASS: gl.constexpr, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Of a warpgroup's left and right rows in a pass, both from this BYTE of each row."""
    tiles = wgmma.descriptor(smem.operands) + stage * (SPEC.smem.operand_bytes // 16) + BYTE // 16
    ROW: gl.constexpr = mainloop_spec.ROW_BYTES // 16
    left = tiles + warpgroup * (64 * ROW) + PASS * SPEC.tile.step_m * ROW
    return left, tiles + (SPEC.tile.block_m + PASS * SPEC.tile.step_n) * ROW


@gluon.jit
def scales(smem: SmemArgs, stage: gl.tensor, group: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    return smem.base + SPEC.smem.scales_start + group * SPEC.smem.scale_block_bytes + stage * SPEC.smem.scale_bytes


@gluon.jit
def fine_scales(smem: SmemArgs, stage: gl.tensor, block: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """A set of the scales of FP4 weights, where those are not folded into their values."""
    return scales(smem, stage, SPEC.mainloop.scale_blocks, SPEC) + block * (4 * smem_spec.PACKED_ROWS)


@gluon.jit
def is_clustered(mainloop: MainloopArgs) -> gl.tensor:
    return mainloop.split_k * mainloop.multicast > 1


@gluon.jit
def k_run(mainloop: MainloopArgs) -> tuple[gl.tensor, gl.tensor]:
    """This block's first K block, and the end of its run."""
    split = gl.where(mainloop.split_k > 1, sm90.cluster_rank(), 0)
    first = split * mainloop.k_blocks_per_split + gl.minimum(split, mainloop.longer_splits)
    return first, first + mainloop.k_blocks_per_split + (split < mainloop.longer_splits).to(gl.int32)


@gluon.jit
def k_range(mainloop: MainloopArgs, place: WorkTile, SPEC: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The same for a tile, along K itself."""
    first, end = k_run(mainloop)
    return first * SPEC.mainloop.block_k, end * SPEC.mainloop.block_k if SPEC.grouping.k_layout is None else place.k
