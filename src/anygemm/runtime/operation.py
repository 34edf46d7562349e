"""The way of every call: look up a prepared plan by the tensors' metadata, or make one, and run it."""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from anygemm.core import engines, settings
from anygemm.core.backends import PORTABLE
from anygemm.core.checks import check_dense
from anygemm.core.errors import SlowPathError, bad_argument
from anygemm.core.settings import Settings
from anygemm.core.views import View
from anygemm.runtime import aliasing, compile_mode, fallback, gradients, tracing
from anygemm.runtime.backends import eligible_backends, planning_device
from anygemm.runtime.foresight import Foresight, Sequel
from anygemm.runtime.kernels import KernelCall
from anygemm.runtime.plan import Plan
from anygemm.runtime.program import Program, allocate_results
from anygemm.runtime.program_cache import Entry, Key, ProgramCache

logger = logging.getLogger("anygemm")
_programs = ProgramCache()
_recording: ContextVar[list[Plan] | None] = ContextVar("anygemm_recording", default=None)

Planner = Callable[..., Sequence[View]]


class Operation:
    """A public function's checks and choices, cached.

    `planner(plan, *views, *options)` gets a `View`, or None, for each of `tensor_names`. It checks them, adds steps
    to the plan, and returns the views of the buffers that the call should return.

    To trace under `torch.compile`, an operation has a name of its own and declares `writes`, `results` or both. Its
    options are then numbers, strings, dtypes, None, activations, and plain tuples of them. Dynamo traces the public
    function, so that reads no address or ContextVar, and does not branch on a size or hint that changes by batch.

    Args:
        optional: The tensors that may be None.
        writes: The tensors that it writes: any scratch memory first, and the output last.
        results: Takes the planner's arguments, and only allocates and returns the same buffers, with the same
            strides. Sizes and numbers may be symbolic, and nothing has been checked. It is not called when the
            last of `writes` is given.
        adapt: `adapt(tensors, *options)` gives the planner's options at each call, on real tensors and numbers even
            when compiled. It is the place to compare addresses, or to coarsen a hint.
        foresight: What else to compile once an engine's warm-up sweeps this operation.
        is_part: It is a part of another operation, and is never traced by itself.
    """

    def __init__(
        self,
        name: str,
        tensor_names: Sequence[str],
        planner: Planner,
        optional: Sequence[str] = (),
        *,
        writes: Sequence[str] = (),
        results: Planner | None = None,
        adapt: Callable[..., tuple[Hashable, ...]] | None = None,
        foresight: Foresight | None = None,
        is_part: bool = False,
    ) -> None:
        self.name = name
        self.tensor_names = tensor_names
        self.planner = planner
        self.optional = optional
        self.writes = writes
        self._written = [slot for slot, each in enumerate(tensor_names) if each in writes]
        self.results = results
        self.adapt = adapt
        self.foresight = foresight
        self._sweep: compile_mode.Sweep | None = None  # The latest in compile mode.
        self.is_traceable = bool(writes or results) and not is_part
        if self.is_traceable:
            tracing.register(self)

    def __call__(self, tensors: Sequence[Any], *options: Hashable) -> Sequence[torch.Tensor]:
        if is_compiling() and self.is_traceable:
            return tracing.call(self, tensors, options)
        return self.run(tensors, options)

    def into(self, out: torch.Tensor | None, tensors: Sequence[Any], *options: Hashable) -> torch.Tensor:
        """For an operation whose last tensor is an optional `out`: return that, or the result in its place."""
        if out is not None:
            self.into_all((out,), tensors, options)
            return out
        if is_compiling() and self.is_traceable:
            return tracing.call(self, (*tensors, None), options)[0]
        return self.run((*tensors, None), options)[0]

    def into_all(self, outs: Sequence[Any], tensors: Sequence[Any], options: tuple[Hashable, ...]) -> None:
        """Write `outs`, which are the operation's last tensors."""
        for out in outs:
            if getattr(out, "requires_grad", False):
                gradients.check_writable(self.name, out)
        if is_compiling() and self.is_traceable:
            tracing.call(self, (*tensors, *outs), options)
        else:
            self.run((*tensors, *outs), options)

    def compile(self, tensors: Sequence[Any], *options: Hashable) -> None:
        """Check a call that returns nothing and compile its kernels, but launch none."""
        with settings.scoped(compile_only=True):
            self.run(tensors, options)

    def run(self, tensors: Sequence[Any], given: tuple[Hashable, ...]) -> Sequence[torch.Tensor]:
        """The call itself, on real tensors."""
        options = given if self.adapt is None else self.adapt(tensors, *given)
        pointers: list[int] = []
        fingerprint, recording, sweep, place = settings.fingerprint(), _recording.get(), self._sweep, None
        try:
            if sweep is not None and recording is None:
                if sweep.fingerprint != fingerprint:
                    self._sweep = None
                elif (place := sweep.place(tensors, options)) in sweep.seen:
                    return ()
            found = _programs.find((self, fingerprint, options), tensors, pointers)
        except (AttributeError, TypeError, RuntimeError):
            self._plan(tensors, options)  # Its checks name the argument at fault.
            raise
        if recording is not None:
            recording.append(self._plan(tensors, options))
            return allocate_results(recording[-1].results, self._device_of(tensors))
        if isinstance(found, tuple):
            key, current = found, settings.resolve(fingerprint)  # Another thread may change them during a compilation.
            if current.compile_only:
                results = self._compile_once(key, tensors, options, current, starts_sweep=place is None)
                if sweep is not None and place is not None and not results:
                    sweep.remember(place)
                return results
            found = self._prepare(tensors, options, current)
            if not found.is_fallback:
                _programs.add(key, found)
        for out, other, low, high in found.hazards:
            if low < pointers[other] - pointers[out] < high:
                apart, slow_paths = aliasing.separate(
                    self.name, self.tensor_names, self._written, found.hazards, tensors
                )
                if not slow_paths:
                    break
                self._report(slow_paths, settings.resolve(fingerprint))
                with torch.no_grad():
                    results = self.run(apart, given)
                return self._block_backward(results, tensors)
        self._mark_written(tensors)
        results = found.program.run(tensors, pointers)
        return self._block_backward(results, tensors) if found.needs_gradient else results

    def _block_backward(self, results: Sequence[torch.Tensor], tensors: Sequence[Any]) -> Sequence[torch.Tensor]:
        gradients.block_backward(self.name, [*results, *(tensors[slot] for slot in self._written)], tensors)
        return results

    def _compile_once(
        self, key: Key, tensors: Sequence[Any], options: Sequence[Hashable], current: Settings, starts_sweep: bool
    ) -> Sequence[torch.Tensor]:
        if not compile_mode.has_seen(key):
            if results := self._prepare(tensors, options, current).program.empty_results():
                return results
            compile_mode.remember(key)
        elif starts_sweep and self.foresight:  # Engines sweep no others, and a guard takes time to build.
            self._sweep = compile_mode.Sweep(key[1], tensors)
        return ()

    def _mark_written(self, tensors: Sequence[Any]) -> None:
        """Autograd may have saved what they held, and kernels do not tell it."""
        for slot in self._written:
            if tensors[slot] is not None:
                torch._C._increment_version((tensors[slot],))

    def _plan(self, tensors: Sequence[Any], options: Sequence[Hashable]) -> Plan:
        call = self._device_of(tensors), _views(tensors), options, settings.current()
        plan = self._plan_views(*call)
        return self._plan_views(*call, failure) if (failure := fallback.reason(plan)) else plan

    def _plan_views(
        self,
        place: torch.device,
        views: Sequence[View | None],
        options: Sequence[Hashable],
        current: Settings,
        triton_failure: str | None = None,
    ) -> Plan:
        device = planning_device(self.name, place, current)
        choice = ((PORTABLE,), triton_failure) if triton_failure else eligible_backends(self.name, device, current)
        plan = Plan(self.name, device, current, *choice, len(views))
        if triton_failure:
            plan.miss_tuned_path(triton_failure, fallback.REMEDY)
        plain = [self._apply_sign(plan, view) if view and view.is_negated else view for view in views]
        plan.results = tuple(self.planner(plan, *plain, *options))
        return plan

    def _apply_sign(self, plan: Plan, view: View) -> View:
        """Torch may negate a view by a flag alone, which kernels do not see."""
        name = self.tensor_names[view.slot]
        if view.slot in self._written:
            raise bad_argument(self.name, name, "hold its values as they are", "a lazily negated view")
        plan.miss_tuned_path(f"{name} is a lazily negated view, so each call copies it first", "Call its resolve_neg()")
        copy = plan.allocate(view.shape, view.dtype)
        plan.copy(f"copy {name} with its sign applied", copy, view)
        return copy

    def _prepare(self, tensors: Sequence[Any], options: Sequence[Hashable], current: Settings) -> Entry:
        place, views = self._device_of(tensors), _views(tensors)
        hazards = () if place.type == "meta" else aliasing.find_hazards(self.tensor_names, self._written, views)
        needs_gradient = any(tensor is not None and tensor.requires_grad for tensor in tensors)
        plan = self._plan_views(place, views, options, current)
        self._report(plan.slow_paths, current)
        through_driver = plan.device.kind == "nvidia"
        program = fallback.attempt(plan, lambda: Program(plan, place, through_driver))
        if program is None:
            plan = self._plan_views(place, views, options, current, fallback.reason(plan))
            self._report(plan.slow_paths, current)
            return Entry(Program(plan, place, through_driver=False), hazards, needs_gradient, is_fallback=True)
        compiles_ahead = through_driver and plan.has_kernels and _compiles_ahead(current)
        if compiles_ahead and self.foresight and self.foresight.notices_sweep(plan, views, options):
            from anygemm.runtime import compiler  # It imports Triton.

            sequels = self.foresight.sequels(self, views, options)
            calls = [call for sequel in sequels for call in _launches(sequel, place, current)]
            compiler.compile_ahead(calls, plan.device)
        return Entry(program, hazards, needs_gradient)

    def _report(self, slow_paths: Sequence[str], current: Settings) -> None:
        for slow_path in slow_paths:
            if current.strict:
                raise SlowPathError(f"{self.name}: {slow_path} Strict mode makes this an error.")
            warn_once(f"{self.name}: {slow_path}")

    def _device_of(self, tensors: Sequence[Any]) -> torch.device:
        """Check that the tensors are dense tensors on one device."""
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


