"""Frozen weights under torch's parallel wrappers, which would hand FP8 to Gloo, or cast it and its scales.

None of them has a hook for this, so each is wrapped at one private name. A release without that name is left alone, and
then raises its own error.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from anygemm.core.dtypes import FP8, NVFP4_WORDS, UE8M0
from anygemm.nn.converted import Converted

_CARRIERS = {FP8: torch.uint8, UE8M0: torch.uint8, NVFP4_WORDS: torch.int32}


@functools.cache
def guard_collectives() -> None:
    if not torch.distributed.is_available():
        return
    _wrap(importlib.import_module("torch.distributed.utils"), "_sync_params_and_buffers", _moving_bytes)  # DDP.
    for name in ("scatter", "broadcast"):
        _wrap(importlib.import_module("torch.distributed.tensor._collective_utils"), name, _moving_bytes)
    fsdp = importlib.import_module("torch.distributed.fsdp")
    owner = getattr(getattr(getattr(fsdp, "_fully_shard", None), "_fsdp_param", None), "FSDPParam", None)
    _wrap(owner, "init_dtype_attrs", _sparing_frozen)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    if (function := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(function)(wrapper(function)))


def _moving_bytes(collective: Callable[..., Any]) -> Callable[..., Any]:
    def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
        carrier = _CARRIERS.get(tensor.dtype) if type(tensor) is torch.Tensor else None
        return tensor if carrier is None else tensor.view(carrier)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, as_bytes, (args, kwargs))
        return collective(*args, **kwargs)

    return wrapped


def _sparing_frozen(choose_dtypes: Callable[..., None]) -> Callable[..., None]:
    """Mixed precision would round the scales to its `param_dtype`."""

    def wrapped(parameter: Any, *args: Any, **kwargs: Any) -> None:
        choose_dtypes(parameter, *args, **kwargs)
        layer, name = parameter._module_info.module, parameter._module_info.param_name
        if isinstance(layer, Converted) and layer._is_frozen and name in layer._stored_names():
            parameter.param_dtype = None

    return wrapped
