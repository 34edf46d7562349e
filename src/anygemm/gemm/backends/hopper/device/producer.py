"""The producer warpgroup: one warp loads A and B by TMA, two copy their scales, and one runs the tile scheduler.

Loading further ahead than the pipeline's stages, by prefetching to L2, loses: those requests take TMA's time too.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import MainloopArgs, OperandArgs, SmemArgs
from anygemm.gemm.backends.hopper.device import pipeline, schedulers
from anygemm.gemm.backends.hopper.device.fp4 import in_registers, in_smem
from anygemm.gemm.backends.hopper.device.loads import early, gather, group_maps, prefetch, scales, tma, token_words
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.primitives import memory, ptx, sm90

ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)
TMA_WARP = gl.constexpr(0)
SCHEDULER_WARP = gl.constexpr(3)


@gluon.jit
def produce(
    a: OperandArgs,
    b: OperandArgs,
    output: gl.tuple,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    warp: gl.tensor,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """`warp` counts from the first of the warpgroup."""
    # Prefetch while the consumers initialise the barriers.
    if SPEC.grouping.k_layout is None and warp == TMA_WARP:
        prefetch.tensor_maps(a, b)
    if a.prefetch_data is not None and warp == SCHEDULER_WARP and a.prefetch_stride != 0:
        prefetch.first_weights(a, SCHEDULER.get_tile(schedule, mainloop, smem, gl.to_tensor(0), SPEC), mainloop, SPEC)
    if b.prefetch_data is not None and warp == SCHEDULER_WARP and b.prefetch_stride != 0:
        prefetch.first_weights(b, SCHEDULER.get_tile(schedule, mainloop, smem, gl.to_tensor(0), SPEC), mainloop, SPEC)
    ptx.sync_block()
    sm90.set_registers(SPEC.warps.registers.producer, False)
    if pipeline.is_clustered(mainloop):
        sm90.cluster_arrive()
    if mainloop.multicast > 1:
        sm90.cluster_wait()  # The other CTA's barriers must exist before a multicast signals them.

    if warp == TMA_WARP:
        _load_operands(a, b, output, schedule, mainloop, smem, SCHEDULER, SPEC)
    else:
        if (warp & 2) == 0:  # Warp 1.
            if SPEC.operands.weights.is_scaled:
                _load_scales(a, a, schedule, mainloop, smem, SCHEDULER, SPEC, True)
        elif (warp & 1) == 0:  # Warp 2.
            if SPEC.mainloop.expands_in_smem:
                in_smem.load_packed(b, schedule, mainloop, smem, SCHEDULER, SPEC)
            elif SPEC.operands.weights.is_weight_only:
                if SPEC.grouping.gathers:
                    _gather_tokens(b, schedule, mainloop, smem, SCHEDULER, SPEC)
            elif SPEC.operands.weights.is_scaled:
                _load_scales(b, b if SPEC.tile.swap_ab else a, schedule, mainloop, smem, SCHEDULER, SPEC, False)
        elif SCHEDULER.fill_queue is not None:
            SCHEDULER.fill_queue(a, b, schedule, mainloop, smem, SPEC)
    if mainloop.split_k > 1:
        sm90.cluster_wait()  # It completes the arrival above.


@gluon.jit
def _load_operands(
    a: OperandArgs,
    b: OperandArgs,
    output: gl.tuple,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """The TMA warp's main loop. It starts at phase 1, on which a new empty barrier lets it pass."""
    BLOCK_K: gl.constexpr = SPEC.mainloop.block_k
    stage, phase, iteration, acquired = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0), gl.to_tensor(-1)
    has_weights = gl.to_tensor(0)  # This many of the next stages have their weights on the way.
    if mainloop.early_stages is not None:
        has_weights = early.load_weights(a if SPEC.tile.swap_ab else b, schedule, mainloop, smem, SCHEDULER, SPEC)
    sm90.wait_for_previous_grid()
    while SCHEDULER.has_tile(schedule, smem, iteration):
        tile = schedulers.take_tile(schedule, mainloop, smem, iteration, SCHEDULER, SPEC)
        gathered = gather.find_rows(a, tile, 1, SPEC) if SPEC.warps.gathers_a else ()
        a_rows = a.box_rows
        if a.tail_map is not None:
            is_tail = tile.row_end - tile.row < a.box_rows
            a_rows = gl.where(is_tail, a.tail_rows, a_rows)
            maps = gl.where(is_tail, sm90.tensor_map_address(a.tail_map), tma.map_address(a)), tma.map_address(b)
        elif SPEC.grouping.k_layout is None:
            maps = tma.map_address(a), tma.map_address(b)
        else:
            maps = group_maps.acquire(mainloop, tile.map_index, acquired)
            acquired = tile.map_index

        first_k, end_k = pipeline.k_range(mainloop, tile, SPEC)
        prefetched = gl.to_tensor(0)
        for k in range(first_k, end_k, BLOCK_K):
            sm90.wait(pipeline.empty_barrier(smem, stage), phase)
            _load_stage(a, b, maps, a_rows, tile, k, stage, has_weights <= 0, mainloop, smem, SPEC)
            if mainloop.early_stages is not None:
                has_weights = gl.maximum(has_weights - 1, 0)
            if output.accumulates is not None:
                prefetched = prefetch.addend(output, tile, prefetched, end_k - first_k, end_k - k - BLOCK_K, SPEC)
            if SPEC.warps.gathers_a:
                gather.copy_rows(pipeline.operands(smem, stage, SPEC), a, tile, gathered, k, 1, SPEC)
                sm90.cp_async_arrive(pipeline.full_barrier(smem, stage), gl.to_tensor(True))
            stage, phase = sm90.advance(stage, phase, smem.stages)
        iteration += 1

    if SPEC.warps.gathers_a:
        memory.cp_async_wait_all()
    if mainloop.multicast > 1:  # The CTA must not exit while the other one may still arrive on its empty barriers.
        for _ in range(smem.stages):
            sm90.wait(pipeline.empty_barrier(smem, stage), phase)
            stage, phase = sm90.advance(stage, phase, smem.stages)


