"""What one eager call costs the host, on addresses that the library has not seen before."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from anygemm.bench.accuracy import ExpectedProduct, as_integers
from anygemm.bench.case import describe_plan, failure_recorded, judge
from anygemm.bench.dense import Dense, bind
from anygemm.bench.libraries import Library
from anygemm.bench.report import Result
from anygemm.bench.timing import ROUNDS, Call, collector_paused, synchronize
from anygemm.core.integers import ceil_div

_STEP_BYTES = 512  # The alignment of torch's allocator.


@dataclass(frozen=True)
class HostTime(Dense):
    """M must be a multiple of 4, so that the scales have no padding."""

    burst: int = 100  # Calls between two synchronisations: far fewer than the launch queue holds.

    peers = ("deepgemm",)

    @property
    def work(self) -> None:
        return None

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        count = 1 + ROUNDS * self.burst
        tensors = [*self.operands(device), self.output(device)]
        sets = list(zip(*(sliding_views(tensor, count) for tensor in tensors), strict=True))
        results: dict[Library, Result] = {}
        calls = {}
        for library in libraries:
            with failure_recorded(results, library), library.selected():
                bind(library, sets[0][:4], sets[0][4])()
                calls[library] = [bind(library, inputs, out) for *inputs, out in sets[1:]]

        times: dict[Library, list[float]] = {library: [] for library in calls}
        for first in range(0, count - 1, self.burst):
            for library in calls:
                with library.selected():
                    times[library].append(_microseconds_a_call(calls[library][first : first + self.burst], device))

        *inputs, out = sets[-1]
        expected = ExpectedProduct(inputs[:2], inputs[2:])
        for library, (*_, last_call) in calls.items():
            out.fill_(math.nan)
            with library.selected():
                last_call()
                plan = describe_plan(last_call) if library.is_ours else None
            problem = judge(library, expected.worst_error([out]))
            results[library] = Result(statistics.median(times[library]), problem, plan)
        return results


def sliding_views(tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Tensors like a dense one, each at its own address. They overlap, so thousands take little memory."""
    step = _STEP_BYTES // tensor.element_size()
    flat = as_integers(tensor).as_strided((tensor.numel(),), (1,))
    memory = flat.repeat(1 + ceil_div(count * step, len(flat))).view(tensor.dtype)
    return [memory.as_strided(tensor.shape, tensor.stride(), index * step) for index in range(count)]


def _microseconds_a_call(calls: Sequence[Call], device: torch.device) -> float:
    synchronize(device)
    with collector_paused():
        began = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - began) * 1e6 / len(calls)
