"""Run the Ampere kernel's own code on the CPU, with all threads of a CTA in lockstep.

Beyond its results, this checks what a GPU would forgive by luck: an access outside an operand, and a use of shared
memory that lacks its `cp.async` wait or its barrier. It also refuses a bank conflict in the main loop's loads.
"""

import contextlib
import pkgutil
import types
from unittest import mock

import numpy as np
import torch

from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.runtime import operation, program
from anygemm.runtime.kernels import KernelCall, Long, Pointer, map_leaves
from warps import Lanes, Warp

NAN_BYTE = 0xFF  # Shared memory starts as this.


class Threads(Lanes):
    """A number in each thread, or one for all."""

    def __array_ufunc__(self, *arguments, **options):
        with np.errstate(all="ignore"):
            return Threads(super().__array_ufunc__(*arguments, **options).values)

    def to(self, dtype, bitcast=False):
        return Threads(self.values.view(dtype) if bitcast else self.values.astype(dtype))


def raw(value):
    if isinstance(value, Lanes):
        return value.values
    return np.array([value], np.float32 if isinstance(value, float) else np.int32)


def unpack(words, dtype):
    """[threads, 2] in FP64."""
    return torch.tensor(words).view(dtype).view(-1, 2).double().numpy()


def pack(pairs, dtype):
    return Threads(torch.from_numpy(pairs).to(dtype).view(torch.int32)[:, 0].numpy())


class Address:
    """A pointer into one operand."""

    def __init__(self, storage, is_inside, dtype, offsets):
        self.storage, self.is_inside, self.element, self.offsets = storage, is_inside, dtype, offsets
        self.dtype = types.SimpleNamespace(element_ty=self)
        self.primitive_bitwidth = 8 * dtype.itemsize

    @classmethod
    def of(cls, tensor):
        storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        size, is_inside = tensor.element_size(), torch.zeros(len(storage), dtype=torch.bool)
        width = 2 if size == 1 and tensor.stride(-1) == 2 else size  # Tokens are passed as their first bytes.
        strides, start = [size * stride for stride in tensor.stride()], size * tensor.storage_offset()
        is_inside.as_strided((*tensor.shape, width), (*strides, 1), start).fill_(True)
        return cls(storage.numpy(), is_inside.numpy(), tensor.dtype, np.array([start]))

    def __add__(self, elements):
        offsets = self.offsets + raw(elements).astype(np.int64) * self.element.itemsize
        return Address(self.storage, self.is_inside, self.element, offsets)

    def bytes(self, size, enabled):
        offsets = np.broadcast_to(self.offsets, enabled.shape)[enabled]
        assert not (offsets % size).any(), "a global access is misaligned"
        places = offsets[:, None] + np.arange(size)
        assert (self.is_inside[places] & (places >= 0)).all(), "a global access is outside its operand"
        return places


