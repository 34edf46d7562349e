"""Selective activation checkpointing. It keeps what torch's operations return, and ours write into such tensors."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

Result = TypeVar("Result")


def is_selective() -> bool:
    """Whether a policy is choosing what to keep, or its choices are being replayed, in eager mode."""
    if torch.compiler.is_dynamo_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    return type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"


def unseen() -> AbstractContextManager[Any]:
    """What runs inside is computed again, whatever the policy."""
    return _disable_current_modes() if is_selective() else contextlib.nullcontext()


def as_one_operation(name: str, product: Callable[..., Result]) -> Callable[..., Result]:
    """A policy sees the product as `torch.ops.anygemm.<name>`, and can keep its result."""
    operation = torch.library.custom_op(f"anygemm::{name}", product, mutates_args=())

    def run(*arguments: Any) -> Result:
        return operation(*arguments) if is_selective() else product(*arguments)

    return run
