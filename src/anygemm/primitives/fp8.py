"""E4M3 and UE8M0 conversions for plain Triton kernels, which hold FP8 as bytes.

`ARCH` is NVIDIA's compute capability, or 0 on AMD and under the interpreter. Conversions are in software below 89.
"""

import triton
import triton.language as tl

# `to_mma_operand` leaves a software-decoded value low by 2^8, so a product of two is low by this.
SOFTWARE_PRODUCT_FACTOR = tl.constexpr(65536.0)


@triton.jit
def mma_pointer(codes: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """What to load for `to_mma_operand`. A cast after the load would send the tile through registers."""
    return codes.to(tl.pointer_type(tl.float8e4nv)) if ARCH >= 89 else codes


@triton.jit
def to_mma_operand(codes: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """FP8 where the tensor cores take it. Elsewhere FP16, exact but low by 2^8, with the NaN code read as 480."""
    if ARCH >= 89:
        values = codes
    elif ARCH >= 80:
        # Sign-extend each byte to 16 bits, shift it into place and clear the second copy of the sign.
        values = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high;
            prmt.b32 low, $2, 0, 0x9180; shl.b32 low, low, 7; prmt.b32 high, $2, 0, 0xb3a2; shl.b32 high, high, 7;
            and.b32 $0, low, 0xbf80bf80; and.b32 $1, high, 0xbf80bf80;
            }""",
            "=r,=r,r",
            [codes],
            tl.float16,
            is_pure=True,
            pack=4,
        )
    else:
        values = _to_small_half(codes)
    return values


@triton.jit
def split_pairs(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For NVIDIA before SM89: `to_mma_operand` of the low and of the high code in each 16-bit integer."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 low, high;
        prmt.b32 low, $2, 0, 0xa280; shl.b32 low, low, 7; prmt.b32 high, $2, 0, 0xb391; shl.b32 high, high, 7;
        and.b32 $0, low, 0xbf80bf80; and.b32 $1, high, 0xbf80bf80;
        }""",
        "=r,=r,r",
        [pairs],
        (tl.float16, tl.float16),
        is_pure=True,
        pack=2,
    )


@triton.jit
def decode_fp8(codes: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH >= 89:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        values = tl.where((codes & 0x7F) == 0x7F, float("nan"), _to_small_half(codes).to(tl.float32) * 256.0)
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
def decode_ue8m0(codes: tl.tensor) -> tl.tensor:
    """2^(code - 127). The top mantissa bit makes code 0 the subnormal 2^-127, and code 255 NaN."""
    exponents = codes.to(tl.int32)
    mantissas = tl.where((exponents == 0) | (exponents == 255), 1 << 22, 0)
    return ((exponents << 23) | mantissas).to(tl.float32, bitcast=True)


@triton.jit
def _to_small_half(codes: tl.tensor) -> tl.tensor:
    wide = codes.to(tl.uint16)
    return (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
