"""The back ends of top-k selection."""

from typing import Protocol

from anygemm.indexer.selection.backends import reference
from anygemm.indexer.selection.backends.hopper import launch as hopper
from anygemm.indexer.selection.backends.portable import launch as portable
from anygemm.indexer.selection.problem import Selection, Selector
from anygemm.runtime.plan import Plan, Refusal


class SelectionBackend(Protocol):
    def refusal(self, plan: Plan, largest: Selection) -> Refusal | None: ...

    def selector(self, plan: Plan, largest: Selection) -> Selector:
        """Allocate scratch memory for `largest`, which is not empty and may have any strides.

        The result plans it, and any number of selections that differ only by having other rows, and no more of them.
        They share the scratch memory.
        """


BACKENDS: dict[str, SelectionBackend] = {"hopper": hopper, "portable": portable, "reference": reference}


def choose_selector(plan: Plan, largest: Selection) -> Selector:
    return plan.choose(BACKENDS, lambda backend: backend.refusal(plan, largest)).selector(plan, largest)
