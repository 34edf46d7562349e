"""A plan: the buffers and steps of one call, decided from metadata alone.

A planner sees `View`s and never tensors, so it is a pure function that also runs for a GPU that is not there.
`explain`, `anygemm warmup`, the compile checks and the tests of tiling all rest on that.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from anygemm.core.backends import REFERENCE, Backend
from anygemm.core.device import Device
from anygemm.core.errors import bad_argument
from anygemm.core.settings import Settings
from anygemm.core.views import MAX_LENGTH, View, row_major
from anygemm.runtime.kernels import KernelCall

Implementation = TypeVar("Implementation")

_MAX_GRID = (1 << 31) - MAX_LENGTH  # So that a step past the last tile fits 32 bits.
_MOST_EARLY_CTAS = 32  # For each SM.


class TorchCall(NamedTuple):
    """A step in PyTorch. Each `View` among the arguments arrives as a tensor."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]
    summary: str


class Refusal(NamedTuple):
    """Why a back end does not take a problem."""

    reason: str
    remedy: str | None = None  # None where the next back end is as good, so that this is no slow path.


class Plan:
    """What an operation's planner fills in. Buffers take the slots after the call's own tensors."""

    def __init__(
        self, operation: str, device: Device, settings: Settings, eligible: Sequence[Backend], reason: str, inputs: int
    ) -> None:
        """`eligible` are the back ends that may serve, best first, and `reason` says why."""
        self.operation = operation
        self.device = device
        self.settings = settings
        self.inputs = inputs
        self.buffers: list[View] = []
        self.steps: list[KernelCall | TorchCall] = []
        self.results: tuple[View, ...] = ()
        self.slow_paths: list[str] = []
        self._eligible = eligible
        self._reason = reason
        self._chosen: set[str] = set()
        self._refusal: Refusal | None = None

    def choose(
        self, backends: Mapping[str, Implementation], refusal: Callable[[Implementation], Refusal | None] | None = None
    ) -> Implementation:
        """Of an operation's back ends by name, the best eligible one that does not refuse."""
        for backend in self._eligible:
            if (found := backends.get(backend.name)) is None:
                continue
            if (refused := refusal and refusal(found)) is None:
                self._chosen.add(backend.name)
                return found
            self._refusal = refused
            self.miss_tuned_path(*refused)
        names = " or ".join(backend.name for backend in self._eligible)
        why = ". ".join(filter(None, self._refusal)) if self._refusal else "it has no such back end"
        raise bad_argument(self.operation, "the back end", "serve this call", f"{names}: {why}")

    def preferred(self, backends: Mapping[str, Implementation]) -> Implementation:
        """The one that `choose` asks first. Nothing is chosen by this."""
        return next(backends[backend.name] for backend in self._eligible if backend.name in backends)

    def choose_pytorch(self, reason: str) -> None:
        """For a call that is left to PyTorch on every device."""
        self._eligible, self._reason = (REFERENCE,), reason

    @property
    def backend(self) -> str:
        """For reports: the best back end among the steps, as the small kernels around a tuned GEMM are portable."""
        return next((each.name for each in self._eligible if each.name in self._chosen), self._eligible[0].name)

    @property
    def reason(self) -> str:
        if self.backend == self._eligible[0].name:
            return self._reason
        return self._refusal.reason if self._refusal else f"{self._reason}, and one kernel serves every GPU here"

    @property
    def has_kernels(self) -> bool:
        return self._eligible[0].has_kernels

    @property
    def sms(self) -> int:
        """The SMs that this call may use."""
        return min(self.settings.num_sms or self.device.sms, self.device.sms)

    @property
    def starts_early(self) -> bool:
        """Whether the next kernel may start while the one before it runs. That needs SM90's `griddepcontrol`."""
        follows_own_kernel = bool(self.steps) and isinstance(self.steps[-1], KernelCall)
        return self.device.capability >= 90 and (follows_own_kernel if self.settings.pdl is None else self.settings.pdl)

    def grid(self, tiles: int) -> int:
        """CTAs for a kernel that loops over its tiles: one a tile, unless the SM budget is lowered."""
        return min(tiles, self.sms if self.sms < self.device.sms else _MAX_GRID)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> View:
        """An uninitialised tensor that each call gets anew, so that no two streams share it."""
        view = View(self.inputs + len(self.buffers), tuple(shape), tuple(strides or row_major(shape)), dtype)
        self.buffers.append(view)
        return view

    def launch(self, call: KernelCall) -> None:
        """A call that already `starts_early` does so by default even as the first step."""
        is_early = self.starts_early or (call.starts_early and self.settings.pdl is None)
        # A kernel of many waves gains nothing by it, and can slow a whole MoE layer by 2%.
        is_early = is_early and call.grid <= _MOST_EARLY_CTAS * self.device.sms
        self.steps.append(call if call.starts_early == is_early else call._replace(starts_early=is_early))

    def compute(self, summary: str, function: Callable[..., object], *arguments: Any) -> None:
        self.steps.append(TorchCall(function, arguments, summary))

    def copy(self, summary: str, destination: View, source: View) -> None:
        self.compute(summary, torch.Tensor.copy_, destination, source)

    def flatten(self, name: str, view: View, keep: int = 1) -> View:
        """Merge all but the last `keep` axes of an input, through a copy where its strides demand one."""
        flat = view.flattened(keep)
        if flat is None:
            self.miss_tuned_path(
                f"the leading axes of {name} do not merge, so each call copies it", "Make it contiguous"
            )
            copy = self.allocate(view.shape, view.dtype)
            self.copy(f"copy {name} to merge its leading axes", copy, view)
            return self.flatten(name, copy, keep)
        return flat

    @contextlib.contextmanager
    def as_matrix(self, out: View) -> Iterator[View]:
        """`out` with its leading axes merged. Where they do not merge, a buffer that is copied into it afterwards."""
        result = out if out.flattened(1) else self.allocate(out.shape, out.dtype)
        yield self.flatten("out", result)
        if result is not out:
            reason = "the leading axes of out do not merge, so each call copies the result"
            self.miss_tuned_path(reason, "Make it contiguous")
            self.copy("copy the result into out", out, result)

    def miss_tuned_path(self, reason: str, remedy: str | None) -> None:
        """Note a slow path, which is warned of once or is an error in strict mode. With no remedy, it is neither."""
        warning = f"{reason}. {remedy}."
        if remedy and self.has_kernels and warning not in self.slow_paths:
            self.slow_paths.append(warning)
