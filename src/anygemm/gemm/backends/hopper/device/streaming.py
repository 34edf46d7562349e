"""A dense GEMM for up to 8 float tokens, which streams FP8 weights from global memory straight into `mma.sync`.

It has no pipeline to set up and no tensor map to fetch, so its first load leaves at once. A CTA takes a few rows of
weights as the MMA's A, and its warps share the K blocks. They meet only to add up their sums. Each warp quantises
the tokens that it needs, to the same codes as `quantize`.

Of each row's K block, a lane holds two runs of 16 values, 64 apart, so that a quad's load fills whole sectors.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import StreamedWeightArgs
from anygemm.primitives import lanes, memory, mma, ptx, sm90
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_BLOCK = gl.constexpr(128)
_CACHED = gl.constexpr("L1::evict_normal")
_READ_ONCE = gl.constexpr("L1::no_allocate.L2::256B")


@gluon.jit
def hopper_streaming_gemm(
    tokens: Matrices,
    weights: StreamedWeightArgs,
    out: Matrices,
    addend: Matrices,
    bias: Matrices,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    floor: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = SPEC.rows
    BLOCKS: gl.constexpr = SPEC.blocks
    warp, quad, run = ptx.warp(), ptx.lane() >> 2, 16 * (ptx.lane() & 3)
    token = address(tokens, 0, gl.minimum(quad // BLOCKS, m - 1), 0)
    sm90.wait_for_previous_grid()
    for tile in range(gl.program_id(0), (n - 1) // ROWS + 1, gl.num_programs(0)):
        rows, zero = _locate_rows(weights, tile * ROWS + quad, n, SPEC), gl.to_tensor(0.0)
        sums = ((zero, zero, zero, zero),) * (ROWS // 16)
        for start in range(warp * BLOCKS * _BLOCK, k, SPEC.warps * BLOCKS * _BLOCK):
            # All loads come first. The tokens hit L2, and are quantised while the weights arrive.
            values, blocks = _load_runs(token, start + quad % BLOCKS * _BLOCK + run, k, _CACHED), ()
            for block in gl.static_range(BLOCKS):
                blocks += (_load_weights(weights, rows, start + block * _BLOCK + run, k),)
            codes, token_scales = _quantize(values, floor, tokens.pointer.dtype.element_ty)
            for block in gl.static_range(BLOCKS):
                sums = _multiply(sums, blocks[block], codes, token_scales, block, BLOCKS)
        _reduce_and_store(sums, out, addend, bias, tile * ROWS, m, n, warp, SPEC)


@gluon.jit
def _locate_rows(weights: StreamedWeightArgs, first: gl.tensor, n: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """Where this lane's rows start, and their scales, or the first's for all. Rows past the end repeat the last."""
    ROWS: gl.constexpr = SPEC.rows
    data, scales = (), ()
    for offset in gl.static_range(0, ROWS, 8):
        row = gl.minimum(first + offset, n - 1)
        data += (weights.data + row.to(gl.int64) * weights.stride,)
        if offset == 0 or not SPEC.rows_share_scales:
            scales += (weights.scales + (row >> weights.scale_row_shift).to(gl.int64) * weights.scale_row_stride,)
    return data, scales


@gluon.jit
def _load_weights(weights: StreamedWeightArgs, rows: gl.tuple, position: gl.tensor, k: gl.tensor) -> gl.tuple:
    """Each row's words and scale in one K block. A block past the end of K has the last scale."""
    words, scales = (), ()
    offset = (gl.minimum(position, k - 1) >> weights.scale_k_shift).to(gl.int64) * weights.scale_k_stride
    for row in gl.static_range(len(rows[0])):
        words += (_load_runs(rows[0][row], position, k, _READ_ONCE),)
    for row in gl.static_range(len(rows[1])):
        scales += (memory.load_global_float(rows[1][row] + offset),)
    return words, scales * (len(words) // len(scales))


@gluon.jit
def _load_runs(row: gl.tensor, position: gl.tensor, k: gl.tensor, CACHE: gl.constexpr) -> gl.tuple:
    """The words of this lane's two runs, which are zeros past the end of K."""
    VECTOR: gl.constexpr = 128 // row.dtype.element_ty.primitive_bitwidth
    words = ()
    for first in gl.static_range(0, _BLOCK, 64):
        for offset in gl.static_range(first, first + 16, VECTOR):
            words += memory.load_global_vector(row + position + offset, position < k - first, CACHE)
    return words


@gluon.jit
def _quantize(words: gl.tuple, floor: gl.tensor, DTYPE: gl.constexpr) -> tuple[gl.tuple, gl.tuple]:
    """The quad's K block as the MMA's B, and the scales of this lane's two columns of the result."""
    largest = words[0]
    for index in gl.static_range(1, len(words)):
        largest = mma.larger_magnitudes(largest, words[index], DTYPE)
    for bit in gl.static_range(1, 3):
        largest = mma.larger_magnitudes(largest, lanes.shuffle(largest, ptx.lane() ^ bit), DTYPE)
    largest = mma.unpack(mma.larger_magnitudes(largest, largest >> 16, DTYPE) & 0x7FFF, DTYPE)[0]
    scale = gl.div_rn(gl.where(largest < floor, floor, largest), 448.0)
    inverse, codes, scales = gl.div_rn(1.0, scale), (), ()
    for index in gl.static_range(len(words)):
        low, high = mma.unpack(words[index], DTYPE)
        codes += (mma.round_to_fp8(low * inverse, high * inverse),)
    for column in gl.static_range(2):
        bits = lanes.shuffle(scale.to(gl.int32, bitcast=True), 8 * (ptx.lane() & 3) + 4 * column)
        scales += (bits.to(gl.float32, bitcast=True),)
    return codes, scales


@gluon.jit
def _multiply(
    sums: gl.tuple, block: gl.tuple, codes: gl.tuple, token_scales: gl.tuple, INDEX: gl.constexpr, BLOCKS: gl.constexpr
) -> gl.tuple:
    """Add a K block. With two BLOCKS in B, only the even or the odd columns belong to this one."""
    rows, weight_scales = block
    zero, added = gl.to_tensor(0.0), ()
    for row in gl.static_range(0, len(rows), 2):
        partial, total = (zero, zero, zero, zero), ()
        for word in gl.static_range(8):
            upper, lower = mma.widen_fp8(rows[row][word]), mma.widen_fp8(rows[row + 1][word])
            partial = mma.multiply(upper, lower, (codes[2 * word], codes[2 * word + 1]), partial)
        for register in gl.static_range(4):
            value = sums[row // 2][register]
            if register % BLOCKS == INDEX:
                value += partial[register] * (token_scales[register % 2] * weight_scales[row + register // 2])
            total += (value,)
        added += (total,)
    return added


@gluon.jit
def _reduce_and_store(
    sums: gl.tuple,
    out: Matrices,
    addend: Matrices,
    bias: Matrices,
    first_row: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    warp: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """Shared memory holds the sums by warp, token and row. A thread then adds up one result, in the warps' order."""
    ROWS: gl.constexpr = SPEC.rows
    WARPS: gl.constexpr = SPEC.warps
    BLOCKS: gl.constexpr = SPEC.blocks
    RESULTS: gl.constexpr = SPEC.tokens * ROWS
    base, lane = memory.smem_base(), ptx.lane()
    own = base + 4 * (warp * RESULTS + (lane & 3) * (2 // BLOCKS * ROWS) + (lane >> 2))
    for index in gl.static_range(len(sums)):
        for register in gl.static_range(0, 4, BLOCKS):
            value = sums[index][register] if BLOCKS == 1 else sums[index][register] + sums[index][register + 1]
            place = register % 2 * ROWS + index * 16 + register // 2 * 8
            memory.store_integer(own + 4 * place, value.to(gl.int32, bitcast=True))
    ptx.sync_block()
    for step in gl.static_range(0, RESULTS, 32 * WARPS):
        if step + 32 * warp < m * ROWS:
            result = step + 32 * warp + lane
            total = memory.load_float(base + 4 * result)
            for other in gl.static_range(1, WARPS):
                total += memory.load_float(base + 4 * result + 4 * other * RESULTS)
            token, row = result // ROWS, first_row + result % ROWS
            is_inside, token, row = (token < m) & (row < n), gl.minimum(token, m - 1), gl.minimum(row, n - 1)
            if bias is not None:
                total += gl.load(address(bias, 0, 0, row)).to(gl.float32)
            if addend is not None:
                total += gl.load(address(addend, 0, token, row)).to(gl.float32)
            memory.store_global(address(out, 0, token, row), total, is_inside)
    ptx.sync_block()  # The next tile's sums take the same memory.
