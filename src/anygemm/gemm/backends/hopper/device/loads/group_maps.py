"""Tensor maps for each group of a K-grouped GEMM, built on the device by the scheduler warp.

A map ends where its group does, so TMA fills the rest of the last K block with zeros, and with flat operands it has the
group's own row stride. A CTA cycles through as many pairs of maps as its tile queue has slots, so by the time that
there is room for a tile in the queue, the pair to be overwritten is no longer in use.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import MainloopArgs, OperandArgs, SmemArgs
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.gemm.device import depths
from anygemm.gemm.layout import KGroupLayout
from anygemm.primitives import sm90

SLOTS = gl.constexpr(smem_spec.QUEUE_SLOTS)
MAP_BYTES = gl.constexpr(smem_spec.TENSOR_MAP_BYTES)


@gluon.jit
def write(
    a: OperandArgs,
    b: OperandArgs,
    layout: KGroupLayout,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    index: gl.tensor,
    start: gl.tensor,
    size: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """Write the pair with this index, for the group of this size that starts here along K."""
    maps, draft = _addresses(mainloop, index), smem.base + smem_spec.TENSOR_MAPS
    _write_map(maps[0], draft, a, layout, start, size, SPEC.operands.a_mn_major)
    _write_map(maps[1], draft + MAP_BYTES, b, layout, start, size, SPEC.operands.b_mn_major)


@gluon.jit
def acquire(mainloop: MainloopArgs, index: gl.tensor, last_index: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The addresses of a pair, for the TMA warp. It needs a proxy fence, unless the last tile used the same one."""
    maps = _addresses(mainloop, index)
    if index != last_index:
        sm90.acquire_tensor_map(maps[0])
        sm90.acquire_tensor_map(maps[1])
    return maps


@gluon.jit
def _addresses(mainloop: MainloopArgs, index: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    a_map = mainloop.tensor_maps.to(gl.int64) + (gl.program_id(0) * SLOTS + (index & (SLOTS - 1))) * (2 * MAP_BYTES)
    return a_map, a_map + MAP_BYTES


@gluon.jit
def _write_map(
    target: gl.tensor,
    draft: gl.tensor,
    operand: OperandArgs,
    layout: KGroupLayout,
    start: gl.tensor,
    size: gl.tensor,
    MN_MAJOR: gl.constexpr,
) -> None:
    """Edit a copy of the whole operand's map in shared memory, and publish it to global memory."""
    sm90.copy_tensor_map_to_smem(draft, operand.tensor_map)
    if size > 0:
        address = operand.data.to(gl.int64) + start.to(gl.int64) * operand.data_stride
        sm90.replace_tensor_map_field(draft, "global_address", None, address)
        sm90.replace_tensor_map_field(draft, "global_dim", 1 if MN_MAJOR else 0, size)
        if operand.flat_itemsize is not None:
            row_stride = depths.strides(layout, size)[0].to(gl.int64) * operand.flat_itemsize
            sm90.replace_tensor_map_field(draft, "global_stride", 0, row_stride)
    sm90.release_tensor_map(target, draft)
