"""Which problems the Hopper kernel takes, how it splits their keys, and its launch."""

import math
from typing import NamedTuple

import torch

from anygemm.attention.backend import AttentionBackend
from anygemm.attention.backends.hopper import records
from anygemm.attention.backends.hopper.records import BLOCK_HEADS, BLOCK_KEYS, AttentionSpec, ListArgs, Schedule
from anygemm.attention.backends.hopper.union import choose_group, largest_group, plan_union
from anygemm.attention.backends.portable.combine import plan_combine
from anygemm.attention.backends.portable.config import MAX_SPLITS
from anygemm.attention.problem import Problem
from anygemm.core.checks import check_lengths
from anygemm.core.dtypes import UE8M0
from anygemm.core.integers import ceil_div
from anygemm.core.views import ALIGNMENT, View
from anygemm.runtime.kernels import KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan, Refusal

_WIDTHS = (512, 576)
_SMALLEST_SCALE = 1e-20
_NO_LIST = ListArgs(*[None] * len(ListArgs._fields))
_MAX_SPLIT_WAVES = 4  # Bounds the memory of partial results.
# Fixed costs, each as the number of key blocks that take as long:
_TILE_COST = 1.5
_COMBINE_COST = 1.5


class TileConfig(NamedTuple):
    """At most one is above 1."""

    splits: int = 1  # CTAs that each take a part of a token's keys.
    group: int = 1  # Tokens that share a tile.


class Hopper(AttentionBackend):
    def refusal(self, problem: Problem) -> Refusal | None:
        """The portable kernel takes all of these, and says which of them are slow."""
        if problem.q.shape[2] not in _WIDTHS or problem.out.shape[2] != records.VALUE_SIZE:
            return Refusal(f"the Hopper kernel takes a width of 512 or 576 with {records.VALUE_SIZE} values")
        if not (_has_vectors(*problem.q.as_bytes().strides) and problem.q.aligned):
            return Refusal("the Hopper kernel needs contiguous, aligned queries")
        for cache in (each.cache for each in problem.lists):
            strides = cache.page_stride, cache.tail.slot_stride, cache.tail.item_stride
            if not (_has_vectors(*strides) and cache.memory.aligned):
                return Refusal("the Hopper kernel needs contiguous, aligned slots")
        if len({each.indices.dtype for each in problem.lists}) > 1:
            return Refusal("the Hopper kernel takes one type of index")
        if problem.scale < _SMALLEST_SCALE:
            return Refusal("the Hopper kernel takes the largest score before it scales, so the scale must be positive")
        return None

    def reads_parts(self, first: View, tail: View) -> bool:
        has_vectors = all(part.aligned and _has_vectors(*part.as_bytes().strides) for part in (first, tail))
        return has_vectors and first.shape[2] == records.VALUE_SIZE

    def plan_attention(self, plan: Plan, problem: Problem) -> None:
        (tokens, heads, _), blocks, config = problem.q.shape, _count_blocks(problem), plan.settings.tiling
        check_lengths(plan.operation, "the indices of a token", (blocks * BLOCK_KEYS,))
        if not isinstance(config, TileConfig):  # Either choice would make a token's bits depend on the batch.
            config = TileConfig() if plan.settings.deterministic else choose_config(problem, plan.device.sms)
        splits = ceil_div(blocks, ceil_div(blocks, config.splits))
        if config.group > 1:
            assert config.group <= largest_group(problem)
            spoiled = plan.allocate((1,), torch.int32)
            unions = tuple(plan_union(plan, each, config.group, spoiled) for each in problem.lists)
            _launch(plan, problem._replace(lists=unions), config, spoiled)
            # A value that is not finite spoils the tokens of its group that have not chosen it, as 0 times it is NaN.
            _launch(plan, problem, TileConfig(), spoiled)
        elif splits > 1:
            out = plan.allocate((tokens * splits, heads, records.VALUE_SIZE), problem.out.dtype)
            lse = plan.allocate((tokens * splits, heads), torch.float32)
            _launch(plan, problem._replace(sinks=None, out=out, lse=lse), TileConfig(splits))
            plan_combine(plan, out, lse, problem, splits)
        else:
            _launch(plan, problem, TileConfig())


def choose_config(problem: Problem, sms: int) -> TileConfig:
    (tokens, heads, _), group = problem.q.shape, choose_group(problem, sms)
    if group > 1:
        return TileConfig(group=group)
    return TileConfig(_choose_splits(tokens * ceil_div(heads, BLOCK_HEADS), _count_blocks(problem), sms))


def _launch(plan: Plan, problem: Problem, config: TileConfig, spoiled: View | None = None) -> None:
    """With a group, it sets `spoiled` if a result is not finite. With none, it runs only if that is set."""
    (q, lists, sinks, out, lse, scale, q_tail), (splits, group), cache = problem, config, problem.lists[0].cache
    (tokens, heads, _), head_tiles = q.shape, ceil_div(q.shape[1], BLOCK_HEADS)
    tiles = ceil_div(tokens, group) * splits * head_tiles
    first, second, *_ = *(ListArgs.of(each, records.MEMBER_BITS * (group > 1)) for each in lists), _NO_LIST
    arguments = {
        "q": Matrices.scattered(q.as_bytes()),
        "q_tail": Matrices.scattered(q_tail.as_bytes() if q_tail else _tail_of(q.as_bytes())),
        "first": first,
        "second": second,
        "schedule": Schedule(tiles, head_tiles, tokens, heads, splits, ceil_div(_count_blocks(problem), splits)),
        "sinks": sinks and Matrices.scattered(sinks),
        "out": Pointer(out, hinted=False),
        "lse": Pointer(lse, hinted=False),
        "spoiled": spoiled and Pointer(spoiled, hinted=False),
        "scale": scale * math.log2(math.e),
    }
    slot = cache.width // records.CHUNK_COLUMNS, cache.tail.offset, cache.codes.items, cache.scale_block
    summary = f"{group} x {BLOCK_HEADS // group} heads x {BLOCK_KEYS} keys"
    summary += f", keys split {splits} ways" * (splits > 1) + ", only to mend NaN" * (bool(spoiled) and group == 1)
    call = KernelCall(
        "anygemm.attention.backends.hopper.device.kernels:hopper_attention",
        arguments,
        {"SPEC": AttentionSpec(group, *slot, cache.scale_dtype == UE8M0)},
        grid=min(tiles, plan.sms),
        registers=records.LAUNCH_REGISTERS,
        shared_memory=records.SMEM_BYTES,
        extra_warps=records.WARPS - 4,
        summary=summary,
        starts_early=True,
    )
    plan.launch(call)


def _tail_of(q: View) -> View:
    return q._replace(offset=q.offset + records.VALUE_SIZE * q.strides[2])


def _count_blocks(problem: Problem) -> int:
    return sum(ceil_div(each.indices.shape[1], BLOCK_KEYS) for each in problem.lists)


def _choose_splits(tiles: int, blocks: int, sms: int) -> int:
    """The split with the least estimated time, counted in whole waves."""

    def time(splits: int) -> float:
        return ceil_div(tiles * splits, sms) * (ceil_div(blocks, splits) + _TILE_COST) + _COMBINE_COST * (splits > 1)

    return min(range(1, max(min(_MAX_SPLIT_WAVES * sms // tiles, MAX_SPLITS), 1) + 1), key=time)


def _has_vectors(outer_stride: int, row_stride: int, item_stride: int) -> bool:
    return outer_stride % ALIGNMENT == row_stride % ALIGNMENT == 0 and item_stride == 2
