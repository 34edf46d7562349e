"""Apply the weights' scales, with no rounding to 16 bits.

- "mx" and "nvfp4": they multiply the decoded weights, which BF16 holds exactly.
- "channel": the epilogue applies a row's one scale, as it does NVFP4's global ones.
- "promote": a K block is summed from zero, and then scaled and added to the sums.
- "rescale", for tiles with no registers for a second set of sums: a scale's power of two multiplies the weights, and
  the sums are kept in units of the rest of it, its mantissa. At each block they change to the new unit.

A lane's state has, for each of its rows, that unit and the flags of `decode.note_nans`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.device import decode
from anygemm.primitives import lanes, mma, ptx


@gluon.jit
def initial_state(SPEC: gl.constexpr) -> gl.tuple:
    ROWS: gl.constexpr = 2 * SPEC.strips
    return (gl.to_tensor(1.0),) * ROWS, (gl.to_tensor(0),) * ROWS


@gluon.jit
def final_factors(state: gl.tuple, SPEC: gl.constexpr) -> gl.tuple:
    """What each row's sums have yet to be multiplied by."""
    factors = ()
    for row in gl.static_range(len(state[0])):
        factor = state[0][row] * (decode.SMALL_SUMS if SPEC.is_fp16 or SPEC.scaling == "nvfp4" else 1.0)
        if not SPEC.is_fp4 or SPEC.scaling == "nvfp4":
            quads = lanes.ballot(state[1][row] != 0) >> (ptx.lane() & 28)
            factor = gl.where((quads & 15) != 0, float("nan"), factor)
        factors += (factor,)
    return factors


@gluon.jit
def split(scale: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """An FP32 scale as a factor for `decode.fp8` and a unit. The limits keep the factor and the weights normal."""
    exponent = gl.minimum(gl.maximum((scale >> 23) & 255, 17), 254 - decode.FP8_BIAS)
    value = scale.to(gl.float32, bitcast=True)
    unit = value * ((254 - exponent) << 23).to(gl.float32, bitcast=True)
    return gl.where(value == 0, 0, (exponent + decode.FP8_BIAS) * decode.EXPONENT_STEP), gl.where(value == 0, 1.0, unit)


@gluon.jit
def powers_of_two(words: gl.tuple, start: gl.tensor, end: gl.tensor, RUN: gl.constexpr) -> gl.tuple:
    """Each row's UE8M0 scale as a pair of BF16, for this lane's run of the four from `start`.

    Code 0 is the subnormal 2^-127, and 255 is NaN. Past the `end` of K the word may hold anything, and 0 is taken.
    """
    own = RUN * (ptx.lane() & 3)
    block = ptx.lane() & 3 if RUN == 32 else (start + own) >> 5 & 3
    selector, factors = gl.where(own < end - start, 0x4040 + 0x0101 * block, 0x4444), ()
    for row in gl.static_range(len(words)):
        pair = gl.maximum(mma.permute_bytes(words[row], gl.to_tensor(0), selector) * 128, 0x00400040)
        factors += (mma.multiply_add_pairs(pair, gl.to_tensor(0), pair),)  # Infinity times zero.
    return factors
