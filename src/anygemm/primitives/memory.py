"""A thread's own loads, stores and `cp.async` copies, for SM80 on. A shared-memory address is a 32-bit integer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.primitives import releases
from anygemm.primitives.ptx import execute, scoped

_SHARED_SYMBOL = gl.constexpr(releases.SHARED_SYMBOL)


@gluon.jit
def smem_base() -> gl.tensor:
    """The start of the CTA's shared memory, a multiple of 1024. Marked impure, or each use would read it again."""
    TEXT: gl.constexpr = f"mov.u32 $0, {_SHARED_SYMBOL};"
    return gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def cp_async_word(destination: gl.tensor, source: gl.tensor, enabled: gl.tensor) -> None:
    """Each enabled thread starts a copy of 4 bytes from global to shared memory."""
    TEXT: gl.constexpr = ".reg .pred on; setp.ne.b32 on, $3, 0; @on cp.async.ca.shared.global [$1], [$2], 4;"
    execute(TEXT, ",r,l,r", (destination, source, enabled.to(gl.int32)))


@gluon.jit
def cp_async_word_or_zero(destination: gl.tensor, source: gl.tensor, is_live: gl.tensor) -> None:
    """As `cp_async_word`, but the other threads write a zero. They read nothing."""
    TEXT: gl.constexpr = ".reg .pred off; setp.eq.b32 off, $3, 0; cp.async.ca.shared.global [$1], [$2], 4, off;"
    execute(TEXT, ",r,l,r", (destination, source, is_live.to(gl.int32)))


@gluon.jit
def cp_async_vector(
    destination: gl.tensor,
    base: gl.tensor,
    row: gl.tensor,
    stride: gl.tensor,
    zero: gl.tensor,
    AHEAD: gl.constexpr = False,
) -> None:
    """Each thread starts a copy to shared memory of the 16 bytes at `base + row * stride`, or of zeros.

    AHEAD has L2 fetch all 256 bytes around them. ptxas joins the two 32-bit multiply-adds into one instruction, where
    `mad.wide` would become three.
    """
    HINT: gl.constexpr = ".L2::256B" if AHEAD else ""
    TEXT: gl.constexpr = f""".reg .b64 source; .reg .b32 low, high; .reg .pred zero; setp.ne.b32 zero, $5, 0;
        mov.b64 {{low, high}}, $2; mad.lo.cc.u32 low, $3, $4, low; madc.hi.u32 high, $3, $4, high;
        mov.b64 source, {{low, high}}; cp.async.cg.shared.global{HINT} [$1], [source], 16, zero;"""
    execute(TEXT, ",r,l,r,r,r", (destination, base, row, stride, zero.to(gl.int32)))


@gluon.jit
def cp_async_or_zeros(
    destination: gl.tensor,
    source: gl.tensor,
    PAST_DESTINATION: gl.constexpr,
    PAST_SOURCE: gl.constexpr,
    zero: gl.tensor,
) -> None:
    """Like `cp_async_vector`, at constant distances from two addresses. For zeros, the source is not read."""
    TEXT: gl.constexpr = f""".reg .pred zero; setp.ne.b32 zero, $3, 0;
        cp.async.cg.shared.global [$1+{PAST_DESTINATION}], [$2+{PAST_SOURCE}], 16, zero;"""
    execute(TEXT, ",r,l,r", (destination, source, zero.to(gl.int32)))


@gluon.jit
def cp_async_commit() -> None:
    """This thread's copies since its last commit become a group."""
    execute("cp.async.commit_group;", "", ())


@gluon.jit
def cp_async_wait(PENDING: gl.constexpr) -> None:
    """Wait for all but this thread's newest PENDING groups."""
    TEXT: gl.constexpr = f"cp.async.wait_group {PENDING};"
    execute(TEXT, "", ())


@gluon.jit
def cp_async_wait_all() -> None:
    execute("cp.async.wait_all;", "", ())


