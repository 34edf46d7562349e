"""The Hopper GEMM kernels: each gives the one main loop a scheduler and an epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper import records
from anygemm.gemm.backends.hopper.device import epilogues, expansion, ring, schedulers
from anygemm.gemm.backends.hopper.device.consumer import consume
from anygemm.gemm.backends.hopper.device.producer import produce
from anygemm.gemm.backends.hopper.records import DenseSchedule, Memory, Output, Side, Work
from anygemm.gemm.layout import DepthLayout, Layout
from anygemm.primitives import sm90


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
def hopper_grouped_gemm(
    left: Side,
    right: Side,
    output: gl.tuple,
    layout: Layout,
    work: Work,
    memory: Memory,
    EPILOGUE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    _run_roles(left, right, output, layout, work, memory, schedulers.GROUPED, getattr(epilogues, EPILOGUE), TILE)


@gluon.jit
def hopper_k_grouped_gemm(
    left: Side,
    right: Side,
    output: Output,
    layout: DepthLayout,
    work: Work,
    memory: Memory,
    EPILOGUE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    _run_roles(left, right, output, layout, work, memory, schedulers.K_GROUPED, getattr(epilogues, EPILOGUE), TILE)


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
    memory = ring.locate_memory(memory)
    warp = sm90.warp()
    if output.map is not None and warp == TILE.warps + 3:  # The spare loader.
        sm90.prefetch_tensor_map(output.map)
    if TILE.expanders > 0 and warp >= TILE.warps + records.LOADER_WARPS:
        expansion.expand(schedule, work, memory, warp - (TILE.warps + records.LOADER_WARPS), SCHEDULER, TILE)
    elif warp >= TILE.warps:
        produce(left, right, output, schedule, work, memory, warp - TILE.warps, SCHEDULER, TILE)
    else:
        consume(output, schedule, work, memory, warp, SCHEDULER, EPILOGUE, TILE)
