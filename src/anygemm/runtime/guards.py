"""Compare tensors' metadata in one call into torch, with a class that Dynamo keeps private."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Guard = Callable[..., bool]


def tensor_guard(tensors: Sequence[torch.Tensor], free_size: int | None = None) -> Guard | None:
    """A test that other tensors have the metadata of these, or None if torch cannot build one.

    It compares class, shape, strides, dtype, device, sign bit and `requires_grad`, except that an axis whose size is
    `free_size` may have any length. It must not be given a nested tensor, on which torch aborts the process.
    """
    if len(set(map(id, tensors))) < len(tensors):
        return None  # It would refuse a tensor that is given twice.
    sizes = [[None if size == free_size else size for size in tensor.shape] for tensor in tensors]
    try:
        guards: Any = torch._C._dynamo.guards
        check: Guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return None
    return check
