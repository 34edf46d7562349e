"""Attention's two `wgmma`s, on a thread's registers one by one, as `primitives.wgmma` lays them out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.attention.backends.hopper import records
from anygemm.primitives import wgmma

_CHUNK = records.CHUNK_BYTES // 16  # In a descriptor's units.
_HIGH_WORD = "0x40000040"  # 1024 bytes from one group of 8 rows to the next, and the 128-byte swizzle.


@gluon.constexpr_function
def _scores_text(chunks: int, is_bf16: bool) -> str:
    kind, results = "bf16" if is_bf16 else "f16", ", ".join([f"${index}" for index in range(32)])
    text = "{ .reg .b64 left, right; .reg .b32 low; wgmma.fence.sync.aligned;\n"
    for step in range(4 * chunks):
        for name, operand in (("left", 32), ("right", 33)):
            offset = step // 4 * _CHUNK + step % 4 * 2
            text += f"add.s32 low, ${operand}, {offset}; mov.b64 {name}, {{low, {_HIGH_WORD}}};\n"
        text += f"wgmma.mma_async.sync.aligned.m64n64k16.f32.{kind}.{kind} {{{results}}}, left, right, "
        text += f"{int(step > 0)}, 1, 1, 0, 0;\n"
    return text + "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"


@gluon.jit
def scores(queries: gl.tensor, keys: gl.tensor, CHUNKS: gl.constexpr, DTYPE: gl.constexpr) -> gl.tuple:
    """Of the 64 heads and the 64 keys at these addresses. It waits for them."""
    TEXT: gl.constexpr = _scores_text(CHUNKS, DTYPE.is_bf16())
    operands = wgmma.descriptor(queries), wgmma.descriptor(keys)
    return gl.inline_asm_elementwise(TEXT, "=f," * 32 + "r,r", operands, (gl.float32,) * 32, is_pure=False, pack=1)


@gluon.constexpr_function
def _values_text(step: int, is_bf16: bool) -> str:
    """The values are MN-major: a step is 16 of their rows, and the descriptor gives the distance between chunks."""
    kind, results = "bf16" if is_bf16 else "f16", ", ".join([f"${index}" for index in range(128)])
    return (
        f"{{ .reg .b64 right; .reg .b32 low; add.s32 low, $260, {(_CHUNK << 16) + 128 * step}; "
        f"mov.b64 right, {{low, {_HIGH_WORD}}}; wgmma.fence.sync.aligned; "
        f"wgmma.mma_async.sync.aligned.m64n256k16.f32.{kind}.{kind} {{{results}}}, {{$256, $257, $258, $259}}, right, "
        f"1, 1, 1, 1; {'wgmma.commit_group.sync.aligned;' * (step == 3)} }}"
    )


@gluon.jit
def add_values(
    totals: gl.tuple, probabilities: gl.tuple, values: gl.tensor, STEP: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tuple:
    """Start to add 256 columns of 16 of a block's keys. After the fourth STEP, `wgmma.finish` waits for all."""
    TEXT: gl.constexpr = _values_text(STEP, DTYPE.is_bf16())
    CONSTRAINTS: gl.constexpr = wgmma.tied_constraints(128, 5)
    operands = totals + probabilities + (wgmma.descriptor(values),)
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, (gl.float32,) * 128, is_pure=False, pack=1)


_RESCALE = gl.constexpr(
    "{ .reg .pred p; setp.neu.f32 p, $256, 1.0; setp.neu.or.f32 p, $257, 1.0, p; "
    "vote.sync.any.pred p, p, 0xffffffff; @!p bra.uni done; "
    + "".join(f"mul.f32 ${index}, ${index}, ${256 + index // 2 % 2}; " for index in range(128))
    + "done: }"
)


@gluon.jit
def rescale(totals: gl.tuple, factors: gl.tuple) -> gl.tuple:
    """By each head's factor, unless all of the warp's are 1. A branch in Gluon would copy the registers."""
    CONSTRAINTS: gl.constexpr = wgmma.tied_constraints(128, 0) + ",f,f"
    return gl.inline_asm_elementwise(_RESCALE, CONSTRAINTS, totals + factors, (gl.float32,) * 128, False, pack=1)
