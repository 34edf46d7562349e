"""FP8 and BF16 `wgmma` of any N, and the loads and stores that go with its accumulator's layout.

A Gluon tensor's sides are powers of two, so an accumulator is a tuple of chunks: tensors of 16 columns, of which
each warp holds 16 rows and each thread 8 values. It may also be a tuple of scalars, a thread's registers one by one:
lane l's register r is in row `l // 4 + (r & 2) * 4` of its warp, and in column `r // 4 * 8 + l % 4 * 2 + (r & 1)`.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.primitives.ptx import execute

CHUNK = gl.constexpr(16)
CHUNK_BYTES = gl.constexpr(16 * 16 * 4)  # One warp's part of a chunk, in FP32.


@gluon.constexpr_function
def layout(rows: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[rows // 16, 1], instr_shape=[16, 16, 32])


@gluon.constexpr_function
def _constraints(outputs: str, output_count: int, floats: int, integers: int) -> str:
    return ",".join([outputs] * output_count + ["f"] * floats + ["r"] * integers)


@gluon.constexpr_function
def tied_constraints(count: int, integers: int) -> str:
    return ",".join(["=f"] * count + [str(index) for index in range(count)] + ["r"] * integers)


@gluon.constexpr_function
def _multiply_text(width: int, size: int, pack: int, overwrites: bool, transposes: tuple[bool, ...]) -> str:
    """The PTX of a committed group of MMAs over `size` bytes of K.

    Its operands are the results, their tied inputs, then B's descriptor and A's, each of which takes `pack` numbers.
    `transposes` is empty in FP8, and in BF16 says whether each of A and B is MN-major.
    """
    results = ", ".join([f"${index}" for index in range(width // 2)])
    kind = "k16.f32.bf16.bf16" if transposes else "k32.f32.e4m3.e4m3"
    flags = "".join([f", {int(transposed)}" for transposed in transposes])
    text = "{ .reg .b64 left, right; .reg .b32 low; wgmma.fence.sync.aligned;\n"
    for step in range(size // 32):
        for name, operand, side in (("right", width, 1), ("left", width + pack, 0)):
            # MN-major, a step along K is 16 rows of 128 bytes, and the 64x64 boxes are 8192 bytes apart.
            offset = (512 << 16) + 128 * step if transposes and transposes[side] else 2 * step
            # The high word: 1024 bytes from one group of 8 rows to the next, and the 128-byte swizzle.
            text += f"add.s32 low, ${operand}, {offset}; mov.b64 {name}, {{low, 0x40000040}};\n"
        text += f"wgmma.mma_async.sync.aligned.m64n{width}{kind} {{{results}}}, left, right, "
        text += f"{0 if overwrites and not step else 1}, 1, 1{flags};\n"
    return text + "wgmma.commit_group.sync.aligned; }"


@gluon.jit
def row_numbers(ROWS: gl.constexpr) -> gl.tensor:
    """0 to ROWS - 1, in the layout of an accumulator's rows."""
    return gl.arange(0, ROWS, gl.SliceLayout(1, layout(ROWS)))


