"""Load rows of an operand by TMA, however they are stored."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper import records
from anygemm.gemm.backends.hopper.records import Place, Side
from anygemm.gemm.device.row_order import interleaved
from anygemm.primitives import sm90

SQUARE = gl.constexpr(records.SQUARE)
RUN = gl.constexpr(records.RUN_ROWS)


@gluon.jit
def locate_map(side: Side) -> gl.tensor:
    """0 for an operand that is gathered."""
    return gl.to_tensor(0) if side.map is None else sm90.tensor_map_address(side.map)


@gluon.jit
def load(
    tile: gl.tensor,
    side: Side,
    tensor_map: gl.tensor,
    place: Place,
    row: gl.tensor,
    k: gl.tensor,
    full: gl.tensor,
    TRANSPOSED: gl.constexpr = False,
    TO_PAIR: gl.constexpr = False,
    PITCH: gl.constexpr = records.ROW_BYTES,
) -> None:
    """The warp starts to load `side.box_rows` rows."""
    matrix = () if side.by_expert is None else (place.expert,)
    if TRANSPOSED:
        for first in range(0, side.box_rows, SQUARE):
            sm90.tma_load(tile + first * PITCH, tensor_map, (row + first, k) + matrix, full, side.policy, TO_PAIR)
    elif side.run_box_rows is not None:  # Each matrix of the map is a run of gates and one of ups.
        for first in range(0, side.box_rows, side.run_box_rows):
            stored = interleaved(row + first, side.half, RUN)
            corner = k, stored & RUN, place.expert * (side.half >> 3) + (stored >> 4)
            sm90.tma_load(tile + first * PITCH, tensor_map, corner, full, side.policy, TO_PAIR)
    else:
        sm90.tma_load(tile, tensor_map, (k, row) + matrix, full, side.policy, TO_PAIR)
