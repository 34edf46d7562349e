"""The search for a value that k of a CTA's logits reach. Each step is one count over its registers."""

import triton
import triton.language as tl

from anygemm.indexer.selection.backends.portable.device.candidates import count_at_least
from anygemm.primitives.float_order import from_ordered, to_ordered

_MARGIN = tl.constexpr(1 / 128)  # A guess stays at least this fraction of the interval away from its ends.
_MAX_GUESSES = tl.constexpr(16)  # After this many guesses, bisection of the bits ends the search within 32 steps.


@triton.jit
def find_threshold(
    logits: tl.tuple, count: tl.tensor, k: tl.tensor, max_kept: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A value that between k and `max_kept` of the `count` logits reach, and how many do.

    That number is above `max_kept` only through ties, and below k only if `count` is.
    """
    smallest = tl.full(logits[0].shape, float("inf"), tl.float32)
    largest = -smallest
    for index in tl.static_range(len(logits)):
        smallest = tl.where(logits[index] < smallest, logits[index], smallest)
        largest = tl.where(logits[index] > largest, logits[index], largest)
    low, high = to_ordered(tl.min(smallest)), to_ordered(tl.max(largest)) + 1
    # Regula falsi on the log of the odds of reaching a value, which is nearly linear for bell-shaped logits.
    target = _log_odds(tl.minimum(count, (k + max_kept) // 2), count)
    low_error, high_error = _log_odds(count, count) - target, target - _log_odds(count * 0, count)
    above_low, step, was_enough = count, count * 0, count < 0
    while (above_low > max_kept) & (low + 1 < high):
        fraction = tl.minimum(tl.maximum(low_error / (low_error + high_error), _MARGIN), 1 - _MARGIN)
        guess = to_ordered(from_ordered(low) * (1 - fraction) + from_ordered(high) * fraction)
        uses_guess = (step < _MAX_GUESSES) & (guess > low) & (guess < high)
        middle = tl.where(uses_guess, guess, (low >> 1) + (high >> 1) + (low & high & 1))
        above = tl.sum(count_at_least(logits, from_ordered(middle)))
        is_enough, error = above >= k, tl.abs(_log_odds(above, count) - target)
        # The Illinois rule: without it, one end of the interval would never move.
        decay = tl.where((step > 0) & (is_enough == was_enough), 0.5, 1.0)
        low, above_low = tl.where(is_enough, middle, low), tl.where(is_enough, above, above_low)
        high = tl.where(is_enough, high, middle)
        low_error = tl.where(is_enough, error, low_error * decay)
        high_error = tl.where(is_enough, high_error * decay, error)
        step, was_enough = step + 1, is_enough
    return from_ordered(low), above_low


@triton.jit
def _log_odds(above: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Roughly `log(above / (count - above))` times a constant: a float's bits are close to its logarithm."""
    return ((above + 0.5).to(tl.int32, bitcast=True) - (count - above + 0.5).to(tl.int32, bitcast=True)).to(tl.float32)
