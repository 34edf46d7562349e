"""E2M1 conversions for plain Triton kernels. A code is the low four bits of an integer.

Placed at the low end of a wider float's exponent, a code's bits read as its value times a power of two.
"""

import triton
import triton.language as tl

# `expand_quads` gives weights times 2^-5, and `expand_fp8_quads` tokens times 2^5. With a smaller factor the smallest
# weight would not be exact in BF16. This one leaves room to fold in scales up to 2^6.
_LARGEST_FOLDED = tl.constexpr(133)
_INFINITE = tl.constexpr(255)
_TOKEN_FACTOR = tl.constexpr(2.0**125)
# The largest E4M3 scale times 2^119 fits BF16. NVFP4's weights then come times 2^-7, and their products times 2^-2.
_NVFP4_FACTOR = tl.constexpr(2.0**119)
NVFP4_PRODUCT_FACTOR = tl.constexpr(4.0)


@triton.jit
def decode_fp4(codes: tl.tensor) -> tl.tensor:
    """The values of the codes, in FP16."""
    wide = codes.to(tl.uint16)
    return (((wide & 8) << 12) | ((wide & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def encode_fp4(values: tl.tensor) -> tl.tensor:
    """Round FP32 to the nearest code, ties to even, saturating at 6. NaN and what rounds to zero give code 0."""
    magnitude = tl.minimum(tl.abs(values), 6.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = (bits + 0x1FFFFF + ((bits >> 22) & 1) - (126 << 23)) >> 22
    subnormal = (magnitude + 4194304.0).to(tl.int32, bitcast=True) & 3  # FP32 steps by a half at 2^22.
    code = tl.where(values != values, 0, tl.where(magnitude < 1.0, subnormal, normal))
    return tl.where(values < -0.25, code | 8, code)


@triton.jit
def fold_factor(exponents: tl.tensor) -> tl.tensor:
    """The bits of the BF16 factors by which `expand_quads` applies UE8M0 scales, or infinity where too large."""
    return tl.minimum(exponents + (_INFINITE - 1 - _LARGEST_FOLDED), _INFINITE) << 7


@triton.jit
def fold_nvfp4_factor(scales: tl.tensor) -> tl.tensor:
    """Likewise for E4M3 scales, given in FP32."""
    return (scales * _NVFP4_FACTOR).to(tl.int32, bitcast=True) >> 16


@triton.jit
def expand_quads(quads: tl.tensor, factors: tl.tensor, ARCH: tl.constexpr) -> tl.tuple:
    """Decode the four codes of each 16-bit integer and scale them exactly, to BF16 (FP32 in the interpreter)."""
    if ARCH >= 80:
        # One multiplication puts a copy of a code at the sign and another at the low end of the exponent.
        values = tl.inline_asm_elementwise(
            """{
            .reg .b32 high, zero, c0, c1, c2, c3;
            shr.u32 high, $4, 8; mov.b32 zero, 0x80008000;
            and.b32 c0, $4, 0x000f000f; mul.lo.u32 c0, c0, 0x1040; and.b32 c0, c0, 0x81c081c0;
            and.b32 c1, $4, 0x00f000f0; mul.lo.u32 c1, c1, 0x0104; and.b32 c1, c1, 0x81c081c0;
            and.b32 c2, high, 0x000f000f; mul.lo.u32 c2, c2, 0x1040; and.b32 c2, c2, 0x81c081c0;
            and.b32 c3, high, 0x00f000f0; mul.lo.u32 c3, c3, 0x0104; and.b32 c3, c3, 0x81c081c0;
            fma.rn.bf16x2 $0, c0, $5, zero; fma.rn.bf16x2 $1, c1, $5, zero;
            fma.rn.bf16x2 $2, c2, $5, zero; fma.rn.bf16x2 $3, c3, $5, zero;
            }""",
            "=r,=r,=r,=r,r,r",
            [quads, factors.to(tl.uint16)],
            (tl.bfloat16,) * 4,
            is_pure=True,
            pack=2,
        )
    else:
        values = ()
        for place in tl.static_range(4):
            code = (quads.to(tl.int32) >> (4 * place)) & 0xF
            values += (_from_bf16_bits((code * 0x1040) & 0x81C0) * _from_bf16_bits(factors),)
    return values


@triton.jit
def expand_fp8_quads(quads: tl.tensor, ARCH: tl.constexpr) -> tl.tuple:
    """Decode the four E4M3 codes of each 32-bit integer: the tokens by which `expand_quads` is multiplied."""
    if ARCH >= 80:
        # Sign-extend a byte of each word to 16 bits, shift it into place and clear the other copies of the sign.
        # NaN's code then reads as 480, and alone overflows when multiplied by `edge`. Infinity times zero is NaN.
        values = tl.inline_asm_elementwise(
            """{
            .reg .b32 factor, edge, zero, c0, c1, c2, c3, e0, e1, e2, e3;
            mov.b32 factor, 0x7e007e00; mov.b32 edge, 0x78907890; mov.b32 zero, 0x80008000;
            prmt.b32 c0, $4, $5, 0xc480; shl.b32 c0, c0, 4; and.b32 c0, c0, 0x87f087f0;
            prmt.b32 c1, $4, $5, 0xd591; shl.b32 c1, c1, 4; and.b32 c1, c1, 0x87f087f0;
            prmt.b32 c2, $4, $5, 0xe6a2; shl.b32 c2, c2, 4; and.b32 c2, c2, 0x87f087f0;
            prmt.b32 c3, $4, $5, 0xf7b3; shl.b32 c3, c3, 4; and.b32 c3, c3, 0x87f087f0;
            fma.rn.bf16x2 c0, c0, factor, zero; fma.rn.bf16x2 e0, c0, edge, zero; fma.rn.bf16x2 $0, e0, zero, c0;
            fma.rn.bf16x2 c1, c1, factor, zero; fma.rn.bf16x2 e1, c1, edge, zero; fma.rn.bf16x2 $1, e1, zero, c1;
            fma.rn.bf16x2 c2, c2, factor, zero; fma.rn.bf16x2 e2, c2, edge, zero; fma.rn.bf16x2 $2, e2, zero, c2;
            fma.rn.bf16x2 c3, c3, factor, zero; fma.rn.bf16x2 e3, c3, edge, zero; fma.rn.bf16x2 $3, e3, zero, c3;
            }""",
            "=r,=r,=r,=r,r,r",
            [quads],
            (tl.bfloat16,) * 4,
            is_pure=True,
            pack=2,
        )
    else:
        values = ()
        for place in tl.static_range(4):
            code = (quads << (24 - 8 * place)) >> 24
            value = _from_bf16_bits((code << 4) & 0x87F0) * _TOKEN_FACTOR
            values += (tl.where((code & 0x7F) == 0x7F, float("nan"), value),)
    return values


@triton.jit
def _from_bf16_bits(bits: tl.tensor) -> tl.tensor:
    return (bits << 16).to(tl.float32, bitcast=True)
