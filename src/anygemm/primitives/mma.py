"""The warp-level `mma.sync` in 16 bits, and the conversions that feed it, on a thread's registers one by one.

A warp multiplies a 16x16 A by a 16x8 B. Lane l is in quad `l // 4`. It holds A's rows `quad` and `quad + 8`, B's
column `quad`, and in those two rows the result's columns `l % 4 * 2` and the next. A word holds a pair of numbers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.primitives.ptx import scoped


@gluon.jit
def multiply(upper: gl.tuple, lower: gl.tuple, b: gl.tuple, sums: gl.tuple, IS_BF16: gl.constexpr = False) -> gl.tuple:
    """Each operand is two words. The lanes of a quad may share K in any way, provided that A and B agree."""
    KIND: gl.constexpr = "bf16" if IS_BF16 else "f16"
    TEXT: gl.constexpr = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{KIND}.{KIND}.f32 {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, "
        "{$10, $11, $12, $13};"
    )
    operands = (upper[0], lower[0], upper[1], lower[1]) + b + sums
    return gl.inline_asm_elementwise(
        TEXT, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", operands, (gl.float32,) * 4, is_pure=False, pack=1
    )


@gluon.jit
def permute_bytes(low: gl.tensor, high: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """Each of the selector's four digits picks one of the eight bytes, or with 8 added, copies of that byte's sign."""
    operands = low, high, gl.to_tensor(selector)
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, gl.int32, is_pure=True, pack=1)


@gluon.jit
def multiply_add_pairs(left: gl.tensor, right: gl.tensor, addend: gl.tensor) -> gl.tensor:
    """In BF16, with subnormals."""
    TEXT: gl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [left, right, addend], gl.int32, is_pure=True, pack=1)


@gluon.jit
def multiply_pairs(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """Before SM90 BF16 has no plain product, so this adds -0."""
    return multiply_add_pairs(left, right, gl.to_tensor(-0x7FFF8000))


@gluon.jit
def multiply_by_half(pair: gl.tensor, factors: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """A pair of BF16 times one half of another, which SM90's multiplier picks at no cost."""
    TEXT: gl.constexpr = f""".reg .b16 half0, half1; .reg .b32 both; mov.b32 {{half0, half1}}, $2;
        mov.b32 both, {{half{HALF}, half{HALF}}}; mul.rn.bf16x2 $0, $1, both;"""
    return gl.inline_asm_elementwise(scoped(TEXT), "=r,r,r", [pair, factors], gl.int32, is_pure=True, pack=1)


@gluon.jit
def reciprocal(value: gl.tensor) -> gl.tensor:
    """Of a normal number, to one unit in the last place, and exactly for a power of two."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [value], gl.float32, is_pure=True, pack=1)


@gluon.jit
def widen_fp8(codes: gl.tensor) -> gl.tuple:
    """A word of four E4M3 codes as two words of FP16."""
    TEXT: gl.constexpr = """.reg .b16 low, high; mov.b32 {low, high}, $2;
        cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high;"""
    return gl.inline_asm_elementwise(scoped(TEXT), "=r,=r,r", [codes], (gl.int32,) * 2, is_pure=True, pack=1)


@gluon.jit
def round_to_fp8(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    """Two FP32 numbers, rounded to E4M3, as a word of FP16."""
    TEXT: gl.constexpr = ".reg .b16 codes; cvt.rn.satfinite.e4m3x2.f32 codes, $2, $1; cvt.rn.f16x2.e4m3x2 $0, codes;"
    return gl.inline_asm_elementwise(scoped(TEXT), "=r,f,f", [low, high], gl.int32, is_pure=True, pack=1)


@gluon.jit
def larger_magnitudes(left: gl.tensor, right: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """In each half of two words of 16-bit floats. A NaN wins, and the signs mean nothing."""
    KIND: gl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
    TEXT: gl.constexpr = f"max.NaN.xorsign.abs.{KIND} $0, $1, $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [left, right], gl.int32, is_pure=True, pack=1)


@gluon.jit
def unpack(word: gl.tensor, DTYPE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Its two 16-bit floats in FP32."""
    if DTYPE.is_bf16():
        low, high = (word << 16).to(gl.float32, bitcast=True), (word & -65536).to(gl.float32, bitcast=True)
    else:
        TEXT: gl.constexpr = ".reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high;"
        low, high = gl.inline_asm_elementwise(scoped(TEXT), "=f,=f,r", [word], (gl.float32,) * 2, is_pure=True, pack=1)
    return low, high


@gluon.jit
def pack(low: gl.tensor, high: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The inverse of `unpack`, rounding to the nearest."""
    KIND: gl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
    TEXT: gl.constexpr = f"cvt.rn.{KIND}.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(TEXT, "=r,f,f", [low, high], gl.int32, is_pure=True, pack=1)
