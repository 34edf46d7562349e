"""How a block holds logits: as a tuple of vectors, so that each thread has a run of neighbours in its registers.

Compacting them in order then takes one scan over the threads, where a single tensor would take one over every value.
NaN fails every comparison, so it stands for no logit at all. In memory, a candidate is 64 bits: the logit, and above
it its offset in the row.
"""

import triton
import triton.language as tl

_PIECE = tl.constexpr(8)  # Of each thread's run. A piece is loaded coalesced, and transposed in shared memory.


@triton.jit
def start_loading(
    source: tl.tensor, stride: tl.tensor, first: tl.tensor, size: tl.tensor, RUN: tl.constexpr, THREADS: tl.constexpr
) -> tl.tuple:
    """Pieces of logits or of candidates, for `unpack`."""
    place = tl.arange(0, THREADS)[:, None] * RUN + tl.arange(0, _PIECE)[None, :]
    pointers = source + (place.to(tl.int64) + first) * stride
    pieces = ()
    for piece in tl.static_range(0, RUN, _PIECE):
        pieces += (tl.load(pointers + piece * tl.cast(stride, tl.int64), place < size - first - piece, other=0),)
    return pieces


@triton.jit
def unpack(pieces: tl.tuple, first: tl.tensor, size: tl.tensor) -> tuple[tl.tuple, tl.tuple]:
    """The logits and their offsets. A NaN among logits as they were given becomes -inf."""
    RUN: tl.constexpr = len(pieces) * _PIECE
    start = first + tl.arange(0, pieces[0].shape[0]) * RUN
    logits, offsets = (), ()
    for piece in tl.static_range(len(pieces)):
        columns = _columns(pieces[piece] if pieces[0].dtype == tl.int64 else pieces[piece].to(tl.float32))
        for column in tl.static_range(_PIECE):
            if pieces[0].dtype == tl.int64:
                logit = columns[column].to(tl.int32).to(tl.float32, bitcast=True)
                offsets += ((columns[column] >> 32).to(tl.int32),)
            else:
                logit = tl.where(columns[column] == columns[column], columns[column], float("-inf"))
                offsets += (start + (piece * _PIECE + column),)
            logits += (tl.where(size - start > piece * _PIECE + column, logit, float("nan")),)
    return logits, offsets


@triton.jit
def count_reaching(logits: tl.tuple, bar: tl.tensor, STRICTLY: tl.constexpr = False) -> tl.tensor:
    """For each thread. Counted in floats, which a GPU adds at twice the rate of integers."""
    count = tl.zeros(logits[0].shape, tl.float32)
    for index in tl.static_range(len(logits)):
        count += tl.where(logits[index] > bar if STRICTLY else logits[index] >= bar, 1.0, 0.0)
    return count.to(tl.int32)


@triton.jit
def append(
    held: tl.tensor, place: tl.tensor, logit: tl.tensor, offset: tl.tensor, is_kept: tl.tensor, ARCH: tl.constexpr
) -> tl.tensor:
    """Each thread that keeps its logit stores it at its own `place`. Return the next free places."""
    if ARCH:  # Triton takes ten seconds to lay out a long chain of its own stores.
        following = tl.inline_asm_elementwise(
            """{
            .reg .pred kept; .reg .b64 address; setp.ne.b32 kept, $5, 0; mad.wide.u32 address, $2, 8, $1;
            @kept st.global.v2.b32 [address], {$3, $4}; mov.b32 $0, $2; @kept add.s32 $0, $2, 1;
            }""",
            "=r,l,r,r,r,r",
            [held.to(tl.int64), place, logit.to(tl.int32, bitcast=True), offset, is_kept.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        tl.store(held + place, logit.to(tl.uint32, bitcast=True).to(tl.int64) | (offset.to(tl.int64) << 32), is_kept)
        following = place + is_kept.to(tl.int32)
    return following


@triton.jit
def _columns(piece: tl.tensor) -> tl.tuple:
    even, odd = piece.reshape(piece.shape[0], 2, 2, 2).split()
    zero_four, two_six = even.split()
    one_five, three_seven = odd.split()
    zero, four = zero_four.split()
    two, six = two_six.split()
    one, five = one_five.split()
    three, seven = three_seven.split()
    return zero, one, two, three, four, five, six, seven
