"""Usual cases, each beside one with ten times its rows, experts or context."""

import dataclasses
from collections.abc import Sequence

import torch

from anygemm.bench.case import Case, Work
from anygemm.bench.dense import Dense
from anygemm.bench.grouped import Grouped
from anygemm.bench.indexer import Paged, Prefill
from anygemm.bench.libraries import Library
from anygemm.bench.moe import Moe
from anygemm.bench.report import Result

_FACTOR = 10


@dataclasses.dataclass(frozen=True)
class Scaled(Case):
    name: str
    case: Case
    usual: Case | None = None

    peers = ("deepgemm",)

    @property
    def label(self) -> str:
        return f"{self.name} {self.case.label}"

    @property
    def grown_from(self) -> str | None:
        return Scaled(self.name, self.usual).label if self.usual else None

    @property
    def work(self) -> Work | None:
        return self.case.work

    def call_once(self, library: Library, device: torch.device) -> None:
        self.case.call_once(library, device)

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        return self.case.measure(libraries, device)


def tenfold(name: str, usual: Dense | Grouped | Moe | Prefill | Paged, *sizes: str) -> list[Case]:
    grown = dataclasses.replace(usual, **{size: _FACTOR * getattr(usual, size) for size in sizes})
    return [Scaled(name, usual), Scaled(name, grown, usual)]


CASES = [
    *tenfold("dense", Dense(4096, 4096, 7168), "m"),
    *tenfold("contiguous", Grouped("row_experts", 32, 256, 4096, 7168), "mean_rows"),
    *tenfold("contiguous", Grouped("row_experts", 128, 64, 1536, 2048), "experts"),
    *tenfold("masked", Grouped("counts", 64, 4, 1536, 2048), "experts"),
    *tenfold("moe", Moe(4096, 128, 128, 8, 2048, 768), "tokens"),
    *tenfold("moe", Moe(128, 128, 128, 8, 2048, 768), "tokens", "experts", "local_experts"),
    *tenfold("prefill", Prefill(2048, 16384, 64), "keys"),
    *tenfold("prefill-topk", Prefill(2048, 16384, 64, top_k=2048), "keys"),
    *tenfold("paged", Paged(64, 1, 8192), "mean_context"),
    *tenfold("paged-topk", Paged(64, 1, 8192, top_k=2048), "mean_context"),
]
