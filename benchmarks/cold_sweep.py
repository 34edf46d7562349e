"""A cold start: every row count up to M on one weight, in a fresh process with empty caches."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import anygemm
from anygemm.bench.accuracy import ExpectedProduct
from anygemm.bench.case import failure_recorded, judge
from anygemm.bench.dense import Dense, bind
from anygemm.bench.libraries import Library
from anygemm.bench.report import Result
from anygemm.bench.timing import synchronize
from anygemm.core.integers import align
from benchmarks.fresh_start import compiled_kernels, empty_caches, in_fresh_process


@dataclass(frozen=True)
class ColdSweep(Dense):
    """M must be a multiple of 4, so that the scales have no padding."""

    peers = ("deepgemm",)
    warms_up = False

    @property
    def label(self) -> str:
        return f"1..{super().label}"

    @property
    def work(self) -> None:
        return None

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        results: dict[Library, Result] = {}
        for library in libraries:  # One at a time, as they would share the GPU.
            with empty_caches() as caches, failure_recorded(results, library):
                results[library] = in_fresh_process(caches, self._sweep, library, device, caches)
        return results

    def _sweep(self, library: Library, device: torch.device, caches: Path) -> Result:
        a, a_scales, *weight = self.operands(device)
        out = self.output(device).fill_(math.nan)
        calls = [
            bind(library, [a[:m], a_scales.as_strided((m, a_scales.shape[1]), (1, align(m, 4))), *weight], out[:m])
            for m in range(1, self.m + 1)
        ]
        with library.selected(), anygemm.override(compile_ahead=True):  # As inside an engine.
            synchronize(device)
            began = time.perf_counter()
            for call in calls:
                call()
            synchronize(device)
            microseconds = (time.perf_counter() - began) * 1e6
        problem = judge(library, ExpectedProduct((a, a_scales), weight).worst_error([out]))
        return Result(microseconds, problem, kernels_compiled=compiled_kernels(library, caches))
