"""A warp copies scales from global memory into the stages, so they may have any strides and need no transform first.

Each lane copies single words by `cp.async`. Where a tile's scales are contiguous, one bulk copy takes less of shared
memory's bandwidth, which gains up to 3%. Positions past the end of K get the last scale, as their data is zero. Rows
past the end get the last row's or none, as their results are not stored.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import OperandArgs
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.device.row_order import interleaved, shuffled
from anygemm.primitives import memory, ptx, sm90


@gluon.jit
def locate(
    operand: OperandArgs,
    tile: WorkTile,
    COUNT: gl.constexpr,
    SCALE_N: gl.constexpr,
    SPEC: gl.constexpr,
    IS_A: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Where a tile's COUNT scales for k = 0 are. Each of B's serves SCALE_N columns.

    Returns this lane's pointers, and the start and the bytes of a bulk copy, or () where the kernel never uses one.
    """
    scales = operand.scales
    if operand.scale_expert_stride is not None:
        scales += (tile.expert >> operand.scale_expert_shift).to(gl.int64) * operand.scale_expert_stride
    first = tile.row if IS_A else tile.column
    end = (tile.row_end if SPEC.grouping.k_layout is None else tile.padded_end) if IS_A else tile.column_end
    # The second subtile's ups start at the end of the gates.
    IS_GATED: gl.constexpr = SPEC.grouping.gating is not None and IS_A == SPEC.tile.swap_ab
    pointers, bulk = (), ()
    for word in gl.static_range(0, COUNT, 32):
        offset = (word + ptx.lane()) * (1 if IS_A else SCALE_N)
        if IS_GATED and IS_A:
            row = gl.minimum(first + offset % SPEC.tile.subtile_m, end - 1) + word // SPEC.tile.subtile_m * end
        elif IS_GATED:
            row = first + offset % SPEC.tile.subtile_n + gl.where(offset < SPEC.tile.subtile_n, 0, end)
        else:
            row = gl.minimum(first + offset, end - 1)
        if operand.gather_rows is not None:
            row = gl.load(operand.gather_rows + row)
        if operand.scale_run is not None:
            row = interleaved(row, operand.gate_rows, operand.scale_run)
        if operand.shuffles_scales is not None:
            row = shuffled(row)
        pointers += (scales + (row >> operand.scale_row_shift).to(gl.int64) * operand.scale_row_stride,)
    MAY_BULK_COPY: gl.constexpr = SPEC.operands.weights.needs_expansion or not SPEC.grouping.gathers
    HAS_COPIES: gl.constexpr = operand.gather_rows is not None or (SPEC.mainloop.folds_scales and not IS_A)
    if (IS_A or SCALE_N == 1) and MAY_BULK_COPY and not HAS_COPIES and not (IS_GATED and IS_A):
        bulk = (scales + first, 4 * (gl.minimum(gl.maximum(end - first, 1), COUNT) + 3 & -4))
    return pointers, bulk


@gluon.jit
def copy(
    target: gl.tensor,
    pointers: gl.tuple,
    bulk: gl.tuple,
    operand: OperandArgs,
    tile: WorkTile,
    k: gl.tensor,
    full: gl.tensor,
    COUNT: gl.constexpr,
    SETS: gl.constexpr,
    SET_BYTES: gl.constexpr,
    LANES: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Start to copy a stage's SETS sets of COUNT scales. This counts as LANES arrivals on the `full` barrier."""
    STEP: gl.constexpr = SPEC.mainloop.block_k // SETS
    if len(bulk) > 0 and operand.bulk_scales != 0:
        # A consumer's release can pass its queued reads of the old scales. The proxy fence costs least in this warp.
        sm90.fence_proxy_after_reads()
        for index in gl.static_range(SETS):
            destination = target + index * SET_BYTES
            sm90.bulk_copy(destination, bulk[0] + _k_offset(operand, tile, k + index * STEP), bulk[1], full)
        sm90.arrive_for_lanes(full, LANES)
    else:
        for index in gl.static_range(SETS):
            offset, words = _k_offset(operand, tile, k + index * STEP), target + index * SET_BYTES + 4 * ptx.lane()
            for word in gl.static_range(0, COUNT, 32):
                enabled = gl.to_tensor(True) if word + 32 <= COUNT else ptx.lane() < COUNT - word
                memory.cp_async_word(words + 4 * word, pointers[word // 32] + offset, enabled)
        sm90.cp_async_arrive(full, ptx.lane() < LANES)


@gluon.jit
def _k_offset(operand: OperandArgs, tile: WorkTile, k: gl.tensor) -> gl.tensor:
    position = tile.scale_start + gl.minimum(k, tile.k - 1)
    return (position >> operand.scale_k_shift).to(gl.int64) * operand.scale_k_stride