def _views(tensors: Sequence[torch.Tensor | None]) -> list[View | None]:
    return [None if tensor is None else View.of(slot, tensor) for slot, tensor in enumerate(tensors)]


def _compiles_ahead(current: Settings) -> bool:
    """Only a server is sure to need the kernels, and only servers use compile mode."""
    if current.compile_ahead is None:
        return current.compile_only or engines.is_inside_engine()
    return current.compile_ahead


def _launches(sequel: Sequel, place: torch.device, current: Settings) -> list[KernelCall]:
    operation, views, options = sequel
    try:
        plan = operation._plan_views(place, views, options, current)
    except Exception as error:  # noqa: BLE001 - nobody has made that call, so nobody may get its error.
        logger.debug("A call of %s that was foreseen has no plan: %r", operation.name, error)
        return []
    return [step for step in plan.steps if isinstance(step, KernelCall)]


def _has_memory(tensor: torch.Tensor) -> bool:
    try:
        return tensor.data_ptr() != 0 and tensor.untyped_storage().nbytes() > 0
    except RuntimeError:
        return False


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    logger.warning(message)


def is_dry_run() -> bool:
    """Whether calls are only explained or compiled. A trace cannot tell."""
    return not is_dynamo_compiling() and (_recording.get() is not None or settings.current().compile_only)


@contextlib.contextmanager
def record_plans() -> Iterator[list[Plan]]:
    """Inside the block, operations are checked and planned but not run: their results are uninitialised."""
    plans: list[Plan] = []
    token = _recording.set(plans)
    try:
        yield plans
    finally:
        _recording.reset(token)