@gluon.jit
def _load_stage(
    a: OperandArgs,
    b: OperandArgs,
    maps: gl.tuple,
    a_rows: gl.tensor,
    tile: WorkTile,
    k: gl.tensor,
    stage: gl.tensor,
    needs_weights: gl.tensor,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SPEC: gl.constexpr,
) -> None:
    """Tell the stage's full barrier how many bytes to expect, then load A and B."""
    A_MN_MAJOR: gl.constexpr = SPEC.operands.a_mn_major
    LOADS_B: gl.constexpr = not SPEC.mainloop.expands_in_smem and b.tensor_map is not None  # Else other warps write it.
    full = pipeline.full_barrier(smem, stage)
    a_tile = pipeline.operands(smem, stage, SPEC)
    b_tile = a_tile + SPEC.smem.a_bytes
    b_boxes = 2 if SPEC.grouping.gating is not None else mainloop.multicast
    b_rows = b.box_rows * b_boxes if LOADS_B else 0
    if LOADS_B and SPEC.mainloop.expands_in_registers:
        token_rows = in_registers.token_rows(b, tile, SPEC)
        b_rows = SPEC.mainloop.b_tiles * token_rows

    if SPEC.warps.gathers_a:
        sm90.arrive_expect_tx(full, b_rows * ROW_BYTES)
    elif SPEC.grouping.is_grouped and not SPEC.tile.swap_ab:  # Only the boxes that hold live rows.
        rows = (gl.maximum(tile.row_end - tile.row, 0) + a.box_rows - 1) & -a.box_rows
        sm90.arrive_expect_tx(full, (rows + b_rows) * ROW_BYTES)
        for row in range(0, rows, a.box_rows):
            tma.load(a_tile + row * ROW_BYTES, a, maps[0], tile, tile.row + row, k, full, A_MN_MAJOR)
    elif SPEC.operands.weights.is_weight_only:
        PITCH: gl.constexpr = SPEC.mainloop.a_row_bytes
        BOXES: gl.constexpr = 1 if SPEC.grouping.gating is None else 2  # The ups start at the end of the gates.
        sm90.arrive_expect_tx(full, a_rows * (BOXES * PITCH) + b_rows * ROW_BYTES)
        byte = k // (SPEC.mainloop.block_k // PITCH)
        for box in gl.static_range(BOXES):
            tma.load(a_tile + box * SPEC.features * PITCH, a, maps[0], tile, tile.row + box * tile.row_end, byte, full)
    else:
        sm90.arrive_expect_tx(full, (a_rows + b_rows) * ROW_BYTES)
        if not SPEC.tile.swap_ab or needs_weights:
            tma.load(a_tile, a, maps[0], tile, tile.row, k // SPEC.mainloop.b_tiles, full, A_MN_MAJOR)

    if LOADS_B and SPEC.mainloop.expands_in_registers:
        in_registers.load_tokens(b_tile, b, maps[1], tile, token_rows, k, full, SPEC)
    elif LOADS_B and (SPEC.tile.swap_ab or needs_weights):
        _load_b(b_tile, b, maps[1], tile, b_boxes, k, full, SPEC)


@gluon.jit
def _load_b(
    b_tile: gl.tensor,
    b: OperandArgs,
    tensor_map: gl.tensor,
    tile: WorkTile,
    boxes: gl.tensor,
    k: gl.tensor,
    full: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """In one box, or in two halves: the gates and their ups, or one half from each CTA of a multicast."""
    MN_MAJOR: gl.constexpr = SPEC.operands.b_mn_major
    HALF_BYTES: gl.constexpr = SPEC.tile.block_n // 2 * ROW_BYTES
    half_step = SPEC.tile.block_n // 2 if SPEC.grouping.gating is None else tile.column_end
    if tile.multicast > 1:
        half = sm90.cluster_rank()
        row = tile.column + half * half_step
        tma.load(b_tile + half * HALF_BYTES, b, tensor_map, tile, row, k, full, MN_MAJOR, MULTICAST=True)
    else:
        tma.load(b_tile, b, tensor_map, tile, tile.column, k, full, MN_MAJOR)
        if SPEC.grouping.m_layout is not None and boxes > 1:  # In a grouped cluster, only some tiles share B.
            tma.load(b_tile + HALF_BYTES, b, tensor_map, tile, tile.column + half_step, k, full, MN_MAJOR)


@gluon.jit
def _gather_tokens(
    tokens: OperandArgs,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """The main loop of B's warp, where the tokens have no scales."""
    stage, phase, iteration = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    sm90.wait_for_previous_grid()
    while SCHEDULER.has_tile(schedule, smem, iteration):
        tile = schedulers.take_tile(schedule, mainloop, smem, iteration, SCHEDULER, SPEC)
        rows = gather.find_rows(tokens, tile, 0, SPEC)
        for k in range(0, tile.k, SPEC.mainloop.block_k):
            sm90.wait(pipeline.empty_barrier(smem, stage), phase)
            gather.copy_rows(pipeline.operands(smem, stage, SPEC), tokens, tile, rows, k, 0, SPEC)
            sm90.cp_async_arrive(pipeline.full_barrier(smem, stage), gl.to_tensor(True))
            stage, phase = sm90.advance(stage, phase, smem.stages)
        iteration += 1
    memory.cp_async_wait_all()


@gluon.jit
def _load_scales(
    operand: OperandArgs,
    tokens: OperandArgs,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
    IS_A: gl.constexpr,
) -> None:
    """A scale warp's main loop. It copies SETS sets of COUNT scales for each stage, and may gather tokens too."""
    BLOCK_K: gl.constexpr = SPEC.mainloop.block_k
    COUNT: gl.constexpr = SPEC.tile.block_m if IS_A else SPEC.smem.b_scales
    IS_FINE: gl.constexpr = (
        IS_A and SPEC.mainloop.expands_in_registers
    )  # The scales of packed weights, which follow the others.
    FINE_OFFSET: gl.constexpr = SPEC.mainloop.scale_blocks * SPEC.smem.scale_block_bytes
    OFFSET: gl.constexpr = FINE_OFFSET if IS_FINE else 0 if IS_A else 4 * SPEC.smem.a_scales
    SETS: gl.constexpr = SPEC.smem.packed.scale_words if IS_FINE else SPEC.mainloop.scale_blocks
    SET_BYTES: gl.constexpr = 4 * COUNT if IS_FINE else SPEC.smem.scale_block_bytes
    # B's warp has fewer scales to copy, so it is the one that gathers, unless it is busy with packed weights.
    GATHERS: gl.constexpr = SPEC.grouping.gathers and (SPEC.mainloop.expands_in_smem or not IS_A)
    REORDERS: gl.constexpr = SPEC.mainloop.folds_scales and not IS_A
    LANES: gl.constexpr = 32 if GATHERS else min(COUNT, 32)
    stage, phase, iteration = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    if IS_A == SPEC.tile.swap_ab:
        early.wait_for_weights(mainloop)
    else:
        sm90.wait_for_previous_grid()
    while SCHEDULER.has_tile(schedule, smem, iteration):
        tile = schedulers.take_tile(schedule, mainloop, smem, iteration, SCHEDULER, SPEC)
        if REORDERS:
            gathered = token_words.find_rows(tokens, tile)
        else:
            gathered = gather.find_rows(tokens, tile, 0, SPEC) if GATHERS else ()
        sources = scales.locate(operand, tile, COUNT, SPEC.operands.scale_n, SPEC, IS_A)
        first_k, end_k = pipeline.k_range(mainloop, tile, SPEC)
        for k in range(first_k, end_k, BLOCK_K):
            sm90.wait(pipeline.empty_barrier(smem, stage), phase)
            if REORDERS:
                token_words.copy_rows(pipeline.operands(smem, stage, SPEC), tokens, tile, gathered, k, SPEC)
            elif GATHERS:
                gather.copy_rows(pipeline.operands(smem, stage, SPEC), tokens, tile, gathered, k, 0, SPEC)
            target, full = pipeline.scales(smem, stage, 0, SPEC) + OFFSET, pipeline.full_barrier(smem, stage)
            scales.copy(target, *sources, operand, tile, k, full, COUNT, SETS, SET_BYTES, LANES, SPEC)
            stage, phase = sm90.advance(stage, phase, smem.stages)
        iteration += 1
    memory.cp_async_wait_all()
