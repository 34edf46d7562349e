"""Launch through Triton: on AMD, under its interpreter, and on a release that our launcher cannot serve."""

import contextlib
import json
import pkgutil
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

import torch
import triton

from anygemm.runtime.kernels import Hinted, KernelCall, Long, Pointer, map_leaves

_moving_cache = threading.Lock()  # Triton's cache folder is process-wide, so only one thread at a time may swap it.


class TritonLaunch:
    def __init__(self, call: KernelCall, device: torch.device) -> None:
        self._call = call
        self._device = device
        self._kernel = pkgutil.resolve_name(call.kernel)[(call.grid,)]

    def run(self, tensors: Sequence[torch.Tensor], addresses: Sequence[int]) -> None:
        def bind(argument: Any) -> Any:
            if isinstance(argument, Pointer):
                return argument.view.bind(tensors)
            return argument.value if isinstance(argument, (Long, Hinted)) else argument

        call = self._call
        arguments = [map_leaves(bind, argument) for argument in call.arguments.values()]
        options = {**call.constants, **call.options}
        with torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext():
            try:
                self._kernel(*arguments, **options)
            except (OSError, json.JSONDecodeError, UnicodeDecodeError):
                # Triton's cache is full, read-only or corrupt. It keeps the kernel in memory from here on.
                with _moving_cache, tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
                    triton.knobs.cache.dir = folder
                    self._kernel(*arguments, **options)
