"""Writing Gluon kernels thread by thread, in inline PTX.

A scalar that derives from `lane()` differs between threads. It may feed PTX and loads, but not Gluon's own stores, nor
a branch around a warp-wide instruction.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def scoped(text: str) -> str:
    """Wrap PTX in its own scope and on one line, as newer releases of LLVM put debug directives between lines."""
    return "{ " + " ".join(text.split()) + " }"


@gluon.jit
def execute(TEXT: gl.constexpr, CONSTRAINTS: gl.constexpr, operands: gl.tuple) -> None:
    """Run PTX for its effect. Its operands are $1 and on."""
    gl.inline_asm_elementwise(scoped(TEXT), f"=r{CONSTRAINTS}", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def read(REGISTER: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(f"mov.u32 $0, {REGISTER};", "=r", [], gl.int32, is_pure=True, pack=1)


@gluon.jit
def thread() -> gl.tensor:
    """The mask tells the compiler that it is not negative, so that divisions become shifts."""
    return read("%tid.x") & 1023


@gluon.jit
def lane() -> gl.tensor:
    return read("%laneid")


@gluon.jit
def warp() -> gl.tensor:
    """The warp's index. The shuffle proves it uniform to ptxas, which keeps what follows in uniform registers."""
    TEXT: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;"
    return gl.inline_asm_elementwise(TEXT, "=r,r", [read("%tid.x") >> 5], gl.int32, is_pure=False, pack=1)


@gluon.jit
def pinned(value: gl.tensor) -> gl.tensor:
    """The same integer. The compiler must compute it here, and cannot sink that to where it is used."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def divide(x: gl.tensor, reciprocal: gl.tensor) -> gl.tensor:
    """`x * reciprocal >> 62`, for one from `core.integers.reciprocal`. A true division is some 30 instructions."""
    wide = x.to(gl.uint32).to(gl.uint64)
    low = (wide * reciprocal.to(gl.uint32).to(gl.uint64)) >> 32
    return ((wide * (reciprocal >> 32).to(gl.uint32).to(gl.uint64) + low) >> 30).to(gl.int32)


@gluon.jit
def sync_warp() -> None:
    execute("bar.warp.sync 0xffffffff;", "", ())


@gluon.jit
def sync_block() -> None:
    execute("barrier.sync 0;", "", ())
