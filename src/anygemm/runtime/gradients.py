"""Operations have no gradient. A backward pass that reaches one must fail, or it would train on part of the sum.

The forward pass still works, as models are often served with autograd on.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.errors import AnygemmError, bad_argument

# Autograd's names for the steps that only cast, join or rearrange values.
_REARRANGEMENT = re.compile(
    "(ToCopy|Clone|Stack|Cat|ConstantPadNd|Alias|View|UnsafeView|ReshapeAlias|T|Transpose|Permute|Squeeze|Unsqueeze"
    r"|Slice|Select|Split|SplitWithSizes|Unbind)Backward\d"
)
_blocked_buffers = WeakIdKeyDictionary()


def check_writable(operation: str, out: object) -> None:
    if getattr(out, "requires_grad", False) and torch.is_grad_enabled() and _root(out).is_leaf:
        raise bad_argument(operation, "out", "need no gradient, as none is recorded", "requires_grad=True")


def needing_gradient(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """The inputs to tie the outputs to. Quantising a weight freezes it, or its pair would keep the floats alive."""
    if not torch.is_grad_enabled():
        return []
    inputs = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    return [] if inputs and len(tensors) == 1 and _is_weight(inputs[0]) else inputs


def without_gradient(operation: str, result: torch.Tensor, inputs: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """Make a backward pass raise at `result`, a new tensor that plain PyTorch computed from the detached `inputs`."""
    if is_dynamo_compiling():
        return block_traced_backward(operation, [result], (), inputs)[0]
    block_backward(operation, [result], (), inputs)
    return result


def block_backward(operation: str, results: Sequence[Any], written: Sequence[Any], tensors: Sequence[Any]) -> None:
    """Give an eager call's outputs, in place, a `grad_fn` that raises, if any of its `tensors` needs a gradient."""
    if not (inputs := needing_gradient(tensors)):
        return
    written = [*filter(_can_have_gradient, written)]
    roots = {id(root): root for root in map(_root, [*filter(_can_have_gradient, results), *written])}
    if not roots:
        return
    inputs = [tensor for tensor in inputs if id(_root(tensor)) not in roots]
    for out in written:
        if out._base is not None:  # Or a view from `chunk` could not be used once its base has changed.
            torch._C._autograd._set_creation_meta(out, torch._C._autograd.CreationMeta.DEFAULT)
        root = _root(out)
        if root in _blocked_buffers and root.requires_grad:
            # A reused buffer would hold the graphs of all earlier calls. An empty leaf stands in for them.
            root.detach_()
            inputs.append(torch.empty(0, requires_grad=True))
        _blocked_buffers[root] = None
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


def _can_have_gradient(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and not tensor.is_inference()


def _is_weight(tensor: torch.Tensor) -> bool:
    """Whether it only holds the values of parameters: one, or a cast or a stack of several."""
    if isinstance(_root(tensor), torch.nn.Parameter):
        return True
    if is_dynamo_compiling() or tensor.grad_fn is None:
        return False
    pending: list[Any] = [tensor.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if not (isinstance(getattr(node, "variable", None), torch.nn.Parameter) or _REARRANGEMENT.match(node.name())):
            return False
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        pending += earlier
        seen |= earlier
    return True


def _error(operation: str) -> AnygemmError:
    return AnygemmError(
        f"{operation}: the backward pass reached this operation, which has no gradient. Train with anygemm.nn, whose "
        "Linear, linear and grouped_linear have one for activations and float weights, or compute the result or the "
        "quantised weight under torch.no_grad() to make it a constant."
    )


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: str, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.operation = operation
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*tensors[:count])
        return tensors[:count]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        if any(gradient is not None for gradient in gradients):
            raise _error(ctx.operation)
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
    if gradient.float().any():  # A compiled backward pass gives zeros to the outputs that nothing used.
        raise _error(operation)
    return gradient.new_zeros(shape, dtype=dtype)


_library = torch.library.Library("anygemm", "FRAGMENT")
_library.define("no_gradient(Tensor gradient, str operation, SymInt[] shape, ScalarType dtype) -> Tensor")
_library.impl("no_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "anygemm::no_gradient", lambda gradient, _, shape, dtype: gradient.new_empty(shape, dtype=dtype), lib=_library
)
