"""How the kernel is given a list of keys. On the host its fields are kernel arguments, and in a kernel their values."""

from typing import Any, NamedTuple


class Indices(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any
    k: Any
    slots: Any  # Of the cache that they index.
