"""When neighbouring tokens with few heads share a tile, and the launch that merges their key lists.

Such a tile gathers the union of its tokens' keys, and masks the scores of those that a token has not chosen. In a
prompt, neighbours choose largely the same keys. The host cannot see that, so it goes by the number of tokens.
"""

import torch

from anygemm.attention.backends.hopper import records
from anygemm.attention.backends.hopper.records import BLOCK_HEADS, ListArgs
from anygemm.attention.problem import KeyList, Problem
from anygemm.core.integers import ceil_div, log2, next_power_of_two
from anygemm.core.views import View
from anygemm.runtime.kernels import KernelCall, Pointer
from anygemm.runtime.plan import Plan

_MAX_POSITIONS = 16384  # In a group's joined lists, for which shared memory has room.
_MAX_SLOTS = (1 << 31 - records.MEMBER_BITS) - 1
_MIN_WAVES = 3  # With fewer, the longer tiles would leave SMs idle.


def largest_group(problem: Problem) -> int:
    """The most tokens that can share a tile."""
    if any(each.cache.slots > _MAX_SLOTS for each in problem.lists):
        return 1
    longest = next_power_of_two(max(each.indices.shape[1] for each in problem.lists))
    return max(
        min(BLOCK_HEADS // next_power_of_two(problem.q.shape[1]), _MAX_POSITIONS // longest, records.MEMBER_BITS), 1
    )


def choose_group(problem: Problem, sms: int) -> int:
    group = largest_group(problem)
    while group > 1 and problem.q.shape[0] < _MIN_WAVES * sms * group:
        group //= 2
    return group


def plan_union(plan: Plan, keys: KeyList, group: int, spoiled: View) -> KeyList:
    """A list for each group, whose entries are slots above a bit for each token. It also clears `spoiled`."""
    tokens, k = keys.indices.shape
    groups, positions = ceil_div(tokens, group), max(group * next_power_of_two(k), 32 * records.UNION_WARPS)
    entries, lengths = plan.allocate((groups, group * k), torch.int32), plan.allocate((groups,), torch.int32)
    arguments = {
        "keys": ListArgs.of(keys),
        "tokens": tokens,
        "entries": Pointer(entries, hinted=False),
        "lengths": Pointer(lengths, hinted=False),
        "spoiled": Pointer(spoiled, hinted=False),
        "list_bits": log2(positions // group),
    }
    call = KernelCall(
        "anygemm.attention.backends.hopper.device.union:hopper_key_union",
        arguments,
        {"GROUP": group},
        grid=plan.grid(groups),
        warps=records.UNION_WARPS,
        registers=64 if keys.lengths else 32,
        shared_memory=records.UNION_HEADER + 13 * positions,
        summary=f"merge the keys of every {group} tokens",
    )
    plan.launch(call)
    return KeyList(keys.cache, entries, lengths)
