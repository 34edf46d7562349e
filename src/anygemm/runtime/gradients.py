"""Operations have no gradient. A backward pass that reaches one must fail, or it would train on part of the sum.

The forward pass still works, as models are often served with autograd on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.errors import AnygemmError, bad_argument


def check_writable(operation: str, out: object) -> None:
    if getattr(out, "requires_grad", False) and torch.is_grad_enabled() and _root(out).is_leaf:
        raise bad_argument(operation, "out", "need no gradient, as none is recorded", "requires_grad=True")


def needing_gradient(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """The inputs to tie the outputs to. A lone parameter is left out, or its quantised pair would keep it alive."""
    if not torch.is_grad_enabled() or (len(tensors) == 1 and isinstance(_root(tensors[0]), torch.nn.Parameter)):
        return []
    return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]


def block_backward(operation: str, outputs: Sequence[torch.Tensor | None], tensors: Sequence[Any]) -> None:
    """Give an eager call's `outputs`, in place, a `grad_fn` that raises, if any of its `tensors` needs a gradient."""
    if not (inputs := needing_gradient(tensors)):
        return
    floats = [out for out in outputs if out is not None and out.is_floating_point() and not out.is_inference()]
    roots = {id(root): root for root in map(_root, floats)}
    inputs = [tensor for tensor in inputs if id(_root(tensor)) not in roots]
    for root in roots.values():
        if hasattr(root.grad_fn, "blocked_operation"):
            root.detach_()  # A buffer that is reused would hold the graphs of all earlier calls.
    if roots:
        _block(operation, len(roots), *roots.values(), *inputs)


def block_traced_backward(
    operation: str, results: Sequence[torch.Tensor], written: Sequence[torch.Tensor], tensors: Sequence[Any]
) -> list[torch.Tensor]:
    """The same for Dynamo to trace. It returns the results."""
    if not (inputs := needing_gradient(tensors)):
        return list(results)
    for out in written:
        if out.dtype in FLOAT_DTYPES:
            out.copy_(_block_traced(operation, out.detach().clone(), *[t for t in inputs if t is not out]))
    return [_block_traced(operation, each, *inputs) if each.is_floating_point() else each for each in results]


def _root(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _error(operation: str) -> AnygemmError:
    return AnygemmError(
        f"{operation}: the backward pass reached this operation, which has no gradient. Train with anygemm.nn, whose "
        "Linear, linear and grouped_linear have one, or call it under torch.no_grad() to make its result a constant."
    )


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: str, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.blocked_operation = operation
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*tensors[:count])
        return tensors[:count]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        if any(gradient is not None for gradient in gradients):
            raise _error(ctx.blocked_operation)
        return (None,) * len(ctx.needs_input_grad)


class _TracedBlocked(torch.autograd.Function):
    """The compiler traces the backward pass along with the forward one, so an opaque op raises at run time."""

    @staticmethod
    def forward(ctx: Any, operation: str, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.operation, ctx.inputs = operation, [(each.shape, each.dtype) for each in inputs]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *[torch.ops.anygemm.no_gradient(gradient, ctx.operation, *form) for form in ctx.inputs]


_block: Callable[..., object] = _Blocked.apply
_block_traced: Callable[..., torch.Tensor] = _TracedBlocked.apply


def _refuse(gradient: torch.Tensor, operation: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    raise _error(operation)


_library = torch.library.Library("anygemm", "FRAGMENT")
_library.define("no_gradient(Tensor gradient, str operation, SymInt[] shape, ScalarType dtype) -> Tensor")
_library.impl("no_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "anygemm::no_gradient", lambda gradient, _, shape, dtype: gradient.new_empty(shape, dtype=dtype), lib=_library
)
