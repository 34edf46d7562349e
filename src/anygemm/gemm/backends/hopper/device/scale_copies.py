"""A warp copies scales into the stages as they lie, so they may have any strides and are never laid out anew.

They go word by word, or with `has_runs` in one bulk copy, which spares shared memory's bandwidth. Depths past the end
take the last scale, as their data is zero. Rows past the end take the last one or none, as their result is not stored.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.records import Place, Side
from anygemm.gemm.device.row_order import interleaved, shuffled
from anygemm.primitives import sm90


@gluon.jit
def locate(
    side: Side, place: Place, COUNT: gl.constexpr, SPAN: gl.constexpr, TILE: gl.constexpr, LEFT: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """For a tile's COUNT rows of scales: this lane's pointers to their first, and their start and bytes as a run.

    On the right, each serves SPAN columns. The run is empty where the tile can have none.
    """
    scales = side.scales
    if side.expert_stride is not None:
        scales += (place.expert >> side.expert_shift).to(gl.int64) * side.expert_stride
    first = place.row if LEFT else place.column
    end = (place.row_end if TILE.depths is None else place.reach) if LEFT else place.column_end
    sources, run = (), ()
    for word in gl.static_range(0, COUNT, 32):
        offset = (word + sm90.lane()) * (1 if LEFT else SPAN)
        if TILE.gating is not None and not LEFT:
            row = first + offset % TILE.width + gl.where(offset < TILE.width, 0, end)
        else:
            row = gl.minimum(first + offset, end - 1)
        if side.sources is not None:
            row = gl.load(side.sources + row)
        if side.scale_run is not None:
            row = interleaved(row, side.half, side.scale_run)
        if side.shuffles_scales is not None:
            row = shuffled(row)
        sources += (scales + (row >> side.row_shift).to(gl.int64) * side.row_stride,)
    if (LEFT or SPAN == 1) and side.sources is None and (TILE.fp4 is not None or not TILE.gathers):
        run = (scales + first, 4 * (gl.minimum(gl.maximum(end - first, 1), COUNT) + 3 & -4))
    return sources, run


@gluon.jit
def start(
    slot: gl.tensor,
    sources: gl.tuple,
    run: gl.tuple,
    side: Side,
    place: Place,
    k: gl.tensor,
    full: gl.tensor,
    COUNT: gl.constexpr,
    GROUPS: gl.constexpr,
    GROUP_BYTES: gl.constexpr,
    LANES: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Copy the GROUPS sets of scales of a stage. So many LANES arrive on the `full` barrier."""
    STEP: gl.constexpr = TILE.depth // GROUPS
    if len(run) > 0 and side.has_runs != 0:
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
def _along(side: Side, place: Place, k: gl.tensor) -> gl.tensor:
    depth = place.scale_start + gl.minimum(k, place.k - 1)
    return (depth >> side.k_shift).to(gl.int64) * side.k_stride
