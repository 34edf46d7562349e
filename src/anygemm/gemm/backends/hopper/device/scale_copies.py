"""A warp copies scales into the stages as they lie, so they may have any strides and are never laid out anew.

They go word by word, or with `has_runs` in one bulk copy, which spares shared memory's bandwidth. Depths past the end
take the last scale, as their data is zero. Rows past the end take the last one or none, as their result is not stored.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    OperandArgs,
)
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.device.row_order import interleaved, shuffled
from anygemm.primitives import sm90


@gluon.jit
def locate(
    side: OperandArgs, place: WorkTile, COUNT: gl.constexpr, SPAN: gl.constexpr, SPEC: gl.constexpr, LEFT: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """For a tile's COUNT rows of scales: this lane's pointers to their first, and their start and bytes as a run.

    On the right, each serves SPAN columns. The run is empty where the tile can have none.
    """
    scales = side.scales
    if side.scale_expert_stride is not None:
        scales += (place.expert >> side.scale_expert_shift).to(gl.int64) * side.scale_expert_stride
    first = place.row if LEFT else place.column
    end = (place.row_end if SPEC.grouping.k_layout is None else place.padded_end) if LEFT else place.column_end
    sources, run = (), ()
    for word in gl.static_range(0, COUNT, 32):
        offset = (word + sm90.lane()) * (1 if LEFT else SPAN)
        if SPEC.grouping.gating is not None and not LEFT:
            row = first + offset % SPEC.tile.subtile_n + gl.where(offset < SPEC.tile.subtile_n, 0, end)
        else:
            row = gl.minimum(first + offset, end - 1)
        if side.gather_rows is not None:
            row = gl.load(side.gather_rows + row)
        if side.scale_run is not None:
            row = interleaved(row, side.gate_rows, side.scale_run)
        if side.shuffles_scales is not None:
            row = shuffled(row)
        sources += (scales + (row >> side.scale_row_shift).to(gl.int64) * side.scale_row_stride,)
    if (
        (LEFT or SPAN == 1)
        and side.gather_rows is None
        and (SPEC.operands.weights.needs_expansion or not SPEC.grouping.gathers)
    ):
        run = (scales + first, 4 * (gl.minimum(gl.maximum(end - first, 1), COUNT) + 3 & -4))
    return sources, run


@gluon.jit
def start(
    slot: gl.tensor,
    sources: gl.tuple,
    run: gl.tuple,
    side: OperandArgs,
    place: WorkTile,
    k: gl.tensor,
    full: gl.tensor,
    COUNT: gl.constexpr,
    GROUPS: gl.constexpr,
    GROUP_BYTES: gl.constexpr,
    LANES: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Copy the GROUPS sets of scales of a stage. So many LANES arrive on the `full` barrier."""
    STEP: gl.constexpr = SPEC.mainloop.block_k // GROUPS
    if len(run) > 0 and side.bulk_scales != 0:
        sm90.fence_proxy_after_reads()
        for group in gl.static_range(GROUPS):
            sm90.bulk_copy(slot + group * GROUP_BYTES, run[0] + _along(side, place, k + group * STEP), run[1], full)
        sm90.arrive_for_lanes(full, LANES)
    else:
        for group in gl.static_range(GROUPS):
            along, words = _along(side, place, k + group * STEP), slot + group * GROUP_BYTES + 4 * sm90.lane()
            for word in gl.static_range(0, COUNT, 32):
                enabled = gl.to_tensor(True) if word + 32 <= COUNT else sm90.lane() < COUNT - word
                sm90.cp_async_word(words + 4 * word, sources[word // 32] + along, enabled)
        sm90.cp_async_arrive(full, sm90.lane() < LANES)


@gluon.jit
def _along(side: OperandArgs, place: WorkTile, k: gl.tensor) -> gl.tensor:
    depth = place.scale_start + gl.minimum(k, place.k - 1)
    return (depth >> side.scale_k_shift).to(gl.int64) * side.scale_k_stride
