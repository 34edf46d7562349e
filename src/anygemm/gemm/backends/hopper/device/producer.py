"""The loading warpgroup: one warp brings the operands by TMA, and one for each side copies its scales.

The warps with the least to do also gather the tokens, where those are scattered.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper import records
from anygemm.gemm.backends.hopper.device import boxes, depth_queue, expansion, gather, prefetches, ring, scale_copies
from anygemm.gemm.backends.hopper.device.schedulers import take_tile
from anygemm.gemm.backends.hopper.records import Memory, Place, Side, Work
from anygemm.primitives import sm90

ROW_BYTES = gl.constexpr(records.ROW_BYTES)


@gluon.jit
def produce(
    left: Side,
    right: Side,
    output: gl.tuple,
    schedule: gl.tuple,
    work: Work,
    memory: Memory,
    role: gl.tensor,
    SCHEDULER: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    if TILE.depths is None and role == 0:
        if left.map is not None:
            sm90.prefetch_tensor_map(left.map)
        if left.last_map is not None and left.last_rows < left.box_rows:
            sm90.prefetch_tensor_map(left.last_map)
        if right.map is not None:
            sm90.prefetch_tensor_map(right.map)
    if left.early_data is not None and role == 3 and left.early_stride != 0:
        prefetches.first_weights(left, SCHEDULER.locate(schedule, work, memory, gl.to_tensor(0), TILE), work, TILE)
    if right.early_data is not None and role == 3 and right.early_stride != 0:
        prefetches.first_weights(right, SCHEDULER.locate(schedule, work, memory, gl.to_tensor(0), TILE), work, TILE)
    sm90.sync_block()
    sm90.set_registers(TILE.registers.loader, False)
    if ring.is_clustered(work):
        sm90.cluster_arrive()
    if work.sharers > 1:
        sm90.cluster_wait()  # The other block's barriers exist before a multicast signals them.
    if role == 0:
        _load_operands(left, right, output, schedule, work, memory, SCHEDULER, TILE)
    else:
        if (role & 2) == 0:
            if TILE.is_scaled:
                _load_scales(left, left, schedule, work, memory, SCHEDULER, TILE, True)
        elif (role & 1) == 0:
            if TILE.expanders > 0:
                expansion.load(right, schedule, work, memory, SCHEDULER, TILE)
            elif TILE.is_scaled:
                _load_scales(right, right if TILE.swapped else left, schedule, work, memory, SCHEDULER, TILE, False)
        elif SCHEDULER.run is not None:
            SCHEDULER.run(left, right, schedule, work, memory, TILE)
    if work.splits > 1:
        sm90.cluster_wait()


@gluon.jit
def _load_operands(
    left: Side,
    right: Side,
    output: gl.tuple,
    schedule: gl.tuple,
    work: Work,
    memory: Memory,
    SCHEDULER: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    DEPTH: gl.constexpr = TILE.depth
    stage, phase, turn, acquired = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0), gl.to_tensor(-1)
    sm90.wait_for_previous_grid()
    while SCHEDULER.has_tile(schedule, memory, turn):
        place = take_tile(schedule, work, memory, turn, SCHEDULER, TILE)
        gathered = gather.find_rows(left, place, 1, TILE) if TILE.gathers_left else ()
        left_rows = left.box_rows
        if left.last_map is not None:
            is_short = place.row_end - place.row < left.box_rows
            left_rows = gl.where(is_short, left.last_rows, left_rows)
            maps = (
                gl.where(is_short, sm90.tensor_map_address(left.last_map), boxes.locate_map(left)),
                boxes.locate_map(right),
            )
        elif TILE.depths is None:
            maps = boxes.locate_map(left), boxes.locate_map(right)
        else:
            maps = depth_queue.locate_maps(work, place.maps)
            if place.maps != acquired:
                sm90.acquire_tensor_map(maps[0])
                sm90.acquire_tensor_map(maps[1])
            acquired = place.maps
        first_k, end_k = ring.k_range(work, place, TILE)
        prefetched = gl.to_tensor(0)
        for k in range(first_k, end_k, DEPTH):
            sm90.wait(ring.empty_barrier(memory, stage), phase)
            _load_stage(left, right, maps, left_rows, place, k, stage, work, memory, TILE)
            if output.is_addend is not None:
                prefetched = prefetches.addend(output, place, prefetched, end_k - first_k, end_k - k - DEPTH, TILE)
            if TILE.gathers_left:
                gather.copy_rows(memory.operands + stage * TILE.operand_bytes, left, place, gathered, k, 1, TILE)
                sm90.cp_async_arrive(ring.full_barrier(memory, stage), gl.to_tensor(True))
            stage, phase = sm90.advance(stage, phase, memory.stages)
        turn += 1
    if TILE.gathers_left:
        sm90.cp_async_wait_all()
    if work.sharers > 1:  # Stay until the other block's last arrivals have reached our barriers.
        for _ in range(memory.stages):
            sm90.wait(ring.empty_barrier(memory, stage), phase)
            stage, phase = sm90.advance(stage, phase, memory.stages)


@gluon.jit
def _load_stage(
    left: Side,
    right: Side,
    maps: gl.tuple,
    left_rows: gl.tensor,
    place: Place,
    k: gl.tensor,
    stage: gl.tensor,
    work: Work,
    memory: Memory,
    TILE: gl.constexpr,
) -> None:
    LEFT: gl.constexpr = TILE.left_transposed
    RIGHT: gl.constexpr = TILE.right_transposed
    LOADS_RIGHT: gl.constexpr = TILE.expanders == 0 and right.map is not None
    full = ring.full_barrier(memory, stage)
    left_tile = memory.operands + stage * TILE.operand_bytes
    right_tile = left_tile + TILE.height * ROW_BYTES
    halves = 2 if TILE.gating is not None else work.sharers
    right_rows = right.box_rows * halves if LOADS_RIGHT else 0
    if LOADS_RIGHT and TILE.has_fp4_left:
        live = gl.minimum(gl.maximum(place.column_end - place.column, 0), TILE.columns)
        token_rows = (live + right.box_rows - 1) // right.box_rows * right.box_rows
        right_rows = TILE.right_tiles * token_rows
    if TILE.gathers_left:
        sm90.arrive_expect_tx(full, right_rows * ROW_BYTES)
    elif TILE.is_grouped and not TILE.swapped:
        rows = (gl.maximum(place.row_end - place.row, 0) + left.box_rows - 1) & -left.box_rows
        sm90.arrive_expect_tx(full, (rows + right_rows) * ROW_BYTES)
        for row in range(0, rows, left.box_rows):
            boxes.load(left_tile + row * ROW_BYTES, left, maps[0], place, place.row + row, k, full, LEFT)
    else:
        sm90.arrive_expect_tx(full, (left_rows + right_rows) * ROW_BYTES)
        boxes.load(left_tile, left, maps[0], place, place.row, k // TILE.right_tiles, full, LEFT)
    if LOADS_RIGHT and TILE.has_fp4_left:
        for row in range(0, token_rows, right.box_rows):
            for part in gl.static_range(2):
                tile = right_tile + (part * TILE.columns + row) * ROW_BYTES
                boxes.load(tile, right, maps[1], place, place.column + row, k + part * ROW_BYTES, full)
    elif LOADS_RIGHT:
        HALF_BYTES: gl.constexpr = TILE.columns // 2 * ROW_BYTES
        apart = TILE.columns // 2 if TILE.gating is None else place.column_end  # From the gates to their ups.
        if place.sharers > 1:
            half = sm90.cluster_rank()
            row = place.column + half * apart
            boxes.load(right_tile + half * HALF_BYTES, right, maps[1], place, row, k, full, RIGHT, True)
        else:
            boxes.load(right_tile, right, maps[1], place, place.column, k, full, RIGHT)
            if TILE.layout is not None and halves > 1:
                boxes.load(right_tile + HALF_BYTES, right, maps[1], place, place.column + apart, k, full, RIGHT)


@gluon.jit
def _load_scales(
    side: Side,
    tokens: Side,
    schedule: gl.tuple,
    work: Work,
    memory: Memory,
    SCHEDULER: gl.constexpr,
    TILE: gl.constexpr,
    LEFT: gl.constexpr,
) -> None:
    COUNT: gl.constexpr = TILE.height if LEFT else TILE.column_scales
    IS_FINE: gl.constexpr = LEFT and TILE.has_fp4_left
    OFFSET: gl.constexpr = TILE.groups * TILE.group_scale_bytes if IS_FINE else 0 if LEFT else 4 * TILE.row_scales
    SETS: gl.constexpr = TILE.fp4_scale_words if IS_FINE else TILE.groups
    SET_BYTES: gl.constexpr = 4 * COUNT if IS_FINE else TILE.group_scale_bytes
    GATHERS: gl.constexpr = TILE.gathers and (TILE.expanders > 0 or not LEFT)
    LANES: gl.constexpr = 32 if GATHERS else min(COUNT, 32)
    DEPTH: gl.constexpr = TILE.depth
    stage, phase, turn = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    sm90.wait_for_previous_grid()
    while SCHEDULER.has_tile(schedule, memory, turn):
        place = take_tile(schedule, work, memory, turn, SCHEDULER, TILE)
        gathered = gather.find_rows(tokens, place, 0, TILE) if GATHERS else ()
        sources = scale_copies.locate(side, place, COUNT, TILE.scale_span, TILE, LEFT)
        first_k, end_k = ring.k_range(work, place, TILE)
        for k in range(first_k, end_k, DEPTH):
            sm90.wait(ring.empty_barrier(memory, stage), phase)
            if GATHERS:
                gather.copy_rows(memory.operands + stage * TILE.operand_bytes, tokens, place, gathered, k, 0, TILE)
            slot, full = ring.scales(memory, stage, 0, TILE) + OFFSET, ring.full_barrier(memory, stage)
            scale_copies.start(slot, *sources, side, place, k, full, COUNT, SETS, SET_BYTES, LANES, TILE)
            stage, phase = sm90.advance(stage, phase, memory.stages)
        turn += 1
    sm90.cp_async_wait_all()
