"""The K-grouped scheduler: a spare warp reads the groups' sizes, and queues this block's tiles as `tile_queue` does.

It also writes tensor maps that end where the group does, so that TMA gives zeros for what follows, and that have the
group's own row stride where operands are flat. They go round a ring as long as the queue, so none is in use when its
place is taken.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    MainloopArgs,
    OperandArgs,
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import tile_queue
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import schedule as schedule_spec
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.gemm.device import depths
from anygemm.gemm.layout import DepthLayout
from anygemm.primitives import lanes, sm90
from anygemm.primitives.tile_order import banded

SLOTS = gl.constexpr(smem_spec.QUEUE_SLOTS)
MAP_BYTES = gl.constexpr(smem_spec.TENSOR_MAP_BYTES)


@gluon.jit
def locate(
    layout: DepthLayout, mainloop: MainloopArgs, smem: SmemArgs, turn: gl.tensor, SPEC: gl.constexpr
) -> WorkTile:
    """An empty group is given a depth of 1 and no live row, which makes its product zero."""
    group, row, column, size, scale_start, maps = tile_queue.read_fields(smem, turn, 6)
    reach = gl.minimum(row + SPEC.tile.block_m, layout.rows)
    row_end, k = gl.where(size > 0, reach, row), gl.maximum(size, 1)
    return WorkTile(
        row, column, row_end, layout.columns, reach, group, row_end, mainloop.multicast, k, scale_start, maps
    )


@gluon.jit
def locate_maps(mainloop: MainloopArgs, pair: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    left = mainloop.tensor_maps.to(gl.int64) + (gl.program_id(0) * SLOTS + (pair & (SLOTS - 1))) * (2 * MAP_BYTES)
    return left, left + MAP_BYTES


@gluon.jit
def fill(
    left: OperandArgs,
    right: OperandArgs,
    layout: DepthLayout,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SPEC: gl.constexpr,
) -> None:
    KIND: gl.constexpr = SPEC.grouping.k_layout
    height = (layout.rows + SPEC.tile.block_m * mainloop.multicast - 1) // (SPEC.tile.block_m * mainloop.multicast)
    width = (layout.columns + SPEC.tile.block_n - 1) // SPEC.tile.block_n
    index, turn, pair = sm90.read("%clusterid.x"), gl.to_tensor(0), gl.to_tensor(0)
    before, scales_before = gl.to_tensor(0), gl.to_tensor(0)
    sm90.wait_for_previous_grid()
    for first in range(0, layout.groups, 32):
        groups = first + sm90.lane()
        sizes = depths.read_size(layout, groups, KIND)
        steps, scale_steps = depths.strides(layout, sizes)
        starts = before + lanes.inclusive_scan(steps) - steps
        scale_starts = scales_before + lanes.inclusive_scan(scale_steps) - scale_steps
        before, scales_before = before + lanes.reduce_sum(steps), scales_before + lanes.reduce_sum(scale_steps)
        starts, scale_starts, sizes = depths.locate(layout, groups, sizes, starts, scale_starts, KIND)
        for owner in range(gl.minimum(layout.groups - first, 32)):
            size = lanes.shuffle(sizes, owner)
            tiles = gl.where(size >= mainloop.min_group_k, height * width, 0)
            if index < tiles:
                start = gl.where(size > 0, lanes.shuffle(starts, owner), 0)
                scale_start = gl.where(size > 0, lanes.shuffle(scale_starts, owner), 0)
                tile_queue.wait_for_room(smem, turn)
                maps, draft = locate_maps(mainloop, pair), smem.base + smem_spec.TENSOR_MAPS
                _write_map(maps[0], draft, left, layout, start, size, SPEC.operands.a_mn_major)
                _write_map(maps[1], draft + MAP_BYTES, right, layout, start, size, SPEC.operands.b_mn_major)
                while index < tiles:
                    down, across = banded(
                        index, height, width, schedule_spec.BAND_ROWS // (SPEC.tile.block_m * mainloop.multicast)
                    )
                    row = (down * mainloop.multicast + sm90.cluster_rank()) * SPEC.tile.block_m
                    tile_queue.push(
                        smem, turn, (first + owner, row, across * SPEC.tile.block_n, size, scale_start, pair)
                    )
                    index, turn = index + sm90.read("%nclusterid.x"), turn + 1
                pair += 1
            index -= tiles
    tile_queue.push(smem, turn, (-1,))


@gluon.jit
def _write_map(
    tensor_map: gl.tensor,
    draft: gl.tensor,
    side: OperandArgs,
    layout: DepthLayout,
    start: gl.tensor,
    size: gl.tensor,
    TRANSPOSED: gl.constexpr,
) -> None:
    sm90.copy_tensor_map_to_smem(draft, side.tensor_map)
    if size > 0:
        sm90.replace_tensor_map_field(
            draft, "global_address", None, side.data.to(gl.int64) + start.to(gl.int64) * side.data_stride
        )
        sm90.replace_tensor_map_field(draft, "global_dim", 1 if TRANSPOSED else 0, size)
        if side.flat_itemsize is not None:
            sm90.replace_tensor_map_field(
                draft, "global_stride", 0, depths.strides(layout, size)[0].to(gl.int64) * side.flat_itemsize
            )
    sm90.release_tensor_map(tensor_map, draft)