class Cta(Warp):
    float32 = np.float32

    def __init__(self, call):
        super().__init__(call)
        self.size, self.shared_bytes = 32 * call.warps, call.shared_memory
        self.everyone = np.ones(self.size, bool)

    def run(self, kernel, cta, arguments):
        self.cta, self.smem = cta, np.full(self.shared_bytes, NAN_BYTE, np.uint8)
        self.was_read, self.was_written, self.in_flight = np.zeros((3, self.shared_bytes), bool)
        self.groups = [[]]
        self.translate(kernel)(*arguments)
        assert not self.in_flight.any(), "the CTA ends with copies in flight"

    def each(self, value):
        return np.broadcast_to(raw(value), self.size)

    def by_warp(self, value):
        return self.each(value).reshape(-1, 32)

    # The language.

    def to_tensor(self, value):
        return Threads(raw(value))

    def cast(self, value, dtype):
        return self.to_tensor(value).to(dtype)

    def where(self, condition, x, y):
        return Threads(np.where(raw(condition), raw(x), raw(y)))

    def program_id(self, axis):
        return self.to_tensor(self.cta)

    def num_programs(self, axis):
        return self.to_tensor(self.grid)

    def exp2(self, value):
        return np.exp2(value)

    def rsqrt(self, value):
        return 1 / np.sqrt(value)

    def load(self, pointer):
        found = pointer.storage[pointer.bytes(pointer.element.itemsize, self.everyone)]
        values = torch.from_numpy(found).view(pointer.element)[:, 0]
        return Threads((values.float() if values.is_floating_point() else values).numpy())

    # `primitives.ptx` and `lanes`

    def read(self, register):
        return Threads(np.arange(self.size, dtype=np.int32) % {"%tid.x": self.size, "%laneid": 32}[register])

    def lane(self):
        return self.read("%laneid")

    def pinned(self, value):
        return value

    def sync_block(self):
        self.was_read[:] = self.was_written[:] = False

    def shuffle(self, value, lane):
        return Threads(np.take_along_axis(self.by_warp(value), self.by_warp(lane) & 31, 1).ravel())

    def ballot(self, condition):
        return Threads(np.packbits(self.by_warp(condition), 1, bitorder="little").view(np.int32).repeat(32))

    def reduce_max(self, value):
        return Threads(self.by_warp(value).max(1).repeat(32))

    def reduce_sum(self, value):
        return Threads(self.by_warp(value).sum(1, dtype=np.int32).repeat(32))

    # `primitives.mma`

    def permute_bytes(self, low, high, selector):
        sources = np.stack([self.each(low), self.each(high)], 1).view(np.int8)
        digits = self.each(selector)[:, None] >> np.arange(0, 16, 4) & 15
        picked = np.take_along_axis(sources, digits & 7, 1)
        return Threads(np.where(digits & 8, picked >> 7, picked).view(np.int32)[:, 0])

    def multiply_add_pairs(self, *words):
        left, right, addend = (unpack(self.each(word), torch.bfloat16) for word in words)
        return pack(left * right + addend, torch.bfloat16)

    def reciprocal(self, value):
        return 1 / value

    def multiply(self, upper, lower, b, sums, is_bf16):
        def rows(words):  # [warps, quads, 16]
            joined = np.stack([self.each(word) for word in words], 1).ravel()
            return unpack(joined, torch.bfloat16 if is_bf16 else torch.float16).reshape(-1, 8, 16)

        halves = [(rows(half) @ rows(b).transpose(0, 2, 1)).reshape(-1, 2) for half in (upper, lower)]
        products = np.concatenate(halves, 1).T
        return tuple(Threads((raw(old) + new).astype(np.float32)) for old, new in zip(sums, products, strict=True))

    def pack(self, low, high, dtype):
        return pack(np.stack([self.each(low), self.each(high)], 1), dtype.element)

    # `primitives.memory`

    def smem_base(self):
        return self.to_tensor(0)

    def cp_async_vector(self, destination, base, row, stride, zero, _=None):
        data, is_read = np.zeros((self.size, 16), np.uint8), ~self.each(zero)
        source = base + Threads(raw(row).astype(np.uint32).astype(np.int64) * raw(stride))
        data[is_read] = source.storage[source.bytes(16, is_read)]
        self._copy(self._places(destination, 16), data)

    def cp_async_word(self, destination, source, enabled):
        self._copy(
            self._places(destination, 4)[self.each(enabled)], source.storage[source.bytes(4, self.each(enabled))]
        )

    def cp_async_commit(self):
        self.groups.append([])

    def cp_async_wait(self, pending):
        while len(self.groups) > pending + 1:
            for places in self.groups.pop(0):
                self.in_flight[places], self.was_written[places] = False, True

    def load_integer(self, address):
        return self._load(address, 4, np.int32)[0]

    def load_two_integers(self, address):
        return self._load(address, 8, np.int32)

    def load_vector(self, address):
        banks = self.each(address).reshape(-1, 8) // 16 % 8
        assert (np.sort(banks) == np.arange(8)).all(), "a bank conflict"
        return self._load(address, 16, np.int32)

    def load_four_floats(self, address):
        return self._load(address, 16, np.float32)

    def store_integer(self, address, value):
        self._write(places := self._places(address, 4), self.each(value).copy()[:, None].view(np.uint8))
        self.was_written[places] = True

    def load_global_index(self, pointer, enabled):
        found = np.full(self.size, -1, np.int32)
        found[self.each(enabled)] = pointer.storage[pointer.bytes(4, self.each(enabled))].view(np.int32)[:, 0]
        return Threads(found)

    def store_global_words(self, pointer, words, enabled):
        self._store(pointer, np.stack([self.each(word) for word in words], 1), enabled)

    store_global_floats = store_global_words

    def store_global(self, pointer, value, enabled):
        self._store(
            pointer, torch.tensor(self.each(value)).to(pointer.element).view(torch.uint8).view(self.size, -1), enabled
        )

    def _store(self, pointer, values, enabled):
        data = np.asarray(values).view(np.uint8)
        pointer.storage[pointer.bytes(data.shape[1], self.each(enabled))] = data[self.each(enabled)]

    def _places(self, address, size):
        assert ((raw(address) % size == 0) & (raw(address) >= 0)).all(), "a shared access is misaligned"
        return self.each(address)[:, None] + np.arange(size)

    def _write(self, places, data):
        assert not (self.was_read | self.was_written | self.in_flight)[places].any(), "a write lacks its barrier"
        self.smem[places] = data

    def _copy(self, places, data):
        self._write(places, data)
        self.in_flight[places] = True
        self.groups[-1].append(places)

    def _load(self, address, size, dtype):
        places = self._places(address, size)
        assert not (self.in_flight[places] | self.was_written[places]).any(), "a read lacks its wait or its barrier"
        self.was_read[places] = True
        return tuple(map(Threads, self.smem[places].view(dtype).T.copy()))


def emulate(call, tensors):
    def bind(argument):
        if isinstance(argument, Pointer):
            return Address.of(argument.view.bind(tensors))
        if isinstance(argument, Long):
            return Threads(np.array([argument.value]))
        return None if argument is None else Threads(raw(argument))

    arguments = [map_leaves(bind, argument) for argument in call.arguments.values()]
    cta, kernel = Cta(call), pkgutil.resolve_name(call.kernel)
    with np.errstate(all="ignore"):
        for index in range(call.grid):
            cta.run(kernel, index, [*arguments, *call.constants.values()])


@contextlib.contextmanager
def emulated_a100():
    """Calls on CPU tensors are planned for an A100. Its other kernels run under Triton's interpreter."""
    prepare = program._prepare

    def step(call, plan, device, through_driver):
        if isinstance(call, KernelCall) and call.name.startswith("ampere"):
            return lambda tensors, _: emulate(call, tensors)
        return prepare(call, plan, device, through_driver=False)

    with (
        mock.patch.object(program, "_prepare", step),
        mock.patch.object(operation, "_programs", type(operation._programs)()),
        settings.scoped(target=TARGETS["sm80"]),
    ):
        yield
