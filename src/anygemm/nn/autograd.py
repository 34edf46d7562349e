"""What the dense and the grouped layer share as autograd functions."""

import contextlib
from contextlib import AbstractContextManager

import torch

from anygemm.core import settings
from anygemm.core.errors import bad_argument


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def result_dtype(x: torch.Tensor) -> torch.dtype:
    """Autocast picks only the result's dtype: operands go to FP8 from whichever they have."""
    if not torch._C._is_any_autocast_enabled():  # Far cheaper than naming the device.
        return x.dtype
    device = x.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else x.dtype


def is_trained(operation: str, data: torch.Tensor, scales: torch.Tensor | None, *others: torch.Tensor | None) -> bool:
    """Whether to record a backward pass. A pair that was computed with autograd on has none: the GEMM blocks it."""
    if scales is None or not needs_gradient(data, scales):
        return needs_gradient(data, *others)
    if any(tensor.requires_grad and tensor.is_leaf for tensor in (data, scales)):
        expected = "need no gradient, as only float weights are trained"
        raise bad_argument(operation, "an FP8 weight and its scales", expected, "requires_grad=True")
    return False


def remember_settings() -> settings.Settings | None:
    """A GPU's backward pass runs on a thread of its own, which an `override` does not reach.

    Torch's `is_compiling` would not do here: it is true in all threads while any one of them compiles.
    """
    return None if torch.compiler.is_dynamo_compiling() else settings.current()


def restore_settings(remembered: settings.Settings | None) -> AbstractContextManager[None]:
    return contextlib.nullcontext() if remembered is None else settings.scoped(**remembered._asdict())
