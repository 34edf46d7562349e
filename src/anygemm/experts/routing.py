"""The checks of the router's ids and weights, and the number of rows that they can fill."""

import torch

from anygemm.core.checks import check_dtype, check_lengths
from anygemm.core.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.integers import align
from anygemm.core.views import View
from anygemm.experts.records import Routing
from anygemm.runtime.plan import Plan

MAX_EXPERTS = 4096  # The most local experts: a CTA of the sort keeps a counter for each in its registers.


def describe_routing(plan: Plan, x: View, ids: View, expert_map: View | None, local_experts: int) -> Routing:
    """Check the ids against the tokens `x`, and merge their leading axes."""
    name = plan.operation
    check_dtype(name, "topk_ids", ids.dtype, INDEX_DTYPES)
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        shape = ", ".join([*map(str, x.shape[:-1]), "top-k"])
        raise bad_argument(name, "topk_ids", f"have shape [{shape}] for x of shape {list(x.shape)}", list(ids.shape))
    if expert_map is not None:
        check_dtype(name, "expert_map", expert_map.dtype, INDEX_DTYPES)
        if expert_map.ndim != 1:
            raise bad_argument(name, "expert_map", "have 1 dimension", f"shape {list(expert_map.shape)}")
        check_lengths(name, "expert_map", expert_map.shape)
    check_expert_count(name, local_experts)
    flat_ids = plan.flatten("topk_ids", ids)
    check_lengths(name, "topk_ids", flat_ids.shape)
    return Routing(flat_ids, expert_map, local_experts)


def check_topk_weights(operation: str, weights: View, slots_name: str, slots: View) -> None:
    check_dtype(operation, "topk_weights", weights.dtype, (*FLOAT_DTYPES, torch.float64))
    if weights.shape != slots.shape:
        expected = f"have shape {list(slots.shape)} like {slots_name}"
        raise bad_argument(operation, "topk_weights", expected, list(weights.shape))


def check_expert_count(operation: str, experts: int) -> None:
    if experts > MAX_EXPERTS:
        raise bad_argument(operation, "the number of local experts", f"be at most {MAX_EXPERTS}", experts)


def max_permuted_rows(slots: int, experts: int, alignment: int) -> int:
    """Enough rows for any routing: each expert that has a slot may add `alignment - 1` rows of padding."""
    active = torch.sym_min(slots, experts) if isinstance(slots, torch.SymInt) else min(slots, experts)
    return align(slots + active * (alignment - 1), alignment)
