"""Plan the logits of a checked problem: choose the back end, copy what it cannot load, and launch."""

import torch

from anygemm.core.integers import align
from anygemm.core.views import View
from anygemm.formats.conversions import align_rows
from anygemm.indexer.backend import LogitsBackend
from anygemm.indexer.backends import BACKENDS
from anygemm.indexer.problem import Logits, Problem
from anygemm.runtime.plan import Plan

_ROW_ALIGNMENT = 1024  # Bytes. The top-k kernels of engines count on it.
_MAX_LOGITS_PER_LAUNCH = 1 << 35  # Rows times keys, so that a launch's count of tiles fits 32 bits.


def padded_columns(columns: int, dtype: torch.dtype) -> int:
    return align(max(columns, 1), _ROW_ALIGNMENT // dtype.itemsize)


def allocate_logits(plan: Plan, rows: int, columns: int, dtype: torch.dtype | None) -> View:
    """The view includes the padding of each row. It is FP32 by default."""
    dtype = dtype or torch.float32
    return plan.allocate((rows, padded_columns(columns, dtype)), dtype)


def plan_logits(plan: Plan, problem: Problem, logits: Logits) -> None:
    launch_logits(plan, *choose_backend(plan, problem), logits)


def choose_backend(plan: Plan, problem: Problem) -> tuple[LogitsBackend, Problem]:
    """The back end, and the problem with a copy in place of each operand that it cannot load."""
    q, keys = problem.q, problem.keys
    if not (q.data.numel and problem.bounds.max_length):
        return BACKENDS["reference"], problem  # There is nothing to multiply: a query with no heads scores 0.
    backend = plan.choose(BACKENDS, lambda each: each.refusal(problem))
    if keys.page_table is None and not backend.can_load(keys.data):
        problem = problem._replace(keys=keys._replace(data=_aligned_copy(plan, "keys", keys.data)))
    if not backend.can_load(q.data):
        problem = problem._replace(q=q._replace(data=_aligned_copy(plan, "q", q.data)))
    return backend, problem


def launch_logits(plan: Plan, backend: LogitsBackend, problem: Problem, logits: Logits) -> None:
    """For a problem from `choose_backend`, or some of its rows."""
    if logits.view.numel == 0 or not (logits.fill or problem.bounds.max_length):
        return
    if not problem.bounds.max_length:
        plan.compute("write the logits of no keys", torch.Tensor.fill_, logits.view, -torch.inf)
        return
    requests, queries = problem.requests, problem.queries_per_request
    step = max(_MAX_LOGITS_PER_LAUNCH // (queries * max(problem.bounds.max_end, logits.view.shape[1])), 1)
    if requests <= step:
        backend.plan_logits(plan, problem, logits)
        return
    for first in range(0, requests, step):
        count = min(step, requests - first)
        rows = logits.view.rows(first * queries, count * queries)
        backend.plan_logits(plan, problem.of_requests(first, count), logits._replace(view=rows))


def _aligned_copy(plan: Plan, name: str, data: View) -> View:
    plan.miss_tuned_path(
        f"the rows of {name} are not contiguous, apart and 16-byte aligned, so each call copies them first",
        "Make it contiguous and aligned",
    )
    return align_rows(plan, f"copy {name} into aligned rows", data)._replace(shape=data.shape)
