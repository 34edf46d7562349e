"""Multiply FP4 weights whose scales `expansion` could not fold: one product for each 32 of K."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.formats import records as formats
from anygemm.gemm.backends.hopper.arguments import (
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import ring
from anygemm.primitives import lanes, sm90, wgmma

MX_BLOCK = gl.constexpr(formats.MX_BLOCK)


@gluon.jit
def is_needed(column_scales: gl.tuple) -> gl.tensor:
    """The vote tells ptxas that all lanes agree."""
    least = column_scales[0]
    for chunk in gl.static_range(1, len(column_scales)):
        least = gl.minimum(least, column_scales[chunk])
    return lanes.ballot(least < 0) != 0


@gluon.jit
def add_products(
    totals: gl.tuple,
    bank: gl.tuple,
    row_scales: gl.tensor,
    smem: SmemArgs,
    stage: gl.tensor,
    warp: gl.tensor,
    PASS: gl.constexpr,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """For one pass and group of a stage. Returns the totals and the bank."""
    BLOCKS: gl.constexpr = SPEC.operands.scale_k // MX_BLOCK
    left, right = ring.descriptors(smem, stage, warp >> 2, 0, PASS, SPEC)
    commons = ring.scales(smem, stage, GROUP, SPEC) + 4 * SPEC.tile.block_m
    columns = gl.arange(0, wgmma.CHUNK, gl.SliceLayout(0, wgmma.layout(SPEC.tile.subtile_m)))
    for block in range(GROUP * BLOCKS, (GROUP + 1) * BLOCKS):
        step, fine = block * (MX_BLOCK // 16), ring.fine_scales(smem, stage, block, SPEC) + 4 * columns
        bank = wgmma.finish(wgmma.start(left + step, right + step, bank, MX_BLOCK), 0)
        promoted = ()
        for chunk in gl.static_range(len(totals)):
            common = sm90.load_float(commons + 4 * (chunk * wgmma.CHUNK // SPEC.operands.scale_n))
            column_scales = gl.where(common < 0, wgmma.load_for_columns(fine + 4 * chunk * wgmma.CHUNK), common)
            promoted += (wgmma.promote(totals[chunk], bank[chunk] * row_scales, column_scales[None, :]),)
        totals = promoted
    return totals, bank
