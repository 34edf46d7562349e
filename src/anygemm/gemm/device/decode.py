"""Weights to pairs of 16-bit floats, with no conversion instruction.

A byte permutation extends each code's sign to 16 bits. A shift then puts its exponent at the low end of the float's,
which makes subnormals right too, and a mask drops the rest. The result is too small by a power of two.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.primitives import mma, ptx

SMALL_SUMS = gl.constexpr(256.0)  # What the sums lack with NVFP4, and where FP8 is decoded to FP16.
FP8_BIAS = gl.constexpr(120)  # In BF16, FP8 is too small by 2 to this power.
EXPONENT_STEP = gl.constexpr(0x00800080)  # Of a pair of BF16.
FP8_FACTOR = gl.constexpr((127 + FP8_BIAS.value) * EXPONENT_STEP.value)  # These two restore the values.
FP4_FACTOR = gl.constexpr((127 + 126) * EXPONENT_STEP.value)
_NAN_FACTOR = gl.constexpr(0x7B107B10)  # 1.125 times 2^119.

# Masks, as signed words.
_FP8_IN_FP16 = gl.constexpr(0xBF80BF80 - 2**32)
_FP8_IN_BF16 = gl.constexpr(0x87F087F0 - 2**32)
_FP4_IN_BF16 = gl.constexpr(0x81C081C0 - 2**32)
_TOP_BITS = gl.constexpr(0x80808080 - 2**32)


@gluon.jit
def fp8(word: gl.tensor, factor: gl.tensor, zero: gl.tensor, IS_FP16: gl.constexpr) -> gl.tuple:
    """Four codes as two pairs. BF16 is multiplied by `factor`, as its products would underflow, and added to `zero`."""
    pairs = ()
    for selector in gl.static_range(0x9180, 0xB3A3, 0x2222):
        extended = mma.permute_bytes(word, word, selector)
        if IS_FP16:
            pairs += ((extended << 7) & _FP8_IN_FP16,)
        else:
            pairs += (mma.multiply_add_pairs((extended << 4) & _FP8_IN_BF16, factor, zero),)
    return pairs


@gluon.jit
def mxfp8(words: gl.tuple, factors: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    """This lane's pair of every eight codes in a quad's words, in BF16 and times that half of `factors`.

    NaN reads as 480, which alone overflows by _NAN_FACTOR. Infinity times zero then makes the lane's scale NaN.
    """
    TEXT: gl.constexpr = f""".reg .b16 half0, half1; .reg .b32 both; mov.b32 {{half0, half1}}, $2;
        mov.b32 both, {{half{HALF}, half{HALF}}}; fma.rn.bf16x2 $0, $1, $3, both;"""
    pairs, scaled = (), ()
    for index in gl.static_range(0, len(words), 2):
        pairs += (_fp8_pair(words[index], words[index + 1], 0x9180 + 0x2222 * (ptx.lane() & 3)),)
    largest = pairs[0]  # type: ignore[misc]
    for index in gl.static_range(1, len(pairs)):
        largest = mma.larger_magnitudes(largest, pairs[index], gl.bfloat16)
    operands = mma.multiply_pairs(largest, gl.to_tensor(_NAN_FACTOR)), factors, gl.to_tensor(0)
    factor = gl.inline_asm_elementwise(ptx.scoped(TEXT), "=r,r,r,r", operands, gl.int32, is_pure=True, pack=1)
    for index in gl.static_range(len(pairs)):
        scaled += (mma.multiply_pairs(pairs[index], factor),)
    return scaled


@gluon.jit
def _fp8_pair(low: gl.tensor, high: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """The values of the two codes that the selector extends to 16 bits, in BF16."""
    extended = mma.permute_bytes(low, high, selector)
    return mma.multiply_pairs((extended << 4) & _FP8_IN_BF16, gl.to_tensor(FP8_FACTOR))


@gluon.jit
def note_nans(flags: gl.tensor, words: gl.tuple) -> gl.tensor:
    """`fp8` reads NaN as 480. Adding 1 flips a code's top bit only for NaN, or beside one. The flags are 0 if none."""
    for index in gl.static_range(len(words)):
        flags |= (words[index] + 0x01010101) ^ words[index]
    return flags & _TOP_BITS


@gluon.jit
def fp4(word: gl.tensor, factor: gl.tensor, RESTORES: gl.constexpr) -> gl.tuple:
    """Eight codes as four pairs of BF16, times `factor`. RESTORES first multiplies them by FP4_FACTOR."""
    pairs = ()
    for selector in gl.static_range(0xC480, 0xF7B4, 0x1111):
        pair = fp4_byte(word, selector)
        if RESTORES:
            pair = mma.multiply_pairs(pair, gl.to_tensor(FP4_FACTOR))
        pairs += (mma.multiply_pairs(pair, factor),)
    return pairs


@gluon.jit
def fp4_byte(word: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """One of `fp4`'s pairs, before its factor: that of byte b, for the selector `0xC480 + 0x1111 * b`."""
    return (mma.permute_bytes(word << 4, word, selector) << 2) & _FP4_IN_BF16


@gluon.jit
def ue8m0_factors(word: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """The two exponents that the selector extends with zeros. Code 0 is the subnormal 2^-127, and 255 is NaN."""
    TEXT: gl.constexpr = "max.bf16x2 $0, $1, $2;"
    operands = mma.permute_bytes(word, gl.to_tensor(0), selector) * 128, gl.to_tensor(0x00400040)
    pair = gl.inline_asm_elementwise(TEXT, "=r,r,r", operands, gl.int32, is_pure=True, pack=1)
    return mma.multiply_add_pairs(pair, gl.to_tensor(0), pair)  # Infinity times zero.


@gluon.jit
def fp4_factor(word: gl.tensor) -> gl.tensor:
    """This lane's E4M3 scale of the word's four, as a factor for `fp4`. To fit BF16, it lacks SMALL_SUMS."""
    return fp4_factors(word, 0x8080 + 0x1111 * (ptx.lane() & 3))


@gluon.jit
def fp4_factors(word: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """Likewise for the two scales that the selector extends to 16 bits."""
    return mma.multiply_pairs(_fp8_pair(word, word, selector), gl.to_tensor(FP4_FACTOR - 8 * EXPONENT_STEP))
