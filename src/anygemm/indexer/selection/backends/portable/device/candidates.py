"""How a CTA holds logits: as a tuple of vectors over its threads, so that each thread has consecutive ones.

Compacting them in order then takes one scan over the threads, where a single tensor would take one over every value.
NaN fails every comparison, so it marks an empty entry. In memory, a candidate is 64 bits: the logit in the low half,
and its offset in the row in the high half.
"""

import triton
import triton.language as tl

_FRAGMENT = tl.constexpr(8)  # Values for each thread in one load, which is coalesced and transposed in smem.


@triton.jit
def start_loading(
    source: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    PER_THREAD: tl.constexpr,
    THREADS: tl.constexpr,
) -> tl.tuple:
    """Issue the loads of logits or candidates from index `first`. `unpack` takes the fragments that this returns."""
    index = tl.arange(0, THREADS)[:, None] * PER_THREAD + tl.arange(0, _FRAGMENT)[None, :]
    pointers = source + (index.to(tl.int64) + first) * stride
    fragments = ()
    for fragment in tl.static_range(0, PER_THREAD, _FRAGMENT):
        fragments += (
            tl.load(pointers + fragment * tl.cast(stride, tl.int64), index < size - first - fragment, other=0),
        )
    return fragments


@triton.jit
def unpack(fragments: tl.tuple, first: tl.tensor, size: tl.tensor) -> tuple[tl.tuple, tl.tuple]:
    """The logits and their offsets. A NaN in the input becomes -inf, and entries past `size` become NaN."""
    PER_THREAD: tl.constexpr = len(fragments) * _FRAGMENT
    start = first + tl.arange(0, fragments[0].shape[0]) * PER_THREAD
    logits, offsets = (), ()
    for fragment in tl.static_range(len(fragments)):
        columns = _columns(
            fragments[fragment] if fragments[0].dtype == tl.int64 else fragments[fragment].to(tl.float32)
        )
        for column in tl.static_range(_FRAGMENT):
            if fragments[0].dtype == tl.int64:
                logit = columns[column].to(tl.int32).to(tl.float32, bitcast=True)
                offsets += ((columns[column] >> 32).to(tl.int32),)
            else:
                logit = tl.where(columns[column] == columns[column], columns[column], float("-inf"))
                offsets += (start + (fragment * _FRAGMENT + column),)
            logits += (tl.where(size - start > fragment * _FRAGMENT + column, logit, float("nan")),)
    return logits, offsets


@triton.jit
def count_at_least(logits: tl.tuple, threshold: tl.tensor, STRICTLY: tl.constexpr = False) -> tl.tensor:
    """A count for each thread. It is summed in floats, which a GPU adds at twice the rate of integers."""
    count = tl.zeros(logits[0].shape, tl.float32)
    for index in tl.static_range(len(logits)):
        count += tl.where(logits[index] > threshold if STRICTLY else logits[index] >= threshold, 1.0, 0.0)
    return count.to(tl.int32)


@triton.jit
def append(
    scratch: tl.tensor,
    destination: tl.tensor,
    logit: tl.tensor,
    offset: tl.tensor,
    is_kept: tl.tensor,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Each thread that keeps its logit stores it at its own `destination`. Return each thread's next destination."""
    if ARCH:  # On NVIDIA, in PTX: Triton takes ten seconds to choose layouts for a long chain of `tl.store`s.
        next_destination = tl.inline_asm_elementwise(
            """{
            .reg .pred kept; .reg .b64 address; setp.ne.b32 kept, $5, 0; mad.wide.u32 address, $2, 8, $1;
            @kept st.global.v2.b32 [address], {$3, $4}; mov.b32 $0, $2; @kept add.s32 $0, $2, 1;
            }""",
            "=r,l,r,r,r,r",
            [scratch.to(tl.int64), destination, logit.to(tl.int32, bitcast=True), offset, is_kept.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        tl.store(
            scratch + destination, logit.to(tl.uint32, bitcast=True).to(tl.int64) | (offset.to(tl.int64) << 32), is_kept
        )
        next_destination = destination + is_kept.to(tl.int32)
    return next_destination


@triton.jit
def _columns(fragment: tl.tensor) -> tl.tuple:
    """Split [threads, 8] into eight vectors. Triton can only split an axis of two."""
    even, odd = fragment.reshape(fragment.shape[0], 2, 2, 2).split()
    zero_four, two_six = even.split()
    one_five, three_seven = odd.split()
    zero, four = zero_four.split()
    two, six = two_six.split()
    one, five = one_five.split()
    three, seven = three_seven.split()
    return zero, one, two, three, four, five, six, seven
