"""Merge the key lists of neighbouring tokens, so that a slot which several of them choose is gathered once.

A CTA takes one group of tokens. A hash table finds each slot's first position in their joined lists, and the union
lists the slots in that order, so it does not depend on how the threads raced. A group in which a token repeats a slot
is joined without merging, as that slot counts twice.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.attention.backends.hopper import records
from anygemm.attention.backends.hopper.records import ListArgs
from anygemm.primitives import lanes, memory, ptx, sm90

_WARPS = gl.constexpr(records.UNION_WARPS)
_THREADS = gl.constexpr(32 * records.UNION_WARPS)
_HAS_REPEATS = gl.constexpr(4 * records.UNION_WARPS)  # In shared memory, after a count for each warp.


@gluon.jit
def hopper_key_union(
    keys: ListArgs,
    tokens: gl.tensor,
    entries: gl.tensor,
    lengths: gl.tensor,
    spoiled: gl.tensor,
    list_bits: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    """Each list takes `1 << list_bits` positions. Shared memory has their slots, their tokens' bits, and the table."""
    thread, smem, positions = ptx.read("%tid.x"), memory.smem_base(), GROUP << list_bits
    slots = smem + records.UNION_HEADER
    members, table = slots + 4 * positions, slots + 5 * positions
    sm90.wait_for_previous_grid()
    memory.store_global(spoiled, 0, (thread == 0) & (gl.program_id(0) == 0))
    for group in range(gl.program_id(0), (tokens + GROUP - 1) // GROUP, gl.num_programs(0)):
        _fill(members, positions, 0, thread)
        _fill(table, 8 * positions, -1, thread)
        memory.store_integer(smem + _HAS_REPEATS, 0)
        _load_slots(keys, group * GROUP, tokens, slots, list_bits, thread, GROUP)
        ptx.sync_block()
        for first in range(0, positions, _THREADS):
            _find_first(slots, table, positions, first + thread, True)
        ptx.sync_block()
        for first in range(0, positions, _THREADS):
            owner = _find_first(slots, table, positions, first + thread, False)
            if owner >= 0:
                bit = 1 << (first + thread >> list_bits) + 8 * (owner & 3)
                if _atomic(members + (owner & -4), bit, "or.b32") & bit != 0:
                    memory.store_integer(smem + _HAS_REPEATS, 1)
        ptx.sync_block()
        length = _store_union(entries + gl.cast(group, gl.int64) * (GROUP * keys.k), smem, positions, list_bits)
        memory.store_global(lengths + group, length, thread == 0)
        ptx.sync_block()  # The next group takes the same memory.


@gluon.jit
def _fill(start: gl.tensor, size: gl.tensor, WORD: gl.constexpr, thread: gl.tensor) -> None:
    word, offset = gl.to_tensor(WORD), 16 * thread
    while offset < size:
        memory.store_vector(start, offset, (word, word, word, word))
        offset += 16 * _THREADS


@gluon.jit
def _load_slots(
    keys: ListArgs,
    first_token: gl.tensor,
    tokens: gl.tensor,
    slots: gl.tensor,
    list_bits: gl.tensor,
    thread: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    """With -1 for all that is not live."""
    BATCH: gl.constexpr = min(GROUP, 4)  # Loads in flight, for which the registers have room.
    for first in range(0, ptx.pinned(gl.to_tensor(GROUP)), BATCH):
        position = ptx.pinned(thread)
        while position < 1 << list_bits:
            loaded = ()
            for member in gl.static_range(BATCH):
                token = (first_token + first + member).to(gl.int64)
                is_listed = (position < keys.k) & (token < tokens)
                if keys.lengths is not None:
                    is_listed &= position < memory.load_global_index(
                        keys.lengths + token * keys.length_stride, is_listed
                    )
                pointer = keys.indices + token * keys.token_stride + position.to(gl.int64) * keys.index_stride
                loaded += (memory.load_global_index(pointer, is_listed),)
            for member in gl.static_range(BATCH):
                slot = gl.where((loaded[member] >= 0) & (loaded[member] < keys.slots), loaded[member], -1)
                memory.store_integer(slots + 4 * ((first + member << list_bits) + position), slot.to(gl.int32))
            position += _THREADS


@gluon.jit
def _find_first(
    slots: gl.tensor, table: gl.tensor, positions: gl.tensor, position: gl.tensor, INSERTS: gl.constexpr
) -> gl.tensor:
    """The least position so far with the same slot, or -1 for none. The table is at most half full."""
    slot, owner = memory.load_integer(slots + 4 * position), gl.to_tensor(-1)
    place = (slot.to(gl.uint32) * 0x9E3779B1 >> 16).to(gl.int32)
    is_open = slot >= 0
    while is_open:
        entry = table + 4 * (place & 2 * positions - 1)
        owner = _claim(entry, position) if INSERTS else memory.load_integer(entry)
        is_open = memory.load_integer(slots + 4 * gl.where(owner < 0, position, owner)) != slot
        if INSERTS and ~is_open & (position < owner):
            _atomic(entry, position, "min.s32")
        place += 1
    return owner


@gluon.jit
def _store_union(entries: gl.tensor, smem: gl.tensor, positions: gl.tensor, list_bits: gl.tensor) -> gl.tensor:
    """Each warp lists a run of the positions, after those of the warps before it. Return the union's length."""
    warp, lane, run, count = ptx.warp(), ptx.lane(), positions // _WARPS, gl.to_tensor(0)
    has_repeats = memory.load_integer(smem + _HAS_REPEATS) != 0
    for first in range(warp * run, (warp + 1) * run, 32):
        count += lanes.count_bits(lanes.ballot(_entry(smem, positions, first + lane, list_bits, has_repeats) > 0))
    memory.store_integer(smem + 4 * warp, count)
    ptx.sync_block()
    counts = gl.where(lane < _WARPS, memory.load_integer(smem + 4 * lane), 0)
    place = lanes.reduce_sum(gl.where(lane < warp, counts, 0))
    for first in range(warp * run, (warp + 1) * run, 32):
        entry = _entry(smem, positions, first + lane, list_bits, has_repeats)
        listed = lanes.ballot(entry > 0)
        memory.store_global(entries + place + lanes.count_bits(listed & (1 << lane) - 1), entry, entry > 0)
        place += lanes.count_bits(listed)
    return lanes.reduce_sum(counts)


@gluon.jit
def _entry(
    smem: gl.tensor, positions: gl.tensor, position: gl.tensor, list_bits: gl.tensor, has_repeats: gl.tensor
) -> gl.tensor:
    """A slot above its tokens' bits. It is positive only where the position is listed."""
    slot = memory.load_integer(smem + records.UNION_HEADER + 4 * position)
    merged = memory.load_integer(smem + records.UNION_HEADER + 4 * positions + (position & -4)) >> 8 * (position & 3)
    bits = gl.where(has_repeats, 1 << (position >> list_bits), merged & 0xFF)
    return gl.where(bits != 0, slot << records.MEMBER_BITS | bits, 0)


@gluon.jit
def _claim(entry: gl.tensor, position: gl.tensor) -> gl.tensor:
    """Write the position if the entry is empty, and give what it held."""
    return gl.inline_asm_elementwise(
        "atom.shared.cas.b32 $0, [$1], -1, $2;", "=r,r,r", [entry, position], gl.int32, False, 1
    )


@gluon.jit
def _atomic(address: gl.tensor, value: gl.tensor, OPERATION: gl.constexpr) -> gl.tensor:
    TEXT: gl.constexpr = f"atom.shared.{OPERATION} $0, [$1], $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [address, value], gl.int32, is_pure=False, pack=1)
