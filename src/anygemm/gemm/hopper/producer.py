"""The loading warpgroup: one warp brings the operands by TMA, and one for each side copies its scales.

Scales travel word by word, so they may have any strides and block size and are never laid out anew.
The two warps with the least to do also gather the left operand, where its rows are scattered.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.hopper import depth_queue, gather, records, ring
from anygemm.gemm.hopper.records import Memory, Place, Side, Work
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
    sm90.set_registers(records.LOADER_REGISTERS, False)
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
            if TILE.is_scaled:
                _load_scales(right, left, schedule, work, memory, SCHEDULER, TILE, False)
        elif SCHEDULER.run is not None:
            SCHEDULER.run(left, right, schedule, work, memory, TILE)
    if work.splits > 1:
        sm90.cluster_wait()


@gluon.jit
def _take_tile(
    schedule: gl.tuple, work: Work, memory: Memory, turn: gl.tensor, SCHEDULER: gl.constexpr, TILE: gl.constexpr
) -> Place:
    place = SCHEDULER.locate(schedule, work, memory, turn, TILE)
    if SCHEDULER.release is not None:
        SCHEDULER.release(memory, turn)
    return place


@gluon.jit
def _k_range(work: Work, place: Place, TILE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    first, end = ring.k_run(work)
    return first * TILE.depth, end * TILE.depth if TILE.depths is None else place.k


@gluon.jit
def _load_operands(
    left: Side, right: Side, schedule: gl.tuple, work: Work, memory: Memory, SCHEDULER: gl.constexpr, TILE: gl.constexpr
) -> None:
    DEPTH: gl.constexpr = TILE.depth
    stage, phase, turn, acquired = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0), gl.to_tensor(-1)
    sm90.follow_previous_kernel()
    while SCHEDULER.has_tile(schedule, memory, turn):
        place = _take_tile(schedule, work, memory, turn, SCHEDULER, TILE)
        gathered = gather.find_rows(left, place, 1, TILE)
        if TILE.depths is None:
            maps = sm90.map_address(right.map if TILE.gathers else left.map), sm90.map_address(right.map)
        else:
            maps = depth_queue.locate_maps(work, place.maps)
            if place.maps != acquired:
                sm90.acquire_map(maps[0])
                sm90.acquire_map(maps[1])
            acquired = place.maps
        first_k, end_k = _k_range(work, place, TILE)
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
    right_rows = right.box_rows * work.sharers * (TILE.columns // TILE.result_columns)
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
    if work.sharers > 1:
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
    """Rows and depths past the end take the last scale: their data is zero, or their result is never stored."""
    COUNT: gl.constexpr = TILE.rows if LEFT else TILE.column_scales
    OFFSET: gl.constexpr = 0 if LEFT else 4 * TILE.rows
    GROUPS: gl.constexpr = TILE.groups
    GATHERS: gl.constexpr = TILE.gathers and not LEFT
    DEPTH: gl.constexpr = TILE.depth
    lane = sm90.lane()
    stage, phase, turn = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    sm90.follow_previous_kernel()
    while SCHEDULER.has_tile(schedule, memory, turn):
        place = _take_tile(schedule, work, memory, turn, SCHEDULER, TILE)
        scales = side.scales
        if side.expert_stride is not None:
            scales += (place.expert >> side.expert_shift).to(gl.int64) * side.expert_stride
        gathered = gather.find_rows(left, place, 0, TILE) if GATHERS else ()
        sources = ()
        for word in gl.static_range(0, COUNT, 32):
            row = _row_of_scale(side, place, word + lane, TILE, LEFT)
            sources += (scales + (row >> side.row_shift).to(gl.int64) * side.row_stride,)
        first_k, end_k = _k_range(work, place, TILE)
        for k in range(first_k, end_k, DEPTH):
            sm90.wait(ring.empty_barrier(memory, stage), phase)
            if GATHERS:
                gather.copy_rows(memory.operands + stage * TILE.operand_bytes, left, place, gathered, k, work.k, 0)
            for group in gl.static_range(GROUPS):
                along = place.scale_start + gl.minimum(k + group * TILE.scale_depth, place.k - 1)
                along = (along >> side.k_shift).to(gl.int64)
                slot = ring.scales(memory, stage, group, TILE) + OFFSET + 4 * lane
                for word in gl.static_range(0, COUNT, 32):
                    enabled = gl.to_tensor(True) if word + 32 <= COUNT else lane < COUNT - word
                    sm90.copy_word(slot + 4 * word, sources[word // 32] + along * side.k_stride, enabled)
            sm90.arrive_after_copies(ring.full_barrier(memory, stage), lane < (32 if GATHERS else COUNT))
            stage, phase = sm90.advance(stage, phase, memory.stages)
        turn += 1
    sm90.wait_for_copies()


@gluon.jit
def _row_of_scale(side: Side, place: Place, index: gl.tensor, TILE: gl.constexpr, LEFT: gl.constexpr) -> gl.tensor:
    """The operand's row whose scale is the stage's `index`-th."""
    if LEFT:
        row = gl.minimum(place.row + index, (place.row_end if TILE.depths is None else place.reach) - 1)
        if TILE.gathers:
            row = gl.load(side.sources + row)
    elif TILE.gating is not None:
        column = index * TILE.scale_span
        row = place.column + column % TILE.width + gl.where(column < TILE.width, 0, place.column_end)
    else:
        row = gl.minimum(place.column + index * TILE.scale_span, place.column_end - 1)
    return row
