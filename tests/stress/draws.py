"""The choices of one random call, and its run between guard bands.

Operands and oracles stay on the CPU, so a seed gives the same data on every machine, and workers that share a GPU
seldom wait for each other.
"""

import random
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from indexing import GARBAGE
from oracle import Guarded

_MARGIN = 4096
_POISON = 0x7F  # NaN in FP8 and FP16, about 3e38 in BF16 and FP32, and a huge index.


class Draw(random.Random):
    def __init__(self, seed, device, shrink=1):
        super().__init__(seed)
        self.device, self.shrink = device, shrink
        self.calls = []  # Descriptions, for a failure's message.
        self._outputs, self._writable = [], set()

    def data_seed(self):
        return self.getrandbits(30)

    def chance(self, probability):
        return self.random() < probability

    def size(self, most, multiple=1):
        """From `multiple` to `most`: evenly, evenly in the logarithm, or beside a tile's edge."""
        steps = max(most // self.shrink // multiple, 1)
        edge = 2 ** self.randrange(steps.bit_length()) + self.choice((-1, 0, 1))
        drawn = self.choice((self.randint(1, steps), round(steps ** self.random()), edge))
        return multiple * min(max(drawn, 1), steps)

    def counts(self, groups, most):
        """Some are zero."""
        most = self.size(most) * self.shrink
        return [0 if self.chance(0.2) else self.size(most) for _ in range(self.size(groups))]

    def integers(self, shape, end, dtype=torch.int32):
        generator = torch.Generator().manual_seed(self.data_seed())
        return torch.randint(end, shape, generator=generator, dtype=dtype)

    def spoiled(self, indices, end):
        """With none, some or all of the values replaced by extremes, and by those just outside `range(end)`."""
        garbage = indices.new_tensor([*GARBAGE[indices.dtype], -1, -2, end, end + 1])
        is_kept = self.integers(indices.shape, 100) >= self.choice((0, 0, 5, 30, 30, 60, 100))
        return indices.where(is_kept, garbage[self.integers(indices.shape, len(garbage))])

    def output(self, shape, dtype=torch.bfloat16):
        """Full of NaN, and at times with a gap after each row that must stay as it is."""
        gap = self.choice((0, 16))
        strides = torch.empty(*shape[:-1], shape[-1] + gap, device="meta").stride()
        self._outputs.append(Guarded(shape, dtype, "cpu", strides))
        return self.writable(self._outputs[-1].tensor)

    def writable(self, tensor):
        self._writable.add(tensor.untyped_storage().data_ptr())
        return tensor

    def run(self, function, *args, **kwargs):
        """Call on copies on the device, and bring back the results and what was written.

        Every argument, result and scratch buffer lies between guard bands, and the other arguments must not change.
        """
        self.calls.append(f"{function.__name__}{tree_map_only(torch.Tensor, _describe, (args, kwargs))}")
        copies, allocations = {}, []

        def send(tensor):
            address = tensor.untyped_storage().data_ptr()
            if address not in copies:
                copies[address] = _bytes_of(tensor), _banded(_bytes_of(tensor)).to(self.device)
            return _placed(copies[address][1], tensor, _MARGIN)

        def allocate(shape, strides, *, dtype, device):
            like = empty_strided(shape, strides, dtype=dtype, device="meta")
            size = like.untyped_storage().nbytes()
            allocations.append((size, _poison(size, device)))
            return _placed(allocations[-1][1], like, _MARGIN)

        empty_strided = torch.empty_strided
        args, kwargs = tree_map_only(torch.Tensor, send, (args, kwargs))
        with mock.patch.object(torch, "empty_strided", allocate):
            results = function(*args, **kwargs)
        for size, memory in allocations:
            _inside_bands(memory.cpu(), size)
        for address, (original, memory) in copies.items():
            returned = _inside_bands(memory.cpu(), len(original))
            assert address in self._writable or torch.equal(returned, original), "an input was written"
            original.copy_(returned)
        for output in self._outputs:
            output.check()
        return tree_map_only(torch.Tensor, lambda result: _placed(_bytes_of(result).cpu(), result), results)


def _describe(tensor):
    return f"{tensor.dtype}{list(tensor.shape)} by {list(tensor.stride())}"


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _poison(size, device):
    return torch.full((size + -size % 8 + 2 * _MARGIN,), _POISON, dtype=torch.uint8, device=device)


def _banded(contents):
    memory = _poison(len(contents), "cpu")
    memory[_MARGIN : _MARGIN + len(contents)] = contents
    return memory


def _inside_bands(memory, size):
    before, inside, after = memory.tensor_split([_MARGIN, _MARGIN + size])
    assert (before == _POISON).all(), "memory before a buffer was written"
    assert (after == _POISON).all(), "memory after a buffer was written"
    return inside


def _placed(memory, like, start=0):
    offset = start // like.element_size() + like.storage_offset()
    return memory.view(like.dtype).as_strided(like.shape, like.stride(), offset)
