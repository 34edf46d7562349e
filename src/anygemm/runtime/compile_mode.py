"""Engines sweep every row count in compile mode, so a call much like an earlier one is not even planned."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from anygemm.core.integers import align
from anygemm.core.views import ALIGNMENT
from anygemm.runtime.guards import tensor_guard

_MAX_SEEN = 8192
_KEY_HEAD, _KEY_FIELDS = 3, 7  # Items of a `program_cache.Key`: before the tensors, and for each that is given.

_seen: set[Hashable] = set()


class Sweep:
    """Calls that differ only in their rows and options, as slices of the same buffers do. It knows them by a guard."""

    def __init__(self, fingerprint: Hashable, tensors: Sequence[Any]) -> None:
        given = [tensor for tensor in tensors if tensor is not None]
        rows = _rows(given[0].shape)
        self.fingerprint = fingerprint
        self._guard = tensor_guard(given, rows)
        self._offsets = _offsets(tensors)
        self._axes = [
            (slot, axis) for slot, each in enumerate(given) for axis, size in enumerate(each.shape) if size == rows
        ]
        self.seen: set[Hashable] = set()

    def place(self, tensors: Sequence[Any], options: Hashable) -> Hashable:
        """What tells a call from the others of this sweep, or None if it is no part of it."""
        given = [tensor for tensor in tensors if tensor is not None]
        if not (self._guard and _offsets(tensors) == self._offsets and self._guard(*given)):
            return None
        rows = {given[slot].shape[axis] for slot, axis in self._axes} or {-1}
        return (_roughly(*rows), options) if len(rows) == 1 else None

    def remember(self, place: Hashable) -> None:
        if len(self.seen) < _MAX_SEEN:
            self.seen.add(place)


def has_seen(key: Sequence[Any]) -> bool:
    return bool(_seen) and _likeness(key) in _seen


def remember(key: Sequence[Any]) -> None:
    """Only for a call that returns nothing, and whose key has the settings of compile mode."""
    if len(_seen) >= _MAX_SEEN:
        _seen.clear()
    _seen.add(_likeness(key))


def _likeness(key: Sequence[Any]) -> Hashable:
    """A program's key, with the row count and the strides known only as well as the choice of kernels needs."""
    rows = _rows(key[_KEY_HEAD])
    like, without_rows = list(key), {rows: None}.get
    index = _KEY_HEAD
    while index < len(like):
        if (shape := like[index]) is None:
            index += 1
            continue
        if rows in shape:
            like[index] = tuple(map(without_rows, shape, shape))
            like[index + 1] = _rough_strides(like[index + 1])
        index += _KEY_FIELDS
    return _roughly(rows), tuple(like)


def _rows(first: Sequence[int] | None) -> int:
    """From the shape of a call's first tensor."""
    return first[-2] if first and len(first) > 1 else -1


def _offsets(tensors: Sequence[Any]) -> list[int | None]:
    """From aligned addresses. A tensor with no memory has -1, and a nested one, which no guard may see, -2."""
    return [
        None if each is None else -2 if each.is_nested else at % ALIGNMENT if (at := each.data_ptr()) else -1
        for each in tensors
    ]


@functools.lru_cache(maxsize=64)
def _rough_strides(strides: tuple[int, ...]) -> Hashable:
    return tuple(map(_roughly, strides))


def _roughly(count: int) -> tuple[int, bool]:
    """Counts that round up alike stand for each other, except that multiples of 16 get kernels of their own."""
    return align(count, 1 if count <= 16 else 16 if count <= 512 else 64 if count <= 2048 else 256), count % 16 == 0
