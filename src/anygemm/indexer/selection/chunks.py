"""Cut a problem into runs of rows whose logits fit one buffer."""

import torch

from anygemm.core.integers import ceil_div
from anygemm.indexer.problem import Bounds, Problem
from anygemm.runtime.plan import Plan


def split_rows(plan: Plan, problem: Problem, most_rows: int) -> list[Problem]:
    """In order, and none larger than the first. A request is kept whole where it fits, to read its keys once."""
    if problem.queries <= most_rows:
        return [problem.of_requests(*run) for run in _even_runs(problem.requests, most_rows // problem.queries)]
    problem, runs = problem._replace(bounds=_unstaggered(plan, problem.bounds)), _even_runs(problem.queries, most_rows)
    return [problem.of_requests(request, 1).of_queries(*run) for request in range(problem.requests) for run in runs]


def _even_runs(count: int, most: int) -> list[tuple[int, int]]:
    """The first item and the length of each."""
    step = ceil_div(count, ceil_div(count, most))
    return [(first, min(step, count - first)) for first in range(0, count, step)]


def _unstaggered(plan: Plan, bounds: Bounds) -> Bounds:
    """A kernel staggers from the last query that it is given, which in a chunk is not the request's last."""
    if bounds.ends is None or not bounds.staggered:
        return bounds
    ends = plan.allocate(bounds.ends.shape, bounds.ends.dtype)
    plan.compute("give each query its own length", _stagger, ends, bounds.ends)
    return bounds._replace(ends=ends, staggered=False)


def _stagger(out: torch.Tensor, lengths: torch.Tensor) -> None:
    lags = torch.arange(out.shape[1] - 1, -1, -1, dtype=out.dtype, device=out.device)
    torch.sub(lengths.clamp(min=0), lags, out=out)  # Clamped, so that no length wraps around.
