"""The two measures of a job: seconds on the clock, and the time that the GPU is busy."""

import collections
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

Work = Callable[[], object]
Measure = Callable[[Work], Any]

_NAME_LENGTH = 70


def seconds(work: Work) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def profile(work: Work) -> dict[str, Any]:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        work()
        torch.cuda.synchronize()
    kernels = [event for event in trace.events() or () if event.device_type.name == "CUDA"]
    return busy_time((kernel.time_range.start, kernel.time_range.end, kernel.name) for kernel in kernels)


def busy_time(spans: Iterable[tuple[float, float, str]]) -> dict[str, Any]:
    """Kernels overlap, so each is charged the microseconds by which it extends the busy span."""
    charged: dict[str, float] = collections.defaultdict(float)
    reached = 0.0
    for start, end, name in sorted(spans):
        charged[name[:_NAME_LENGTH]] += max(0, end - max(start, reached))
        reached = max(reached, end)
    longest_first = sorted(charged, key=lambda name: -charged[name])
    return {
        "busy_us": round(sum(charged.values())),
        "kernels_us": {name: round(charged[name]) for name in longest_first},
    }
