"""`explain`: what a call would do, without doing it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anygemm.core.errors import bad_argument
from anygemm.runtime.kernels import KernelCall
from anygemm.runtime.operation import record_plans


@dataclass(frozen=True)
class Explanation:
    """Print it, or read its fields. The wording of the strings may change between releases."""

    operation: str
    device: str
    backend: str
    reason: str
    steps: tuple[str, ...]  # In order: each kernel with its tiles and grid, and each step in PyTorch.
    scratch_bytes: int
    warnings: tuple[str, ...]  # Empty on the tuned path.

    def __str__(self) -> str:
        lines = [f"{self.operation} on {self.device}: {self.backend} ({self.reason})"]
        lines += [f"  {number}. {step}" for number, step in enumerate(self.steps, 1)] or ["  nothing to do"]
        lines += [f"  scratch: {self.scratch_bytes} bytes"] if self.scratch_bytes else []
        lines += [f"  warning: {warning}" for warning in self.warnings]
        return "\n".join(lines)


def explain(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which back end, kernels and tiles `function(*args, **kwargs)` would get, and why.

    The arguments are checked as in the real call, but no kernel is compiled or run and nothing is written.
    """
    expected = "be an anygemm operation, as in explain(anygemm.linear, x, weight)"
    if not callable(function):
        raise bad_argument("explain", "the first argument", expected, type(function).__name__)
    with record_plans() as plans:
        function(*args, **kwargs)
    if not plans:
        raise bad_argument("explain", "the first argument", expected, getattr(function, "__name__", function))
    steps = [step for plan in plans for step in plan.steps]
    scratch = [view for plan in plans for view in plan.buffers if view not in plan.results]
    return Explanation(
        operation=plans[-1].operation,
        device=plans[-1].device.name,
        backend=plans[-1].backend,
        reason=plans[-1].reason,
        steps=tuple(
            f"{step.name}: {step.summary}, {step.grid} blocks" if isinstance(step, KernelCall) else step.summary
            for step in steps
        ),
        scratch_bytes=sum(view.numel * view.dtype.itemsize for view in scratch),
        warnings=tuple(warning for plan in plans for warning in plan.slow_paths),
    )
