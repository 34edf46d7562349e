"""Run scalar device code as Python, on NumPy arrays with a value for each lane of a warp.

Triton's interpreter cannot run Gluon. Here a function's own Python code runs with other globals: the language and the
inline PTX are replaced by methods of `Warp`, and every other device function is translated in the same way.
"""

import dataclasses
import types

import numpy as np
import triton.language as tl

from anygemm.runtime.kernels import Hinted, Long, Pointer, map_leaves

LANES = np.arange(32, dtype=np.int32)
PRIMITIVES = "anygemm.primitives."


class Lanes(np.lib.mixins.NDArrayOperatorsMixin):
    """An integer or a flag in each lane, with Triton's arithmetic. A branch or a loop bound must be uniform."""

    def __init__(self, values):
        self.values = values

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):  # `out` is dropped, as `x += y` makes a new value.
        x, *others = [each.values if isinstance(each, Lanes) else each for each in inputs]
        if ufunc is np.floor_divide:  # Triton rounds towards zero.
            x = x - np.fmod(x, *others)
        return Lanes((np.fmod if ufunc is np.remainder else ufunc)(x, *others))

    def __index__(self):
        first, *others = set(self.values.tolist())
        assert not others, f"the lanes disagree: {self.values}"
        return int(first)

    def __bool__(self):
        return bool(self.__index__())

    def to(self, dtype):
        return Lanes(self.values.astype(dtype))


def lanes(value, dtype=np.int32):
    return value if isinstance(value, Lanes) else Lanes(np.full(32, value, dtype))


def device_value(argument):
    """What a kernel sees of a `KernelCall`'s argument. Every pointer is 0, and counts in elements."""

    def convert(leaf):
        if isinstance(leaf, (Long, Hinted, Pointer)):
            return lanes(0 if isinstance(leaf, Pointer) else leaf.value, np.int64)
        return lanes(leaf) if isinstance(leaf, int) else leaf

    return map_leaves(convert, argument)


@dataclasses.dataclass
class Barrier:
    count: int
    arrivals: int = 0

    @property
    def phase(self):
        return self.arrivals // self.count % 2


class Warp:
    """One warp of a launch, which can load from the vector `memory`. Call `enter` to say which CTA it is in."""

    int32, int64, uint32, uint64 = np.int32, np.int64, np.uint32, np.uint64
    static_range, to_tensor, minimum, maximum = range, staticmethod(lanes), np.minimum, np.maximum

    def __init__(self, call, memory=()):
        self.grid, self.cluster, self.memory = call.grid, call.cluster, np.asarray(memory).astype(np.int32)
        self.tensor_maps = {}  # In global memory, by address: the fields that were replaced.
        self._functions = {}

    def enter(self, cta, on_block):
        """`on_block()` stands for the CTA's other warps. It is called once when this one would have to wait."""
        self.cta, self.on_block, self.smem = cta, on_block, {}

    def translate(self, value):
        """A device function as one that runs in this warp. Constants are unwrapped."""
        if isinstance(value, types.ModuleType):
            return self if value.__name__.startswith("triton") else _Translated(value, self.translate)
        if isinstance(value, tl.constexpr):
            return self.translate(value.value)
        if dataclasses.is_dataclass(value):
            return _Translated(value, self.translate)
        if (function := getattr(value, "fn", None)) is None:
            return value
        if function.__module__.startswith(PRIMITIVES) and hasattr(self, function.__name__):
            return getattr(self, function.__name__)
        if function not in self._functions:
            names = function.__globals__.keys() & function.__code__.co_names
            scope = {name: self.translate(function.__globals__[name]) for name in names}
            self._functions[function] = types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)
        return self._functions[function]

    # The language.

    def where(self, condition, x, y):
        return Lanes(np.where(condition.values, lanes(x).values, lanes(y).values))

    def program_id(self, axis):
        return lanes(self.cta)

    def num_programs(self, axis):
        return lanes(self.grid)

    def load(self, pointers):
        assert 0 <= pointers.values.min() <= pointers.values.max() < len(self.memory), "a load is out of bounds"
        return Lanes(self.memory[pointers.values])

    # `primitives.lanes`

    def shuffle(self, value, lane):
        return Lanes(value.values[lanes(lane).values & 31])

    def ballot(self, condition):
        return lanes(np.packbits(condition.values, bitorder="little").view(np.int32)[0])

    def first_lane(self, mask):
        bits = (mask.values[:, None] >> LANES & 1).astype(bool)
        return Lanes(np.where(bits.any(1), bits.argmax(1), 32).astype(np.int32))

    def reduce_sum(self, value):
        return lanes(value.values.sum(dtype=np.int32))

    def reduce_max(self, value):
        return lanes(value.values.max())

    # `primitives.ptx`, `memory` and `sm90`

    def lane(self):
        return Lanes(LANES)

    def read(self, register):
        clusters = {"%clusterid.x": self.cta // self.cluster, "%nclusterid.x": self.grid // self.cluster}
        return lanes({**clusters, "%cluster_ctarank": self.cta % self.cluster}[register])

    def sync_warp(self):
        """The lanes run in lockstep here."""

    def wait_for_previous_grid(self, arch=90):
        """There is none."""

    prefetch = load

    def load_integer(self, address):
        return lanes(self.smem[int(address)])

    def store_integer(self, address, value):
        self.smem[int(address)] = int(value)

    def init_barrier(self, address, count):
        self.smem[int(address)] = Barrier(count)

    def arrive(self, address, enabled):
        self.smem[int(address)].arrivals += int(enabled.values.sum())

    def wait(self, address, phase):
        barrier = self.smem[int(address)]
        if barrier.phase == int(phase) and (on_block := self.on_block):
            self.on_block = None
            on_block()
            self.on_block = on_block
        assert barrier.phase != int(phase), "deadlock"

    def copy_tensor_map_to_smem(self, draft, tensor_map):
        self.smem[int(draft)] = {}

    def replace_tensor_map_field(self, draft, field, axis, value):
        self.smem[int(draft)][field] = int(value)

    def release_tensor_map(self, address, draft):
        self.tensor_maps[int(address)] = dict(self.smem[int(draft)])

    def acquire_tensor_map(self, address):
        assert int(address) in self.tensor_maps


class _Translated:
    """A module or a record of device functions."""

    def __init__(self, source, translate):
        self._source, self._translate = source, translate

    def __getattr__(self, name):
        setattr(self, name, value := self._translate(getattr(self._source, name)))
        return value
