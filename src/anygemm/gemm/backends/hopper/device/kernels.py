"""The Hopper GEMM kernels: each gives the one main loop a scheduler and an epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    DenseScheduleArgs,
    MainloopArgs,
    OperandArgs,
    OutputArgs,
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import epilogues, expansion, ring, schedulers
from anygemm.gemm.backends.hopper.device.consumer import consume
from anygemm.gemm.backends.hopper.device.producer import produce
from anygemm.gemm.backends.hopper.spec import warps as warps_spec
from anygemm.gemm.layout import DepthLayout, Layout
from anygemm.primitives import sm90


@gluon.jit
def hopper_dense_gemm(
    a: OperandArgs,
    b: OperandArgs,
    output: OutputArgs,
    schedule: DenseScheduleArgs,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    EPILOGUE: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    _run_roles(a, b, output, schedule, mainloop, smem, schedulers.DENSE, getattr(epilogues, EPILOGUE), SPEC)


@gluon.jit
def hopper_grouped_gemm(
    a: OperandArgs,
    b: OperandArgs,
    output: gl.tuple,
    layout: Layout,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    EPILOGUE: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    _run_roles(a, b, output, layout, mainloop, smem, schedulers.GROUPED, getattr(epilogues, EPILOGUE), SPEC)


@gluon.jit
def hopper_k_grouped_gemm(
    a: OperandArgs,
    b: OperandArgs,
    output: OutputArgs,
    layout: DepthLayout,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    EPILOGUE: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    _run_roles(a, b, output, layout, mainloop, smem, schedulers.K_GROUPED, getattr(epilogues, EPILOGUE), SPEC)


@gluon.jit
def _run_roles(
    a: OperandArgs,
    b: OperandArgs,
    output: gl.tuple,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SCHEDULER: gl.constexpr,
    EPILOGUE: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    smem = ring.locate_memory(smem)
    warp = sm90.warp()
    if output.tensor_map is not None and warp == SPEC.warps.consumers + 3:  # The spare loader.
        sm90.prefetch_tensor_map(output.tensor_map)
    if SPEC.warps.expanders > 0 and warp >= SPEC.warps.consumers + warps_spec.PRODUCER_WARPS:
        expansion.expand(
            schedule, mainloop, smem, warp - (SPEC.warps.consumers + warps_spec.PRODUCER_WARPS), SCHEDULER, SPEC
        )
    elif warp >= SPEC.warps.consumers:
        produce(a, b, output, schedule, mainloop, smem, warp - SPEC.warps.consumers, SCHEDULER, SPEC)
    else:
        consume(output, schedule, mainloop, smem, warp, SCHEDULER, EPILOGUE, SPEC)
