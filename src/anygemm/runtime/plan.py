"""A plan: the buffers and steps of one call, decided from metadata alone."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from anygemm.core.device import Device
from anygemm.core.settings import Settings
from anygemm.core.views import View, row_major
from anygemm.runtime.kernels import KernelCall


class TorchCall(NamedTuple):
    """A step in PyTorch. Each `View` among the arguments arrives as a tensor."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]
    summary: str


class Plan:
    """What an operation's planner fills in. Buffers take the slots after the call's own tensors."""

    def __init__(
        self, operation: str, device: Device, settings: Settings, backend: str, reason: str, inputs: int
    ) -> None:
        self.operation = operation
        self.device = device
        self.settings = settings
        self.backend = backend
        self.reason = reason
        self.inputs = inputs
        self.buffers: list[View] = []
        self.steps: list[KernelCall | TorchCall] = []
        self.results: tuple[View, ...] = ()
        self.slow_paths: list[str] = []

    @property
    def sms(self) -> int:
        """The SMs that this call may use."""
        return min(self.settings.num_sms or self.device.sms, self.device.sms)

    def grid(self, tiles: int) -> int:
        """Blocks for a kernel that loops over its tiles: one a tile, unless the SM budget is lowered."""
        return min(tiles, self.sms if self.sms < self.device.sms else 1 << 20)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> View:
        """An uninitialised tensor that each call gets anew, so that no two streams share it."""
        view = View(self.inputs + len(self.buffers), tuple(shape), tuple(strides or row_major(shape)), dtype)
        self.buffers.append(view)
        return view

    def launch(self, call: KernelCall) -> None:
        self.steps.append(call)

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

    def miss_tuned_path(self, reason: str, remedy: str) -> None:
        warning = f"{reason}. {remedy}."
        if self.backend != "reference" and warning not in self.slow_paths:
            self.slow_paths.append(warning)
