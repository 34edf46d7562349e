"""Work in parallel processes, as a process compiles one kernel at a time."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from typing import Any, TypeVar

Result = TypeVar("Result")

_MAX_WORKERS = 16  # Each holds a copy of torch and of the compiler.


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_WORKERS)


def run_in_processes(
    function: Callable[..., Result], jobs: Iterable[Sequence[Any]], workers: int
) -> Iterator[Future[Result]]:
    """Call `function(*job)` for each job, and yield each as it ends. Leaving early drops those not yet begun."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        yield from as_completed([pool.submit(function, *job) for job in jobs])
    finally:
        pool.shutdown(cancel_futures=True)
