"""The fallback for an untested Triton release that fails on our kernels or our launcher.

The portable kernels then run through Triton's own launcher, which needs a C compiler.
Only the calls that need a failed kernel fall back, and they try it again at ever longer intervals: the cause may pass,
but a compilation is too slow to repeat in each call.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from anygemm.core.errors import KernelError
from anygemm.runtime.kernels import KernelCall
from anygemm.runtime.plan import Plan
from anygemm.runtime.program import Program

REMEDY = "Install a Triton release that anygemm supports, or update anygemm"


@dataclass
class _Failure:
    reason: str
    calls: int = 0  # Calls that have needed these kernels since they failed.


_failures: dict[Hashable, _Failure] = {}


def reason(plan: Plan) -> str | None:
    """Why this plan's kernels are not run, if they have failed."""
    failure = _failures.get(_kernels(plan)) if _failures else None
    return failure.reason if failure else None


def attempt(plan: Plan, build: Callable[[], Program]) -> Program | None:
    """The plan's program, or None if it must fall back."""
    failure = _failures.get(_kernels(plan)) if _failures else None
    if failure:
        failure.calls += 1
        if failure.calls & (failure.calls - 1):  # Try again only at each power of two.
            return None
    try:
        program = build()
    except KernelError as error:
        from anygemm.primitives import releases  # It imports Triton.

        if releases.IS_TESTED or plan.device.kind != "nvidia":
            raise
        cause = str(error).partition("\n")[0]
        why = f"Triton {releases.VERSION} is untested and failed ({cause}), so its launcher runs the portable kernels"
        _failures.setdefault(_kernels(plan), _Failure(why))
        return None
    if failure:
        _failures.pop(_kernels(plan), None)
    return program


def _kernels(plan: Plan) -> Hashable:
    calls = [step for step in plan.steps if isinstance(step, KernelCall)]
    if not calls:
        return None
    from anygemm.runtime.compiler import variant  # It imports Triton.

    return frozenset(variant(call, plan.device) for call in calls)
