"""Load a row's logits, and put them in order: coarsely by bins, and exactly by sort keys. In both, the best is least.

What lies outside the row counts as -inf at an offset past its end, so it is never chosen.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.indexer.selection.backends.hopper import smem
from anygemm.indexer.selection.backends.hopper.device.records import Slice
from anygemm.primitives import lanes, memory, ptx
from anygemm.primitives.float_order import from_ordered, to_ordered

KEY_BITS = gl.constexpr(5 * smem.BIN_BITS)
OFFSET_BITS = gl.constexpr(KEY_BITS.value - 32)
_ROUNDER = gl.constexpr(float(1 << 23))  # Floats step by 1 from here, so a sum's low bits are an integer.
ROUNDER_BITS = gl.constexpr(0x4B000000)
_HUGE = gl.constexpr(1e30)

_LOAD_GROUP = gl.constexpr(
    ptx.scoped(
        """.reg .pred p; .reg .b32 at; add.s32 at, $9, 8; setp.ge.s32 p, $9, 0; setp.le.and.s32 p, at, $10, p;
        @!p bra edge; ld.global.v4.f32 {$0, $1, $2, $3}, [$8]; ld.global.v4.f32 {$4, $5, $6, $7}, [$8+16];
        bra loaded; edge:"""
        + "".join(
            f" mov.b32 ${i}, 0xff800000; add.s32 at, $9, {i}; setp.lt.u32 p, at, $10;"
            f" @p ld.global.f32 ${i}, [$8+{4 * i}];"
            for i in range(smem.GROUP)
        )
        + " loaded:"
    )
)


@gluon.jit
def load_group(part: Slice, group: gl.tensor) -> gl.tuple:
    """Nothing outside the row is read, nor past the slice."""
    offset = group * smem.GROUP - part.skew
    operands = (part.logits + offset).to(gl.int64), offset, gl.where(group < part.end_group, part.length, 0)
    CONSTRAINTS: gl.constexpr = "=&f,=&f,=&f,=&f,=&f,=&f,=&f,=&f,l,r,r"
    return gl.inline_asm_elementwise(_LOAD_GROUP, CONSTRAINTS, operands, (gl.float32,) * 8, is_pure=False, pack=1)


@gluon.jit
def fit_bins(
    logits: gl.tensor, length: gl.tensor, base: gl.tensor, thread: gl.tensor, WARPS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """A slope and an intercept that spread a sample of the row over the bins. It includes a barrier.

    Any finite ones with a positive slope keep the order, so a poor sample costs only time.
    """
    sample = gl.load(logits + (thread.to(gl.int64) * length // (32 * WARPS)))
    is_usual = gl.abs(sample) < _HUGE
    highest = lanes.reduce_max(to_ordered(gl.where(is_usual, sample, -_HUGE)))
    lowest = lanes.reduce_max(to_ordered(gl.where(is_usual, -sample, -_HUGE)))
    memory.store_integer(base + smem.WARP_VALUES + 8 * (thread >> 5), highest)
    memory.store_integer(base + smem.WARP_VALUES + 8 * (thread >> 5) + 4, lowest)
    ptx.sync_block()
    values = base + smem.WARP_VALUES + 8 * (thread & (WARPS - 1))
    high = from_ordered(lanes.reduce_max(memory.load_integer(values)))
    low = -from_ordered(lanes.reduce_max(memory.load_integer(values + 4)))
    slope = 1.0 / gl.maximum(1.5 * (high - low), gl.abs(low) * 1e-6 + 1 / _HUGE)  # The best may lie above the sample.
    return slope, -low * slope


@gluon.jit
def bin_bits(part: Slice, logit: gl.tensor) -> gl.tensor:
    """The bin plus ROUNDER_BITS. Saturation turns NaN into 0, which is the bin of -inf."""
    operands = logit, part.slope, part.intercept
    share = gl.inline_asm_elementwise("fma.rn.sat.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, True, 1)
    return gl.fma(share, 1.0 - smem.BINS, _ROUNDER + (smem.BINS - 1)).to(gl.int32, bitcast=True)


@gluon.jit
def sort_key(part: Slice, offset: gl.tensor) -> gl.tensor:
    """KEY_BITS that differ for each logit of a row. Of equal logits, the earlier is less."""
    logit = gl.load(part.logits + offset, offset.to(gl.uint32) < part.length.to(gl.uint32), float("-inf"))
    falling = 0x7FFFFFFF - to_ordered(gl.where(logit == logit, logit, float("-inf"))).to(gl.int64)
    return falling << OFFSET_BITS | offset & (1 << OFFSET_BITS) - 1
