"""The producer's loops over tiles and blocks. Each warp takes 16 of a block's keys, and lanes l and l + 16 look up one.

Blocks after a list's last live index are skipped, so the consumers learn from a stage's header where a tile ends.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.attention.backends.hopper import records
from anygemm.attention.backends.hopper.device import gather
from anygemm.attention.backends.hopper.records import ListArgs, Schedule
from anygemm.primitives import lanes, memory, ptx, sm90

_BLOCK = gl.constexpr(records.BLOCK_KEYS)
_SCANNED = gl.constexpr(256)  # Indices that a warp looks at together, in search of the last live one.


@gluon.jit
def produce(
    q: gl.tuple,
    first: ListArgs,
    second: ListArgs,
    schedule: Schedule,
    smem: gl.tensor,
    warp: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    block, tiles_done = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        token_split = tile // schedule.head_tiles  # With a group, `token` numbers the groups.
        token, start = token_split // schedule.splits, token_split % schedule.splits * schedule.split_blocks * _BLOCK
        span = _live_span(first, token, start, schedule.split_blocks * _BLOCK, warp)
        if tiles_done == 0:
            gather.copy_queries(q, schedule, tile, smem, warp, SPEC)
        opening = tile, tiles_done, block
        if second.memory is None:
            block = _load_list(first, token, span, block >= 0, q, schedule, opening, block, smem, warp, SPEC)
        else:
            start -= (first.k + _BLOCK - 1) & -_BLOCK
            second_span = _live_span(second, token, start, schedule.split_blocks * _BLOCK, warp)
            last = (second_span[0] < second_span[1]).to(gl.int32)
            for number in range(gl.where(span[0] < span[1], 0, last), last + 1):  # A tile with no keys has one block.
                keys = ListArgs(*_either(number == 0, first[:-2], second[:-2]))
                own_span = _either(number == 0, span, second_span)
                block = _load_list(keys, token, own_span, number == last, q, schedule, opening, block, smem, warp, SPEC)
        tiles_done += 1
    memory.cp_async_wait_all()


@gluon.jit
def _live_span(keys: ListArgs, token: gl.tensor, start: gl.tensor, count: gl.tensor, warp: gl.tensor) -> gl.tuple:
    """Of `count` positions from `start`: the first in the list, the one after the last live one, and a first index."""
    start, end = gl.maximum(start, 0), gl.minimum(start.to(gl.int64) + count, keys.k)
    if keys.lengths is not None:
        end = gl.minimum(end, gl.maximum(gl.load(keys.lengths + token.to(gl.int64) * keys.length_stride), 0))
    end = end.to(gl.int32)
    index, found = _load_index(keys, token, start + 16 * warp + (ptx.lane() & 15), 0, end), gl.to_tensor(0)
    while (end > start) & (found == 0):
        for first in gl.static_range(0, _SCANNED, 32):
            position = end - _SCANNED + first + ptx.lane()
            found = gl.where(_is_slot(keys, _load_index(keys, token, position, start, end)), position + 1, found)
        found = lanes.reduce_max(found)
        end = gl.where(found > 0, found, end - _SCANNED)
    return start, end, index


@gluon.jit
def _load_list(
    keys: ListArgs,
    token: gl.tensor,
    span: gl.tuple,
    ends_tile: gl.tensor,
    q: gl.tuple,
    schedule: Schedule,
    opening: gl.tuple,
    block: gl.tensor,
    smem: gl.tensor,
    warp: gl.tensor,
    SPEC: gl.constexpr,
) -> gl.tensor:
    """Fill at least one stage, and return the number of the CTA's next block.

    FP8 codes wait in registers, which serve as a third stage. A block's first step is loaded during the block before.
    """
    GROUP: gl.constexpr = SPEC.group
    start, end, index = span
    tile, tiles_done, first_block = opening
    has_more, first_step = block >= 0, _load_first_step(keys, index, SPEC) if SPEC.codes else ()
    while has_more:
        # Loads return in order, so the next indices must be asked for before this block's keys.
        following = _load_index(keys, token, start + _BLOCK + 16 * warp + (ptx.lane() & 15), 0, end)
        start, stage, slots = start + _BLOCK, block & 1, _locate(keys, index, SPEC)
        has_more, live = start < end, lanes.ballot(_is_slot(keys, index))
        target, loaded = smem + records.KEYS + stage * records.TILE_BYTES, first_step
        for step in gl.static_range(1, 4 if SPEC.codes else 1):
            loaded += (gather.load_codes(slots, live, step, SPEC),)
        sm90.wait(smem + records.KEYS_EMPTY + 8 * stage, block >> 1 & 1 ^ 1)
        gather.copy_tails(target, slots[0], live, warp, SPEC)
        for step in gl.static_range(len(loaded)):
            if step == 1 and _is_slot(keys, following):
                gather.prefetch_slot(_locate(keys, following, SPEC), SPEC)
            if step == 2:
                first_step = _load_first_step(keys, following, SPEC)
            # It has passed. Its loop keeps ptxas from mixing the steps, which would delay loads and spill registers.
            sm90.wait(smem + records.KEYS_EMPTY + 8 * stage, block >> 1 & 1 ^ 1)
            gather.store_codes(target, loaded[step], warp, step, SPEC)
        if (block == first_block) & (tiles_done > 0):  # After the keys, whose stage was free sooner.
            sm90.wait(smem + records.QUERIES_EMPTY, tiles_done & 1 ^ 1)
            gather.copy_queries(q, schedule, tile, smem, warp, SPEC)
        header = smem + records.HEADERS + stage * records.HEADER_BYTES
        for member in gl.static_range(GROUP):
            chosen = live & lanes.ballot(index >> member & 1 != 0) if GROUP > 1 else live
            memory.store_half_word(header + 8 * member + 2 * warp, chosen)
        if warp == 0:
            memory.store_integer(header + records.IS_LAST, (ends_tile & ~has_more).to(gl.int32))
        sm90.cp_async_arrive(smem + records.KEYS_FULL + 8 * stage, gl.to_tensor(True))
        ptx.sync_warp()
        sm90.arrive(smem + records.KEYS_FULL + 8 * stage, ptx.lane() == 0)
        index, block = following, block + 1
    return block


@gluon.jit
def _load_first_step(keys: ListArgs, index: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    return (gather.load_codes(_locate(keys, index, SPEC), lanes.ballot(_is_slot(keys, index)), 0, SPEC),)


@gluon.jit
def _load_index(keys: ListArgs, token: gl.tensor, position: gl.tensor, start: gl.tensor, end: gl.tensor) -> gl.tensor:
    """-1 outside the range."""
    pointer = keys.indices + token.to(gl.int64) * keys.token_stride + position.to(gl.int64) * keys.index_stride
    return memory.load_global_index(pointer, (position >= start) & (position < end))


@gluon.jit
def _is_slot(keys: ListArgs, index: gl.tensor) -> gl.tensor:
    return (index >= 0) & (index < keys.slots)


@gluon.jit
def _locate(keys: ListArgs, index: gl.tensor, SPEC: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The addresses of a slot and of its scales, as integers. An index that is no slot gets the first."""
    index = gl.where(_is_slot(keys, index), index, 0) >> (records.MEMBER_BITS if SPEC.group > 1 else 0)
    page = ptx.divide(index, keys.page_reciprocal)
    position = (index.to(gl.int32) - page * keys.page_size).to(gl.uint32).to(gl.int64)
    start = keys.memory.to(gl.int64) + page.to(gl.uint32).to(gl.int64) * keys.page_stride
    return start + position * keys.slot_stride, start + keys.scale_offset + position * keys.scale_slot_stride


@gluon.jit
def _either(condition: gl.tensor, first: gl.tuple, second: gl.tuple) -> gl.tuple:
    chosen = ()
    for index in gl.static_range(len(first)):
        chosen += (gl.where(condition, first[index], second[index]),)
    return chosen
