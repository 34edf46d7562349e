"""The path of every call: find its program by the tensors' metadata, or plan and compile one, and run it."""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from anygemm.core import settings
from anygemm.core.errors import SlowPathError
from anygemm.core.settings import Settings
from anygemm.runtime import aliasing, compile_mode, fallback, gradients, observers, tracing
from anygemm.runtime.definition import Definition, Planner, views_of
from anygemm.runtime.plan import Plan
from anygemm.runtime.program import Program, allocate_results
from anygemm.runtime.program_cache import Entry, Key, ProgramCache

logger = logging.getLogger("anygemm")
_programs = ProgramCache()
_recording: ContextVar[list[Plan] | None] = ContextVar("anygemm_recording", default=None)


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
            caller passes the output, the last of `writes`.
        adapt: `adapt(tensors, *options)` gives the planner's options at each call, on real tensors and numbers even
            when compiled. It is the place to compare addresses, or to coarsen a hint.
        is_part: Only another operation calls it, so it is never traced by itself.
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
        is_part: bool = False,
    ) -> None:
        self.name = name
        self.definition = Definition(name, tensor_names, planner, optional, writes, results)
        self._written_slots = self.definition.written_slots
        self._adapt = adapt
        self._sweep: compile_mode.RowSweep | None = None  # The latest one, in compile mode only.
        self._is_traceable = bool(writes or results) and not is_part
        if self._is_traceable:
            tracing.register(self)

    def __call__(self, tensors: Sequence[Any], *options: Hashable) -> Sequence[torch.Tensor]:
        if is_compiling() and self._is_traceable:
            return tracing.call(self, tensors, options)
        return self.run(tensors, options)

    def into(self, out: torch.Tensor | None, tensors: Sequence[Any], *options: Hashable) -> torch.Tensor:
        """For an operation whose last tensor is an optional `out`: return that, or the result in its place."""
        if out is not None:
            self.into_all((out,), tensors, options)
            return out
        if is_compiling() and self._is_traceable:
            return tracing.call(self, (*tensors, None), options)[0]
        return self.run((*tensors, None), options)[0]

    def into_all(self, outs: Sequence[Any], tensors: Sequence[Any], options: tuple[Hashable, ...]) -> None:
        """Write `outs`, which are the operation's last tensors."""
        for out in outs:
            if getattr(out, "requires_grad", False):
                gradients.check_writable(self.name, out)
        if is_compiling() and self._is_traceable:
            tracing.call(self, (*tensors, *outs), options)
        else:
            self.run((*tensors, *outs), options)

    def compile(self, tensors: Sequence[Any], *options: Hashable) -> None:
        """Check a call that returns nothing and compile its kernels, but launch none."""
        with settings.scoped(compile_only=True):
            self.run(tensors, options)

    def run(self, tensors: Sequence[Any], given: tuple[Hashable, ...]) -> Sequence[torch.Tensor]:
        """The call itself, on real tensors. This is the hot path, so only its rare branches are separate methods."""
        options = given if self._adapt is None else self._adapt(tensors, *given)
        if (recording := _recording.get()) is not None:
            return self._record(recording, tensors, options)
        fingerprint = settings.fingerprint()
        pointers: list[int] = []
        try:
            if self._sweep is not None and self._skips_in_sweep(fingerprint, tensors, options):
                return ()
            entry = _programs.find((self, fingerprint, options), tensors, pointers)
        except (AttributeError, TypeError, RuntimeError):
            self._plan(tensors, options)  # Its checks name the argument at fault.
            raise
        if isinstance(entry, tuple):  # A miss gives the key.
            key, current = entry, settings.resolve(fingerprint)  # Another thread may change them during a compilation.
            if current.compile_only:
                return self._compile_only(key, tensors, options, current)
            entry = self._prepare(tensors, options, current)
            if not entry.is_fallback:
                _programs.add(key, entry)
        for out, other, low, high in entry.hazards:
            if low < pointers[other] - pointers[out] < high:
                if (apart := self._without_overlaps(entry, tensors, settings.resolve(fingerprint))) is None:
                    break
                with torch.no_grad():
                    results = self.run(apart, given)
                return self._block_backward(results, tensors)
        for slot in self._written_slots:  # Autograd may have saved what they held, and kernels do not tell it.
            if tensors[slot] is not None:
                torch._C._increment_version((tensors[slot],))
        results = entry.program.run(tensors, pointers)
        return self._block_backward(results, tensors) if entry.needs_gradient else results

    def _prepare(self, tensors: Sequence[Any], options: Sequence[Hashable], current: Settings) -> Entry:
        """Check and plan a call that missed the cache, and compile and load its kernels."""
        definition = self.definition
        device, views = definition.device_of(tensors), views_of(tensors)
        hazards = () if device.type == "meta" else aliasing.find_hazards(definition, views)
        needs_gradient = any(tensor is not None and tensor.requires_grad for tensor in tensors)
        plan = definition.plan(device, views, options, current)
        self._report(plan.slow_paths, current)
        through_driver = plan.device.kind == "nvidia"
        program = fallback.attempt(plan, lambda: Program(plan, device, through_driver))
        if program is None:
            plan = definition.plan(device, views, options, current, fallback.reason(plan))
            self._report(plan.slow_paths, current)
            return Entry(Program(plan, device, through_driver=False), hazards, needs_gradient, is_fallback=True)
        observers.notify(observers.PlannedCall(definition, device, views, options, plan))
        return Entry(program, hazards, needs_gradient)

    def _plan(self, tensors: Sequence[Any], options: Sequence[Hashable]) -> Plan:
        """The plan that a call would get now, with no kernel compiled."""
        call = self.definition.device_of(tensors), views_of(tensors), options, settings.current()
        plan = self.definition.plan(*call)
        return self.definition.plan(*call, failure) if (failure := fallback.reason(plan)) else plan

    def _record(self, plans: list[Plan], tensors: Sequence[Any], options: Sequence[Hashable]) -> list[torch.Tensor]:
        plans.append(plan := self._plan(tensors, options))
        return allocate_results(plan.results, tensors[0].device)

    def _compile_only(
        self, key: Key, tensors: Sequence[Any], options: Sequence[Hashable], current: Settings
    ) -> Sequence[torch.Tensor]:
        """Compile a call's kernels, unless a call much like it has. Its results are uninitialised."""
        is_new = not compile_mode.has_seen(key)
        if is_new:
            if results := self._prepare(tensors, options, current).program.empty_results():
                return results
            compile_mode.remember(key)
        sweep, fingerprint = self._sweep, key[1]
        if sweep and sweep.fingerprint == fingerprint and (bucket := sweep.bucket(tensors, options)):
            sweep.remember(bucket)
        elif not is_new and settings.configured().compile_only:  # Not for `compile`: a guard takes time to build.
            self._sweep = compile_mode.RowSweep(fingerprint, tensors)
        return ()

    def _skips_in_sweep(self, fingerprint: Hashable, tensors: Sequence[Any], options: Hashable) -> bool:
        sweep = self._sweep
        if sweep is None or sweep.fingerprint != fingerprint:  # As when compile mode has been turned off.
            self._sweep = None
            return False
        return sweep.bucket(tensors, options) in sweep.compiled

    def _without_overlaps(self, entry: Entry, tensors: Sequence[Any], current: Settings) -> list[Any] | None:
        """For tensors whose address ranges meet: the same ones with copies where needed, or None if none is."""
        apart, slow_paths = aliasing.separate(self.definition, entry.hazards, tensors)
        self._report(slow_paths, current)
        return apart if slow_paths else None

    def _block_backward(self, results: Sequence[torch.Tensor], tensors: Sequence[Any]) -> Sequence[torch.Tensor]:
        gradients.block_backward(self.name, results, [tensors[slot] for slot in self._written_slots], tensors)
        return results

    def _report(self, slow_paths: Sequence[str], current: Settings) -> None:
        for slow_path in slow_paths:
            if current.strict:
                raise SlowPathError(f"{self.name}: {slow_path} Strict mode makes this an error.")
            warn_once(f"{self.name}: {slow_path}")


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    logger.warning(message)


def is_dry_run() -> bool:
    """Whether calls are only explained or compiled. False while Dynamo traces, as it cannot read either."""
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
