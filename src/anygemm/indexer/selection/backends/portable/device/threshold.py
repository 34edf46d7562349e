"""The search for a value that k of a block's logits reach. Each step is one count over its registers."""

import triton
import triton.language as tl

from anygemm.indexer.selection.backends.portable.device.candidates import count_reaching

_MARGIN = tl.constexpr(1 / 128)  # Of the interval, between a guess and either end.
_GUESSES = tl.constexpr(16)  # After these, halving the range of bits ends the search within 32 more steps.


@triton.jit
def find_threshold(logits: tl.tuple, count: tl.tensor, k: tl.tensor, most: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A value that k to `most` of `count` logits reach, and how many do. More do only by ties, fewer if that is all."""
    smallest = tl.full(logits[0].shape, float("inf"), tl.float32)
    largest = -smallest
    for index in tl.static_range(len(logits)):
        smallest = tl.where(logits[index] < smallest, logits[index], smallest)
        largest = tl.where(logits[index] > largest, logits[index], largest)
    low, high = _ordered(tl.min(smallest)), _ordered(tl.max(largest)) + 1
    # Regula falsi on the log of the odds of reaching a value, which is nearly linear for bell-shaped logits.
    aim = _log_odds(tl.minimum(count, (k + most) // 2), count)
    low_error, high_error = _log_odds(count, count) - aim, aim - _log_odds(count * 0, count)
    above_low, step, was_enough = count, count * 0, count < 0
    while (above_low > most) & (low + 1 < high):
        fraction = tl.minimum(tl.maximum(low_error / (low_error + high_error), _MARGIN), 1 - _MARGIN)
        guess = _ordered(_value(low) * (1 - fraction) + _value(high) * fraction)
        is_sound = (step < _GUESSES) & (guess > low) & (guess < high)
        middle = tl.where(is_sound, guess, (low >> 1) + (high >> 1) + (low & high & 1))
        above = tl.sum(count_reaching(logits, _value(middle)))
        is_enough, error = above >= k, tl.abs(_log_odds(above, count) - aim)
        decay = tl.where((step > 0) & (is_enough == was_enough), 0.5, 1.0)  # Or one end would stay where it is.
        low, above_low = tl.where(is_enough, middle, low), tl.where(is_enough, above, above_low)
        high = tl.where(is_enough, high, middle)
        low_error = tl.where(is_enough, error, low_error * decay)
        high_error = tl.where(is_enough, high_error * decay, error)
        step, was_enough = step + 1, is_enough
    return _value(low), above_low


@triton.jit
def _log_odds(above: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Up to a factor. The bits of a float are close enough to its logarithm."""
    return ((above + 0.5).to(tl.int32, bitcast=True) - (count - above + 0.5).to(tl.int32, bitcast=True)).to(tl.float32)


@triton.jit
def _ordered(value: tl.tensor) -> tl.tensor:
    """An integer that orders as the float does. Both zeros give 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value(ordered: tl.tensor) -> tl.tensor:
    return tl.where(ordered < 0, -ordered | -0x80000000, ordered).to(tl.float32, bitcast=True)
