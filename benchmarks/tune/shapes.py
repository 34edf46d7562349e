"""The products that are timed: their sizes, their operands and their call."""

import functools
import itertools
import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch

import anygemm
from anygemm.bench import random_data
from anygemm.bench.accuracy import ExpectedProduct
from anygemm.bench.layouts import ExpectedGroups, Layout
from anygemm.bench.timing import Call
from anygemm.bench.writing import Expected
from anygemm.core.dtypes import FP8, PACKED_UE8M0
from anygemm.core.integers import align, ceil_div
from anygemm.gemm.problem import LayoutKind
from benchmarks.random_shapes import EXPERTS, WEIGHTS

DENSE = "dense"
LAYOUTS = (DENSE, "counts", "row_experts", "ends")
FORMATS = ("fp8", "mxfp4")

# One round of `draw_shapes`. Dense FP8 has the most configurations to choose from, so it gets the most shapes.
_ROUND = (
    (DENSE, "fp8"),
    ("counts", "fp8"),
    (DENSE, "fp8"),
    ("counts", "mxfp4"),
    ("row_experts", "fp8"),
    (DENSE, "fp8"),
    (DENSE, "mxfp4"),
    ("ends", "fp8"),
    (DENSE, "fp8"),
    ("row_experts", "mxfp4"),
)
_DENSE_ROWS = ((1, 16), (17, 128), (129, 1024), (1025, 8192))
_EXPERT_ROWS = ((3, 12), (13, 48), (49, 256), (257, 2048))  # Below 3, the model expects some experts to be empty.
_LOCAL_EXPERTS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
# Larger products would take more of the budget, and teach the model nothing new.
_MAX_OPERATIONS = 5e11
_MAX_WEIGHT_ELEMENTS = 1e9


class Shape(NamedTuple):
    """A product of FP8 tokens in blocks of 1x128, with a BF16 result."""

    layout: str  # One of `LAYOUTS`.
    weights: str  # One of `FORMATS`. FP8 is in blocks of 128x128.
    experts: int  # 1 if dense.
    rows: int  # M if dense, and otherwise the mean rows of an expert.
    n: int
    k: int

    def __str__(self) -> str:
        sizes = self[3:] if self.layout == DENSE else self[2:]
        return f"{self.layout} {self.weights} {'x'.join(map(str, sizes))}"

    @property
    def row_axes(self) -> tuple[int, ...]:
        """The axes that the tokens and the result have before their columns."""
        return (self.rows,) if self.layout == DENSE else _expert_layout(self).shape

    @property
    def hint(self) -> int | None:
        """The call's `expected_rows`. Engines give none with "row_experts", whose buffer has only live blocks."""
        return None if self.layout == "row_experts" else self.rows

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """The data and scales of the tokens, then of the weights, then the layout if there is one."""
        generator = torch.Generator(device).manual_seed(0)
        draw_weights = random_data.random_weights if self.weights == "fp8" else random_data.random_fp4_weights
        with anygemm.override(backend="reference"):  # It has nothing to compile.
            tokens = random_data.random_activations((*self.row_axes, self.k), generator)
            weights = draw_weights(self.experts, self.n, self.k, generator)
        if self.layout == DENSE:
            return [*tokens, *(part[0] for part in weights)]
        return [*tokens, *weights, _expert_layout(self).tensor(device)]

    def meta_operands(self) -> list[torch.Tensor]:
        """Tensors with the metadata of `operands` and no memory, which are enough to plan a call."""
        empty, k_blocks = functools.partial(torch.empty, device="meta"), ceil_div(self.k, 128)

        def column_major(axes: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            return empty(*axes[:-1], k_blocks, align(axes[-1], 4), dtype=dtype).mT[..., : axes[-1], :]

        tokens = [empty(*self.row_axes, self.k, dtype=FP8), column_major(self.row_axes, torch.float32)]
        experts = () if self.layout == DENSE else (self.experts,)
        if self.weights == "fp8":
            weights = [empty(*experts, self.n, self.k, dtype=FP8), empty(*experts, ceil_div(self.n, 128), k_blocks)]
        else:
            codes = empty(*experts, self.n, self.k // 2, dtype=torch.int8)
            weights = [codes, column_major((*experts, self.n), PACKED_UE8M0)]
        if self.layout == DENSE:
            return [*tokens, *weights]
        length = self.row_axes[0] if self.layout == "row_experts" else self.experts
        return [*tokens, *weights, empty(length, dtype=torch.int32)]

    def output(self, device: torch.device) -> torch.Tensor:
        return torch.empty(*self.row_axes, self.n, dtype=torch.bfloat16, device=device)

    def bind(self, operands: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
        tokens, weights = (operands[0], operands[1]), (operands[2], operands[3])
        if self.layout == DENSE:
            return functools.partial(anygemm.linear, tokens, weights, out=out)
        layout: dict[str, Any] = {self.layout: operands[4]}
        return functools.partial(anygemm.grouped_linear, tokens, weights, **layout, expected_rows=self.hint, out=out)

    def expected(self, operands: Sequence[torch.Tensor]) -> Expected:
        if self.layout == DENSE:
            return ExpectedProduct(operands[:2], operands[2:4])
        return ExpectedGroups(_expert_layout(self), operands[:2], operands[2:4])


@functools.cache
def _expert_layout(shape: Shape) -> Layout:
    return Layout(cast(LayoutKind, shape.layout), random_data.varied_counts(shape.experts, shape.rows), shape.rows)


def draw_shapes(count: int) -> list[Shape]:
    """Distinct shapes of published models' weights, always in the same order.

    The order cycles through the kinds of product and the ranges of rows, so that any prefix is a balanced sample.
    """
    generator = random.Random(0)
    visits = {kind: itertools.count(start) for start, kind in enumerate(dict.fromkeys(_ROUND))}
    shapes: dict[Shape, None] = {}
    for layout, weights in itertools.islice(itertools.cycle(_ROUND), count):
        ranges = _DENSE_ROWS if layout == DENSE else _EXPERT_ROWS
        fewest, most = ranges[next(visits[layout, weights]) % len(ranges)]
        draws = (_draw(layout, weights, fewest, most, generator) for _ in itertools.count())
        shapes[next(shape for shape in draws if shape not in shapes and _is_affordable(shape))] = None
    return list(shapes)


def _draw(layout: str, weights: str, fewest_rows: int, most_rows: int, generator: random.Random) -> Shape:
    rows = round(math.exp(generator.uniform(math.log(fewest_rows), math.log(most_rows))))
    if layout == DENSE:
        n, k = map(int, generator.choice(generator.choice(list(WEIGHTS.values())).split()).split("x"))
        return Shape(layout, weights, 1, rows, n, k)
    _, _, hidden, intermediate = generator.choice(list(EXPERTS.values()))
    if intermediate % 1024 == 0 and generator.random() < 0.25:
        intermediate //= 8  # One of eight tensor-parallel ranks.
    n, k = generator.choice([(2 * intermediate, hidden), (hidden, intermediate)])
    return Shape(layout, weights, generator.choice(_LOCAL_EXPERTS), rows, n, k)


def _is_affordable(shape: Shape) -> bool:
    elements = shape.experts * shape.n * shape.k
    return elements <= _MAX_WEIGHT_ELEMENTS and 2 * shape.rows * elements <= _MAX_OPERATIONS
