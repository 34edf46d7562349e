"""The loading warpgroup: one warp brings the operands by TMA, and one for each side copies its scales.

The warps with the least to do also gather the tokens, where those are scattered.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    MainloopArgs,
    OperandArgs,
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import boxes, depth_queue, expansion, gather, prefetches, ring, scale_copies
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.device.schedulers import take_tile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.primitives import sm90

ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)


@gluon.jit
def produce(
    left: OperandArgs,
    right: OperandArgs,
    output: gl.tuple,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    role: gl.tensor,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    if SPEC.grouping.k_layout is None and role == 0:
        if left.tensor_map is not None:
            sm90.prefetch_tensor_map(left.tensor_map)
        if left.tail_map is not None and left.tail_rows < left.box_rows:
            sm90.prefetch_tensor_map(left.tail_map)
        if right.tensor_map is not None:
            sm90.prefetch_tensor_map(right.tensor_map)
    if left.prefetch_data is not None and role == 3 and left.prefetch_stride != 0:
        prefetches.first_weights(
            left, SCHEDULER.locate(schedule, mainloop, smem, gl.to_tensor(0), SPEC), mainloop, SPEC
        )
    if right.prefetch_data is not None and role == 3 and right.prefetch_stride != 0:
        prefetches.first_weights(
            right, SCHEDULER.locate(schedule, mainloop, smem, gl.to_tensor(0), SPEC), mainloop, SPEC
        )
    sm90.sync_block()
    sm90.set_registers(SPEC.warps.registers.producer, False)
    if ring.is_clustered(mainloop):
        sm90.cluster_arrive()
    if mainloop.multicast > 1:
        sm90.cluster_wait()  # The other block's barriers exist before a multicast signals them.
    if role == 0:
        _load_operands(left, right, output, schedule, mainloop, smem, SCHEDULER, SPEC)
    else:
        if (role & 2) == 0:
            if SPEC.operands.weights.is_scaled:
                _load_scales(left, left, schedule, mainloop, smem, SCHEDULER, SPEC, True)
        elif (role & 1) == 0:
            if SPEC.warps.expanders > 0:
                expansion.load(right, schedule, mainloop, smem, SCHEDULER, SPEC)
            elif SPEC.operands.weights.is_scaled:
                _load_scales(
                    right, right if SPEC.tile.swap_ab else left, schedule, mainloop, smem, SCHEDULER, SPEC, False
                )
        elif SCHEDULER.run is not None:
            SCHEDULER.run(left, right, schedule, mainloop, smem, SPEC)
    if mainloop.split_k > 1:
        sm90.cluster_wait()


@gluon.jit
def _load_operands(
    left: OperandArgs,
    right: OperandArgs,
    output: gl.tuple,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    DEPTH: gl.constexpr = SPEC.mainloop.block_k
    stage, phase, turn, acquired = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0), gl.to_tensor(-1)
    sm90.wait_for_previous_grid()
    while SCHEDULER.has_tile(schedule, smem, turn):
        place = take_tile(schedule, mainloop, smem, turn, SCHEDULER, SPEC)
        gathered = gather.find_rows(left, place, 1, SPEC) if SPEC.warps.gathers_a else ()
        left_rows = left.box_rows
        if left.tail_map is not None:
            is_short = place.row_end - place.row < left.box_rows
            left_rows = gl.where(is_short, left.tail_rows, left_rows)
            maps = (
                gl.where(is_short, sm90.tensor_map_address(left.tail_map), boxes.locate_map(left)),
                boxes.locate_map(right),
            )
        elif SPEC.grouping.k_layout is None:
            maps = boxes.locate_map(left), boxes.locate_map(right)
        else:
            maps = depth_queue.locate_maps(mainloop, place.map_index)
            if place.map_index != acquired:
                sm90.acquire_tensor_map(maps[0])
                sm90.acquire_tensor_map(maps[1])
            acquired = place.map_index
        first_k, end_k = ring.k_range(mainloop, place, SPEC)
        prefetched = gl.to_tensor(0)
        for k in range(first_k, end_k, DEPTH):
            sm90.wait(ring.empty_barrier(smem, stage), phase)
            _load_stage(left, right, maps, left_rows, place, k, stage, mainloop, smem, SPEC)
            if output.accumulates is not None:
                prefetched = prefetches.addend(output, place, prefetched, end_k - first_k, end_k - k - DEPTH, SPEC)
            if SPEC.warps.gathers_a:
                gather.copy_rows(smem.operands + stage * SPEC.smem.operand_bytes, left, place, gathered, k, 1, SPEC)
                sm90.cp_async_arrive(ring.full_barrier(smem, stage), gl.to_tensor(True))
            stage, phase = sm90.advance(stage, phase, smem.stages)
        turn += 1
    if SPEC.warps.gathers_a:
        sm90.cp_async_wait_all()
    if mainloop.multicast > 1:  # Stay until the other block's last arrivals have reached our barriers.
        for _ in range(smem.stages):
            sm90.wait(ring.empty_barrier(smem, stage), phase)
            stage, phase = sm90.advance(stage, phase, smem.stages)


@gluon.jit
def _load_stage(
    left: OperandArgs,
    right: OperandArgs,
    maps: gl.tuple,
    left_rows: gl.tensor,
    place: WorkTile,
    k: gl.tensor,
    stage: gl.tensor,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SPEC: gl.constexpr,
) -> None:
    LEFT: gl.constexpr = SPEC.operands.a_mn_major
    RIGHT: gl.constexpr = SPEC.operands.b_mn_major
    LOADS_RIGHT: gl.constexpr = SPEC.warps.expanders == 0 and right.tensor_map is not None
    full = ring.full_barrier(smem, stage)
    left_tile = smem.operands + stage * SPEC.smem.operand_bytes
    right_tile = left_tile + SPEC.tile.block_m * ROW_BYTES
    halves = 2 if SPEC.grouping.gating is not None else mainloop.multicast
    right_rows = right.box_rows * halves if LOADS_RIGHT else 0
    if LOADS_RIGHT and SPEC.mainloop.expands_in_registers:
        live = gl.minimum(gl.maximum(place.column_end - place.column, 0), SPEC.tile.block_n)
        token_rows = (live + right.box_rows - 1) // right.box_rows * right.box_rows
        right_rows = SPEC.mainloop.b_tiles * token_rows
    if SPEC.warps.gathers_a:
        sm90.arrive_expect_tx(full, right_rows * ROW_BYTES)
    elif SPEC.grouping.is_grouped and not SPEC.tile.swap_ab:
        rows = (gl.maximum(place.row_end - place.row, 0) + left.box_rows - 1) & -left.box_rows
        sm90.arrive_expect_tx(full, (rows + right_rows) * ROW_BYTES)
        for row in range(0, rows, left.box_rows):
            boxes.load(left_tile + row * ROW_BYTES, left, maps[0], place, place.row + row, k, full, LEFT)
    else:
        sm90.arrive_expect_tx(full, (left_rows + right_rows) * ROW_BYTES)
        boxes.load(left_tile, left, maps[0], place, place.row, k // SPEC.mainloop.b_tiles, full, LEFT)
    if LOADS_RIGHT and SPEC.mainloop.expands_in_registers:
        for row in range(0, token_rows, right.box_rows):
            for part in gl.static_range(2):
                tile = right_tile + (part * SPEC.tile.block_n + row) * ROW_BYTES
                boxes.load(tile, right, maps[1], place, place.column + row, k + part * ROW_BYTES, full)
    elif LOADS_RIGHT:
        HALF_BYTES: gl.constexpr = SPEC.tile.block_n // 2 * ROW_BYTES
        apart = (
            SPEC.tile.block_n // 2 if SPEC.grouping.gating is None else place.column_end
        )  # From the gates to their ups.
        if place.multicast > 1:
            half = sm90.cluster_rank()
            row = place.column + half * apart
            boxes.load(right_tile + half * HALF_BYTES, right, maps[1], place, row, k, full, RIGHT, True)
        else:
            boxes.load(right_tile, right, maps[1], place, place.column, k, full, RIGHT)
            if SPEC.grouping.m_layout is not None and halves > 1:
                boxes.load(right_tile + HALF_BYTES, right, maps[1], place, place.column + apart, k, full, RIGHT)


@gluon.jit
def _load_scales(
    side: OperandArgs,
    tokens: OperandArgs,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
    LEFT: gl.constexpr,
) -> None:
    COUNT: gl.constexpr = SPEC.tile.block_m if LEFT else SPEC.smem.b_scales
    IS_FINE: gl.constexpr = LEFT and SPEC.mainloop.expands_in_registers
    OFFSET: gl.constexpr = (
        SPEC.mainloop.scale_blocks * SPEC.smem.scale_block_bytes if IS_FINE else 0 if LEFT else 4 * SPEC.smem.a_scales
    )
    SETS: gl.constexpr = SPEC.smem.packed.scale_words if IS_FINE else SPEC.mainloop.scale_blocks
    SET_BYTES: gl.constexpr = 4 * COUNT if IS_FINE else SPEC.smem.scale_block_bytes
    GATHERS: gl.constexpr = SPEC.grouping.gathers and (SPEC.warps.expanders > 0 or not LEFT)
    LANES: gl.constexpr = 32 if GATHERS else min(COUNT, 32)
    DEPTH: gl.constexpr = SPEC.mainloop.block_k
    stage, phase, turn = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    sm90.wait_for_previous_grid()
    while SCHEDULER.has_tile(schedule, smem, turn):
        place = take_tile(schedule, mainloop, smem, turn, SCHEDULER, SPEC)
        gathered = gather.find_rows(tokens, place, 0, SPEC) if GATHERS else ()
        sources = scale_copies.locate(side, place, COUNT, SPEC.operands.scale_n, SPEC, LEFT)
        first_k, end_k = ring.k_range(mainloop, place, SPEC)
        for k in range(first_k, end_k, DEPTH):
            sm90.wait(ring.empty_barrier(smem, stage), phase)
            if GATHERS:
                gather.copy_rows(smem.operands + stage * SPEC.smem.operand_bytes, tokens, place, gathered, k, 0, SPEC)
            slot, full = ring.scales(smem, stage, 0, SPEC) + OFFSET, ring.full_barrier(smem, stage)
            scale_copies.start(slot, *sources, side, place, k, full, COUNT, SETS, SET_BYTES, LANES, SPEC)
            stage, phase = sm90.advance(stage, phase, smem.stages)
        turn += 1
    sm90.cp_async_wait_all()