@gluon.jit
def zeros(ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    return (gl.zeros((ROWS, CHUNK), gl.float32, layout(ROWS)),) * (WIDTH // CHUNK)


@gluon.jit
def descriptor(address: gl.tensor) -> gl.tensor:
    """The low word of the descriptor of a 128-byte swizzled tile. Adding n moves the address by 16 n bytes."""
    return (address & 0x3FFFF) >> 4


@gluon.jit
def start(left: gl.tensor, right: gl.tensor, scratch: gl.tuple, DEPTH: gl.constexpr) -> gl.tuple:
    """Each warpgroup issues an FP8 MMA over DEPTH of K, from the descriptors of A and B. Only `finish` may read it.

    The result overwrites `scratch`: given fresh registers, ptxas overlaps two MMAs and spills.
    """
    return _multiply(left, right, scratch, DEPTH, True, ())


@gluon.constexpr_function
def _negated_text(width: int, outputs: int) -> str:
    """After the outputs, the operands are B's descriptor and A's four registers, each of which takes 8 numbers."""
    results = ", ".join([f"${index}" for index in range(width // 2)])
    left = ", ".join([f"${outputs + 8 * word}" for word in range(1, 5)])
    text = "".join([f"mov.f32 ${index}, 0f00000000; " for index in range(width // 2, outputs)])
    text += f"{{ .reg .b64 right; wgmma.fence.sync.aligned; mov.b64 right, {{${outputs}, 0x40000040}}; "
    text += f"wgmma.mma_async.sync.aligned.m64n{width}k32.f32.e4m3.e4m3 {{{results}}}, {{{left}}}, right, 0, -1, 1; "
    return text + "wgmma.commit_group.sync.aligned; }"


@gluon.jit
def start_negated(left: gl.tuple, right: gl.tensor, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """Like `start`, for `-A @ B.T` over 32 of K, with A in registers. WIDTH is a multiple of 8.

    Lane l's word w holds four values of row `l // 4 + w % 2 * 8`, from k = `l % 4 * 4 + w // 2 * 16`.
    """
    CHUNKS: gl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    TEXT: gl.constexpr = _negated_text(WIDTH, 8 * CHUNKS)
    CONSTRAINTS: gl.constexpr = _constraints("=f", 8 * CHUNKS, 0, 8 * 5)
    operands = (gl.full((ROWS, CHUNK), right, gl.int32, layout(ROWS)),) + left
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, (gl.float32,) * CHUNKS, is_pure=False, pack=8)


@gluon.jit
def multiply_in_warp(left: gl.tuple, right: gl.tuple, ROWS: gl.constexpr) -> gl.tensor:
    """A chunk of `A @ B.T` over 32 of K, by `mma.sync`, which is slower but needs no other warp.

    A is as in `start_negated`. Lane l's word w of B is in row `l // 4 + w // 2 * 8`, from k = `l % 4 * 4 + w % 2 * 16`.
    """
    MMA: gl.constexpr = "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
    TEXT: gl.constexpr = f"""{{ .reg .f32 zero; mov.f32 zero, 0f00000000;
        {MMA} {{$0, $1, $2, $3}}, {{$8, $16, $24, $32}}, {{$40, $48}}, {{zero, zero, zero, zero}};
        {MMA} {{$4, $5, $6, $7}}, {{$8, $16, $24, $32}}, {{$56, $64}}, {{zero, zero, zero, zero}}; }}"""
    operands = (gl.full((ROWS, CHUNK), left[0], gl.int32, layout(ROWS)),) + left[1:] + right
    return gl.inline_asm_elementwise(TEXT, _constraints("=&f", 8, 0, 64), operands, gl.float32, is_pure=False, pack=8)


@gluon.jit
def add_bf16(
    left: gl.tensor,
    right: gl.tensor,
    totals: gl.tuple,
    OVERWRITES: gl.constexpr,
    LEFT_TRANSPOSED: gl.constexpr,
    RIGHT_TRANSPOSED: gl.constexpr,
) -> gl.tuple:
    """Like `start`, for a BF16 MMA over 64 of K that adds to `totals`. An earlier MMA may still be writing those."""
    return _multiply(left, right, totals, 128, OVERWRITES, (LEFT_TRANSPOSED, RIGHT_TRANSPOSED))


@gluon.constexpr_function
def _from_registers_text(width: int, steps: int, is_bf16: bool) -> str:
    """After the results and their tied inputs come B's descriptor and A's words, each of which takes 8 numbers."""
    results = ", ".join([f"${index}" for index in range(width // 2)])
    kind = "k16.f32.bf16.bf16" if is_bf16 else "k32.f32.e5m2.e4m3"
    text = "{ .reg .b64 right; .reg .b32 low; wgmma.fence.sync.aligned;\n"
    for step in range(steps):
        left = ", ".join([f"${width + 8 * (1 + 4 * step + word)}" for word in range(4)])
        text += f"add.s32 low, ${width}, {2 * step}; mov.b64 right, {{low, 0x40000040}};\n"
        flags = "1, 1, 1, 0" if is_bf16 else f"{min(step, 1)}, -1, 1"
        text += f"wgmma.mma_async.sync.aligned.m64n{width}{kind} {{{results}}}, {{{left}}}, right, {flags};\n"
    return text + "wgmma.commit_group.sync.aligned; }"


@gluon.jit
def add_from_registers(left: gl.tuple, right: gl.tensor, totals: gl.tuple) -> gl.tuple:
    """Like `add_bf16`, with four words of A in registers for each 16 of K.

    Lane l's word w holds two values of row `l // 4 + w % 2 * 8`, from k = `l % 4 * 2 + w // 2 * 8`.
    """
    return _multiply_from_registers(left, right, totals, True)


@gluon.jit
def start_negated_e5m2(left: gl.tuple, right: gl.tensor, scratch: gl.tuple) -> gl.tuple:
    """Like `start_negated`, with A in E5M2 and four of its words for each 32 of K. The result overwrites `scratch`."""
    return _multiply_from_registers(left, right, scratch, False)


@gluon.jit
def _multiply_from_registers(left: gl.tuple, right: gl.tensor, results: gl.tuple, IS_BF16: gl.constexpr) -> gl.tuple:
    TEXT: gl.constexpr = _from_registers_text(CHUNK * len(results), len(left) // 4, IS_BF16)
    CONSTRAINTS: gl.constexpr = tied_constraints(8 * len(results), 8 * (1 + len(left)))
    operands = results + (right,) + left
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, (gl.float32,) * len(results), is_pure=False, pack=8)


@gluon.jit
def _multiply(
    left: gl.tensor,
    right: gl.tensor,
    results: gl.tuple,
    BYTES: gl.constexpr,
    OVERWRITES: gl.constexpr,
    TRANSPOSES: gl.constexpr,
) -> gl.tuple:
    PACK: gl.constexpr = 8 if len(results[0].shape) else 1
    TEXT: gl.constexpr = _multiply_text(2 * PACK * len(results), BYTES, PACK, OVERWRITES, TRANSPOSES)
    CONSTRAINTS: gl.constexpr = tied_constraints(PACK * len(results), 2 * PACK)
    return gl.inline_asm_elementwise(
        TEXT, CONSTRAINTS, results + (right, left), (gl.float32,) * len(results), is_pure=False, pack=PACK
    )


@gluon.jit
def wait(LATER: gl.constexpr) -> None:
    """Like `finish`, where only the operands are wanted back. The results still need `finish`."""
    TEXT: gl.constexpr = f"wgmma.wait_group.sync.aligned {LATER};"
    execute(TEXT, "", ())


@gluon.jit
def finish(pending: gl.tuple, LATER: gl.constexpr) -> gl.tuple:
    """Wait for an MMA, while the LATER ones that were issued after it stay in flight."""
    PACK: gl.constexpr = 8 if len(pending[0].shape) else 1
    CONSTRAINTS: gl.constexpr = tied_constraints(PACK * len(pending), 0)
    TEXT: gl.constexpr = f"wgmma.wait_group.sync.aligned {LATER};"
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, pending, (gl.float32,) * len(pending), is_pure=False, pack=PACK)


@gluon.constexpr_function
def _promote_text(columns: int) -> str:
    added = [f"fma.rn.f32 ${i}, ${8 + i}, ${16 + i}, ${24 + i};" for i in range(min(columns // 2, 8))]
    return " ".join(added + [f"mov.f32 ${i}, ${24 + i};" for i in range(len(added), 8)])


@gluon.jit
def promote(total: gl.tensor, partial: gl.tensor, scale: gl.tensor, COLUMNS: gl.constexpr = CHUNK) -> gl.tensor:
    """`total + partial * scale` in the first COLUMNS. Marked impure, or LLVM would sink it past the next MMA."""
    operands = (partial, scale, total)
    return gl.inline_asm_elementwise(
        _promote_text(COLUMNS), _constraints("=f", 8, 24, 0), operands, gl.float32, is_pure=False, pack=8
    )


@gluon.jit
def promote_in_range(total: gl.tensor, partial: gl.tensor, a_scales: gl.tensor, b_scales: gl.tensor) -> gl.tensor:
    """`promote` for slow paths, in which no step leaves FP32's range unless the result does.

    Scales on either side of 1 are multiplied first, and others are applied in turn.
    """
    straddles = (gl.abs(a_scales) < 1) != (gl.abs(b_scales) < 1)
    first, second = gl.where(straddles, 1.0, a_scales), gl.where(straddles, a_scales * b_scales, b_scales)
    return promote(total, partial * first, second)


@gluon.jit
def load_for_rows(addresses: gl.tensor) -> gl.tensor:
    """A float for each row, from an array in shared memory. A thread's two loads share one address register."""
    TEXT: gl.constexpr = "ld.shared.f32 $0, [$2]; ld.shared.f32 $1, [$2+32];"
    return gl.inline_asm_elementwise(TEXT, "=f,=f,r,r", [addresses], gl.float32, is_pure=False, pack=2)


@gluon.jit
def load_for_columns(addresses: gl.tensor) -> gl.tensor:
    """A float for each column of a chunk, from an array in shared memory."""
    TEXT: gl.constexpr = "ld.shared.v2.f32 {$0, $1}, [$4]; ld.shared.v2.f32 {$2, $3}, [$4+32];"
    return gl.inline_asm_elementwise(TEXT, _constraints("=f", 4, 0, 4), [addresses], gl.float32, is_pure=False, pack=4)


@gluon.jit
def largest_in_rows(chunks: gl.tuple, floor: gl.tensor) -> gl.tensor:
    """Each row's largest magnitude, but at least `floor`. It is NaN for a row that holds one."""
    largest = floor
    for chunk in gl.static_range(len(chunks)):
        largest = _larger(largest, gl.abs(chunks[chunk]))
    return gl.reduce(largest, 1, _larger)


@gluon.jit
def _larger(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def store_halves(chunk: gl.tensor, address: gl.tensor, TRANSPOSED: gl.constexpr = False) -> None:
    """Write a 16-bit chunk to shared memory. Lane l gives the address of row l % 16, column l // 16 * 8.

    TRANSPOSED, it gives that of column `l % 8 + l // 16 * 8`, row `l & 8`.
    """
    SUFFIX: gl.constexpr = ".trans" if TRANSPOSED else ""
    TEXT: gl.constexpr = f"stmatrix.sync.aligned.m8n8.x4{SUFFIX}.shared.b16 [$8], {{$4, $5, $6, $7}};"
    gl.inline_asm_elementwise(TEXT, _constraints("=r", 4, 0, 12), [chunk, address], gl.int16, is_pure=False, pack=8)


@gluon.jit
def store_floats(chunk: gl.tensor, addresses: gl.tensor) -> None:
    """Write an FP32 chunk to shared memory. Each odd column's address must follow that of the column before."""
    TEXT: gl.constexpr = "st.shared.v2.f32 [$4], {$2, $3};"
    gl.inline_asm_elementwise(TEXT, "=r,=r,f,f,r,r", [chunk, addresses], gl.int32, is_pure=False, pack=2)


@gluon.constexpr_function
def _codes_text() -> str:
    text = "{ .reg .b16 pair;"
    for pair, offset in enumerate([0, 8 * 128, 8, 8 * 128 + 8]):
        text += (
            f" cvt.rn.satfinite.e4m3x2.f32 pair, ${9 + 2 * pair}, ${8 + 2 * pair}; st.shared.b16 [$16+{offset}], pair;"
        )
    return text + " }"


@gluon.jit
def store_codes(chunk: gl.tensor, address: gl.tensor) -> None:
    """Write a chunk as FP8 to rows of 128 bytes. Lane l gives the address of row l // 4, column l % 4 * 2."""
    CONSTRAINTS: gl.constexpr = _constraints("=r", 8, 8, 8)
    gl.inline_asm_elementwise(_codes_text(), CONSTRAINTS, [chunk, address], gl.int32, is_pure=False, pack=8)


@gluon.constexpr_function
def _columns_text(kind: str, chunks: int) -> str:
    """After 8 unused results and the chunks come the pointer, the stride, the live columns and the exchange."""
    pointer, stride, live, exchange = [f"${8 * (chunks + index)}" for index in range(1, 5)]
    text = f"{{ .reg .pred on, swap; .reg .b64 at; .reg .b32 pair<2>, low, high; setp.ne.b32 swap, {exchange}, 0;"
    for first, column in ((8, 0), (9, 1), (12, 8), (13, 9)):
        text += f" setp.gt.s32 on, {live}, {column}; mad.lo.s64 at, {stride}, {column}, {pointer};"
        for chunk in range(chunks):
            text += f" cvt.rn.{kind}.f32 pair{chunk}, ${first + 8 * chunk + 2}, ${first + 8 * chunk};"
        if chunks == 1:
            text += " @on st.global.b32 [at], pair0;"
        else:
            text += " selp.b32 low, pair1, pair0, swap; selp.b32 high, pair0, pair1, swap;"
            text += " @on st.global.v2.b32 [at], {low, high};"
    return text + " }"


@gluon.jit
def store_columns(
    chunks: gl.tuple, pointer: gl.tensor, stride: gl.tensor, live: gl.tensor, exchange: gl.tensor
) -> None:
    """Write a thread's two rows of one or two chunks to global memory, side by side and in 16 bits.

    Its first column goes to `pointer`, and the one c further `c * stride` bytes on, if c is less than `live`. With
    `exchange`, the second chunk comes first.
    """
    TEXT: gl.constexpr = _columns_text("bf16x2" if pointer.dtype.element_ty.is_bf16() else "f16x2", len(chunks))
    CONSTRAINTS: gl.constexpr = _constraints("=r", 8, 8 * len(chunks), 0) + ",l" * 16 + ",r" * 16
    operands = chunks + (pointer.to(gl.int64), stride, live, exchange)
    gl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, gl.int32, is_pure=False, pack=8)


@gluon.jit
def send(chunk: gl.tensor, address: gl.tensor, barrier: gl.tensor) -> None:
    """Write a chunk into another CTA's shared memory, for `receive`. Lane l's address is offset by 16 l.

    A vector's registers are consecutive, as are an MMA's. In their own order, each accumulator would therefore share
    a register bank with its partial sum, which slows promotion. So neighbours are exchanged.
    """
    STORE: gl.constexpr = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
    TEXT: gl.constexpr = (
        f"{STORE} [$16], {{$9, $8, $11, $10}}, [$24]; {STORE} [$16+512], {{$13, $12, $15, $14}}, [$24];"
    )
    operands = (chunk, address, barrier)
    gl.inline_asm_elementwise(TEXT, _constraints("=r", 8, 8, 16), operands, gl.int32, is_pure=False, pack=8)


@gluon.jit
def receive(address: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    TEXT: gl.constexpr = "ld.shared.v4.f32 {$1, $0, $3, $2}, [$8]; ld.shared.v4.f32 {$5, $4, $7, $6}, [$8+512];"
    addresses = gl.full((ROWS, CHUNK), address, gl.int32, layout(ROWS))
    return gl.inline_asm_elementwise(TEXT, _constraints("=f", 8, 0, 8), [addresses], gl.float32, is_pure=False, pack=8)
