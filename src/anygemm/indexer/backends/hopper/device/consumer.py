"""The warps that write logits: the multiplying warpgroups inside the ranges, and spare warps outside them.

Every value here is one thread's. A warpgroup keeps its queries' weights in registers, and reduces one MMA's scores
while another warpgroup's MMA runs. A row's heads are summed in the same order whatever the tile.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.indexer.backends.hopper import records
from anygemm.indexer.device.ranges import piece_to_fill
from anygemm.indexer.records import Filling, Ranges
from anygemm.primitives import lanes, sm90, wgmma
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices


class Target(NamedTuple):
    """The row of which a thread stores logits."""

    pointer: Any  # To the logit of its first key.
    start: Any
    length: Any


@gluon.jit
def consume(out: Matrices, base: gl.tensor, warp: gl.tensor, COMPRESSED: gl.constexpr, TILE: gl.constexpr) -> None:
    WIDTH: gl.constexpr = TILE.width
    STEPS: gl.constexpr = TILE.steps
    lane, warpgroup, zero = sm90.lane(), warp >> 2, gl.to_tensor(0)
    first_query = warpgroup * TILE.queries if TILE.shares_keys else zero
    first_place = zero if TILE.shares_keys else warpgroup * (64 * TILE.steps)  # In a stage.
    own_place = first_place + (warp & 3) * 16 + (lane >> 2) + (lane & 1) * 8
    scores = (gl.to_tensor(0.0),) * (WIDTH // 2)
    stage, stage_phase, slot, slot_phase = zero, zero, zero, zero
    if warpgroup == 1:
        sm90.ping_pong_signal(0)
    end = _wait_for_run(base, slot, slot_phase, TILE)
    while end > 0:
        notes = base + records.NOTES + slot * TILE.notes_bytes
        targets, weights = _find_targets(out, notes, first_query, COMPRESSED, TILE), ()
        for column in gl.static_range(0, WIDTH, 8):
            own_weights = notes + TILE.weights_in_notes + 4 * (first_query * TILE.heads + (lane & 3) * 2)
            weights += sm90.load_two_floats(own_weights + 4 * column)
        queries = base + TILE.slots_start + slot * TILE.slot_bytes + first_query * (TILE.heads * records.ROW_BYTES)
        for key in range(lanes.shuffle(sm90.load_integer(notes + records.FIRST_KEY), 0), end, TILE.keys):
            sm90.wait(base + records.STAGE_FULL + 8 * stage, stage_phase)
            for step in gl.static_range(STEPS):
                keys = base + TILE.stages_start + (stage * TILE.keys + first_place + 64 * step) * records.ROW_BYTES
                scores = _start(keys, queries, scores, warpgroup, TILE)
                scale = sm90.load_float(base + TILE.scales_start + 4 * (stage * TILE.keys + own_place + 64 * step))
                scores = wgmma.finish(scores, 0)
                if step == TILE.steps - 1:
                    sm90.arrive(base + records.STAGE_EMPTY + 8 * stage, lane == 0)
                for pair in gl.static_range(len(targets)):
                    logit = _sum_pair(scores, weights, 2 * pair, TILE) * scale
                    _store(out, Target(*targets[pair]), key + own_place + 64 * step, logit)
            stage, stage_phase = sm90.advance(stage, stage_phase, TILE.stages)
        sm90.arrive(base + records.SLOT_EMPTY + 8 * slot, lane == 0)
        slot, slot_phase = sm90.advance(slot, slot_phase, TILE.slots)
        end = _wait_for_run(base, slot, slot_phase, TILE)
    if warpgroup == 0:
        sm90.ping_pong_wait(0)  # The last turn that was given must be taken.


@gluon.jit
def _wait_for_run(base: gl.tensor, slot: gl.tensor, phase: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """The end of its keys. The exchange tells ptxas that all lanes agree."""
    sm90.wait(base + records.SLOT_FULL + 8 * slot, phase)
    return lanes.shuffle(sm90.load_integer(base + records.NOTES + slot * TILE.notes_bytes + records.END_KEY), 0)


@gluon.jit
def _find_targets(
    out: Matrices, notes: gl.tensor, first_query: gl.tensor, COMPRESSED: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    """One of each pair of queries, as `_sum_pair` deals them out."""
    QUERIES: gl.constexpr = TILE.queries
    targets = ()
    for pair in gl.static_range(0, QUERIES, 2):
        wanted = pair + (sm90.lane() >> 1 & 1)
        query = first_query + gl.minimum(wanted, TILE.queries - 1)
        start = sm90.load_integer(notes + records.ROW_RANGES + 8 * query)
        length = gl.where(wanted < TILE.queries, sm90.load_integer(notes + records.ROW_RANGES + 8 * query + 4), 0)
        row = sm90.load_integer(notes + records.FIRST_ROW) + query
        targets += ((address(out, 0, row, 0 if COMPRESSED else start), start, length),)
    return targets


@gluon.jit
def _start(keys: gl.tensor, queries: gl.tensor, scores: gl.tuple, warpgroup: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    sm90.ping_pong_wait(warpgroup)
    pending = wgmma.start(wgmma.descriptor(keys), wgmma.descriptor(queries), scores, TILE.depth)
    sm90.ping_pong_signal(1 - warpgroup)
    return pending


@gluon.jit
def _sum_pair(scores: gl.tuple, weights: gl.tuple, QUERY: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """Four lanes hold the heads of two keys. Each leaves with another of the four sums for two queries."""
    first = _sum_query(scores, weights, QUERY, TILE)
    if QUERY + 1 < TILE.queries:
        total = _trade(first, _sum_query(scores, weights, QUERY + 1, TILE), 2)
    else:
        total = first + lanes.shuffle_xor(first, 2)
    return total


@gluon.jit
def _sum_query(scores: gl.tuple, weights: gl.tuple, QUERY: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    OWN_HEADS: gl.constexpr = TILE.heads // 4
    upper, lower = gl.to_tensor(0.0), gl.to_tensor(0.0)
    for head in gl.static_range(QUERY * OWN_HEADS, (QUERY + 1) * OWN_HEADS):
        upper = gl.fma(_twice_relu(scores[head // 2 * 4 + head % 2]), weights[head], upper)
        lower = gl.fma(_twice_relu(scores[head // 2 * 4 + head % 2 + 2]), weights[head], lower)
    return _trade(upper, lower, 1)


@gluon.jit
def _twice_relu(score: gl.tensor) -> gl.tensor:
    """An addition runs at twice the rate of a maximum. The weights are halved for it."""
    return score + gl.abs(score)


@gluon.jit
def _trade(first: gl.tensor, second: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """Of two lanes whose numbers differ in this bit, one gets the sum of their firsts and one of their seconds."""
    keeps_second = (sm90.lane() & BIT) != 0
    return gl.where(keeps_second, second, first) + lanes.shuffle_xor(gl.where(keeps_second, first, second), BIT)


@gluon.jit
def _store(out: Matrices, target: Target, key: gl.tensor, logit: gl.tensor) -> None:
    offset = (key - target.start).to(gl.uint32)  # A key before the start becomes too large.
    sm90.store_global(
        target.pointer + offset.to(gl.int64) * out.column_stride, logit, offset < target.length.to(gl.uint32)
    )


@gluon.jit
def fill(out: Matrices, ranges: Ranges, filling: Filling, warp: gl.tensor, COMPRESSED: gl.constexpr) -> None:
    workers = gl.num_programs(0) * records.FILLING_WARPS
    for index in range(gl.program_id(0) * records.FILLING_WARPS + warp, ranges.rows * filling.pieces, workers):
        row, first, live_start, live_end, end = piece_to_fill(ranges, filling, index, COMPRESSED)
        _fill_columns(out, row, first, live_start)
        _fill_columns(out, row, live_end, end)


@gluon.jit
def _fill_columns(out: Matrices, row: gl.tensor, first: gl.tensor, end: gl.tensor) -> None:
    target = Target(address(out, 0, row, first), first, end - first)
    for column in range(first & -32, end, 128):
        for word in gl.static_range(0, 128, 32):
            _store(out, target, column + word + sm90.lane(), float("-inf"))
