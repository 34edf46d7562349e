"""Shapes drawn from published models, which show whether the cost models hold away from the usual families."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

from anygemm.bench.case import Case
from anygemm.bench.dense import Dense
from anygemm.bench.grouped import Grouped

_MAX_ROWS = 16384
_DENSE_SHAPES, _GROUPED_SHAPES = 24, 16
_TENSOR_RANKS = 8
_EXPERT_RANKS = (8, 16, 32)


class Experts(NamedTuple):
    total: int
    top_k: int
    hidden: int
    intermediate: int


EXPERTS = {
    "DeepSeek-V3": Experts(256, 8, 7168, 2048),
    "DeepSeek-V4-Flash": Experts(256, 6, 4096, 2048),
    "DeepSeek-V4-Pro": Experts(384, 6, 7168, 3072),
    "Qwen3-30B": Experts(128, 8, 2048, 768),
    "Qwen3-235B": Experts(128, 8, 4096, 1536),
    "Kimi K2": Experts(384, 8, 7168, 2048),
    "Kimi K3": Experts(896, 16, 3584, 3072),
    "GLM-4.5": Experts(160, 8, 5120, 1536),
    "GLM-5": Experts(256, 8, 6144, 2048),
}
# N x K of each dense weight, whole and then on one of eight ranks where it is split.
WEIGHTS = {
    "DeepSeek-V3": "2112x7168 24576x1536 3072x1536 32768x512 4096x512 7168x16384 7168x2048 36864x7168 4608x7168"
    " 7168x18432 7168x2304 8192x1536",
    "DeepSeek-V4-Flash": "1536x4096 32768x1024 4096x1024 4096x8192",
    "DeepSeek-V4-Pro": "2048x7168 65536x1536 8192x1536 7168x16384 7168x2048",
    "Qwen3-30B": "5120x2048 768x2048 2048x4096 2048x512",
    "Qwen3-235B": "9216x4096 1280x4096 4096x8192 4096x1024",
    "Kimi K2": "2112x7168 12288x1536 1536x1536 16384x512 2048x512 7168x8192 7168x1024",
    "GLM-5": "2624x6144 16384x2048 2048x2048 28672x512 3584x512 6144x16384 6144x2048",
}


@dataclass(frozen=True)
class NamedGrouped(Grouped):
    """For a table that mixes layouts."""

    @property
    def label(self) -> str:
        return f"{'masked' if self.kind == 'counts' else 'contiguous'} {super().label}"


def draw_cases(seed: int) -> list[Case]:
    generator = random.Random(seed)
    cases: dict[Case, None] = {}
    while len(cases) < _DENSE_SHAPES + _GROUPED_SHAPES:
        cases[_dense(generator) if len(cases) < _DENSE_SHAPES else _grouped(generator)] = None
    return list(cases)


def _rows(generator: random.Random) -> int:
    """Uniform in the logarithm, or the small sizes of decoding would hardly be drawn."""
    return round(math.pow(_MAX_ROWS, generator.random()))


def _dense(generator: random.Random) -> Dense:
    n, k = generator.choice(generator.choice(list(WEIGHTS.values())).split()).split("x")
    return Dense(_rows(generator), int(n), int(k))


def _grouped(generator: random.Random) -> Grouped:
    """Either of a layer's GEMMs on one rank. Engines use the masked layout with expert parallelism only."""
    total, top_k, hidden, intermediate = generator.choice(list(EXPERTS.values()))
    is_masked = generator.random() < 0.5
    if not is_masked and intermediate % (128 * _TENSOR_RANKS) == 0 and generator.random() < 0.5:
        local, intermediate = total, intermediate // _TENSOR_RANKS
    else:
        local = total // generator.choice(_EXPERT_RANKS)
    n, k = generator.choice([(2 * intermediate, hidden), (hidden, intermediate)])
    # From one row an expert, to its share of the most tokens.
    mean_rows = round((_MAX_ROWS * top_k / total) ** generator.random())
    return NamedGrouped("counts" if is_masked else "row_experts", local, mean_rows, n, k)
