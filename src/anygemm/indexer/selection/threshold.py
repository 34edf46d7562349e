"""The search for a value that k of a block's logits reach. Each step is one count over its registers."""

import triton
import triton.language as tl

from anygemm.indexer.selection.candidates import count_reaching

_GUESSES = tl.constexpr(12)  # After these, halving the range of bits ends the search within 32 more steps.


@triton.jit
def find_threshold(logits: tl.tuple, count: tl.tensor, k: tl.tensor, most: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A value that k to `most` of `count` logits reach, and how many do. More do only by ties, fewer if that is all."""
    smallest = tl.full(logits[0].shape, float("inf"), tl.float32)
    largest = -smallest
    for index in tl.static_range(len(logits)):
        smallest = tl.where(logits[index] < smallest, logits[index], smallest)
        largest = tl.where(logits[index] > largest, logits[index], largest)
    low, high = _ordered(tl.min(smallest)), _ordered(tl.max(largest)) + 1
    above_low, above_high, step = count, count * 0, count * 0
    while (above_low > most) & (low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        if step < _GUESSES:
            # As if the logits were spread evenly between the two ends, but never close to either.
            fraction = (above_low - (k + most) * 0.5) / (above_low - above_high)
            fraction = tl.minimum(tl.maximum(fraction, 0.0625), 0.9375)
            guess = _ordered(_value(low) * (1 - fraction) + _value(high) * fraction)
            middle = tl.where((guess > low) & (guess < high), guess, middle)
        above = tl.sum(count_reaching(logits, _value(middle)))
        is_enough = above >= k
        low, above_low = tl.where(is_enough, middle, low), tl.where(is_enough, above, above_low)
        high, above_high = tl.where(is_enough, high, middle), tl.where(is_enough, above_high, above)
        step += 1
    return _value(low), above_low


@triton.jit
def _ordered(value: tl.tensor) -> tl.tensor:
    """An integer that orders as the float does. Both zeros give 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value(ordered: tl.tensor) -> tl.tensor:
    return tl.where(ordered < 0, -ordered | -0x80000000, ordered).to(tl.float32, bitcast=True)
