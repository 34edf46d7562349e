"""The cache of programs, keyed by the metadata of their tensors. Addresses count only by their alignment.

Reading all that metadata in Python takes longer than a small GEMM runs. So a call that recurs gets a shortcut: it is
found by a short key of element counts, and one tensor guard compares the rest in C++.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from anygemm.core.views import ALIGNMENT
from anygemm.runtime.aliasing import Hazard
from anygemm.runtime.guards import Guard, tensor_guard
from anygemm.runtime.program import Program

MAX_PROGRAMS = 8192  # Over all operations; the oldest goes first.
_MAX_SHORTCUTS = 4  # For one short key. Their guards are tried in turn.
_LOW_ADDRESSES = 1 << 40  # Once FSDP frees a storage, the address of a view of it is only its offset.

# The operation, settings and options; then for each tensor None, or its shape, strides, dtype, device, alignment,
# sign bit and need of a gradient.
Key = tuple[Any, ...]


@dataclass(slots=True)
class Entry:
    """A program, and what each call must check before and after running it."""

    program: Program
    hazards: tuple[Hazard, ...] = ()
    needs_gradient: bool = False
    is_fallback: bool = False  # Such an entry is not cached, so that the tuned path is tried again.


class ProgramCache:
    """Threads share it with no lock: a race can only lose or leave a shortcut, or plan a call twice."""

    def __init__(self) -> None:
        self._programs: OrderedDict[Key, Entry] = OrderedDict()
        self._short_keys: dict[Key, Hashable] = {}  # Of the programs that have a shortcut.
        self._shortcuts: dict[Hashable, tuple[tuple[Guard, Entry], ...]] = {}

    def __len__(self) -> int:
        return len(self._programs)

    def clear(self) -> None:
        self._programs.clear()
        self._short_keys.clear()
        self._shortcuts.clear()

    def find(self, call: Key, tensors: Sequence[Any], pointers: list[int]) -> Entry | Key:
        """The program, or else the key to add it under. Each tensor's address is appended to `pointers`."""
        given, counts = [], [*call]
        for tensor in tensors:
            if tensor is None:
                pointers.append(0)
                counts.append(None)
            elif tensor.is_nested:  # A guard would abort the process on it.
                raise TypeError("a nested tensor has no strides")
            else:
                pointer = tensor.data_ptr()
                if pointer < _LOW_ADDRESSES and not tensor.untyped_storage().data_ptr():
                    pointer = 0
                pointers.append(pointer)
                given.append(tensor)
                counts.append(tensor.numel() * ALIGNMENT + pointer % ALIGNMENT if pointer else -1)
        short_key = tuple(counts)
        shortcuts = self._shortcuts.get(short_key, ())
        for guard, guarded in shortcuts:
            if guard(*given):
                return guarded
        key = _key(call, tensors, pointers)
        if (program := self._programs.get(key)) is None:
            return key
        if len(shortcuts) < _MAX_SHORTCUTS and (new_guard := tensor_guard(given)):
            self._short_keys[key] = short_key
            self._shortcuts[short_key] = (*shortcuts, (new_guard, program))
        return program

    def add(self, key: Key, program: Entry) -> None:
        self._programs[key] = program
        if len(self._programs) > MAX_PROGRAMS:
            evicted, _ = self._programs.popitem(last=False)
            self._shortcuts.pop(self._short_keys.pop(evicted, None), None)


def _key(call: Key, tensors: Sequence[Any], pointers: Sequence[int]) -> Key:
    key = [*call]
    for tensor, pointer in zip(tensors, pointers):  # noqa: B905 - the keyword is slow.
        if tensor is None:
            key.append(None)
        else:
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, pointer % ALIGNMENT if pointer else None
            key += tensor.is_neg(), tensor.requires_grad
    return tuple(key)
