"""A plan with its kernels compiled and loaded, ready to run on any tensors of the same metadata."""

from collections.abc import Callable, Sequence

import torch

from anygemm.core.views import View, allocate
from anygemm.runtime.kernels import KernelCall
from anygemm.runtime.plan import Plan, TorchCall

Step = Callable[[Sequence[torch.Tensor], Sequence[int]], None]  # Takes each slot's tensor and its address.


class Program:
    __slots__ = ("_buffers", "_device", "_results", "_steps")

    def __init__(self, plan: Plan, device: torch.device, through_driver: bool) -> None:
        self._device = device
        self._buffers = [(view.shape, view.strides, view.dtype) for view in plan.buffers]
        self._results = plan.results
        self._steps = [_prepare(step, plan, device, through_driver) for step in plan.steps]

    def run(self, tensors: Sequence[torch.Tensor], pointers: list[int]) -> Sequence[torch.Tensor]:
        if self._buffers:
            tensors = list(tensors)
            for shape, strides, dtype in self._buffers:
                buffer = allocate(shape, strides, dtype, self._device)
                tensors.append(buffer)
                pointers.append(buffer.data_ptr())
        for step in self._steps:
            step(tensors, pointers)
        return [tensors[view.slot] for view in self._results] if self._results else ()

    def empty_results(self) -> list[torch.Tensor]:
        return allocate_results(self._results, self._device)


def allocate_results(results: Sequence[View], device: torch.device) -> list[torch.Tensor]:
    return [allocate(view.shape, view.strides, view.dtype, device) for view in results]


def _prepare(step: KernelCall | TorchCall, plan: Plan, device: torch.device, through_driver: bool) -> Step:
    if isinstance(step, TorchCall):
        function, arguments, _ = step

        def compute(tensors: Sequence[torch.Tensor], pointers: Sequence[int]) -> None:
            with torch.inference_mode():  # Like a kernel, it writes whatever tensor it is given.
                function(*(item.bind(tensors) if isinstance(item, View) else item for item in arguments))

        return compute
    # Imported here, as `import anygemm` must load neither the driver nor Triton.
    if through_driver:
        from anygemm.runtime.driver_launch import DriverLaunch

        return DriverLaunch(step, plan.device, device).run
    from anygemm.runtime.triton_launch import TritonLaunch

    return TritonLaunch(step, device).run
