"""Run the top-k of a taken layer's router, by replacing the one method in which the engine computes it.

EPLB, the capture of routed experts and the cast of ids all come after that method, and stay the engine's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from anygemm.engines.vllm import releases, startup, workloads
from anygemm.engines.vllm.deployment import HOPPER
from anygemm.engines.vllm.experts import ID_DTYPE
from anygemm.experts.records import Router
from anygemm.experts.router import SCORINGS

_PLAIN, _BIASED, _GROUPED = "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter"


def take_top_k(runner: Any) -> None:
    router, moe = runner.router, runner.moe_config
    options = _describe(router, moe.num_logical_experts)
    # Earlier GPUs have no dependent launch.
    if options is None or startup.describe_deployment().gpu.capability not in HOPPER:
        return
    bias = _bias(router)
    dtypes = moe.in_dtype, torch.float32  # Not every model declares its logits' type.
    sizes = releases.current_config().scheduler_config.max_num_batched_tokens, moe.num_logical_experts
    workload = workloads.Route(*sizes, options, dtypes, None if bias is None else bias.dtype, releases.routers_pad())
    if startup.prepare(runner.layer_name, workload) is None:
        router._compute_routing = functools.partial(_compute_routing, router._compute_routing, router, workload)


def _describe(router: Any, experts: int) -> Router | None:
    """None unless it is exactly a router that `route` implements."""
    kind = releases.own_class_name(router)
    if kind not in (_PLAIN, _BIASED, _GROUPED) or router.scoring_func not in SCORINGS or not releases.knows_padding():
        return None
    options = Router(router.top_k, router.scoring_func, renormalize=bool(router.renormalize))
    if kind == _PLAIN:
        return options
    if router.num_fused_shared_experts:
        return None
    options = options._replace(scale=float(router.routed_scaling_factor))
    if kind == _BIASED:
        return options if router._hash_indices_table is None else None
    groups, top_groups = router.num_expert_group, router.topk_group
    # With groups that do not fit, it falls back on other rules.
    fits = 0 < top_groups <= groups < experts and experts % groups == 0
    if fits and router.top_k <= experts // groups * top_groups and not releases.first_set("USE_FUSED_MOE_GROUPED_TOPK"):
        return options._replace(groups=groups, top_groups=top_groups)
    return None


def _bias(router: Any) -> Any:
    return getattr(router, "e_score_correction_bias", None)


def _compute_routing(
    stock: Callable[..., Any],
    router: Any,
    workload: workloads.Route,
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    indices_type: torch.dtype | None,
    **others: Any,
) -> Any:
    # Only its grouped kernel needs a cast for other ids, as ours would.
    has_own_ids = indices_type not in (None, ID_DTYPE) and type(router).__name__ != _GROUPED
    if torch.compiler.is_compiling() or has_own_ids or not workload.covers(router_logits, bias := _bias(router)):
        return stock(hidden_states, router_logits, indices_type, **others)
    if startup.compilers:
        startup.load_kernels()
    ids, weights = workload.route(router_logits, bias, releases.padding_of(len(router_logits)))
    return weights, ids
