"""The cache of programs, keyed by the metadata of their tensors. Addresses count only by their alignment.

Reading all that metadata in Python takes longer than a small GEMM runs. So a call that recurs gets a shortcut: it is
found by a short key of element counts, and one tensor guard compares the rest in C++.

A server meets new token counts for hours, and each costs programs that it may never use again. So adding a program
drops some that have lain idle. Planning one again compiles and loads nothing.

A new program is hit by each further layer of the step that planned it. That is no sign that it recurs, so it waits in
a queue of its own, and those hits are then forgotten.
"""

import contextlib
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from anygemm.core.views import ALIGNMENT
from anygemm.runtime.aliasing import Hazard
from anygemm.runtime.guards import Guard, tensor_guard
from anygemm.runtime.program import Program

MAX_PROGRAMS = 8192  # Over all operations; the oldest goes first.
MIN_PROGRAMS = 256  # So few are kept however long they lie idle.
IDLE_SECONDS = 15  # A program may go after one such period without a hit, which is up to two after its last.
STEP_SECONDS = 0.5  # How long a new program waits.
_EXAMINED = 8  # At most, for each program that is added.
_MAX_SHORTCUTS = 4  # For one short key. Their guards are tried in turn.
_MISALIGNMENT = ALIGNMENT - 1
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
    was_hit: bool = False  # Since it last joined the cache's queue.


class ProgramCache:
    """Threads share it with no lock: a race can only lose or leave a shortcut, or plan a call twice."""

    def __init__(self) -> None:
        self._programs: dict[Key, Entry] = {}
        self._queue: deque[tuple[float, Key, Entry]] = deque()  # With the time at which each joined it.
        self._newcomers: deque[tuple[float, Key, Entry]] = deque()
        self._short_keys: dict[Key, Hashable] = {}  # Of the programs that have a shortcut.
        self._shortcuts: dict[Hashable, tuple[tuple[Guard, Entry], ...]] = {}

    def __len__(self) -> int:
        return len(self._programs)

    def clear(self) -> None:
        self._programs.clear()
        self._queue.clear()
        self._newcomers.clear()
        self._short_keys.clear()
        self._shortcuts.clear()

    def find(self, call: Key, tensors: Sequence[Any], pointers: list[int]) -> Entry | Key:
        """The program, or else the key to add it under. Each tensor's address is appended to `pointers`."""
        given = []
        counts: list[Hashable] = [call]
        for tensor in tensors:
            if tensor is None:
                pointers.append(0)
                counts.append(None)
            elif tensor.is_nested:  # A guard would abort the process on it.
                raise TypeError("a nested tensor has no strides")
            else:
                given.append(tensor)
                pointer = tensor.data_ptr()
                if pointer >= _LOW_ADDRESSES or (pointer and tensor.untyped_storage().data_ptr()):
                    pointers.append(pointer)
                    # The guard compares shapes, so equal sums mean equal alignments.
                    counts.append(tensor.numel() + (pointer & _MISALIGNMENT))
                else:
                    pointers.append(0)
                    counts.append(-1)
        short_key = tuple(counts)
        shortcuts = self._shortcuts.get(short_key, ())
        for guard, guarded in shortcuts:
            if guard(*given):
                guarded.was_hit = True
                return guarded
        key = _key(call, tensors, pointers)
        if (program := self._programs.get(key)) is None:
            return key
        program.was_hit = True
        if len(shortcuts) < _MAX_SHORTCUTS and (new_guard := tensor_guard(given)):
            self._short_keys[key] = short_key
            self._shortcuts[short_key] = (*shortcuts, (new_guard, program))
        return program

    def add(self, key: Key, program: Entry) -> None:
        now = monotonic()
        self._programs[key] = program
        self._newcomers.append((now, key, program))
        with contextlib.suppress(IndexError):  # Another thread has emptied a queue.
            self._admit_newcomers(now)
            self._drop_idle(now)
            if len(self._queue) + len(self._newcomers) > MAX_PROGRAMS:
                self._drop((self._queue or self._newcomers).popleft()[1])

    def _admit_newcomers(self, now: float) -> None:
        while now - self._newcomers[0][0] >= STEP_SECONDS:
            _, key, entry = self._newcomers.popleft()
            entry.was_hit = False
            self._queue.append((now, key, entry))

    def _drop_idle(self, now: float) -> None:
        queue = self._queue
        for _ in range(_EXAMINED):
            if len(self._programs) <= MIN_PROGRAMS or not queue or now - queue[0][0] < IDLE_SECONDS:
                break
            _, oldest, entry = queue.popleft()
            if entry.was_hit:
                entry.was_hit = False
                queue.append((now, oldest, entry))
            else:
                self._drop(oldest)

    def _drop(self, key: Key) -> None:
        """Other programs with its short key lose their shortcuts too, until their next hit."""
        self._programs.pop(key, None)
        self._shortcuts.pop(self._short_keys.pop(key, None), None)


def _key(call: Key, tensors: Sequence[Any], pointers: Sequence[int]) -> Key:
    key = [*call]
    for tensor, pointer in zip(tensors, pointers):  # noqa: B905 - the keyword is slow.
        if tensor is None:
            key.append(None)
        else:
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, pointer % ALIGNMENT if pointer else None
            key += tensor.is_neg(), tensor.requires_grad
    return tuple(key)
