"""What an operation declares about itself, and how that turns a call's metadata into a plan."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from anygemm.core.backends import PORTABLE
from anygemm.core.checks import check_dense
from anygemm.core.errors import bad_argument
from anygemm.core.settings import Settings
from anygemm.core.views import View
from anygemm.runtime import fallback
from anygemm.runtime.backends import eligible_backends, planning_device
from anygemm.runtime.plan import Plan

Planner = Callable[..., Sequence[View]]


class Definition:
    """The part of an `Operation` that caches and launches nothing. Its arguments are described there."""

    def __init__(
        self,
        name: str,
        tensor_names: Sequence[str],
        planner: Planner,
        optional: Sequence[str],
        writes: Sequence[str],
        results: Planner | None,
    ) -> None:
        self.name = name
        self.tensor_names = tensor_names
        self.planner = planner
        self.optional = optional
        self.writes = writes
        self.written_slots = [slot for slot, each in enumerate(tensor_names) if each in writes]
        self.results = results

    def device_of(self, tensors: Sequence[Any]) -> torch.device:
        """Check that the tensors are dense tensors on one device, and return it."""
        for name, tensor in zip(self.tensor_names, tensors, strict=True):
            if tensor is None and name in self.optional:
                continue
            check_dense(self.name, name, tensor)
            if tensor.numel() and not tensor.is_meta and not _has_memory(tensor):
                actual = f"a {type(tensor).__name__} that wraps another or whose storage was freed"
                raise bad_argument(self.name, name, "have memory of its own", actual)
            if tensor.device != tensors[0].device:
                raise bad_argument(self.name, name, f"be on {tensors[0].device} like the other tensors", tensor.device)
        device: torch.device = tensors[0].device
        return device

    def plan(
        self,
        device: torch.device,
        views: Sequence[View | None],
        options: Sequence[Hashable],
        current: Settings,
        triton_failure: str | None = None,
    ) -> Plan:
        """Run the planner. `triton_failure` says why only the portable back end may serve: see `fallback`."""
        facts = planning_device(self.name, device, current)
        choice = ((PORTABLE,), triton_failure) if triton_failure else eligible_backends(self.name, facts, current)
        plan = Plan(self.name, facts, current, *choice, len(views))
        if triton_failure:
            plan.miss_tuned_path(triton_failure, fallback.REMEDY)
        plain = [self._apply_sign(plan, view) if view and view.is_negated else view for view in views]
        plan.results = tuple(self.planner(plan, *plain, *options))
        return plan

    def _apply_sign(self, plan: Plan, view: View) -> View:
        """Torch may negate a view by a flag alone, which kernels do not see."""
        name = self.tensor_names[view.slot]
        if view.slot in self.written_slots:
            raise bad_argument(self.name, name, "hold its values as they are", "a lazily negated view")
        plan.miss_tuned_path(f"{name} is a lazily negated view, so each call copies it first", "Call its resolve_neg()")
        copy = plan.allocate(view.shape, view.dtype)
        plan.copy(f"copy {name} with its sign applied", copy, view)
        return copy


def views_of(tensors: Sequence[torch.Tensor | None]) -> list[View | None]:
    return [None if tensor is None else View.of(slot, tensor) for slot, tensor in enumerate(tensors)]


def _has_memory(tensor: torch.Tensor) -> bool:
    try:
        return tensor.data_ptr() != 0 and tensor.untyped_storage().nbytes() > 0
    except RuntimeError:
        return False
