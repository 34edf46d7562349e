"""A kernel launch as plain data: it can be compiled with no GPU, explained, and run on any pointers.

An argument is one of the classes below, an `int` (32-bit), a `float`, None, or a named tuple of those.
Tuples must not nest: Triton 3.6 loses the constants of an inner one at the first loop.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygemm.core.views import View


@dataclass(slots=True)
class Pointer:
    view: View
    hinted: bool = True  # Specialise for 16-byte alignment. Off where that would only add kernel variants.


@dataclass(slots=True)
class Long:
    """A 64-bit integer."""

    value: int


@dataclass(slots=True)
class Hinted:
    """A size or stride for which the kernel is specialised if it is 1 or a multiple of 16, to vectorise its loads."""

    value: int
    wide: bool = True  # 64 bits, or else 32.


@dataclass(slots=True)
class TensorMap:
    """A TMA descriptor of one matrix or a batch, with aligned rows. The kernel sees its `symbol` as a constant."""

    symbol: str
    view: View
    box: tuple[int, int]  # Rows and columns of one TMA copy. The bytes of a row are the swizzle width.
    matrices: int = 1  # The box's extent along the batch axis.
    is_used: bool = True  # If False, the kernel never reads it, and launches do not update its address.


class Matrices(NamedTuple):
    """A batch of matrices. On the host its fields are kernel arguments, and in a kernel their values."""

    pointer: Any
    batch_stride: Any
    row_stride: Any
    column_stride: Any

    @classmethod
    def vectorised(cls, view: View) -> "Matrices":
        """For bulk data: the kernel is compiled for its alignment."""
        return cls(Pointer(_addressable(view)), *_hinted_strides(*_as_batch(view)))

    @classmethod
    def scattered(cls, view: View) -> "Matrices":
        """For scales: one kernel serves every layout."""
        return cls(Pointer(_addressable(view), hinted=False), *map(Long, _as_batch(view)[1]))

    @classmethod
    def by_rows(cls, view: View) -> "Matrices":
        """Specialised only for a column stride of 1, which saves a multiplication for each address."""
        is_dense = view.strides[-1] == 1 or view.shape[-1] == 1
        return cls.scattered(view)._replace(column_stride=Hinted(1) if is_dense else Long(view.strides[-1]))

    @classmethod
    def optional(cls, view: View | None, transposed: bool = False) -> "Matrices | None":
        """`vectorised`, for a view that may be absent or that the kernel sees transposed."""
        if view is None:
            return None
        found = cls.vectorised(view)
        return found._replace(row_stride=found.column_stride, column_stride=found.row_stride) if transposed else found


class KernelCall(NamedTuple):
    kernel: str  # "module:function". Importing it is left to compilation, as it imports Triton.
    arguments: Mapping[str, Any]
    constants: Mapping[str, Hashable]
    grid: int
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    cluster: int = 1
    # For a kernel that lays out all of its shared memory, and may run warps that Triton does not know of:
    shared_memory: int = 0
    extra_warps: int = 0
    summary: str = ""  # For `explain`.
    starts_early: bool = False  # By programmatic dependent launch. `Plan.launch` has the last word.

    @property
    def name(self) -> str:
        return self.kernel.partition(":")[2]

    @property
    def flat_arguments(self) -> list[Any]:
        """In the order of the kernel's parameters."""
        flat: list[Any] = []
        for argument in self.arguments.values():
            flat += argument if isinstance(argument, tuple) else (argument,)
        return flat

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


def narrowest(stride: int) -> int | Long:
    """A stride in 32 bits where it fits, so that one `mul.wide` makes a 64-bit offset of it."""
    return stride if stride < 1 << 31 else Long(stride)


def cache_policy(read_once: bool) -> Long:
    """The L2 hint for TMA loads: evict-first or evict-normal. `createpolicy`'s evict-normal halves L2 bandwidth."""
    return Long((0x12F0 if read_once else 0x1000) << 48)


def is_constant(argument: Any) -> bool:
    """Whether Triton compiles the argument in, and so makes no parameter of it."""
    return argument is None or isinstance(argument, TensorMap) or (isinstance(argument, Hinted) and argument.value == 1)


def leaves(arguments: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Every argument with its position in the nesting, in the order of the kernel's parameters."""
    for index, argument in enumerate(arguments):
        if isinstance(argument, tuple):
            yield from leaves(argument, (*path, index))
        else:
            yield (*path, index), argument


def map_leaves(function: Any, argument: Any) -> Any:
    if isinstance(argument, tuple):
        return type(argument)(*(map_leaves(function, item) for item in argument))
    return function(argument)


def _hinted_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[Hinted]:
    """An axis of length 1 has an arbitrary stride, which must not cost a kernel of its own."""
    return [Hinted(strides[axis] if shape[axis] > 1 else usual) for axis, usual in enumerate((0, 0, 1))]


def _addressable(view: View) -> View:
    """Kernels take 8-bit floats as bytes, which every GPU can load."""
    return view.as_bytes() if view.dtype.itemsize == 1 else view


def _as_batch(view: View) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and the strides, with leading axes added up to three."""
    missing = 3 - view.ndim
    return (1,) * missing + view.shape, (0,) * missing + view.strides
