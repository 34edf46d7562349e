"""Plans for GPUs that are not at hand, made on tensors that hold no memory."""

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.models import sample_calls
from anygemm.models.sample_calls import empty, paged_tensors, pair, prefill_tensors
from anygemm.runtime.operation import record_plans

__all__ = ["empty", "paged_tensors", "pair", "prefill_tensors"]


def plan(function, *args, target="sm90", changes=None, **kwargs):
    device = TARGETS.get(target, target)
    with (
        settings.scoped(**{"target": device, "backend": None, "arch": None, **(changes or {})}),
        record_plans() as plans,
    ):
        function(*args, **kwargs)
    return plans[0]


def _planner(make_call, *option_names):
    """Plans one of the sample calls. Keywords other than its own options and `target` are settings."""

    def planner(*args, target="sm90", **changes):
        options = {name: changes.pop(name) for name in option_names if name in changes}
        return plan(make_call(*args, **options), target=target, changes=changes)

    return planner


plan_linear = _planner(sample_calls.dense, "block", "dtype", "bias", "add")
plan_grouped = _planner(sample_calls.grouped, "block", "alignment")
plan_expert_parallel = _planner(sample_calls.expert_parallel, "ranks")


def plan_prefill_logits(*shape, **options):
    return plan(anygemm.indexer_logits, *prefill_tensors(*shape), **options)


def plan_paged_logits(*shape, **options):
    return plan(anygemm.paged_indexer_logits, *paged_tensors(*shape), **options)
