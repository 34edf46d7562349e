"""Time each configuration of each shape by the method of `anygemm bench`, within a budget of time."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path

import torch

from anygemm.bench.case import Trial, output_rotation, writing_trial
from anygemm.bench.report import summarize
from anygemm.bench.timing import Replay, race, rotation, synchronize
from anygemm.cli.terminal import remark, tracked
from anygemm.core import settings
from anygemm.core.device import Device
from anygemm.core.errors import AnygemmError
from anygemm.core.processes import default_workers, run_in_processes
from anygemm.runtime.kernels import KernelCall
from anygemm.runtime.operation import record_plans
from benchmarks.tune.model import contenders
from benchmarks.tune.shapes import Shape
from benchmarks.tune.timings import Config, Timing, append_timings, read_timings


def forced(tiling: object) -> contextlib.AbstractContextManager[None]:
    """Strict mode keeps a copy of an operand, or another back end's kernel, from being timed in its place."""
    return settings.scoped(tiling=tiling, backend="hopper", strict=True, pdl=False, compile_ahead=False)


def needed_kernels(shapes: Sequence[Shape], card: Device) -> list[KernelCall]:
    """One launch of each distinct kernel. A call that has no plan is left for the timing to report."""
    from anygemm.runtime.compiler import variant  # It imports Triton.

    with settings.scoped(target=card), record_plans() as plans:
        for shape in shapes:
            call = shape.bind(shape.meta_operands(), shape.output(torch.device("meta")))
            for tiling in contenders(shape, card).values():
                with forced(tiling), contextlib.suppress(Exception):
                    call()
    launches = (step for plan in plans for step in plan.steps if isinstance(step, KernelCall))
    return list({variant(launch, card): launch for launch in launches}.values())


def compile_kernels(kernels: Sequence[KernelCall], card: Device, deadline: float) -> None:
    """Fill the disk cache from parallel processes. A kernel that is missed here is compiled at its first use."""
    from anygemm.runtime.compiler import compile_call, is_cached

    missing = [(kernel, card) for kernel in kernels if not is_cached(kernel, card)]
    if not missing:
        return
    workers = min(default_workers(), len(missing))
    with (
        contextlib.suppress(BrokenExecutor, AnygemmError),
        contextlib.closing(run_in_processes(compile_call, missing, workers)) as jobs,
    ):
        for _ in tracked(jobs, f"compiling in {workers} processes", len(missing)):
            if time.time() > deadline:
                break


def time_shapes(path: Path, shapes: Sequence[Shape], card: Device, device: torch.device, deadline: float) -> None:
    """Append the configurations that the file lacks, shape by shape, until `time.time()` passes the deadline.

    A kernel that faults makes every later CUDA call of its process fail, so a new process then takes over.
    """
    arguments = path, shapes, card, device, deadline
    is_finished = _time_until_a_fault(*arguments)
    while not is_finished and time.time() < deadline:
        remark("The CUDA context is lost. Going on in a new process.", "yellow")
        [job] = run_in_processes(_time_until_a_fault, [arguments], 1)
        is_finished = job.result()


def _time_until_a_fault(
    path: Path, shapes: Sequence[Shape], card: Device, device: torch.device, deadline: float
) -> bool:
    """Return False if the CUDA context was lost."""
    done = {(timing.shape, timing.config) for timing in read_timings(path)[1]}
    for shape in tracked(shapes, "timing shapes", len(shapes)):
        if time.time() > deadline:
            break
        pending = {config: tiling for config, tiling in contenders(shape, card).items() if (shape, config) not in done}
        times: dict[Config, float | None] = {}
        try:
            if pending:
                _time_shape(shape, pending, device, times)
        except _ContextLostError:
            return False
        finally:
            append_timings(path, [Timing(shape, *item) for item in times.items()])
    return True


class _ContextLostError(Exception):
    pass


def _time_shape(
    shape: Shape, tilings: Mapping[Config, object], device: torch.device, times: dict[Config, float | None]
) -> None:
    """Fill `times`. The configurations share their inputs and outputs, and are timed alternately."""

    @contextlib.contextmanager
    def failing(*configs: Config) -> Iterator[None]:
        """An error in the block leaves these configurations with no time."""
        try:
            yield
        except Exception as error:
            times.update(dict.fromkeys(configs))
            which = configs[0] if len(configs) == 1 else "every configuration"
            remark(f"{shape}, {which}: {summarize(error)}", "yellow")
            if not _has_context(device):
                raise _ContextLostError from error

    trial, replays, medians = None, {}, {}
    with failing(*tilings):
        trial = _prepare_trial(shape, device)
    if trial is None:
        return
    for config, tiling in tilings.items():
        with failing(config), forced(tiling):
            replay = Replay(trial.calls, device)
            if (error := trial.check(replay.run)) > 1:
                raise AnygemmError(f"wrong result, with an element off by {error:.3g} times its allowance")
            replays[config] = replay
    with failing(*replays):
        medians = race(replays)
    times.update(medians)


def _prepare_trial(shape: Shape, device: torch.device) -> Trial:
    operands = shape.operands(device)
    expected, sets = shape.expected(operands), rotation(operands)
    outputs = output_rotation(shape.output(device), len(sets))
    # All calls of a graph compute the same product, so one output is enough to check.
    return writing_trial(shape.bind, sets, outputs, lambda written: expected.worst_error(written[-1:]))


def _has_context(device: torch.device) -> bool:
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True
