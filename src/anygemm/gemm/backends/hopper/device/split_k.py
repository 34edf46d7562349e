"""Reduce the accumulators of a split-K cluster through distributed shared memory.

CTA `w % splits` reduces the rows of warp w. Warp w of each other CTA sends it its registers as they are, so there is
no change of layout, no global workspace and no atomic, and the order of the sum is fixed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import SmemArgs
from anygemm.gemm.backends.hopper.device import pipeline
from anygemm.primitives import ptx, sm90, wgmma


@gluon.jit
def reduce(
    chunks: gl.tuple, splits: gl.tensor, smem: SmemArgs, warp: gl.tensor, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tuple]:
    """Whether this CTA reduces the warp's rows, and if so their sum. A CTA may call this only once."""
    WARP_BYTES: gl.constexpr = len(chunks) * wgmma.CHUNK_BYTES
    MAX_SLOTS: gl.constexpr = SPEC.warps.consumers // 2
    slot = gl.to_tensor(0)
    for earlier in gl.static_range(1, MAX_SLOTS):  # `warp // splits`. A true division would add 2% to a small GEMM.
        slot += (warp >= earlier * splits).to(gl.int32)
    rank, owner = sm90.cluster_rank(), warp - slot * splits
    barrier = pipeline.split_k_barrier(smem, slot)
    inbox = smem.split_k + slot * (splits - 1) * WARP_BYTES + 16 * ptx.lane()
    if rank == owner:
        sm90.arrive_expect_tx(barrier, (splits - 1) * WARP_BYTES)
        sm90.wait(barrier, 0, REMOTE=True)
        for sender in range(splits - 1):
            summed = ()
            for chunk in gl.static_range(len(chunks)):
                source = inbox + sender * WARP_BYTES + chunk * wgmma.CHUNK_BYTES
                summed += (chunks[chunk] + wgmma.receive(source, SPEC.tile.subtile_m),)
            chunks = summed
    else:
        destination = sm90.map_to_cluster_rank(inbox + (rank - (rank > owner).to(gl.int32)) * WARP_BYTES, owner)
        for chunk in gl.static_range(len(chunks)):
            wgmma.send(chunks[chunk], destination + chunk * wgmma.CHUNK_BYTES, sm90.map_to_cluster_rank(barrier, owner))
    return rank == owner, chunks
