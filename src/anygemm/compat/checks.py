"""Checks for the utilities that are plain PyTorch, and so have no `Operation` to check their tensors."""

from collections.abc import Sequence

import torch

from anygemm.core.errors import bad_argument
from anygemm.core.formats import check_dtype


def check_tensor(operation: str, name: str, tensor: object, dtypes: Sequence[torch.dtype], min_ndim: int = 0) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise bad_argument(operation, name, "be a tensor", type(tensor).__name__)
    check_dtype(operation, name, tensor.dtype, dtypes)
    if tensor.ndim < min_ndim:
        raise bad_argument(operation, name, f"have {min_ndim} or more dimensions", f"shape {list(tensor.shape)}")
