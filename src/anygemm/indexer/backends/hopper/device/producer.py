"""The two producer warps. One fills the pipeline of keys. The other fills that of queries, a stage per work tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.indexer.backends.hopper import records
from anygemm.indexer.backends.hopper.records import KeySource, QuerySource
from anygemm.indexer.device.ranges import clamp_page, load_page_entry, row_range
from anygemm.indexer.records import PageTable, Ranges, WorkTile
from anygemm.primitives import lanes, memory, ptx, sm90


@gluon.jit
def load_keys(
    keys: KeySource,
    table: PageTable,
    ranges: Ranges,
    work: WorkTile,
    smem: gl.tensor,
    stage: gl.tensor,
    phase: gl.tensor,
    TILE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """TMA boxes past the last key are not loaded. The stale keys in their place are scored, but never stored."""
    BOX: gl.constexpr = TILE.box_keys
    if table is None:
        for key in range(work.first_key, work.end_key, TILE.block_keys):
            _acquire_key_stage(smem, stage, phase, 1, TILE)
            _load_box(keys, 0, key, work.end_key - key, 0, smem, stage, TILE)
            stage, phase = _commit_key_stage(smem, stage, phase, TILE)
    else:
        # The page table is read for 32 boxes at a time, one batch ahead. Prefetching it further gains nothing.
        BATCH: gl.constexpr = 32 * BOX // TILE.block_keys * TILE.block_keys
        next_entries = _load_page_entries(keys, table, work, work.first_key, BOX)
        for batch in range(work.first_key, work.end_key, BATCH):
            pages, positions = clamp_page(table, next_entries), (batch + ptx.lane() * BOX) % keys.page_size
            next_entries = _load_page_entries(keys, table, work, batch + BATCH, BOX)
            for key in range(0, gl.minimum(work.end_key - batch, BATCH), TILE.block_keys):
                boxes = (gl.minimum(work.end_key - batch - key, TILE.block_keys) + BOX - 1) // BOX
                _acquire_key_stage(smem, stage, phase, boxes, TILE)
                for box in range(boxes):
                    page, position = lanes.shuffle(pages, key // BOX + box), lanes.shuffle(positions, key // BOX + box)
                    _load_box(keys, page, position, BOX, box * BOX, smem, stage, TILE)
                stage, phase = _commit_key_stage(smem, stage, phase, TILE)
    return stage, phase


@gluon.jit
def _load_page_entries(
    keys: KeySource, table: PageTable, work: WorkTile, first_key: gl.tensor, BOX: gl.constexpr
) -> gl.tensor:
    """Each lane loads the entry of one box."""
    index = gl.minimum(first_key + ptx.lane() * BOX, work.end_key - 1) // keys.page_size
    return load_page_entry(table, work.group, index)


@gluon.jit
def _acquire_key_stage(
    smem: gl.tensor, stage: gl.tensor, phase: gl.tensor, boxes: gl.tensor, TILE: gl.constexpr
) -> None:
    sm90.wait(smem + records.KEY_EMPTY + 8 * stage, phase)
    sm90.arrive_expect_tx(smem + records.KEY_FULL + 8 * stage, boxes * (TILE.box_keys * records.ROW_BYTES))


@gluon.jit
def _load_box(
    keys: KeySource,
    page: gl.tensor,
    position: gl.tensor,
    live_keys: gl.tensor,
    row_in_stage: gl.tensor,
    smem: gl.tensor,
    stage: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    """The keys come by TMA. Their scales come word by word with cp.async, so they may have any stride."""
    BOX: gl.constexpr = TILE.box_keys
    lane, row = ptx.lane(), stage * TILE.block_keys + row_in_stage
    destination, full = smem + TILE.keys_offset + row * records.ROW_BYTES, smem + records.KEY_FULL + 8 * stage
    coordinates = (gl.to_tensor(0), position, gl.to_tensor(page))
    sm90.tma_load(destination, sm90.tensor_map_address(keys.tensor_map), coordinates, full, keys.l2_policy)
    scales = keys.scales + gl.cast(page, gl.int64) * keys.scale_page_stride
    scales += (position + lane).to(gl.int64) * keys.scale_stride
    for word in gl.static_range(0, BOX, 32):
        smem_scale = smem + TILE.scales_offset + 4 * (row + lane + word)
        memory.cp_async_word(smem_scale, scales + word * keys.scale_stride.to(gl.int64), lane + word < live_keys)


@gluon.jit
def _commit_key_stage(
    smem: gl.tensor, stage: gl.tensor, phase: gl.tensor, TILE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    sm90.cp_async_arrive(smem + records.KEY_FULL + 8 * stage, gl.to_tensor(True))
    return sm90.advance(stage, phase, TILE.key_stages)


@gluon.jit
def load_queries(
    queries: QuerySource,
    table: PageTable,
    ranges: Ranges,
    work: WorkTile,
    smem: gl.tensor,
    stage: gl.tensor,
    phase: gl.tensor,
    TILE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Fill a query stage and its header.

    TMA pads the heads with zeros. Rows past the group's end keep stale queries, and get empty ranges.
    """
    HEADS: gl.constexpr = TILE.heads
    WEIGHTS: gl.constexpr = TILE.block_queries * HEADS
    # The shuffle hides the value from ptxas, which would hoist all that follows from it out of the loop, and spill.
    lane = lanes.shuffle(ptx.lane(), ptx.lane())
    zero, first_row = gl.to_tensor(0), work.group * ranges.rows_per_group + work.row_in_group
    rows = gl.minimum(ranges.rows_per_group - work.row_in_group, ranges.rows - first_row)
    rows = gl.minimum(rows, TILE.block_queries)
    header, full = smem + records.HEADERS + stage * TILE.header_bytes, smem + records.QUERY_FULL + 8 * stage
    sm90.wait(smem + records.QUERY_EMPTY + 8 * stage, phase)
    sm90.arrive_expect_tx(full, rows * (HEADS * records.ROW_BYTES))
    for query in range(rows):
        destination = smem + TILE.queries_offset + stage * TILE.query_stage_bytes + query * (HEADS * records.ROW_BYTES)
        tensor_map = sm90.tensor_map_address(queries.tensor_map)
        sm90.tma_load(destination, tensor_map, (zero, zero, first_row + query), full, queries.l2_policy)

    start, end = row_range(ranges, work.group, work.row_in_group + lane % TILE.block_queries)
    memory.store_integer(header + records.ROW_RANGES + 8 * (lane % TILE.block_queries), start)
    memory.store_integer(header + records.ROW_RANGES + 8 * (lane % TILE.block_queries) + 4, end - start)

    BATCH: gl.constexpr = min(WEIGHTS, 128)  # Weights whose loads are in flight together.
    for first in range(0, rows * HEADS, BATCH):
        weights = ()
        for word in gl.static_range(0, BATCH, 32):
            index = gl.minimum(first + word + lane, WEIGHTS - 1)
            row, head = first_row + gl.minimum(index // HEADS, rows - 1), index % HEADS
            pointer = queries.weights + row.to(gl.int64) * queries.weight_row_stride
            pointer += head.to(gl.int64) * queries.weight_head_stride
            weights += (gl.load(pointer, head < queries.heads, other=0.0),)
        for word in gl.static_range(0, BATCH, 32):
            index = gl.minimum(first + word + lane, WEIGHTS - 1)
            memory.store_integer(header + TILE.header_weights + 4 * index, _halved_bits(weights[word // 32]))

    memory.store_integer(header + records.FIRST_KEY, work.first_key)
    memory.store_integer(header + records.END_KEY, work.end_key)
    memory.store_integer(header + records.FIRST_ROW, first_row)
    ptx.sync_warp()
    sm90.arrive(full, lane == 0)
    return sm90.advance(stage, phase, TILE.query_stages)


@gluon.jit
def _halved_bits(weight: gl.tensor) -> gl.tensor:
    """The bits of `weight / 2` in FP32. The epilogue computes twice the ReLU."""
    return (weight.to(gl.float32) * 0.5).to(gl.int32, bitcast=True)


@gluon.jit
def stop_consumers(smem: gl.tensor, stage: gl.tensor, phase: gl.tensor, TILE: gl.constexpr) -> None:
    """Send a header whose END_KEY is 0. Two lanes arrive, as no TMA load takes the barrier's other arrival."""
    sm90.wait(smem + records.QUERY_EMPTY + 8 * stage, phase)
    memory.store_integer(smem + records.HEADERS + stage * TILE.header_bytes + records.END_KEY, 0)
    ptx.sync_warp()
    sm90.arrive(smem + records.QUERY_FULL + 8 * stage, ptx.lane() < 2)
