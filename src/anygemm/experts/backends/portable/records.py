"""Groups of kernel parameters. On the host their fields are kernel arguments, and in a kernel their values."""

from typing import Any, NamedTuple

from anygemm.core.integers import next_power_of_two
from anygemm.core.views import View
from anygemm.experts.records import Permutation, Routing
from anygemm.runtime.kernels import Long, Pointer


class RoutingParams(NamedTuple):
    """A `Routing` for the sort's kernels."""

    topk_ids: Any
    token_stride: Any
    slot_stride: Any
    top_k: Any
    slots: Any  # Tokens times top-k.
    expert_map: Any
    map_stride: Any
    id_limit: Any
    local_experts: Any

    @classmethod
    def of(cls, routing: Routing, slots: int) -> "RoutingParams":
        ids, expert_map = routing.topk_ids, routing.expert_map
        return cls(
            topk_ids=Pointer(ids, hinted=False),
            token_stride=Long(ids.strides[0]),
            slot_stride=Long(ids.strides[1]),
            top_k=ids.shape[1],
            slots=slots,
            expert_map=expert_map and Pointer(expert_map, hinted=False),
            map_stride=Long(expert_map.strides[0] if expert_map else 0),
            id_limit=routing.id_limit,
            local_experts=routing.local_experts,
        )


class LabelParams(NamedTuple):
    """What a kernel needs to label each row with its expert, by a binary search in `ends`."""

    row_experts: Any
    rows: Any
    ends: Any
    experts: Any
    alignment: Any
    first_step: Any  # The search's first step: the largest power of two up to `experts`.

    @classmethod
    def of(cls, row_experts: View, permutation: Permutation) -> "LabelParams":
        experts = permutation.ends.numel
        return cls(
            row_experts=Pointer(row_experts),
            rows=row_experts.numel,
            ends=Pointer(permutation.ends, hinted=False),
            experts=experts,
            alignment=permutation.alignment,
            first_step=next_power_of_two(experts + 1) // 2,
        )
