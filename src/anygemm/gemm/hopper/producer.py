"""The loading warpgroup: one warp brings the operands by TMA, and one for each side copies its scales.

The two warps with the least to do also gather the left operand, where its rows are scattered.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.hopper import depth_queue, expansion, gather, records, ring, scale_copies
from anygemm.gemm.hopper.records import Memory, Place, Side, Work
from anygemm.gemm.hopper.schedulers import take_tile
from anygemm.primitives import sm90

ROW_BYTES = gl.constexpr(records.ROW_BYTES)
SQUARE = gl.constexpr(records.SQUARE)


@gluon.jit
def produce(
    left: Side,
    right: Side,
    schedule: gl.tuple,
    work: Work,
    memory: Memory,
    role: gl.tensor,
    SCHEDULER: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    if TILE.depths is None and role == 0:
        if not TILE.gathers:
            sm90.prefetch_map(left.map)
        sm90.prefetch_map(right.map)
    sm90.sync_block()
    sm90.set_registers(TILE.registers.loader, False)
    if ring.is_clustered(work):
        sm90.cluster_arrive()
    if work.sharers > 1:
        sm90.cluster_wait()  # The other block's barriers exist before a multicast signals them.
    if role == 0:
        _load_operands(left, right, schedule, work, memory, SCHEDULER, TILE)
    else:
        if (role & 2) == 0:
            if TILE.is_scaled:
                _load_scales(left, left, schedule, work, memory, SCHEDULER, TILE, True)
        elif (role & 1) == 0:
            if TILE.fp4 is not None:
                expansion.load(right, schedule, work, memory, SCHEDULER, TILE)
            elif TILE.is_scaled:
                _load_scales(right, left, schedule, work, memory, SCHEDULER, TILE, False)
        elif SCHEDULER.run is not None:
            SCHEDULER.run(left, right, schedule, work, memory, TILE)
    if work.splits > 1:
        sm90.cluster_wait()


@gluon.jit
def _load_operands(
    left: Side, right: Side, schedule: gl.tuple, work: Work, memory: Memory, SCHEDULER: gl.constexpr, TILE: gl.constexpr
) -> None:
    DEPTH: gl.constexpr = TILE.depth
    stage, phase, turn, acquired = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0), gl.to_tensor(-1)
    sm90.follow_previous_kernel()
    while SCHEDULER.has_tile(schedule, memory, turn):
        place = take_tile(schedule, work, memory, turn, SCHEDULER, TILE)
        gathered = gather.find_rows(left, place, 1, TILE)
        if TILE.depths is None:
            maps = sm90.map_address(right.map if TILE.gathers else left.map), sm90.map_address(right.map)
        else:
            maps = depth_queue.locate_maps(work, place.maps)
            if place.maps != acquired:
                sm90.acquire_map(maps[0])
                sm90.acquire_map(maps[1])
            acquired = place.maps
        first_k, end_k = ring.k_range(work, place, TILE)
        for k in range(first_k, end_k, DEPTH):
            sm90.wait(ring.empty_barrier(memory, stage), phase)
            _load_stage(left, right, maps, place, k, stage, work, memory, TILE)
            if TILE.gathers:
                gather.copy_rows(memory.operands + stage * TILE.operand_bytes, left, place, gathered, k, work.k, 1)
                sm90.arrive_after_copies(ring.full_barrier(memory, stage), gl.to_tensor(True))
            stage, phase = sm90.advance(stage, phase, memory.stages)
        turn += 1
    if TILE.gathers:
        sm90.wait_for_copies()
    if work.sharers > 1:  # Stay until the other block's last arrivals have reached our barriers.
        for _ in range(memory.stages):
            sm90.wait(ring.empty_barrier(memory, stage), phase)
            stage, phase = sm90.advance(stage, phase, memory.stages)


@gluon.jit
def _load_stage(
    left: Side,
    right: Side,
    maps: gl.tuple,
    place: Place,
    k: gl.tensor,
    stage: gl.tensor,
    work: Work,
    memory: Memory,
    TILE: gl.constexpr,
) -> None:
    LEFT: gl.constexpr = TILE.left_transposed
    RIGHT: gl.constexpr = TILE.right_transposed
    full = ring.full_barrier(memory, stage)
    left_tile = memory.operands + stage * TILE.operand_bytes
    right_tile = left_tile + TILE.rows * ROW_BYTES
    right_rows = 0 if TILE.fp4 is not None else right.box_rows * work.sharers * (TILE.columns // TILE.result_columns)
    if TILE.gathers:
        sm90.arrive_expecting(full, right_rows * ROW_BYTES)
    elif TILE.is_grouped:
        rows = (gl.maximum(place.row_end - place.row, 0) + left.box_rows - 1) & -left.box_rows
        sm90.arrive_expecting(full, (rows + right_rows) * ROW_BYTES)
        for row in range(0, rows, left.box_rows):
            _load_box(left_tile + row * ROW_BYTES, left, maps[0], place, place.row + row, k, full, LEFT, False)
    else:
        sm90.arrive_expecting(full, (left.box_rows + right_rows) * ROW_BYTES)
        _load_box(left_tile, left, maps[0], place, place.row, k, full, LEFT, False)
    if TILE.fp4 is not None:
        pass
    elif work.sharers > 1:
        half = sm90.cluster_rank() * (TILE.columns // 2)
        _load_box(right_tile + half * ROW_BYTES, right, maps[1], place, place.column + half, k, full, RIGHT, True)
    else:
        _load_box(right_tile, right, maps[1], place, place.column, k, full, RIGHT, False)
    if TILE.gating is not None:
        ups = place.column + place.column_end
        _load_box(right_tile + TILE.width * ROW_BYTES, right, maps[1], place, ups, k, full, RIGHT, False)


@gluon.jit
def _load_box(
    tile: gl.tensor,
    side: Side,
    tensor_map: gl.tensor,
    place: Place,
    row: gl.tensor,
    k: gl.tensor,
    full: gl.tensor,
    TRANSPOSED: gl.constexpr,
    TO_PAIR: gl.constexpr,
) -> None:
    matrix = () if side.by_expert is None else (place.expert,)
    if TRANSPOSED:
        for first in range(0, side.box_rows, SQUARE):
            sm90.load_box(tile + first * ROW_BYTES, tensor_map, (row + first, k) + matrix, full, side.policy, TO_PAIR)
    else:
        sm90.load_box(tile, tensor_map, (k, row) + matrix, full, side.policy, TO_PAIR)


@gluon.jit
def _load_scales(
    side: Side,
    left: Side,
    schedule: gl.tuple,
    work: Work,
    memory: Memory,
    SCHEDULER: gl.constexpr,
    TILE: gl.constexpr,
    LEFT: gl.constexpr,
) -> None:
    COUNT: gl.constexpr = TILE.rows if LEFT else TILE.column_scales
    OFFSET: gl.constexpr = 0 if LEFT else 4 * TILE.rows
    GATHERS: gl.constexpr = TILE.gathers and (TILE.fp4 is not None or not LEFT)
    LANES: gl.constexpr = 32 if GATHERS else min(COUNT, 32)
    DEPTH: gl.constexpr = TILE.depth
    stage, phase, turn = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    sm90.follow_previous_kernel()
    while SCHEDULER.has_tile(schedule, memory, turn):
        place = take_tile(schedule, work, memory, turn, SCHEDULER, TILE)
        gathered = gather.find_rows(left, place, 0, TILE) if GATHERS else ()
        sources = scale_copies.locate(side, place, COUNT, TILE.scale_span, TILE, LEFT)
        first_k, end_k = ring.k_range(work, place, TILE)
        for k in range(first_k, end_k, DEPTH):
            sm90.wait(ring.empty_barrier(memory, stage), phase)
            if GATHERS:
                gather.copy_rows(memory.operands + stage * TILE.operand_bytes, left, place, gathered, k, work.k, 0)
            slot, full = ring.scales(memory, stage, 0, TILE) + OFFSET, ring.full_barrier(memory, stage)
            scale_copies.start(slot, *sources, side, place, k, full, COUNT, TILE.groups, TILE.group_scale_bytes, LANES)
            stage, phase = sm90.advance(stage, phase, memory.stages)
        turn += 1
    sm90.wait_for_copies()
