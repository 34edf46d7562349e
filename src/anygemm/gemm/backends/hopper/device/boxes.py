"""Load rows of an operand by TMA, however they are stored."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper import arguments
from anygemm.gemm.backends.hopper.arguments import (
    OperandArgs,
)
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.gemm.device.row_order import interleaved
from anygemm.primitives import sm90

SQUARE = gl.constexpr(smem_spec.MN_MAJOR_BOX)
RUN = gl.constexpr(arguments.INTERLEAVED_ROWS)


@gluon.jit
def locate_map(side: OperandArgs) -> gl.tensor:
    """0 for an operand that is gathered."""
    return gl.to_tensor(0) if side.tensor_map is None else sm90.tensor_map_address(side.tensor_map)


@gluon.jit
def load(
    tile: gl.tensor,
    side: OperandArgs,
    tensor_map: gl.tensor,
    place: WorkTile,
    row: gl.tensor,
    k: gl.tensor,
    full: gl.tensor,
    TRANSPOSED: gl.constexpr = False,
    TO_PAIR: gl.constexpr = False,
    PITCH: gl.constexpr = mainloop_spec.ROW_BYTES,
) -> None:
    """The warp starts to load `side.box_rows` rows."""
    matrix = () if side.is_batched is None else (place.expert,)
    if TRANSPOSED:
        for first in range(0, side.box_rows, SQUARE):
            sm90.tma_load(tile + first * PITCH, tensor_map, (row + first, k) + matrix, full, side.cache_policy, TO_PAIR)
    elif side.interleaved_box_rows is not None:  # Each matrix of the map is a run of gates and one of ups.
        for first in range(0, side.box_rows, side.interleaved_box_rows):
            stored = interleaved(row + first, side.gate_rows, RUN)
            corner = k, stored & RUN, place.expert * (side.gate_rows >> 3) + (stored >> 4)
            sm90.tma_load(tile + first * PITCH, tensor_map, corner, full, side.cache_policy, TO_PAIR)
    else:
        sm90.tma_load(tile, tensor_map, (k, row) + matrix, full, side.cache_policy, TO_PAIR)
