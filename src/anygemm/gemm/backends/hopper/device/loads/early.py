"""Load weights while the previous kernel, which only makes the tokens, is still running.

DRAM would otherwise idle through that short kernel. `MainloopArgs.early_stages` is 0 unless the plan vouches that
the weights, their scales and the layout were complete before it started. A dense GEMM after `quantize` loses by this.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import MainloopArgs, OperandArgs, SmemArgs
from anygemm.gemm.backends.hopper.device import pipeline
from anygemm.gemm.backends.hopper.device.loads import tma
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.primitives import sm90


@gluon.jit
def wait_for_weights(mainloop: MainloopArgs) -> None:
    """For a warp that reads nothing but the weights' scales or the layout."""
    if mainloop.early_stages is None or mainloop.early_stages == 0:
        sm90.wait_for_previous_grid()


@gluon.jit
def load_weights(
    weights: OperandArgs,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    """Start the loads of the first stages' weights, and return the number of those stages.

    The bytes may land before the main loop tells a full barrier to expect them, which it allows: its phase cannot
    end without that arrival. No tile is released here, so it looks no further than the queue can hold.
    """
    BLOCK_K: gl.constexpr = SPEC.mainloop.block_k
    OFFSET: gl.constexpr = 0 if SPEC.tile.swap_ab else SPEC.tile.block_m * mainloop_spec.ROW_BYTES
    stage, iteration, goes_on = gl.to_tensor(0), gl.to_tensor(0), mainloop.early_stages > 0
    while goes_on:
        goes_on = SCHEDULER.has_tile(schedule, smem, iteration)
        if goes_on:
            tile = SCHEDULER.get_tile(schedule, mainloop, smem, iteration, SPEC)
            first_k, end_k = pipeline.k_range(mainloop, tile, SPEC)
            row = tile.row if SPEC.tile.swap_ab else tile.column
            for k in range(first_k, gl.minimum(end_k, first_k + (mainloop.early_stages - stage) * BLOCK_K), BLOCK_K):
                target, full = pipeline.operands(smem, stage, SPEC) + OFFSET, pipeline.full_barrier(smem, stage)
                tma.load(target, weights, tma.map_address(weights), tile, row, k, full)
                stage += 1
            iteration += 1
            goes_on = (stage < mainloop.early_stages) & (iteration < smem_spec.QUEUE_SLOTS)
    return stage
