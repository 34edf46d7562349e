"""An engine's start and its first requests, on one layer: from an empty cache, and again from the full one."""

import dataclasses
import importlib
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

import anygemm
from anygemm.bench.accuracy import ExpectedProduct
from anygemm.bench.case import Case, failure_recorded, judge
from anygemm.bench.libraries import Library
from anygemm.bench.report import Result
from anygemm.bench.timing import synchronize
from anygemm.models.calls import dense_gemm
from anygemm.models.layouts import EXPERT_KINDS, ExpertRows
from benchmarks.fresh_start import compiled_kernels, empty_caches, in_fresh_process
from benchmarks.replay_engines import ENGINES, Server, traffic
from benchmarks.replay_layer import Rank

_BATCHES = 300
_CHECKED_ROWS = 333


@dataclass(frozen=True)
class EngineReplay(Case):
    engine: str  # A key of `ENGINES`.

    warms_up = False

    @property
    def label(self) -> str:
        return self.engine

    def call_once(self, library: Library, device: torch.device) -> None:
        self._engine(device).warm_up()

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        results: dict[Library, Result] = {}
        for library in libraries:
            with empty_caches() as caches, failure_recorded(results, library):
                cold = in_fresh_process(caches, self._start_and_serve, library, device, caches)
                restart, gpu = in_fresh_process(caches, self._restart, library, device)
                results[library] = dataclasses.replace(cold, restart_microseconds=restart, gpu_microseconds=gpu)
        return results

    def _start_and_serve(self, library: Library, device: torch.device, caches: Path) -> Result:
        engine = self._engine(device)
        with library.selected(), _as_in_an_engine():
            microseconds, compiled = _timed(engine.warm_up, device), compiled_kernels(library, caches)
            for batch in traffic(_BATCHES):
                engine.forward(batch)
            late = compiled_kernels(library, caches) - compiled
            problem = judge(library, _worst_error(engine))
        return Result(microseconds, problem, kernels_compiled=compiled, kernels_compiled_in_serving=late)

    def _restart(self, library: Library, device: torch.device) -> tuple[float, float]:
        """The warm-up's time with a full cache, and its GPU time alone, from a replay of its CUDA graph."""
        engine, graph = self._engine(device), torch.cuda.CUDAGraph()
        with library.selected(), _as_in_an_engine():
            microseconds = _timed(engine.warm_up, device)
            with torch.cuda.graph(graph):
                engine.warm_up()
        return microseconds, min(_timed(graph.replay, device) for _ in range(2))

    def _engine(self, device: torch.device) -> Server:
        importlib.import_module("triton")  # An engine has done so by now.
        rank = Rank(device)
        for kind in EXPERT_KINDS:  # torch loads each of its own kernels at its first use, which must not be timed.
            rank.expert_layout(ExpertRows(kind, (1,)), rank.moe.local, 1)
        rank.key_ranges(1, 1)
        return ENGINES[self.engine](rank)


def _as_in_an_engine() -> AbstractContextManager[None]:
    """Both engines turn dependent launch on, and inside them kernels are compiled ahead."""
    return anygemm.override(pdl=True, compile_ahead=True)


def _timed(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    began = time.perf_counter()
    work()
    synchronize(device)
    return (time.perf_counter() - began) * 1e6


def _worst_error(engine: Server) -> float:
    _, (weight,) = engine.rank.layers[0]
    gemm = dense_gemm(engine.rank, weight, _CHECKED_ROWS, engine.layouts.scales)
    x, _, out = gemm.args
    out.fill_(math.nan)
    gemm()
    return ExpectedProduct(x, weight).worst_error([out])
