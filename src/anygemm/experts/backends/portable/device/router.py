"""The router's top-k. Latency bounds it, so it ranks by integer keys, whose maximum over a warp is one instruction.

A token's experts stay in their lanes, and each chosen one is written from there to its slot.
"""

import triton
import triton.language as tl

from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.float_order import from_ordered, to_ordered
from anygemm.primitives.matrices import address
from anygemm.primitives.prefetch import prefetch_lines
from anygemm.runtime.kernels import Matrices

# Keys that no number has. An expert that has been chosen gets `_CHOSEN` plus its slot.
_NAN = tl.constexpr(0x7FC00000)
_EXCLUDED = tl.constexpr(-0x7FFFFFFF)
_CHOSEN = tl.constexpr(-0x7FFFFFFE)
_LOWEST = tl.constexpr(-0x7F800000)  # The key of minus infinity.
_NO_ID = tl.constexpr(0x7FFFFFFF)


@triton.jit
def choose_experts(
    logits: Matrices,
    bias: Matrices,
    is_padding: Matrices,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    top_groups: tl.tensor,
    scale: tl.tensor,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    ID_MASK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """In the tile, each group is padded to GROUP_TILE. ID_MASK has the bits that every key leaves clear, if any."""
    place = tl.arange(0, TILE)
    expert, exists = place, place < GROUPS * GROUP_SIZE
    if GROUP_SIZE != GROUP_TILE:
        expert = place // GROUP_TILE * GROUP_SIZE + place % GROUP_TILE
        exists = (place // GROUP_TILE < GROUPS) & (place % GROUP_TILE < GROUP_SIZE)
    if ARCH >= 90:  # The last layer's weights may have pushed these out of L2.
        if bias is not None:
            prefetch_lines(address(bias, 0, 0, expert), exists)
        if is_padding is not None:
            prefetch_lines(address(is_padding, 0, tl.program_id(0), 0), tl.program_id(0) < tokens)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        row = address(logits, 0, token, expert)
        wait_for_previous_grid(ARCH)  # As late as it can be, so that the parameters have been fetched.
        values = tl.load(row, exists, other=float("-inf")).to(tl.float32)
        if bias is not None:
            biases = tl.load(address(bias, 0, 0, expert), exists, other=0.0).to(tl.float32)
        if is_padding is not None:
            is_live = tl.load(address(is_padding, 0, token, 0)) == 0
            values = tl.where(is_live, values, 0.0)  # With no early use, ptxas would put that load off to the end.

        if SCORING == "sigmoid":
            scores = 1.0 / (1.0 + tl.exp(-values))
        else:
            scores = tl.exp(values - from_ordered(tl.max(to_ordered(values))))
            if bias is not None or not RENORMALIZE:  # Otherwise the sum cancels.
                scores *= 1.0 / tl.sum(scores)
        if bias is not None:  # Without one, the logits rank as the scores do, and have not been rounded.
            values = scores + biases
        keys = tl.where(exists, _keys(values), _EXCLUDED)
        if GROUPS > 1:
            keys = _keep_best_groups(keys, top_groups, GROUPS, GROUP_TILE, bias is not None and GROUP_SIZE > 1)
        keys = _choose(keys, expert, top_k, ID_MASK)

        is_chosen = (keys >= _CHOSEN) & (keys < _LOWEST)
        if RENORMALIZE:
            scores *= 1.0 / (tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20)
        ids, weights = expert, scores * scale
        if is_padding is not None:
            ids, weights = tl.where(is_live, ids, -1), tl.where(is_live, weights, 0.0)
        first, slot = tl.cast(token, tl.int64) * top_k, tl.where(is_chosen, keys, _CHOSEN) - _CHOSEN
        tl.store(topk_ids + first + slot, ids, is_chosen)
        tl.store(topk_weights + first + slot, weights, is_chosen)


@triton.jit
def _keys(values: tl.tensor) -> tl.tensor:
    return tl.where(values == values, to_ordered(values), _NAN)


@triton.jit
def _choose(keys: tl.tensor, ids: tl.tensor, count: tl.tensor, ID_MASK: tl.constexpr) -> tl.tensor:
    """Mark the `count` highest keys as chosen. Where they have room for the ids, a round is one reduction, not two."""
    if ID_MASK:
        keys = tl.where(keys == _EXCLUDED, keys, keys + (ID_MASK - ids))
    for slot in range(count):
        is_best = keys == tl.max(keys)
        if not ID_MASK:
            rivals = tl.where(is_best, ids, _NO_ID)
            is_best = rivals == tl.min(rivals)
        keys = tl.where(is_best, _CHOSEN + slot, keys)
    return keys


@triton.jit
def _keep_best_groups(
    keys: tl.tensor, top_groups: tl.tensor, GROUPS: tl.constexpr, GROUP_TILE: tl.constexpr, SUMS_TWO: tl.constexpr
) -> tl.tensor:
    members = tl.reshape(keys, (keys.shape[0] // GROUP_TILE, GROUP_TILE))
    best = tl.max(members, 1)
    if SUMS_TWO:
        is_best = members == best[:, None]
        second = tl.where(tl.sum(is_best.to(tl.int32), 1) > 1, best, tl.max(tl.where(is_best, _EXCLUDED, members), 1))
        best = _keys(from_ordered(best) + from_ordered(second))
    # Each expert holds its group's key: Triton would move a shorter tensor through shared memory.
    merits = tl.reshape(tl.broadcast_to(best[:, None], members.shape), keys.shape)
    group = tl.arange(0, keys.shape[0]) // GROUP_TILE
    merits = _choose(tl.where(group < GROUPS, merits, _EXCLUDED), group, top_groups, 0)
    return tl.where(merits < _LOWEST, keys, _EXCLUDED)
