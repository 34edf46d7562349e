"""The calls that engines make in serving, foreseen from those of their warm-up. See `runtime.foresight`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from anygemm.compat.settings import get_compile_mode, get_mk_alignment_for_contiguous_layout
from anygemm.core.dtypes import FP8
from anygemm.core.integers import align, rising
from anygemm.core.views import View, row_major
from anygemm.gemm.grouped import telling_buffer_rows
from anygemm.runtime.foresight import Foresight, Sequel
from anygemm.runtime.operation import Operation

_ROWS = (*range(16, 256, 16), *sorted({align(int(rows), 64) for rows in rising(256, 1 << 14, 8)}))
_EXPERT_ROWS = (0, *rising(1 / 16, 1 << 13, 6))
_KEYS = 4096


def _dense(operation: Operation, views: Sequence[Any], options: Sequence[Any]) -> Iterator[Sequel]:
    """Every row count. Only for the order nt."""
    a, a_scales, b, b_scales, d, c = views
    for rows in _ROWS:
        sized = _resized(a, rows), _resized(a_scales, rows), b, b_scales, _resized(d, rows), _resized(c, rows)
        yield Sequel(operation, sized, options)


def _grouped(operation: Operation, views: Sequence[Any], options: Sequence[Any]) -> Iterator[Sequel]:
    """Every load of the experts, in the layouts that follow this one.

    vLLM runs its warm-up in the per-row layout, and serves in the psum one. SGLang, which sweeps in compile mode,
    takes the masked layout while it has the memory, and the per-row one after that.
    """
    (a, a_scales, b, b_scales, d, layout), (hint, swept, _alignment, *recipes) = views, options
    others = ("counts", "row_experts") if get_compile_mode() else ("ends",) * (swept == "row_experts")
    experts, alignment = b.shape[0], get_mk_alignment_for_contiguous_layout()
    hinted = [(mean, align(int(mean) + 1, alignment)) for mean in _EXPERT_ROWS]
    for kind in dict.fromkeys((swept, *others)):
        loads: list[tuple[float | None, tuple[int, ...]]] = []
        if kind != "row_experts" or (kind == swept and hint is not None):
            loads += [(mean, (experts, each) if kind == "counts" else (experts * each,)) for mean, each in hinted]
        if kind != "counts":
            loads += [(None, (rows,)) for rows in telling_buffer_rows(experts, alignment)]
        for mean, rows in loads:
            entries = layout._replace(shape=rows if kind == "row_experts" else (experts,))
            sized = _resized(a, *rows), _resized(a_scales, *rows), b, b_scales, _resized(d, *rows), entries
            yield Sequel(operation, sized, (mean, kind, alignment, *recipes))


def after_decode(prefill: Operation, compresses: Sequence[bool]) -> Foresight:
    """Engines capture decoding in graphs, but skip the logits of prompts as short as those that they warm up on."""

    def sequels(_paged: Operation, views: Sequence[Any], options: Sequence[Any]) -> Iterator[Sequel]:
        (q, q_scales, _, weights, *_), dtype = views, options[-1]
        if q_scales is not None:
            return  # Engines send MX formats on Blackwell only.
        heads, size = q.shape[2:]
        for rows in (1, _KEYS):
            shapes = (rows, heads, size), None, (_KEYS, size), (_KEYS,), (rows, heads), (rows,), (rows,)
            dtypes = FP8, FP8, FP8, torch.float32, weights.dtype, torch.int32, torch.int32
            tensors = [_contiguous(slot, *form) for slot, form in enumerate(zip(shapes, dtypes, strict=True))]
            for compressed in compresses:
                yield Sequel(prefill, tensors, (_KEYS * compressed, False, dtype))

    return Foresight(2, sequels)


def _contiguous(slot: int, shape: tuple[int, ...] | None, dtype: torch.dtype) -> View | None:
    return None if shape is None else View(slot, shape, row_major(shape), dtype)


def _resized(view: View | None, *rows: int) -> View | None:
    """A matrix, or a batch of them, with the columns and the strides of this one."""
    if view is None or view.ndim < 2:
        return view
    strides = (rows[-1] * view.strides[-2], *view.strides[-2:])
    return view._replace(shape=(*rows, view.shape[-1]), strides=strides[-len(rows) - 1 :])


DENSE, GROUPED = Foresight(2, _dense), Foresight(2, _grouped)
