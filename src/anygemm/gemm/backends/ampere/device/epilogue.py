"""Store a tile. Its sums pass through shared memory, which transposes them, and joins K warps, and gates with ups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.ampere.arguments import GatingArgs, WeightArgs, WorkTile
from anygemm.gemm.backends.ampere.device.mainloop import scale_octet, warp_corner
from anygemm.primitives import memory, mma, ptx
from anygemm.primitives.gating import gated
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices


@gluon.jit
def share_sums(sums: gl.tuple, factors: gl.tuple, SPEC: gl.constexpr) -> None:
    first_row, k_warp = warp_corner(SPEC)
    token = k_warp * SPEC.tokens + 2 * (ptx.thread() & 3)
    own = memory.smem_base() + token * SPEC.sums_pitch + 4 * (first_row + (ptx.thread() >> 2 & 7))
    for octet in gl.static_range(len(sums)):
        scaled = scale_octet(sums[octet], factors, None)
        _share_octet(scaled, own + 8 * octet * SPEC.sums_pitch, SPEC.sums_pitch)


@gluon.jit
def _share_octet(sums: gl.tuple, own: gl.tensor, PITCH: gl.constexpr) -> None:
    for strip in gl.static_range(len(sums)):
        for register in gl.static_range(4):
            bits = sums[strip][register].to(gl.int32, bitcast=True)
            memory.store_integer(own + (register % 2 * PITCH + 64 * strip + register // 2 * 32), bits)


@gluon.jit
def load_channel_scales(weights: WeightArgs, tile: WorkTile, SPEC: gl.constexpr) -> gl.tuple:
    """Those of this thread's four columns, and with gating then of their ups. Without any, it is empty."""
    ROWS: gl.constexpr = SPEC.rows
    COLUMNS: gl.constexpr = SPEC.columns
    factors = ()
    if weights.channel_scales is not None:
        expert = (tile.expert >> weights.scale_expert_shift).to(gl.int64) * weights.scale_expert_stride
        column = tile.first_column + 4 * (ptx.thread() % (COLUMNS // 4))
        for half in gl.static_range(ROWS // COLUMNS):
            for index in gl.static_range(4):
                row = gl.minimum(column + index, weights.columns - 1) + half * weights.columns
                factors += (gl.load(weights.channel_scales + expert + row.to(gl.int64) * weights.scale_row_stride),)
    return factors


@gluon.jit
def store_tile(
    out: Matrices,
    addend: Matrices,
    bias: Matrices,
    factors: gl.tuple,
    gating: GatingArgs,
    tile: WorkTile,
    columns: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """A thread takes four columns, of a few tokens at a time so that its loads overlap."""
    LANES: gl.constexpr = SPEC.columns // 4
    FORM: gl.constexpr = SPEC.gating
    PASS: gl.constexpr = SPEC.threads // LANES
    BATCH: gl.constexpr = 4 if SPEC.tokens >= 4 * PASS and SPEC.k_warps == 1 else 1
    own, column = ptx.thread() // LANES, tile.first_column + 4 * (ptx.thread() % LANES)
    base = memory.smem_base() + 16 * (ptx.thread() % LANES)
    biases = None if bias is None else _load_four(bias, 0, column, columns)
    for first in range(0, tile.tokens, BATCH * PASS):
        results = ()
        for offset in gl.static_range(0, BATCH * PASS, PASS):
            source = base + gl.minimum(first + offset + own, tile.tokens - 1) * SPEC.sums_pitch
            values = _total(source, factors, 0, SPEC)
            if FORM is not None:
                values = _activate(values, _total(source + 4 * SPEC.columns, factors, 4, SPEC), gating, FORM)
            results += (values,)
        for index in gl.static_range(BATCH):
            values, token = results[index], first + index * PASS + own
            row = tile.first_token + gl.minimum(token, tile.tokens - 1)
            if bias is not None:
                values = _add(values, biases)
            if addend is not None:
                values = _add(values, _load_four(addend, row, column, columns))
            left = gl.where(token < tile.tokens, columns - column, 0)
            _store_four(out, address(out, tile.split, row, column), values, left, SPEC.stores_vectors)


@gluon.jit
def _total(source: gl.tensor, factors: gl.tuple, FIRST: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    K_WARPS: gl.constexpr = SPEC.k_warps
    total = memory.load_four_floats(source)
    for k_warp in gl.static_range(1, K_WARPS):
        total = _add(total, memory.load_four_floats(source + k_warp * SPEC.tokens * SPEC.sums_pitch))
    if len(factors) > 0:
        own = factors[FIRST : FIRST + 4]
        total = total[0] * own[0], total[1] * own[1], total[2] * own[2], total[3] * own[3]
    return total


@gluon.jit
def _add(left: gl.tuple, right: gl.tuple) -> gl.tuple:
    return left[0] + right[0], left[1] + right[1], left[2] + right[2], left[3] + right[3]


@gluon.jit
def _activate(gates: gl.tuple, ups: gl.tuple, gating: GatingArgs, FORM: gl.constexpr) -> gl.tuple:
    values = ()
    for index in gl.static_range(4):
        values += (gated(gates[index], ups[index], gating.alpha, gating.beta, gating.clamp, FORM),)
    return values


@gluon.jit
def _load_four(matrix: Matrices, row: gl.tensor, column: gl.tensor, columns: gl.tensor) -> gl.tuple:
    values = ()
    for index in gl.static_range(4):
        values += (gl.load(address(matrix, 0, row, gl.minimum(column + index, columns - 1))).to(gl.float32),)
    return values


@gluon.jit
def _store_four(out: Matrices, pointer: gl.tensor, values: gl.tuple, left: gl.tensor, AS_VECTOR: gl.constexpr) -> None:
    """`left` of them lie inside the result. For a vector, that is all or none."""
    DTYPE: gl.constexpr = out.pointer.dtype.element_ty
    if not AS_VECTOR:
        for index in gl.static_range(4):
            memory.store_global(pointer + index * out.column_stride, values[index], index < left)
    elif DTYPE.primitive_bitwidth == 32:
        memory.store_global_floats(pointer, values, left > 0)
    else:
        words = mma.pack(values[0], values[1], DTYPE), mma.pack(values[2], values[3], DTYPE)
        memory.store_global_words(pointer, words, left > 0)
