"""Kernel arguments that describe a strided tensor."""

from typing import Any, NamedTuple

from anygemm.core.views import View
from anygemm.runtime.kernels import Long, Pointer, hinted_strides


class Matrices(NamedTuple):
    """A batch of matrices. On the host its fields are kernel arguments, and in a kernel their values."""

    pointer: Any
    batch_stride: Any
    row_stride: Any
    column_stride: Any

    @classmethod
    def vectorised(cls, view: View) -> "Matrices":
        """For bulk data: the kernel is compiled for its alignment."""
        return cls(Pointer(_addressable(view)), *hinted_strides(_as_batch(view)))

    @classmethod
    def scattered(cls, view: View) -> "Matrices":
        """For scales: one kernel serves every layout."""
        return cls(Pointer(_addressable(view), hinted=False), *map(Long, _as_batch(view).strides))


def _addressable(view: View) -> View:
    """Kernels take 8-bit floats as bytes, which every GPU can load."""
    return view.as_bytes() if view.dtype.itemsize == 1 else view


def _as_batch(view: View) -> View:
    missing = 3 - view.ndim
    return view._replace(shape=(1,) * missing + view.shape, strides=(0,) * missing + view.strides)
