"""Sum the totals of a cluster whose blocks split K, through distributed shared memory.

Warp w's rows belong to block w % splits. The other blocks' warps w send it their registers as they are, so there is
no change of layout, no global scratch memory, no atomic, and the order of the sum is fixed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import ring
from anygemm.primitives import sm90, wgmma


@gluon.jit
def combine(
    chunks: gl.tuple, splits: gl.tensor, smem: SmemArgs, warp: gl.tensor, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tuple]:
    """Whether this warp owns its rows, and if so their whole sum. A block may call this once."""
    SHARE: gl.constexpr = len(chunks) * wgmma.CHUNK_BYTES
    MOST_SLOTS: gl.constexpr = SPEC.warps.consumers // 2
    slot = gl.to_tensor(0)
    for earlier in gl.static_range(1, MOST_SLOTS):  # A true division would add 2% to a small product.
        slot += (warp >= earlier * splits).to(gl.int32)
    rank, owner = sm90.cluster_rank(), warp - slot * splits
    barrier = ring.split_barrier(smem, slot)
    inbox = smem.split_k + slot * (splits - 1) * SHARE + 16 * sm90.lane()
    if rank == owner:
        sm90.arrive_expect_tx(barrier, (splits - 1) * SHARE)
        sm90.wait(barrier, 0, REMOTE=True)
        for sender in range(splits - 1):
            summed = ()
            for chunk in gl.static_range(len(chunks)):
                summed += (
                    chunks[chunk]
                    + wgmma.receive(inbox + sender * SHARE + chunk * wgmma.CHUNK_BYTES, SPEC.tile.subtile_m),
                )
            chunks = summed
    else:
        destination = sm90.map_to_cluster_rank(inbox + (rank - (rank > owner).to(gl.int32)) * SHARE, owner)
        for chunk in gl.static_range(len(chunks)):
            wgmma.send(chunks[chunk], destination + chunk * wgmma.CHUNK_BYTES, sm90.map_to_cluster_rank(barrier, owner))
    return rank == owner, chunks
