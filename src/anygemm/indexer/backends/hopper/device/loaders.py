"""The two loading warps: one streams keys through a ring of stages, one sets queries up in a ring of slots."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.indexer.backends.hopper import records
from anygemm.indexer.backends.hopper.records import KeySource, QuerySource
from anygemm.indexer.device.ranges import page_entry, page_of, row_range
from anygemm.indexer.records import PageTable, Ranges, Run
from anygemm.primitives import lanes, sm90


@gluon.jit
def load_keys(
    keys: KeySource,
    table: PageTable,
    ranges: Ranges,
    run: Run,
    base: gl.tensor,
    stage: gl.tensor,
    phase: gl.tensor,
    TILE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Boxes past the run's end are not loaded. The stale keys in their place are scored and never stored."""
    BOX: gl.constexpr = TILE.box
    if table is None:
        for key in range(run.first, run.end, TILE.keys):
            _claim_stage(base, stage, phase, 1, TILE)
            _load_box(keys, 0, key, run.end - key, 0, base, stage, TILE)
            stage, phase = _finish_stage(base, stage, phase, TILE)
    else:
        BATCH: gl.constexpr = 32 * BOX // TILE.keys * TILE.keys
        following = _find_pages(keys, table, run, run.first, BOX)
        for batch in range(run.first, run.end, BATCH):
            pages, positions = page_of(table, following), (batch + sm90.lane() * BOX) % keys.page_size
            following = _find_pages(keys, table, run, batch + BATCH, BOX)  # In flight while these are loaded.
            for key in range(0, gl.minimum(run.end - batch, BATCH), TILE.keys):
                boxes = (gl.minimum(run.end - batch - key, TILE.keys) + BOX - 1) // BOX
                _claim_stage(base, stage, phase, boxes, TILE)
                for box in range(boxes):
                    page, position = lanes.shuffle(pages, key // BOX + box), lanes.shuffle(positions, key // BOX + box)
                    _load_box(keys, page, position, BOX, box * BOX, base, stage, TILE)
                stage, phase = _finish_stage(base, stage, phase, TILE)
    return stage, phase


@gluon.jit
def _find_pages(keys: KeySource, table: PageTable, run: Run, first: gl.tensor, BOX: gl.constexpr) -> gl.tensor:
    """For 32 boxes, a lane each."""
    return page_entry(table, run.segment, gl.minimum(first + sm90.lane() * BOX, run.end - 1) // keys.page_size)


@gluon.jit
def _claim_stage(base: gl.tensor, stage: gl.tensor, phase: gl.tensor, boxes: gl.tensor, TILE: gl.constexpr) -> None:
    sm90.wait(base + records.STAGE_EMPTY + 8 * stage, phase)
    sm90.arrive_expect_tx(base + records.STAGE_FULL + 8 * stage, boxes * (TILE.box * records.ROW_BYTES))


@gluon.jit
def _load_box(
    keys: KeySource,
    page: gl.tensor,
    position: gl.tensor,
    live: gl.tensor,
    place: gl.tensor,
    base: gl.tensor,
    stage: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    """To row `place` of a stage. Scales go word by word, so they may have any stride."""
    BOX: gl.constexpr = TILE.box
    lane, place = sm90.lane(), stage * TILE.keys + place
    destination, full = base + TILE.stages_start + place * records.ROW_BYTES, base + records.STAGE_FULL + 8 * stage
    corner = (gl.to_tensor(0), position, gl.to_tensor(page))
    sm90.tma_load(destination, sm90.tensor_map_address(keys.map), corner, full, keys.policy)
    scales = keys.scales + gl.cast(page, gl.int64) * keys.scale_page_stride
    scales += (position + lane).to(gl.int64) * keys.scale_stride
    for word in gl.static_range(0, BOX, 32):
        slot = base + TILE.scales_start + 4 * (place + lane + word)
        sm90.cp_async_word(slot, scales + word * keys.scale_stride.to(gl.int64), lane + word < live)


@gluon.jit
def _finish_stage(
    base: gl.tensor, stage: gl.tensor, phase: gl.tensor, TILE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    sm90.cp_async_arrive(base + records.STAGE_FULL + 8 * stage, gl.to_tensor(True))
    return sm90.advance(stage, phase, TILE.stages)


@gluon.jit
def load_queries(
    queries: QuerySource,
    table: PageTable,
    ranges: Ranges,
    run: Run,
    base: gl.tensor,
    slot: gl.tensor,
    phase: gl.tensor,
    TILE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """TMA pads the heads with zeros. Rows past the end keep stale queries, and have no keys."""
    HEADS: gl.constexpr = TILE.heads
    WEIGHTS: gl.constexpr = TILE.rows * HEADS
    lane = lanes.shuffle(sm90.lane(), sm90.lane())  # Opaque, or what follows from it is hoisted, and spills.
    zero, top = gl.to_tensor(0), run.segment * ranges.segment_rows + run.member
    rows = gl.minimum(gl.minimum(ranges.segment_rows - run.member, ranges.rows - top), TILE.rows)
    notes, full = base + records.NOTES + slot * TILE.notes_bytes, base + records.SLOT_FULL + 8 * slot
    sm90.wait(base + records.SLOT_EMPTY + 8 * slot, phase)
    sm90.arrive_expect_tx(full, rows * (HEADS * records.ROW_BYTES))
    for query in range(rows):
        destination = base + TILE.slots_start + slot * TILE.slot_bytes + query * (HEADS * records.ROW_BYTES)
        sm90.tma_load(
            destination, sm90.tensor_map_address(queries.map), (zero, zero, top + query), full, queries.policy
        )
    start, end = row_range(ranges, run.segment, run.member + lane % TILE.rows)
    sm90.store_integer(notes + records.ROW_RANGES + 8 * (lane % TILE.rows), start)
    sm90.store_integer(notes + records.ROW_RANGES + 8 * (lane % TILE.rows) + 4, end - start)
    TOGETHER: gl.constexpr = min(WEIGHTS, 128)
    for first in range(0, rows * HEADS, TOGETHER):
        found = ()
        for word in gl.static_range(0, TOGETHER, 32):
            index = gl.minimum(first + word + lane, WEIGHTS - 1)
            row, head = top + gl.minimum(index // HEADS, rows - 1), index % HEADS
            weight = queries.weights + row.to(gl.int64) * queries.weight_row_stride
            weight += head.to(gl.int64) * queries.weight_stride
            found += (gl.load(weight, head < queries.heads, other=0.0),)
        for word in gl.static_range(0, TOGETHER, 32):
            index = gl.minimum(first + word + lane, WEIGHTS - 1)
            sm90.store_integer(notes + TILE.weights_in_notes + 4 * index, _bits_of_half(found[word // 32]))
    sm90.store_integer(notes + records.FIRST_KEY, run.first)
    sm90.store_integer(notes + records.END_KEY, run.end)
    sm90.store_integer(notes + records.FIRST_ROW, top)
    sm90.sync_warp()
    sm90.arrive(full, lane == 0)
    return sm90.advance(slot, phase, TILE.slots)


@gluon.jit
def _bits_of_half(weight: gl.tensor) -> gl.tensor:
    return (weight.to(gl.float32) * 0.5).to(gl.int32, bitcast=True)


@gluon.jit
def end_runs(base: gl.tensor, slot: gl.tensor, phase: gl.tensor, TILE: gl.constexpr) -> None:
    """A run that ends at key 0 tells the consumers to stop."""
    sm90.wait(base + records.SLOT_EMPTY + 8 * slot, phase)
    sm90.store_integer(base + records.NOTES + slot * TILE.notes_bytes + records.END_KEY, 0)
    sm90.sync_warp()
    sm90.arrive(base + records.SLOT_FULL + 8 * slot, sm90.lane() < 2)
