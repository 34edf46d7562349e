"""DeepGEMM's two timers, which give seconds on the current GPU. `anygemm bench` has a method of its own."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from anygemm.compat.testing.utils import require_gpu
from anygemm.core.checks import check_count
from anygemm.core.errors import bad_argument

_FLUSH_BYTES = 256_000_000  # Several times any L2 cache.
_RESTING_BYTES = 8_000_000_000  # Clearing this much also lets the GPU cool between calls, as in DeepGEMM's figures.
_HEAD_START_CYCLES = 20_000_000


def bench(fn: Callable[[], object], num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False) -> float:
    """The mean time of `num_tests` calls in a row. `high_precision` queues them behind a wait, to hide host time."""
    check_count("bench", "num_tests", num_tests, least=1)
    check_count("bench", "num_warmups", num_warmups)
    require_gpu("bench")
    torch.zeros(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    for _ in range(num_warmups):
        fn()
    if high_precision:
        torch.cuda._sleep(_HEAD_START_CYCLES)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(num_tests):
        fn()
    end.record()
    torch.cuda.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / num_tests


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """The mean time of one launch of each named kernel under PyTorch's profiler, or 0 if it never ran.

    With `DG_USE_NVIDIA_TOOLS=1` it runs nothing and gives 1.

    Args:
        fn: The call to time.
        kernel_names: A part of a kernel's name, or a tuple of such, for which a tuple is returned.
        num_tests: How many calls are timed, after as many that are not.
        suppress_kineto_output: Discard what the process prints meanwhile.
        trace_path: Where to save a Chrome trace.
        flush_l2: Empty the L2 cache before each call.
        with_multiple_kernels: Let a name match several kernels, and take the mean over all their launches.
        barrier: Called before each call, to line up several processes.
    """
    names = (kernel_names,) if isinstance(kernel_names, str) else kernel_names
    if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
        raise bad_argument("bench_kineto", "kernel_names", "be a string or a tuple of them", repr(kernel_names))
    check_count("bench_kineto", "num_tests", num_tests, least=1)
    if os.environ.get("DG_USE_NVIDIA_TOOLS", "0") not in ("", "0"):
        times = (1.0,) * len(names)  # DeepGEMM's placeholder: Nsight and the sanitizer cannot run beside the profiler.
    else:
        require_gpu("bench_kineto")
        with _silenced() if suppress_kineto_output else contextlib.nullcontext():
            profiler = _profile(fn, num_tests, flush_l2, barrier)
        if trace_path is not None:
            profiler.export_chrome_trace(str(trace_path))
        kernels = [event for event in profiler.key_averages() if event.device_type.name == "CUDA"]
        times = tuple(_mean_seconds(kernels, name, with_multiple_kernels) for name in names)
    return times[0] if isinstance(kernel_names, str) else times


def _profile(
    fn: Callable[[], object], calls: int, flush_l2: bool, barrier: Callable[[], object] | None
) -> torch.profiler.profile:
    fn()  # It may compile.
    flushed_bytes = max(min(_RESTING_BYTES, torch.cuda.mem_get_info()[0] // 4), _FLUSH_BYTES) if flush_l2 else 0
    flushed = torch.empty(flushed_bytes // 4, dtype=torch.int32, device="cuda")
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    activities = [torch.profiler.ProfilerActivity.CUDA]
    profiler = torch.profiler.profile(activities=activities, schedule=schedule, acc_events=True)
    with profiler:
        for _ in ("warm up", "record"):
            for _ in range(calls):
                flushed.zero_()
                if barrier is not None:
                    torch.cuda._sleep(_HEAD_START_CYCLES)  # Every host then gets ahead of its GPU.
                    barrier()
                fn()
            torch.cuda.synchronize()
            profiler.step()
    return profiler


def _mean_seconds(kernels: Iterable[Any], name: str, allow_several: bool) -> float:
    matches = [kernel for kernel in kernels if name in kernel.key]
    if len(matches) > 1 and not allow_several:
        expected = "match one kernel at most, unless with_multiple_kernels is True"
        raise bad_argument("bench_kineto", repr(name), expected, [kernel.key for kernel in matches])
    launches = sum(kernel.count for kernel in matches)
    return float(sum(kernel.device_time_total for kernel in matches) / launches) / 1e6 if launches else 0.0


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The profiler prints from C++, so the descriptors are redirected as well as Python's streams."""
    sys.stdout.flush()
    sys.stderr.flush()
    with contextlib.ExitStack() as stack:
        sink = stack.enter_context(Path(os.devnull).open("w"))
        stack.enter_context(contextlib.redirect_stdout(sink))
        stack.enter_context(contextlib.redirect_stderr(sink))
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        yield
