"""Skip calls in compile mode that would need no new kernel.

Engines warm up by calling a GEMM with every row count, tens of thousands of times. Row counts that get the same
kernels share a bucket, and only the first call of each bucket is planned.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from anygemm.core.integers import align
from anygemm.core.views import ALIGNMENT
from anygemm.runtime.guards import tensor_guard

_MAX_SEEN = 8192
_KEY_HEAD, _KEY_FIELDS = 3, 7  # Items of a `program_cache.Key`: before the tensors, and for each that is given.

_seen: set[Hashable] = set()  # Keys of the program cache, with row counts replaced by their buckets.


class RowSweep:
    """A run of calls that differ only in their row counts and options, as slices of the same buffers do.

    One tensor guard recognises them, which is quicker than building each call's key for `has_seen`.
    """

    def __init__(self, fingerprint: Hashable, tensors: Sequence[Any]) -> None:
        given = [tensor for tensor in tensors if tensor is not None]
        rows = _row_count(given[0].shape)
        self.fingerprint = fingerprint
        self._guard = tensor_guard(given, rows)
        self._misalignments = _misalignments(tensors)
        self._row_axes = [
            (slot, axis) for slot, each in enumerate(given) for axis, size in enumerate(each.shape) if size == rows
        ]
        self.compiled: set[Hashable] = set()  # Buckets.

    def bucket(self, tensors: Sequence[Any], options: Hashable) -> Hashable:
        """The call's row bucket with its options, or None if the call is not one of this run."""
        given = [tensor for tensor in tensors if tensor is not None]
        if not (self._guard and _misalignments(tensors) == self._misalignments and self._guard(*given)):
            return None
        rows = {given[slot].shape[axis] for slot, axis in self._row_axes} or {-1}
        return (_bucket(*rows), options) if len(rows) == 1 else None

    def remember(self, bucket: Hashable) -> None:
        if len(self.compiled) < _MAX_SEEN:
            self.compiled.add(bucket)


def has_seen(key: Sequence[Any]) -> bool:
    return bool(_seen) and _bucketed_key(key) in _seen


def remember(key: Sequence[Any]) -> None:
    """Only for a call in compile mode that returns nothing: a skipped call allocates no results."""
    if len(_seen) >= _MAX_SEEN:
        _seen.clear()
    _seen.add(_bucketed_key(key))


def _bucketed_key(key: Sequence[Any]) -> Hashable:
    """A program's key, with the row count and the strides that depend on it replaced by their buckets."""
    rows = _row_count(key[_KEY_HEAD])
    items, without_rows = list(key), {rows: None}.get
    index = _KEY_HEAD
    while index < len(items):
        if (shape := items[index]) is None:
            index += 1
            continue
        if rows in shape:
            items[index] = tuple(map(without_rows, shape, shape))
            items[index + 1] = _bucketed_strides(items[index + 1])
        index += _KEY_FIELDS
    return _bucket(rows), tuple(items)


def _row_count(first_shape: Sequence[int] | None) -> int:
    """M, from the shape of a call's first tensor."""
    return first_shape[-2] if first_shape and len(first_shape) > 1 else -1


def _misalignments(tensors: Sequence[Any]) -> list[int | None]:
    """Each address modulo 16; -1 for a tensor with no memory, and -2 for a nested one, which no guard may be given."""
    return [
        None if each is None else -2 if each.is_nested else at % ALIGNMENT if (at := each.data_ptr()) else -1
        for each in tensors
    ]


@functools.lru_cache(maxsize=64)
def _bucketed_strides(strides: tuple[int, ...]) -> Hashable:
    return tuple(map(_bucket, strides))


def _bucket(count: int) -> tuple[int, bool]:
    """Buckets widen with the count. Multiples of 16 are kept apart, as kernels are specialised for them."""
    return align(count, 1 if count <= 16 else 16 if count <= 512 else 64 if count <= 2048 else 256), count % 16 == 0
