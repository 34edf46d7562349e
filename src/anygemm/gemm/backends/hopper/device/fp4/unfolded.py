"""The slow path for a K block whose scales `in_smem` could not fold: a separately scaled MMA for each 32 of K."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.formats import records as formats
from anygemm.gemm.backends.hopper.arguments import SmemArgs
from anygemm.gemm.backends.hopper.device import pipeline
from anygemm.primitives import lanes, memory, wgmma

MX_BLOCK = gl.constexpr(formats.MX_BLOCK)


@gluon.jit
def is_needed(b_scales: gl.tuple) -> gl.tensor:
    """A negative scale marks such a block. The vote tells ptxas that all lanes take the same branch."""
    least = b_scales[0]
    for chunk in gl.static_range(1, len(b_scales)):
        least = gl.minimum(least, b_scales[chunk])
    return lanes.ballot(least < 0) != 0


@gluon.jit
def multiply(
    totals: gl.tuple,
    partial: gl.tuple,
    a_scales: gl.tensor,
    smem: SmemArgs,
    stage: gl.tensor,
    warp: gl.tensor,
    SUBTILE: gl.constexpr,
    SCALE_BLOCK: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Redo one subtile and scale block of a stage. Returns its accumulator and the partial one."""
    BLOCKS: gl.constexpr = SPEC.operands.scale_k // MX_BLOCK
    a, b = pipeline.descriptors(smem, stage, warp >> 2, 0, SUBTILE, SPEC)
    commons = pipeline.scales(smem, stage, SCALE_BLOCK, SPEC) + 4 * SPEC.tile.block_m
    columns = gl.arange(0, wgmma.CHUNK, gl.SliceLayout(0, wgmma.layout(SPEC.tile.subtile_m)))
    for block in range(SCALE_BLOCK * BLOCKS, (SCALE_BLOCK + 1) * BLOCKS):
        step, fine = block * (MX_BLOCK // 16), pipeline.fine_scales(smem, stage, block, SPEC) + 4 * columns
        partial = wgmma.finish(wgmma.start(a + step, b + step, partial, MX_BLOCK), 0)
        promoted = ()
        for chunk in gl.static_range(len(totals)):
            common = memory.load_float(commons + 4 * (chunk * wgmma.CHUNK // SPEC.operands.scale_n))
            b_scales = gl.where(common < 0, wgmma.load_for_columns(fine + 4 * chunk * wgmma.CHUNK), common)
            promoted += (wgmma.promote_in_range(totals[chunk], partial[chunk], a_scales, b_scales[None, :]),)
        totals = promoted
    return totals, partial
