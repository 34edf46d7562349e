"""Warp shuffles, votes and reductions, on scalars that differ from lane to lane, as `ptx.lane()` does."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.primitives import ptx


@gluon.jit
def shuffle(value: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """Another lane's value. Lane numbers wrap around."""
    return _exchange("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", "=r,r,r", (value, lane))


@gluon.jit
def shuffle_in_eight(value: gl.tensor, LANE: gl.constexpr) -> gl.tensor:
    """The value of one lane in this lane's own group of eight."""
    TEXT: gl.constexpr = f"shfl.sync.idx.b32 $0, $1, {LANE}, 0x181f, 0xffffffff;"
    return _exchange(TEXT, "=r,r", (value,))


@gluon.jit
def shuffle_xor(value: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """The value of the lane whose number differs in this bit."""
    TEXT: gl.constexpr = f"shfl.sync.bfly.b32 $0, $1, {BIT}, 31, 0xffffffff;"
    return gl.inline_asm_elementwise(TEXT, "=f,f", (value,), gl.float32, is_pure=False, pack=1)


@gluon.jit
def ballot(condition: gl.tensor) -> gl.tensor:
    """A mask with a bit for each lane."""
    TEXT: gl.constexpr = "{ .reg .pred on; setp.ne.b32 on, $1, 0; vote.sync.ballot.b32 $0, on, 0xffffffff; }"
    return _exchange(TEXT, "=r,r", (condition.to(gl.int32),))


@gluon.jit
def first_lane(mask: gl.tensor) -> gl.tensor:
    """The first lane in a mask, or 32 if it has none."""
    return _exchange("{ brev.b32 $0, $1; clz.b32 $0, $0; }", "=r,r", (mask,))


@gluon.jit
def count_bits(mask: gl.tensor) -> gl.tensor:
    return _exchange("popc.b32 $0, $1;", "=r,r", (mask,))


@gluon.jit
def reduce_sum(value: gl.tensor) -> gl.tensor:
    return _exchange("redux.sync.add.s32 $0, $1, 0xffffffff;", "=r,r", (value,))


@gluon.jit
def reduce_max(value: gl.tensor) -> gl.tensor:
    return _exchange("redux.sync.max.s32 $0, $1, 0xffffffff;", "=r,r", (value,))


@gluon.jit
def inclusive_scan(value: gl.tensor) -> gl.tensor:
    """The sum over this lane and those before it."""
    for step in gl.static_range(5):
        earlier = ptx.lane() - (1 << step)
        value += gl.where(earlier >= 0, shuffle(value, earlier), 0)
    return value


@gluon.jit
def _exchange(TEXT: gl.constexpr, CONSTRAINTS: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, gl.int32, is_pure=False, pack=1)
