"""Lets a higher layer hear of each call that gets a new program, without the runtime importing that layer."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from anygemm.core.views import View
from anygemm.runtime.definition import Definition
from anygemm.runtime.plan import Plan


class PlannedCall(NamedTuple):
    """A call whose kernels are compiled and loaded, and not yet launched."""

    definition: Definition
    device: torch.device
    views: Sequence[View | None]
    options: Sequence[Hashable]
    plan: Plan


Observer = Callable[[PlannedCall], None]

_observers: list[Observer] = []


def observe_new_plans(observer: Observer) -> None:
    """The observer runs in the calling thread, on a miss of the program cache only."""
    if observer not in _observers:
        _observers.append(observer)


def notify(call: PlannedCall) -> None:
    for observer in _observers:
        observer(call)
