"""E4M3 and UE8M0 conversions for plain Triton kernels, which hold FP8 as bytes.

`ARCH` is NVIDIA's compute capability, or 0 on AMD and under the interpreter. Conversions are in software below 89.
"""

import triton
import triton.language as tl

# In software, `to_mma_operand` gives values times 2^-8, so a product of two must be multiplied by this.
SOFTWARE_PRODUCT_FACTOR = tl.constexpr(65536.0)

# Four codes to FP16. Only NaN's magnitude carries into bit 7, which becomes the exponent's top bit. Each byte is then
# joined with its sign and shifted into place.
_DECODE = """{{
    .reg .b32 magnitudes, carries, low, high;
    and.b32 magnitudes, $2, 0x7f7f7f7f; add.u32 carries, magnitudes, 0x01010101;
    and.b32 carries, carries, 0x80808080; or.b32 magnitudes, magnitudes, carries;
    prmt.b32 low, magnitudes, $2, {}; shl.b32 low, low, 7; prmt.b32 high, magnitudes, $2, {}; shl.b32 high, high, 7;
    and.b32 $0, low, 0xff80ff80; and.b32 $1, high, 0xff80ff80;
}}"""
_ENCODE_WORD = tl.constexpr("""{
    .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high};
}""")
_DECODE_IN_ORDER = tl.constexpr(_DECODE.format("0xd1c0", "0xf3e2"))
_DECODE_EVEN_AND_ODD = tl.constexpr(_DECODE.format("0xe2c0", "0xf3d1"))


@triton.jit
def mma_pointer(codes: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """The pointer to load from for `to_mma_operand`. A cast after the load would send the tile through registers."""
    return codes.to(tl.pointer_type(tl.float8e4nv)) if ARCH >= 89 else codes


@triton.jit
def to_mma_operand(codes: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """FP8 where the tensor cores take it. Elsewhere FP16 that is exactly the value times 2^-8."""
    if ARCH >= 89:
        values = codes
    elif ARCH >= 80:
        values = tl.inline_asm_elementwise(_DECODE_IN_ORDER, "=r,=r,r", [codes], tl.float16, is_pure=True, pack=4)
    else:
        values = _to_small_half(codes)
    return values


@triton.jit
def split_pairs(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For NVIDIA before SM89: `to_mma_operand` of the low and of the high code in each 16-bit integer."""
    return tl.inline_asm_elementwise(_DECODE_EVEN_AND_ODD, "=r,=r,r", [pairs], (tl.float16,) * 2, is_pure=True, pack=2)


@triton.jit
def decode_fp8(codes: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH >= 89:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        values = _to_small_half(codes).to(tl.float32) * 256.0
    return values


@triton.jit
def encode_fp8(values: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Round FP32 to the nearest code, ties to even, saturating at 448."""
    if ARCH >= 89:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        magnitude = tl.minimum(tl.abs(values), 448.0)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + ((bits >> 20) & 1) - (120 << 23)) >> 20
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF  # FP32 steps by 2^-9 at 2^14.
        code = tl.where(values != values, 0x7F, tl.where(magnitude < 0.015625, subnormal, normal))
        codes = (code | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return codes


@triton.jit
def encode_fp8_word(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Four codes in a uint32, with the first in its low byte.

    Do not widen and shift the codes of the hardware's conversion: ptxas 12.8 then reads a register that nothing wrote.
    """
    if ARCH >= 89:
        word = tl.inline_asm_elementwise(_ENCODE_WORD, "=r,f,f,f,f", [a, b, c, d], tl.uint32, is_pure=True, pack=1)
    else:
        low = encode_fp8(a, ARCH).to(tl.uint32) | encode_fp8(b, ARCH).to(tl.uint32) << 8
        word = low | encode_fp8(c, ARCH).to(tl.uint32) << 16 | encode_fp8(d, ARCH).to(tl.uint32) << 24
    return word


@triton.jit
def decode_ue8m0(codes: tl.tensor) -> tl.tensor:
    """2^(code - 127). The top mantissa bit makes code 0 the subnormal 2^-127, and code 255 NaN."""
    exponents = codes.to(tl.int32)
    mantissas = tl.where((exponents == 0) | (exponents == 255), 1 << 22, 0)
    return ((exponents << 23) | mantissas).to(tl.float32, bitcast=True)


@triton.jit
def _to_small_half(codes: tl.tensor) -> tl.tensor:
    wide = codes.to(tl.uint16)
    magnitude = wide & 0x7F
    is_nan = (magnitude + 1) & 0x80  # It becomes the exponent's top bit.
    return (((wide & 0x80) << 8) | ((is_nan | magnitude) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
