"""The entry point, and which warp takes which role."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.attention.backends.hopper import records
from anygemm.attention.backends.hopper.device import consumers, producer
from anygemm.attention.backends.hopper.records import ListArgs, Schedule
from anygemm.primitives import memory, ptx, sm90
from anygemm.runtime.kernels import Matrices


@gluon.jit
def hopper_attention(
    q: Matrices,
    q_tail: Matrices,
    first: ListArgs,
    second: ListArgs,
    schedule: Schedule,
    sinks: Matrices,
    out: gl.tensor,
    lse: gl.tensor,
    spoiled: gl.tensor,
    scale: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """`q_tail` has the columns from 512 on, `out` is [tokens, splits, heads, 512], and `scale` gives base 2."""
    smem, warp = memory.smem_base(), ptx.warp()
    if warp < records.STAGES:
        # Each producer thread arrives when its copies have landed, and each warp once for what it has stored.
        sm90.init_barrier(smem + records.KEYS_FULL + 8 * warp, 128 + 4)
        sm90.init_barrier(smem + records.KEYS_EMPTY + 8 * warp, 8)
    elif warp < records.STAGES + 8:
        sm90.init_barrier(smem + records.HANDOFF_FULL + 8 * (warp - records.STAGES), 1)  # And HANDOFF_EMPTY.
    elif warp == records.STAGES + 8:
        sm90.init_barrier(smem + records.QUERIES_EMPTY, 4)
    ptx.sync_block()
    sm90.wait_for_previous_grid()
    if spoiled is not None and SPEC.group == 1:
        schedule = Schedule(gl.where(gl.load(spoiled) != 0, schedule.tiles, 0), *schedule[1:])
    if warp < 4:
        sm90.set_registers(SPEC.registers[0], True)
        consumers.score_and_accumulate(schedule, sinks, out, lse, spoiled, scale, smem, warp, SPEC)
    elif warp < 8:
        sm90.set_registers(SPEC.registers[1], True)
        consumers.accumulate(schedule, out, spoiled, smem, warp - 4, SPEC)
    else:
        sm90.set_registers(SPEC.registers[2], False)
        producer.produce((q, q_tail), first, second, schedule, smem, warp - 8, SPEC)
