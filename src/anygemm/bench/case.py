"""What a benchmark case is, and the method that every graph-timed case shares."""

import abc
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch

import anygemm
from anygemm.bench.accuracy import as_integers
from anygemm.bench.libraries import Library
from anygemm.bench.report import Result, summarize
from anygemm.bench.timing import Binding, Call, Operands, Replay, is_captured, race, rotation
from anygemm.core.integers import ceil_div

_PEER_SLACK = 8  # Multiplies the error allowed to a peer, which has only to show that it did the work.
_OUTPUT_BYTES = 1 << 30  # Each call has its own output, up to this total.


class Work(NamedTuple):
    operations: int  # Floating-point, on live rows only.
    least_bytes: int  # Each live input read once, and each output written once.
    is_bf16: bool = False  # The limit uses the BF16 rate of the tensor cores, not the FP8 one.


class Case(abc.ABC):
    """One row of a table. Subclasses are frozen dataclasses, as they are pickled for worker processes."""

    peers: ClassVar[tuple[str, ...]] = ()  # The kinds of peer that can run it.
    warms_up: ClassVar[bool] = True  # Whether its kernels are compiled beforehand. Not so if it times a cold start.

    @property
    @abc.abstractmethod
    def label(self) -> str: ...

    @property
    def work(self) -> Work | None:
        """The operations and bytes that give the hardware limit, if the case has one."""
        return None

    @property
    def grown_from(self) -> str | None:
        """The label of a smaller case that this one is compared with, in time and memory."""
        return None

    @abc.abstractmethod
    def call_once(self, library: Library, device: torch.device) -> None:
        """Make the library compile what `measure` needs. The data may be anything."""

    @abc.abstractmethod
    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]: ...

    def admits(self, library: Library) -> bool:
        return library.is_ours or library.kind in self.peers


class SoloCase(Case):
    """A call with no peer, which is compared with the hardware limit only."""

    @abc.abstractmethod
    def operands(self, device: torch.device) -> list[torch.Tensor]: ...

    @abc.abstractmethod
    def call(self, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        """The public call, and all the tensors that it returns."""

    @abc.abstractmethod
    def worst_error(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> float: ...

    def call_once(self, library: Library, device: torch.device) -> None:
        self.call(*self.operands(device))

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        operands = self.operands(device)
        sets = rotation(operands)

        def prepare(library: Library) -> Trial:
            return allocating_trial(self.call, sets, functools.partial(self.worst_error, operands))

        return race_trials(libraries, prepare, device)


class LayerCase(Case):
    """A call that allocates its result, and that each library takes in its own form. The last call is checked."""

    @abc.abstractmethod
    def input_sets(self, device: torch.device) -> Sequence[Operands]: ...

    @abc.abstractmethod
    def bind(self, library: Library, sets: Sequence[Operands]) -> Binding: ...

    @abc.abstractmethod
    def worst_error(self, operands: Operands, results: Operands) -> float: ...

    def call_once(self, library: Library, device: torch.device) -> None:
        function, sets = self.bind(library, self.input_sets(device))
        function(*sets[0])

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        sets = self.input_sets(device)

        def error(results: Operands) -> float:
            return math.inf if any(each.isnan().any() for each in results) else self.worst_error(sets[-1], results)

        return race_trials(libraries, lambda library: allocating_trial(*self.bind(library, sets), error, 1), device)


class Trial(NamedTuple):
    """The calls that one library makes for a case, and the check of their results."""

    calls: Sequence[Call]
    check: Callable[[Call], float]  # Overwrites the outputs, runs the given replay, and returns the worst error.


def kept_outputs(output_bytes: int, calls: int) -> int:
    """How many of the calls get an output of their own."""
    return min(calls, ceil_div(_OUTPUT_BYTES, output_bytes))


def output_rotation(first: torch.Tensor, calls: int) -> list[torch.Tensor]:
    """The outputs that the calls of a graph rotate over."""
    return [first, *(torch.empty_like(first) for _ in range(kept_outputs(first.nbytes, calls) - 1))]


def writing_trial(
    bind: Callable[[Sequence[torch.Tensor], torch.Tensor], Call],
    sets: Sequence[Sequence[torch.Tensor]],
    outputs: Sequence[torch.Tensor],
    worst_error: Callable[[Sequence[torch.Tensor]], float],
) -> Trial:
    """For calls that write into an output that they are given."""
    written = outputs[: len(sets)]

    def check(replay: Call) -> float:
        for out in written:
            out.fill_(math.nan)
        replay()
        return worst_error(written)

    return Trial([bind(inputs, written[index % len(written)]) for index, inputs in enumerate(sets)], check)


def allocating_trial(
    function: Callable[..., Sequence[torch.Tensor]],
    sets: Sequence[Sequence[torch.Tensor]],
    error: Callable[[Sequence[torch.Tensor]], float],
    kept: int | None = None,
) -> Trial:
    """For calls that return new tensors. With `kept`, only that many calls' results are held and checked."""
    results: dict[int, Sequence[torch.Tensor]] = {}  # After the capture, the tensors that the graph writes.

    def call(index: int) -> None:
        place = index % (kept or len(sets))
        results.pop(place, None)  # Lets this call take that memory.
        results[place] = function(*sets[index])

    def check(replay: Call) -> float:
        for tensors in results.values():
            for tensor in tensors:
                as_integers(tensor).fill_(-1)
        replay()
        return max(map(error, results.values()))

    return Trial([functools.partial(call, index) for index in range(len(sets))], check)


def race_trials(
    libraries: Sequence[Library], prepare: Callable[[Library], Trial], device: torch.device
) -> dict[Library, Result]:
    """Time the libraries alternately, then check the results of the same graphs that were timed."""
    results: dict[Library, Result] = {}
    trials, replays = {}, {}
    for library in libraries:
        with failure_recorded(results, library), library.selected():
            trial = trials[library] = prepare(library)
            if library.is_ours:  # Before the capture, as both replace the outputs of a call that allocates its own.
                peak = peak_bytes(trial.calls[0], device)
                results[library] = Result(plan=describe_plan(trial.calls[0]), peak_bytes=peak)
            else:
                results[library] = Result()
            replays[library] = Replay(_under_settings(library, trial.calls, device), device)
    for library, microseconds in race(replays).items():
        with failure_recorded(results, library):
            problem = judge(library, trials[library].check(replays[library].run))
            results[library] = dataclasses.replace(results[library], microseconds=microseconds, problem=problem)
    return results


@contextlib.contextmanager
def failure_recorded(results: dict[Library, Result], library: Library) -> Iterator[None]:
    """Record an error as this library's result, so that the others are still timed."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - a peer may raise anything.
        results[library] = Result(problem=summarize(error))


def judge(library: Library, worst_error: float) -> str | None:
    """What is wrong with a result, or None. The error is a multiple of an element's tolerance."""
    if worst_error <= (1 if library.is_ours else _PEER_SLACK):
        return None
    return f"wrong result, with an element off by {worst_error:.3g} times its allowance"


def describe_plan(call: Call) -> str:
    explanation = anygemm.explain(call)
    return f"{explanation.backend}: {'; '.join(explanation.steps)}"


def peak_bytes(call: Call, device: torch.device) -> int | None:
    """The most GPU memory that a call holds beyond its arguments."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def _under_settings(library: Library, calls: Sequence[Call], device: torch.device) -> Sequence[Call]:
    """A graph keeps the settings that it was captured under. A loop has to set them each time."""
    return calls if is_captured(device) else [library.selected()(call) for call in calls]
