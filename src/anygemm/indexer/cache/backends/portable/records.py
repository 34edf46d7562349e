"""How the kernels are given the cache. On the host its fields are kernel arguments, and in a kernel their values."""

from typing import Any, NamedTuple


class Cache(NamedTuple):
    data: Any  # The first page's keys, as bytes.
    scales: Any  # The first page's scales, as bytes.
    page_stride: Any
    pages: Any
    page_size: Any
