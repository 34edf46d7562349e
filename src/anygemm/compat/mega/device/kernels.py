"""The kernel that copies the routing into a Mega MoE buffer."""

import triton
import triton.language as tl

from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices


@triton.jit
def stage_routing(
    ids: Matrices,
    weights: Matrices,
    staged_ids: Matrices,
    staged_weights: Matrices,
    factor: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    slots: tl.tensor,
    SLOTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Copy the ids and the scaled weights. Rows past `tokens` get id -1 and weight 0."""
    wait_for_previous_grid(ARCH)
    for first in range(tl.program_id(0) * SLOTS, slots, tl.num_programs(0) * SLOTS):
        slot = first + tl.arange(0, SLOTS)
        row, column = slot // top_k, slot % top_k
        chosen = tl.load(address(ids, 0, row, column), row < tokens, other=-1)
        weight = tl.load(address(weights, 0, row, column), row < tokens, other=0.0)
        tl.store(address(staged_ids, 0, row, column), chosen.to(tl.int64), slot < slots)
        tl.store(address(staged_weights, 0, row, column), weight.to(tl.float32) * factor, slot < slots)
