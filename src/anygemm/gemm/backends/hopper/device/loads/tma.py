"""Load rows of an operand by TMA, in whichever order they are stored."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper import arguments
from anygemm.gemm.backends.hopper.arguments import OperandArgs
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.gemm.device.row_order import interleaved
from anygemm.primitives import sm90

MN_MAJOR_BOX = gl.constexpr(smem_spec.MN_MAJOR_BOX)
RUN = gl.constexpr(arguments.INTERLEAVED_ROWS)


@gluon.jit
def map_address(operand: OperandArgs) -> gl.tensor:
    """0 for an operand that is gathered, and so has no tensor map."""
    return gl.to_tensor(0) if operand.tensor_map is None else sm90.tensor_map_address(operand.tensor_map)


@gluon.jit
def load(
    target: gl.tensor,
    operand: OperandArgs,
    tensor_map: gl.tensor,
    tile: WorkTile,
    row: gl.tensor,
    k: gl.tensor,
    full: gl.tensor,
    MN_MAJOR: gl.constexpr = False,
    MULTICAST: gl.constexpr = False,
    PITCH: gl.constexpr = mainloop_spec.ROW_BYTES,
) -> None:
    """The warp starts to load `operand.box_rows` rows, which lie PITCH bytes apart at `target`."""
    matrix, policy = () if operand.is_batched is None else (tile.expert,), operand.cache_policy
    if MN_MAJOR:
        for first in range(0, operand.box_rows, MN_MAJOR_BOX):
            sm90.tma_load(target + first * PITCH, tensor_map, (row + first, k) + matrix, full, policy, MULTICAST)
    elif operand.interleaved_box_rows is not None:  # Each matrix of the tensor map is 8 gates and then 8 ups.
        for first in range(0, operand.box_rows, operand.interleaved_box_rows):
            stored = interleaved(row + first, operand.gate_rows, RUN)
            corner = k, stored & RUN, tile.expert * (operand.gate_rows >> 3) + (stored >> 4)
            sm90.tma_load(target + first * PITCH, tensor_map, corner, full, policy, MULTICAST)
    else:
        sm90.tma_load(target, tensor_map, (k, row) + matrix, full, policy, MULTICAST)
