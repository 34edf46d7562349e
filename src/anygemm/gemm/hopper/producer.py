"""The loading warpgroup: one warp brings the operands by TMA, and one for each side copies its scales.

Scales travel word by word, so they may have any strides and block size and are never laid out anew.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm import problem
from anygemm.gemm.hopper import records, ring
from anygemm.gemm.hopper.records import Memory, Side, Work
from anygemm.primitives import sm90

K_BLOCK = gl.constexpr(problem.K_BLOCK)


@gluon.jit
def produce(
    left: Side, right: Side, schedule: gl.tuple, work: Work, memory: Memory, role: gl.tensor, SCHEDULER: gl.constexpr, TILE: gl.constexpr
) -> None:
    if role == 0:
        sm90.prefetch_map(left.map)
        sm90.prefetch_map(right.map)
    sm90.sync_block()
    sm90.set_registers(records.LOADER_REGISTERS, False)
    if ring.is_clustered(work):
        sm90.cluster_arrive()
    if work.sharers > 1:
        sm90.cluster_wait()  # The other block's barriers exist before a multicast signals them.
    if role == 0:
        _load_operands(left, right, schedule, work, memory, SCHEDULER, TILE)
    else:
        if (role & 2) == 0:
            _load_scales(left, schedule, work, memory, SCHEDULER, TILE, True)
        elif (role & 1) == 0:
            _load_scales(right, schedule, work, memory, SCHEDULER, TILE, False)
    if work.splits > 1:
        sm90.cluster_wait()


@gluon.jit
def _load_operands(
    left: Side, right: Side, schedule: gl.tuple, work: Work, memory: Memory, SCHEDULER: gl.constexpr, TILE: gl.constexpr
) -> None:
    half = sm90.cluster_rank() * (TILE.columns // 2)
    first_tile, step = ring.tile_run()
    first_k, end_k = ring.k_run(work)
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    sm90.follow_previous_kernel()
    for index in range(first_tile, SCHEDULER.count(schedule), step):
        place = SCHEDULER.locate(schedule, work, index, TILE)
        for k in range(first_k * K_BLOCK, end_k * K_BLOCK, K_BLOCK):
            full = ring.full_barrier(memory, stage)
            left_tile = memory.operands + stage * TILE.operand_bytes
            right_tile = left_tile + TILE.rows * K_BLOCK
            sm90.wait(ring.empty_barrier(memory, stage), phase)
            sm90.arrive_expecting(full, work.stage_bytes)
            sm90.load_box(left_tile, left.map, place.row, k, full, left.policy)
            if work.sharers > 1:
                sm90.load_box(right_tile + half * K_BLOCK, right.map, place.column + half, k, full, right.policy, True)
            else:
                sm90.load_box(right_tile, right.map, place.column, k, full, right.policy)
            stage, phase = ring.advance(stage, phase, memory)
    if work.sharers > 1:  # Stay until the other block's last arrivals have reached our barriers.
        for _ in range(memory.stages):
            sm90.wait(ring.empty_barrier(memory, stage), phase)
            stage, phase = ring.advance(stage, phase, memory)


@gluon.jit
def _load_scales(
    side: Side,
    schedule: gl.tuple,
    work: Work,
    memory: Memory,
    SCHEDULER: gl.constexpr,
    TILE: gl.constexpr,
    LEFT: gl.constexpr,
) -> None:
    """Rows and depths past the end take the last scale: their data is zero, or their result is never stored."""
    COUNT: gl.constexpr = TILE.rows if LEFT else TILE.column_scales
    SPAN: gl.constexpr = 1 if LEFT else TILE.scale_span
    OFFSET: gl.constexpr = 0 if LEFT else 4 * TILE.rows
    GROUPS: gl.constexpr = TILE.groups
    lane = sm90.lane()
    first_tile, step = ring.tile_run()
    first_k, end_k = ring.k_run(work)
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    sm90.follow_previous_kernel()
    for index in range(first_tile, SCHEDULER.count(schedule), step):
        place = SCHEDULER.locate(schedule, work, index, TILE)
        first, end = (place.row, place.row_end) if LEFT else (place.column, place.column_end)
        sources = ()
        for word in gl.static_range(0, COUNT, 32):
            row = gl.minimum(first + (word + lane) * SPAN, end - 1)
            sources += (side.scales + (row >> side.row_shift).to(gl.int64) * side.row_stride,)
        for k in range(first_k * K_BLOCK, end_k * K_BLOCK, K_BLOCK):
            sm90.wait(ring.empty_barrier(memory, stage), phase)
            for group in gl.static_range(GROUPS):
                along = (gl.minimum(k + group * TILE.scale_depth, work.k - 1) >> side.k_shift).to(gl.int64)
                slot = ring.scales(memory, stage, group, TILE) + OFFSET + 4 * lane
                for word in gl.static_range(0, COUNT, 32):
                    enabled = gl.to_tensor(True) if word + 32 <= COUNT else lane < COUNT - word
                    sm90.copy_word(slot + 4 * word, sources[word // 32] + along * side.k_stride, enabled)
            sm90.arrive_after_words(ring.full_barrier(memory, stage), lane < COUNT)
            stage, phase = ring.advance(stage, phase, memory)
    sm90.wait_for_words()
