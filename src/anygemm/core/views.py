"""Tensor metadata without the tensor, which is all that a plan may depend on."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

ALIGNMENT = 16  # Bytes: what vector loads and TMA ask of an address.
MAX_LENGTH = (1 << 31) - (1 << 16)  # Of an axis. Coordinates are 32-bit, and a tile may reach past the end.


class View(NamedTuple):
    """A strided view that starts `offset` bytes after the first element of the tensor in a call's `slot`."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True
    offset: int = 0
    is_negated: bool = False  # By torch's lazy sign bit. Planners never see such a view.

    @classmethod
    def of(cls, slot: int, tensor: torch.Tensor) -> "View":
        aligned = tensor.data_ptr() % ALIGNMENT == 0
        return cls(slot, tuple(tensor.shape), tensor.stride(), tensor.dtype, aligned, 0, tensor.is_neg())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def has_aligned_rows(self) -> bool:
        """Whether the rows of these matrices are contiguous, apart, and each start on an aligned address."""
        shape, strides = self.shape, self.strides
        for axis in range(len(shape) - 1):
            if shape[axis] != 1 and (strides[axis] < shape[-1] or strides[axis] * self.dtype.itemsize % ALIGNMENT):
                return False
        return self.aligned and (shape[-1] == 1 or strides[-1] == 1)

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may share an address, as those of an expanded tensor do."""
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < reach:
                return self.numel > 0
            reach += (size - 1) * stride
        return False

    def rows(self, first: int, count: int) -> "View":
        """A run along the first axis."""
        skipped = first * self.strides[0] * self.dtype.itemsize
        aligned = self.aligned and skipped % ALIGNMENT == 0
        return self._replace(shape=(count, *self.shape[1:]), aligned=aligned, offset=self.offset + skipped)

    def transposed(self) -> "View":
        (*outer, rows, columns), (*outer_strides, row_stride, column_stride) = self.shape, self.strides
        return self._replace(shape=(*outer, columns, rows), strides=(*outer_strides, column_stride, row_stride))

    def flattened(self, keep: int) -> "View | None":
        """Merge all but the last `keep` axes into one, or give None where the strides do not allow that."""
        if len(self.shape) == keep + 1 and self.shape[0] != 1:
            return self
        missing = max(keep - self.ndim, 0)
        shape, strides = (1,) * missing + self.shape, (0,) * missing + self.strides
        axes = [axis for axis in zip(shape[:-keep], strides[:-keep], strict=True) if axis[0] != 1]
        for (_, outer_stride), (size, stride) in itertools.pairwise(axes):
            if outer_stride != size * stride and self.numel:
                return None
        merged_stride = axes[-1][1] if axes else 0
        return self._replace(
            shape=(math.prod(shape[:-keep]), *shape[-keep:]), strides=(merged_stride, *strides[-keep:])
        )

    def as_bytes(self) -> "View":
        """The first byte of each element."""
        return self._replace(strides=tuple(s * self.dtype.itemsize for s in self.strides), dtype=torch.uint8)

    def as_words(self) -> "View | None":
        """Bytes as int32 along the last axis, or None where the layout does not allow that."""
        (*outer, columns), (*outer_strides, column_stride), size = self.shape, self.strides, torch.int32.itemsize
        spaced = all(length == 1 or stride % size == 0 for length, stride in zip(outer, outer_strides, strict=True))
        if not (self.aligned and spaced and column_stride == 1 and columns % size == 0):
            return None
        strides = (*(stride // size for stride in outer_strides), 1)
        return self._replace(shape=(*outer, columns // size), strides=strides, dtype=torch.int32)

    def bind(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """The real tensor that this view describes in one call."""
        base = tensors[self.slot].detach()
        start = (int(base.storage_offset()) * base.element_size() + self.offset) // self.dtype.itemsize
        if base.dtype != self.dtype:
            return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), start, self.shape, self.strides)
        return base.as_strided(self.shape, self.strides, start)


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Torch's deterministic mode fills new tensors, which it cannot do in FP4."""
    if dtype == torch.float4_e2m1fn_x2:
        return torch.empty_strided(shape, strides, dtype=torch.uint8, device=device).view(dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """A traced size may depend on data, and could then not be compared."""
    sizes = [torch.sym_max(size, 1) if isinstance(size, torch.SymInt) else max(size, 1) for size in shape[1:]]
    return tuple(math.prod(sizes[axis:]) for axis in range(len(shape)))
