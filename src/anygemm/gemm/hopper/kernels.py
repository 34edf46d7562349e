"""The Hopper GEMM kernels: each gives the one main loop a scheduler and an epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.hopper import epilogues, ring, schedulers
from anygemm.gemm.hopper.consumer import consume
from anygemm.gemm.hopper.producer import produce
from anygemm.gemm.hopper.records import DenseSchedule, Memory, Output, Side, Work


@gluon.jit
def hopper_dense_gemm(
    left: Side,
    right: Side,
    output: Output,
    schedule: DenseSchedule,
    work: Work,
    memory: Memory,
    EPILOGUE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    _run_roles(left, right, output, schedule, work, memory, schedulers.DENSE, getattr(epilogues, EPILOGUE), TILE)


@gluon.jit
def _run_roles(
    left: Side,
    right: Side,
    output: gl.tuple,
    schedule: gl.tuple,
    work: Work,
    memory: Memory,
    SCHEDULER: gl.constexpr,
    EPILOGUE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    ring.init_barriers(work, TILE)
    gl.warp_specialize(
        [
            (consume, (output, schedule, work, memory, SCHEDULER, EPILOGUE, TILE)),
            (produce, (left, right, schedule, work, memory, SCHEDULER, TILE)),
        ],
        worker_num_warps=[4],
        worker_num_regs=[40],
    )
