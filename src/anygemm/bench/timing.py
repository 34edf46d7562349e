"""The timer: CUDA graphs over rotating inputs, replayed alternately. For example, to compare two functions:

sets = rotation([x, w])
time_calls({f.__name__: [partial(f, *inputs) for inputs in sets] for f in (old, new)})
"""

import contextlib
import functools
import gc
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from anygemm.core import settings
from anygemm.core.integers import ceil_div

ROUNDS = 9
CPU_ROUNDS = 3
MIN_CALLS = 4
ROTATED_BYTES = 200_000_000  # Several times any L2 cache.
MAX_SETS = 1024  # Bounds the graph where the inputs are under 200 kB.
REST_SECONDS = 0.002  # Before each replay, so that the clock of one does not depend on the power drawn by the last.
_HEAD_START_CYCLES = 300_000  # About 0.15 ms.

Call = Callable[[], object]
Operands = Sequence[torch.Tensor]
Key = TypeVar("Key", bound=Hashable)


class Binding(NamedTuple):
    """A library's call, and the sets of operands in the form that it takes."""

    function: Callable[..., Sequence[torch.Tensor]]
    sets: Sequence[Operands]


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_captured(device: torch.device) -> bool:
    """The reference back end reads group sizes on the host, which no graph can hold."""
    return device.type == "cuda" and settings.current().backend != "reference"


def rotation(tensors: Sequence[torch.Tensor]) -> list[Sequence[torch.Tensor]]:
    """The inputs of each call in a graph: copies with the same strides, enough for every call to find L2 cold."""
    if not tensors[0].is_cuda:
        return [tensors]
    count = min(ceil_div(ROTATED_BYTES, sum(tensor.nbytes for tensor in tensors)), MAX_SETS)
    sets = [tensors, *([t.new_empty_strided(t.shape, t.stride()).copy_(t) for t in tensors] for _ in range(count - 1))]
    return sets * ceil_div(MIN_CALLS, count)  # Whole rotations, so that no replay starts on the set just read.


class Replay:
    """Calls that run as one: a CUDA graph on the current GPU, or else a loop."""

    def __init__(self, calls: Sequence[Call], device: torch.device) -> None:
        self.calls = calls  # They own the tensors that the graph points to.
        self.device = device
        self.graph = _capture(calls, _capture_stream(device)) if is_captured(device) else None
        self.run()

    def run(self) -> None:
        if self.graph is not None:
            self.graph.replay()
        else:
            for call in self.calls:
                call()

    def microseconds_a_call(self) -> float:
        if self.graph is None:
            synchronize(self.device)
            began = time.perf_counter()
            self.run()
            synchronize(self.device)
            return (time.perf_counter() - began) * 1e6 / len(self.calls)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        time.sleep(REST_SECONDS)
        torch.cuda._sleep(_HEAD_START_CYCLES)  # Keeps the GPU busy while the host launches the graph.
        start.record()
        self.run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / len(self.calls)


def race(replays: Mapping[Key, Replay]) -> dict[Key, float]:
    """Median microseconds a call. Alternating between the replays spreads clock drift evenly."""
    rounds = ROUNDS if any(replay.graph is not None for replay in replays.values()) else CPU_ROUNDS
    times = [{key: replay.microseconds_a_call() for key, replay in replays.items()} for _ in range(rounds)]
    return {key: statistics.median(turn[key] for turn in times) for key in replays}


def time_calls(contenders: Mapping[Key, Sequence[Call]], device: torch.device | None = None) -> dict[Key, float]:
    """Capture each contender's calls in a graph, race the graphs, and return median microseconds a call."""
    return race({key: Replay(calls, device or default_device()) for key, calls in contenders.items()})


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _capture(calls: Sequence[Call], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, this keeps the allocator's cache, which is slow to refill."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), collector_paused():  # Collecting an old graph would end the capture.
        calls[0]()  # Compiles, and lets a refusal surface outside the capture.
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph
