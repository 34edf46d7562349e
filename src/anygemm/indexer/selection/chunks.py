"""Cut a problem into chunks of consecutive rows whose logits fit one buffer."""

import torch

from anygemm.core.integers import ceil_div
from anygemm.indexer.problem import Bounds, Problem
from anygemm.runtime.plan import Plan


def split_rows(plan: Plan, problem: Problem, max_rows: int) -> list[Problem]:
    """The chunks in order, none larger than the first. A request stays whole where it fits, to read its keys once."""
    queries = problem.queries_per_request
    if queries <= max_rows:
        return [problem.of_requests(*chunk) for chunk in _even_chunks(problem.requests, max_rows // queries)]
    problem = problem._replace(bounds=_with_explicit_ends(plan, problem.bounds))
    chunks = _even_chunks(queries, max_rows)
    return [problem.of_requests(index, 1).of_queries(*chunk) for index in range(problem.requests) for chunk in chunks]


def _even_chunks(count: int, max_size: int) -> list[tuple[int, int]]:
    """The first item and the size of each."""
    step = ceil_div(count, ceil_div(count, max_size))
    return [(first, min(step, count - first)) for first in range(0, count, step)]


def _with_explicit_ends(plan: Plan, bounds: Bounds) -> Bounds:
    """A kernel counts causal ends back from the last query that it is given. In a chunk, that is the wrong one."""
    if bounds.ends is None or not bounds.causal:
        return bounds
    ends = plan.allocate(bounds.ends.shape, bounds.ends.dtype)
    plan.compute("give each query its own length", _write_causal_ends, ends, bounds.ends)
    return bounds._replace(ends=ends, causal=False)


def _write_causal_ends(out: torch.Tensor, lengths: torch.Tensor) -> None:
    later_queries = torch.arange(out.shape[1] - 1, -1, -1, dtype=out.dtype, device=out.device)
    torch.sub(lengths.clamp(min=0), later_queries, out=out)  # Clamped, so that no length wraps around.
