"""The GEMM in plain PyTorch.

FP8 and FP4 products of one K block sum exactly in FP64, so the result does not depend on how the BLAS orders them. So
do BF16 products, unless their magnitudes are more than 2^30 apart.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from anygemm.core.integers import align
from anygemm.core.views import View
from anygemm.formats.backends.reference import decode, decode_scales
from anygemm.formats.operands import Operand
from anygemm.formats.records import WHOLE_AXIS, Format
from anygemm.gemm.backend import GemmBackend, Needs
from anygemm.gemm.problem import GemmOperand, GroupedProblem, Groups, KGroupedProblem, Problem, RowOrder
from anygemm.runtime.plan import Plan

_TILE = 512  # Rows and columns at a time: bounds the temporaries and keeps them in cache.


class _Scaled(NamedTuple):
    """Element (i, k) of a matrix takes the scale at (i // block[0], (k + start) // block[1])."""

    data: torch.Tensor
    scales: torch.Tensor
    block: tuple[int, ...]
    start: int = 0
    order: RowOrder = RowOrder()  # Only weights are stored out of order.

    @classmethod
    def of(cls, factor: GemmOperand, data: torch.Tensor, scales: torch.Tensor | None) -> "_Scaled":
        if isinstance(factor, Operand) and scales is not None:
            return cls(data, scales, factor.block)
        return cls(data, data.new_ones((1,) * data.ndim), (WHOLE_AXIS,) * data.ndim)

    def matrix(self, index: int) -> "_Scaled":
        return _Scaled(self.data[index], self.scales[index // self.block[0]], self.block[1:])

    def rows(self, indices: torch.Tensor) -> "_Scaled":
        scales = self.scales[indices // self.block[0]]
        return _Scaled(_select(self.data, indices), scales, (1, self.block[1]), self.start)


class Reference(GemmBackend):
    def needs(self, a: Format, b: Format) -> Needs:
        return Needs(contiguous=False, aligned_rows=False, k_multiple=1)

    def gathers(self, b: GemmOperand, groups: Groups) -> bool:
        return True

    def plan_dense(self, plan: Plan, problem: Problem) -> None:
        out, gaps = problem.out, problem.gaps
        product = plan.allocate(problem.shape[:2], out.dtype) if gaps else out
        views = *_views(problem.a), *_views(problem.b), product, problem.addend, problem.bias
        plan.compute("multiply in PyTorch, in FP64", _multiply_dense, *views, problem)
        if gaps:
            for part, source in zip(gaps.parts(out), gaps._replace(middle=0).parts(product), strict=True):
                plan.copy("store a part of each head", part, source)

    def plan_grouped(self, plan: Plan, problem: GroupedProblem) -> None:
        views = (
            *_views(problem.a),
            *_views(problem.b),
            problem.out,
            problem.addend,
            problem.groups.layout,
            problem.sources,
        )
        plan.compute("multiply each expert's rows in PyTorch, in FP64", _multiply_groups, *views, problem)

    def plan_k_grouped(self, plan: Plan, problem: KGroupedProblem) -> None:
        views = *_views(problem.a), *_views(problem.b), problem.out, problem.addend, problem.depths.layout
        plan.compute("multiply each group's run of K in PyTorch, in FP64", _multiply_depths, *views, problem)


def segments(groups: Groups, layout: list[int], rows: int, experts: int) -> Iterator[tuple[int, int, int, int]]:
    """Each run of live rows: its expert, its first row, its end, and the end of the zeros that follow it."""
    kind, alignment = groups.kind, groups.alignment
    if kind == "row_experts":
        for first in range(0, rows, alignment):
            if 0 <= layout[first] < experts:
                reach = min(first + alignment, rows)
                yield layout[first], first, max(row + 1 for row in range(first, reach) if layout[row] >= 0), reach
        return
    ends = [min(max(end, 0), rows) for end in layout]
    for expert, end in enumerate(ends):
        first = align(ends[expert - 1], alignment) if kind == "ends" and expert else 0
        if first < end:
            yield expert, first, end, min(align(end, alignment), rows)


def _views(factor: GemmOperand) -> tuple[View, View | None]:
    return factor.data, factor.scales if isinstance(factor, Operand) else None


def _multiply_dense(
    a: torch.Tensor,
    a_scales: torch.Tensor | None,
    b: torch.Tensor,
    b_scales: torch.Tensor | None,
    out: torch.Tensor,
    addend: torch.Tensor | None,
    bias: torch.Tensor | None,
    problem: Problem,
) -> None:
    if a.ndim == 3:
        a, b = a.transpose(0, 1).flatten(1), b.transpose(0, 1).flatten(1)
    left, right = _Scaled.of(problem.a, a, a_scales), _Scaled.of(problem.b, b, b_scales)
    _multiply(left, right, problem.scale_depth, out, addend, bias, problem.alpha)


def _multiply_groups(
    a: torch.Tensor,
    a_scales: torch.Tensor | None,
    b: torch.Tensor,
    b_scales: torch.Tensor | None,
    out: torch.Tensor,
    addend: torch.Tensor | None,
    layout: torch.Tensor | None,
    sources: torch.Tensor | None,
    problem: GroupedProblem,
) -> None:
    tokens, weights = _Scaled.of(problem.a, a, a_scales), _Scaled.of(problem.b, b, b_scales)
    entries = [problem.shape[0]] * len(b) if layout is None else layout.tolist()
    for expert, first, end, reach in segments(problem.groups, entries, problem.shape[0], len(b)):
        left, result = (tokens.matrix(expert), out[expert]) if problem.groups.kind == "counts" else (tokens, out)
        left = left.rows(torch.arange(first, end, device=a.device) if sources is None else sources[first:end])
        right = weights.matrix(expert)._replace(order=problem.order)
        added = None if addend is None else addend[expert, first:end]
        _multiply(left, right, problem.scale_depth, result[first:end], added)
        result[end:reach] = 0


def _multiply_depths(
    a: torch.Tensor,
    a_scales: torch.Tensor | None,
    b: torch.Tensor,
    b_scales: torch.Tensor | None,
    out: torch.Tensor,
    addend: torch.Tensor | None,
    layout: torch.Tensor,
    problem: KGroupedProblem,
) -> None:
    def cut(whole: _Scaled, start: int, scale_start: int, size: int) -> _Scaled:
        data, rows = whole.data[:, start:], len(whole.data)
        if problem.depths.is_flat:
            length = align(size, problem.depths.alignment)
            data = whole.data.flatten()[start * rows : (start + length) * rows].view(rows, length)
        return whole._replace(data=data[:, :size], start=scale_start)

    a, b = (
        decode(data) if factor.format.values_per_item > 1 else data for factor, data in ((problem.a, a), (problem.b, b))
    )
    left, right = _Scaled.of(problem.a, a, a_scales), _Scaled.of(problem.b, b, b_scales)
    for group, run in enumerate(_runs_of_k(problem, layout.tolist())):
        added = None if addend is None else addend[group]
        _multiply(cut(left, *run), cut(right, *run), problem.scale_depth, out[group], added)


def _runs_of_k(problem: KGroupedProblem, layout: list[int]) -> Iterator[tuple[int, int, int]]:
    """Where each group's data starts, where its scales start, and its size as far as both exist."""
    kind, _, alignment, scale_alignment, _, pads_scales = problem.depths
    depth, start, scale_start = problem.shape[2], 0, 0
    for entry in (min(max(entry, 0), depth) for entry in layout):
        size = max(entry - start, 0) if kind == "ends" else entry
        yield start, scale_start, max(min(size, depth - start, problem.scaled_depth - scale_start), 0)
        start = align(entry if kind == "ends" else start + size, alignment)
        scaled = align(size, alignment) if pads_scales else size
        scale_start = scale_start + align(scaled, scale_alignment) if scale_alignment else start


def _multiply(
    a: _Scaled,
    b: _Scaled,
    depth: int,
    out: torch.Tensor,
    addend: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    alpha: float | None = None,
) -> None:
    m, n = len(a.data), len(b.data)
    a_scale_rows = torch.arange(m, device=out.device) // a.block[0]
    b_rows = _stored_rows(n, b.order.data_run, False, out.device)
    b_scale_rows = _stored_rows(n, b.order.scale_run, b.order.shuffles_scales, out.device) // b.block[0]
    for columns in (slice(first, first + _TILE) for first in range(0, n, _TILE)):
        right = _widen(_select(b.data, b_rows[columns]) if b.order.data_run else b.data[columns])
        right_scales = decode_scales(b.scales[b_scale_rows[columns]]).double()
        for rows in (slice(first, first + _TILE) for first in range(0, m, _TILE)):
            left, left_scales = _widen(a.data[rows]), decode_scales(a.scales[a_scale_rows[rows]]).double()
            total = left.new_zeros(len(left), len(right), dtype=torch.float64)
            for start in range(0, left.shape[1], depth):
                partial = left[:, start : start + depth].double() @ right[:, start : start + depth].double().T
                partial *= left_scales[:, (a.start + start) // a.block[1], None]
                partial *= right_scales[:, (b.start + start) // b.block[1]]
                total += partial
            if alpha is not None:
                total *= alpha
            tile_addend = None if addend is None else addend[rows, columns]
            store(out[rows, columns], total, tile_addend, None if bias is None else bias[columns])


def store(out: torch.Tensor, *terms: torch.Tensor | None) -> None:
    """Write the sum of the terms that are given, which may be none."""
    total = out.new_zeros((), dtype=torch.float32)
    for term in terms:
        if term is not None:
            total = total + term.float()
    out.copy_(total)


def _stored_rows(count: int, run: int, shuffles: bool, device: torch.device) -> torch.Tensor:
    """The stored index of each logical row."""
    places = torch.arange(count, device=device)
    if shuffles:
        places = places.view(-1, 32, 4).transpose(1, 2).flatten()
    return places.view(-1, 2, run).transpose(0, 1).flatten() if run else places


def _select(data: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return (data.view(torch.uint8) if data.itemsize == 1 else data)[rows].view(data.dtype)


def _widen(data: torch.Tensor) -> torch.Tensor:
    return decode(data) if data.itemsize == 1 else data
