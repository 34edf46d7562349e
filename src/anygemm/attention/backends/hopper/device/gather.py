"""How a producer warp moves its 16 rows into a swizzled tile: in four steps of four rows, with eight lanes to a row.

Rows that are not live become zeros, as their probabilities are zero but a stale value may be NaN.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.attention.backends.hopper import records
from anygemm.attention.backends.hopper.device.rows import locate_row
from anygemm.attention.backends.hopper.records import Schedule
from anygemm.primitives import lanes, memory, mma, ptx
from anygemm.primitives.fp8 import decode_ue8m0
from anygemm.primitives.matrices import address

_CHUNK = gl.constexpr(records.CHUNK_BYTES)
_CACHED = gl.constexpr("L1::evict_first")


@gluon.jit
def copy_queries(
    q: gl.tuple, schedule: Schedule, tile: gl.tensor, smem: gl.tensor, warp: gl.tensor, SPEC: gl.constexpr
) -> None:
    CHUNKS: gl.constexpr = SPEC.chunks
    for step in range(ptx.pinned(gl.to_tensor(4))):  # Unrolled, it would keep its addresses in registers.
        token, head, exists = locate_row(schedule, tile, 16 * warp + 4 * step + (ptx.lane() >> 3), SPEC)
        target = _place(smem + records.QUERIES, warp, step, ptx.lane() & 7)
        for chunk in gl.static_range(CHUNKS):
            part = q[chunk // 8]
            source = gl.where(exists, address(part, token, head, 0), q[0].pointer).to(gl.int64) + 16 * (ptx.lane() & 7)
            memory.cp_async_or_zeros(target, source, chunk * _CHUNK, chunk % 8 * 128, ~exists)


@gluon.jit
def copy_tails(tile: gl.tensor, slots: gl.tensor, live: gl.tensor, warp: gl.tensor, SPEC: gl.constexpr) -> None:
    """Start the copies of the slots' 16-bit values. Lane l has the address of the warp's slot l."""
    FIRST: gl.constexpr = SPEC.codes // records.CHUNK_COLUMNS
    CHUNKS: gl.constexpr = SPEC.chunks
    for step in gl.static_range(4):
        source, target = _own_row(slots, step) + 16 * (ptx.lane() & 7), _place(tile, warp, step, ptx.lane() & 7)
        for chunk in gl.static_range(FIRST, CHUNKS):
            memory.cp_async_or_zeros(
                target, source, chunk * _CHUNK, SPEC.tail_offset + (chunk - FIRST) * 128, ~_is_live(live, step)
            )


@gluon.jit
def load_codes(slots: gl.tuple, live: gl.tensor, STEP: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """Of this lane's row in a step: 16 codes of every 128, and one of the scales."""
    CODES: gl.constexpr = SPEC.codes
    first = 16 * (ptx.lane() & 7)
    source, is_live, vectors = _own_row(slots[0], STEP) + first, _is_live(live, STEP), ()
    for offset in gl.static_range(0, CODES, 128):
        has_codes = is_live if offset + 128 <= CODES else is_live & (first < CODES - offset)
        vectors += (memory.load_global_vector(source + offset, has_codes, _CACHED),)
    item = ptx.lane() & 7 if SPEC.has_exponents else 4 * (ptx.lane() & 3)
    return vectors, _load_scale(_own_row(slots[1], STEP) + item, is_live, SPEC)


@gluon.jit
def store_codes(tile: gl.tensor, loaded: gl.tuple, warp: gl.tensor, STEP: gl.constexpr, SPEC: gl.constexpr) -> None:
    """Scale one step's codes in FP32, and store them as BF16.

    A row's last four lanes fill the next chunk. They store their two vectors in reverse, so that no banks conflict.
    """
    upper, pair = ptx.lane() >> 2 & 1, 2 * (ptx.lane() & 3)
    vectors, bits = loaded
    own_scale = decode_ue8m0(bits) if SPEC.has_exponents else bits.to(gl.float32, bitcast=True)
    for index in gl.static_range(len(vectors)):
        owner = (ptx.lane() & 24) + (128 * index + 64 * upper) // SPEC.scale_block
        scale = lanes.shuffle(own_scale.to(gl.int32, bitcast=True), owner).to(gl.float32, bitcast=True)
        for half in gl.static_range(2):
            words = ()
            for word in gl.static_range(2):
                codes = gl.where(upper != 0, vectors[index][2 - 2 * half + word], vectors[index][2 * half + word])
                words += _scaled(codes, scale)
            if (index + 1) * 128 <= SPEC.codes or upper == 0:
                target = _place(tile + upper * _CHUNK, warp, STEP, pair + (upper ^ half))
                memory.store_vector(target, 2 * index * _CHUNK, words)


@gluon.jit
def prefetch_slot(slot: gl.tuple, SPEC: gl.constexpr) -> None:
    """To L2. The two lanes that have its addresses take three lines each."""
    for line in gl.static_range(3):
        offset = gl.minimum(128 * (line + 3 * (ptx.lane() >> 4)), SPEC.tail_offset + 127)
        memory.prefetch_to_l2(slot[0] + offset)
    if SPEC.has_exponents:
        memory.prefetch_to_l2(slot[1])


@gluon.jit
def _load_scale(source: gl.tensor, is_live: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Its bits, or zeros."""
    KIND: gl.constexpr = "u8" if SPEC.has_exponents else "b32"
    TEXT: gl.constexpr = f".reg .pred on; setp.ne.b32 on, $2, 0; mov.b32 $0, 0; @on ld.global.{KIND} $0, [$1];"
    return gl.inline_asm_elementwise(ptx.scoped(TEXT), "=&r,l,r", [source, is_live.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def _scaled(codes: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """Truncating, or decoding by bit operations and scaling in BF16, is no faster."""
    halves, words = mma.widen_fp8(codes), ()
    for index in gl.static_range(2):
        low, high = mma.unpack(halves[index], gl.float16)
        words += (mma.pack(low * scale, high * scale, gl.bfloat16),)
    return words


@gluon.jit
def _own_row(addresses: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    owner = 4 * STEP + (ptx.lane() >> 3)
    low, high = lanes.shuffle(addresses.to(gl.int32), owner), lanes.shuffle((addresses >> 32).to(gl.int32), owner)
    return high.to(gl.int64) << 32 | low.to(gl.uint32).to(gl.int64)


@gluon.jit
def _is_live(live: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    return live >> (ptx.lane() >> 3) & 1 << 4 * STEP != 0


@gluon.jit
def _place(tile: gl.tensor, warp: gl.tensor, step: gl.tensor, vector: gl.tensor) -> gl.tensor:
    """The address of one of the 8 vectors of this lane's row, in a tile's first chunk."""
    row = 4 * step + (ptx.lane() >> 3)
    return tile + 128 * (16 * warp + row) + 16 * (vector ^ row & 7)