@gluon.jit
def load_float(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.f32 $0, [$1];", "=f,r", [address], gl.float32, is_pure=False, pack=1)


@gluon.jit
def load_two_floats(address: gl.tensor) -> gl.tuple:
    TEXT: gl.constexpr = "ld.shared.v2.f32 {$0, $1}, [$2];"
    return gl.inline_asm_elementwise(TEXT, "=f,=f,r", [address], (gl.float32,) * 2, is_pure=False, pack=1)


@gluon.jit
def load_four_floats(address: gl.tensor) -> gl.tuple:
    TEXT: gl.constexpr = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(TEXT, "=f,=f,=f,=f,r", [address], (gl.float32,) * 4, is_pure=False, pack=1)


@gluon.jit
def load_two_integers(address: gl.tensor) -> gl.tuple:
    TEXT: gl.constexpr = "ld.shared.v2.b32 {$0, $1}, [$2];"
    return gl.inline_asm_elementwise(TEXT, "=r,=r,r", [address], (gl.int32,) * 2, is_pure=False, pack=1)


@gluon.jit
def load_integer(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [address], gl.int32, is_pure=False, pack=1)


@gluon.jit
def load_byte(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.u8 $0, [$1];", "=r,r", [address], gl.int32, is_pure=False, pack=1)


@gluon.jit
def load_half_word(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.u16 $0, [$1];", "=r,r", [address], gl.int32, is_pure=False, pack=1)


@gluon.jit
def store_integer(address: gl.tensor, value: gl.tensor) -> None:
    execute("st.shared.b32 [$1], $2;", ",r,r", (address, value))


@gluon.jit
def store_byte(address: gl.tensor, value: gl.tensor) -> None:
    execute("st.shared.u8 [$1], $2;", ",r,r", (address, value))


@gluon.jit
def store_half_word(address: gl.tensor, value: gl.tensor) -> None:
    execute("st.shared.u16 [$1], $2;", ",r,r", (address, value))


@gluon.jit
def load_long(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.b64 $0, [$1];", "=l,r", [address], gl.int64, is_pure=False, pack=1)


@gluon.jit
def count_in_smem(address: gl.tensor) -> None:
    execute("red.shared.add.u32 [$1], 1;", ",r", (address,))


@gluon.jit
def take_number(address: gl.tensor) -> gl.tensor:
    """Like `count_in_smem`, and give the count before."""
    return gl.inline_asm_elementwise("atom.shared.add.u32 $0, [$1], 1;", "=r,r", [address], gl.int32, False, pack=1)


@gluon.jit
def set_bits(address: gl.tensor, bits: gl.tensor) -> None:
    execute("red.shared.or.b32 [$1], $2;", ",r,r", (address, bits))


@gluon.jit
def load_vector(address: gl.tensor) -> gl.tuple:
    TEXT: gl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,r", [address], (gl.int32,) * 4, is_pure=False, pack=1)


@gluon.jit
def store_vector(base: gl.tensor, offset: gl.tensor, words: gl.tuple) -> None:
    """Store 16 bytes. With a uniform base and a lane's offset given separately, the store itself adds them."""
    TEXT: gl.constexpr = ".reg .b32 at; add.s32 at, $1, $2; st.shared.v4.b32 [at], {$3, $4, $5, $6};"
    execute(TEXT, ",r,r,r,r,r,r", (base, offset) + words)


@gluon.jit
def load_global_vector(pointer: gl.tensor, enabled: gl.tensor, CACHE: gl.constexpr) -> gl.tuple:
    """Each enabled thread loads 16 aligned bytes with these cache hints, and the others get zeros."""
    TEXT: gl.constexpr = f""".reg .pred on; setp.ne.b32 on, $5, 0;
        mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
        @on ld.global.{CACHE}.v4.b32 {{$0, $1, $2, $3}}, [$4];"""
    operands = pointer.to(gl.int64), enabled.to(gl.int32)
    return gl.inline_asm_elementwise(scoped(TEXT), "=&r,=&r,=&r,=&r,l,r", operands, (gl.int32,) * 4, False, pack=1)


@gluon.jit
def load_global_index(pointer: gl.tensor, enabled: gl.tensor) -> gl.tensor:
    """An integer of 32 or 64 bits, or -1. Unlike a masked `gl.load`, it is issued here and not where it is used."""
    BITS: gl.constexpr = pointer.dtype.element_ty.primitive_bitwidth
    TEXT: gl.constexpr = f".reg .pred on; setp.ne.b32 on, $2, 0; mov.b{BITS} $0, -1; @on ld.global.b{BITS} $0, [$1];"
    CONSTRAINTS: gl.constexpr = "=&r,l,r" if BITS == 32 else "=&l,l,r"
    operands = pointer.to(gl.int64), enabled.to(gl.int32)
    return gl.inline_asm_elementwise(scoped(TEXT), CONSTRAINTS, operands, pointer.dtype.element_ty, False, pack=1)


@gluon.jit
def store_global_words(pointer: gl.tensor, words: gl.tuple, enabled: gl.tensor) -> None:
    """Each enabled thread writes two or four words, which are aligned as a whole."""
    VECTOR: gl.constexpr = "v2.b32 [$1], {$3, $4}" if len(words) == 2 else "v4.b32 [$1], {$3, $4, $5, $6}"
    TEXT: gl.constexpr = f".reg .pred on; setp.ne.b32 on, $2, 0; @on st.global.{VECTOR};"
    CONSTRAINTS: gl.constexpr = ",l,r,r,r" if len(words) == 2 else ",l,r,r,r,r,r"
    execute(TEXT, CONSTRAINTS, (pointer.to(gl.int64), enabled.to(gl.int32)) + words)


@gluon.jit
def store_global_floats(pointer: gl.tensor, values: gl.tuple, enabled: gl.tensor) -> None:
    """Each enabled thread writes 16 aligned bytes."""
    TEXT: gl.constexpr = ".reg .pred on; setp.ne.b32 on, $6, 0; @on st.global.v4.f32 [$1], {$2, $3, $4, $5};"
    execute(TEXT, ",l,f,f,f,f,r", (pointer.to(gl.int64),) + values + (enabled.to(gl.int32),))


@gluon.jit
def load_global_float(pointer: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.global.f32 $0, [$1];", "=f,l", [pointer.to(gl.int64)], gl.float32, False, 1)


@gluon.jit
def store_global(pointer: gl.tensor, value: gl.tensor, enabled: gl.tensor) -> None:
    """Each enabled thread writes a float of 16 bits, or any number of 32."""
    BITS: gl.constexpr = pointer.dtype.element_ty.primitive_bitwidth
    TEXT: gl.constexpr = f".reg .pred on; setp.ne.b32 on, $3, 0; @on st.global.b{BITS} [$1], $2;"
    CONSTRAINTS: gl.constexpr = ",l,r,r" if pointer.dtype.element_ty.is_int() else ",l,f,r" if BITS == 32 else ",l,h,r"
    execute(TEXT, CONSTRAINTS, (pointer.to(gl.int64), gl.cast(value, pointer.dtype.element_ty), enabled.to(gl.int32)))


@gluon.jit
def prefetch(pointer: gl.tensor) -> None:
    execute("prefetch.global.L1 [$1];", ",l", (pointer,))


@gluon.jit
def prefetch_to_l2(pointer: gl.tensor) -> None:
    """Each lane prefetches a 128-byte line, one lane after another. It is safe before `wait_for_previous_grid`."""
    execute("prefetch.global.L2 [$1];", ",l", (pointer,))
