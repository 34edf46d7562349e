"""Integer arithmetic for sizes."""

import math


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def align(x: int, y: int) -> int:
    """Round `x` up to a multiple of `y`."""
    return (x + y - 1) // y * y


def next_power_of_two(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()


def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def lowest_bit(x: int) -> int:
    """The largest power of two that divides `x`."""
    return x & -x


def reciprocal(divisor: int) -> int:
    """The r for which `x // divisor == (x * r) >> 62` holds for every x and divisor below 2^31."""
    return ceil_div(1 << 62, divisor)


def rising(first: float, last: float, steps_an_octave: int) -> list[float]:
    """A geometric series, for sampling sizes."""
    steps = round(math.log2(last / first) * steps_an_octave)
    return [first * 2 ** (step / steps_an_octave) for step in range(steps + 1)]
