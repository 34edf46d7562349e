"""The entry points. Each passes a tile scheduler and an epilogue to the same warp-specialised kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import DenseScheduleArgs, MainloopArgs, OperandArgs, OutputArgs, SmemArgs
from anygemm.gemm.backends.hopper.device import consumer, epilogues, pipeline, producer, schedulers
from anygemm.gemm.backends.hopper.device.fp4 import in_smem
from anygemm.gemm.backends.hopper.spec import warps
from anygemm.gemm.layout import KGroupLayout, Layout
from anygemm.primitives import ptx, sm90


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
    layout: KGroupLayout,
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
    """The consumers are the first warps, then comes the producer warpgroup, and then any expanding warps."""
    FIRST_PRODUCER: gl.constexpr = SPEC.warps.consumers
    FIRST_EXPANDER: gl.constexpr = FIRST_PRODUCER + warps.PRODUCER_WARPS
    smem = pipeline.with_addresses(smem)
    warp = ptx.warp()
    if output.tensor_map is not None and warp == FIRST_PRODUCER + producer.SCHEDULER_WARP:
        sm90.prefetch_tensor_map(output.tensor_map)
    if SPEC.mainloop.expands_in_smem and warp >= FIRST_EXPANDER:
        in_smem.expand(schedule, mainloop, smem, warp - FIRST_EXPANDER, SCHEDULER, SPEC)
    elif warp >= FIRST_PRODUCER:
        producer.produce(a, b, output, schedule, mainloop, smem, warp - FIRST_PRODUCER, SCHEDULER, SPEC)
    else:
        consumer.consume(output, schedule, mainloop, smem, warp, SCHEDULER, EPILOGUE, SPEC)
