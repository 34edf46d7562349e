"""The K-grouped tile scheduler. Every group has the same tiles, which clusters take round-robin.

The scheduler warp reads 32 groups' sizes at a time, so one launch serves sizes that the host does not know.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import MainloopArgs, OperandArgs, SmemArgs
from anygemm.gemm.backends.hopper.device.loads import group_maps
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.device.schedulers import tile_queue
from anygemm.gemm.backends.hopper.spec import schedule as schedule_spec
from anygemm.gemm.device import depths
from anygemm.gemm.layout import KGroupLayout
from anygemm.primitives import lanes, ptx, sm90
from anygemm.primitives.tile_order import banded


@gluon.jit
def get_tile(
    layout: KGroupLayout, mainloop: MainloopArgs, smem: SmemArgs, iteration: gl.tensor, SPEC: gl.constexpr
) -> WorkTile:
    """An empty group gets a K of 1 and no live row, which makes its product zero."""
    group, row, column, size, scale_start, map_index = tile_queue.read_fields(smem, iteration, 6)
    padded_end = gl.minimum(row + SPEC.tile.block_m, layout.rows)
    row_end, k = gl.where(size > 0, padded_end, row), gl.maximum(size, 1)
    bounds = row, column, row_end, layout.columns, padded_end
    return WorkTile(*bounds, group, row_end, mainloop.multicast, k, scale_start, map_index)


@gluon.jit
def fill_queue(
    a: OperandArgs, b: OperandArgs, layout: KGroupLayout, mainloop: MainloopArgs, smem: SmemArgs, SPEC: gl.constexpr
) -> None:
    KIND: gl.constexpr = SPEC.grouping.k_layout
    BLOCK_M: gl.constexpr = SPEC.tile.block_m
    BLOCK_N: gl.constexpr = SPEC.tile.block_n
    m_tiles = (layout.rows + BLOCK_M * mainloop.multicast - 1) // (BLOCK_M * mainloop.multicast)
    n_tiles = (layout.columns + BLOCK_N - 1) // BLOCK_N
    index, iteration, map_index = ptx.read("%clusterid.x"), gl.to_tensor(0), gl.to_tensor(0)
    before, scales_before = gl.to_tensor(0), gl.to_tensor(0)
    sm90.wait_for_previous_grid()
    for first in range(0, layout.groups, 32):
        # Each lane finds where one group's data and scales start along K.
        groups = first + ptx.lane()
        sizes = depths.read_size(layout, groups, KIND)
        steps, scale_steps = depths.strides(layout, sizes)
        starts = before + lanes.inclusive_scan(steps) - steps
        scale_starts = scales_before + lanes.inclusive_scan(scale_steps) - scale_steps
        before, scales_before = before + lanes.reduce_sum(steps), scales_before + lanes.reduce_sum(scale_steps)
        starts, scale_starts, sizes = depths.locate(layout, groups, sizes, starts, scale_starts, KIND)

        for owner in range(gl.minimum(layout.groups - first, 32)):  # `index` counts from this group's first tile.
            size = lanes.shuffle(sizes, owner)
            tiles = gl.where(size >= mainloop.min_group_k, m_tiles * n_tiles, 0)
            if index < tiles:
                start = gl.where(size > 0, lanes.shuffle(starts, owner), 0)
                scale_start = gl.where(size > 0, lanes.shuffle(scale_starts, owner), 0)
                tile_queue.wait_for_room(smem, iteration)
                group_maps.write(a, b, layout, mainloop, smem, map_index, start, size, SPEC)
                while index < tiles:
                    band = schedule_spec.BAND_ROWS // (BLOCK_M * mainloop.multicast)
                    m_tile, n_tile = banded(index, m_tiles, n_tiles, band)
                    row = (m_tile * mainloop.multicast + sm90.cluster_rank()) * BLOCK_M
                    tile_queue.push(
                        smem, iteration, (first + owner, row, n_tile * BLOCK_N, size, scale_start, map_index)
                    )
                    index, iteration = index + ptx.read("%nclusterid.x"), iteration + 1
                map_index += 1
            index -= tiles
    tile_queue.push(smem, iteration, (-1,))
