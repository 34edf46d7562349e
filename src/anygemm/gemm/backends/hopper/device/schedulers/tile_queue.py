"""A circular queue in shared memory, through which the scheduler warp passes a CTA's tiles to its other warps.

A slot has a full barrier, an empty barrier, and the words that describe a tile. A first word of -1 ends the queue.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import SmemArgs
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.primitives import memory, ptx, sm90

SLOTS = gl.constexpr(smem_spec.QUEUE_SLOTS)
# Byte offsets in a slot.
FULL = gl.constexpr(0)
EMPTY = gl.constexpr(8)
FIELDS = gl.constexpr(16)


@gluon.jit
def init_barriers(smem: SmemArgs, warp: gl.tensor, SPEC: gl.constexpr) -> None:
    """Each of the first four warps initialises a quarter."""
    for first in gl.static_range(0, SLOTS, 4):
        sm90.init_barrier(_slot(smem, first + warp) + FULL, 1)
        sm90.init_barrier(_slot(smem, first + warp) + EMPTY, SPEC.warps.tile_readers)


@gluon.jit
def wait_for_room(smem: SmemArgs, iteration: gl.tensor) -> None:
    """Wait until every warp has released the tile that was last in this slot, which has then been multiplied."""
    sm90.wait(_slot(smem, iteration) + EMPTY, _phase(iteration) ^ 1)


@gluon.jit
def push(smem: SmemArgs, iteration: gl.tensor, fields: gl.tuple) -> None:
    wait_for_room(smem, iteration)
    for field in gl.static_range(len(fields)):
        memory.store_integer(_slot(smem, iteration) + FIELDS + 4 * field, fields[field])
    ptx.sync_warp()
    sm90.arrive(_slot(smem, iteration) + FULL, ptx.lane() == 0)


@gluon.jit
def has_tile(layout: gl.tuple, smem: SmemArgs, iteration: gl.tensor) -> gl.tensor:
    sm90.wait(_slot(smem, iteration) + FULL, _phase(iteration))
    return read_fields(smem, iteration, 1)[0] >= 0


@gluon.jit
def read_fields(smem: SmemArgs, iteration: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    fields = ()
    for field in gl.static_range(COUNT):
        fields += (memory.load_integer(_slot(smem, iteration) + FIELDS + 4 * field),)
    return fields


@gluon.jit
def release(smem: SmemArgs, iteration: gl.tensor) -> None:
    ptx.sync_warp()
    sm90.arrive(_slot(smem, iteration) + EMPTY, (ptx.lane() == 0) & (iteration >= 0))


@gluon.jit
def _slot(smem: SmemArgs, iteration: gl.tensor) -> gl.tensor:
    return smem.base + smem_spec.QUEUE + (iteration & (SLOTS - 1)) * smem_spec.QUEUE_SLOT_BYTES


@gluon.jit
def _phase(iteration: gl.tensor) -> gl.tensor:
    return ((iteration & SLOTS) != 0).to(gl.int32)
