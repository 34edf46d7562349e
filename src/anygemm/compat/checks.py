"""Checks for the utilities that are plain PyTorch, and so have no `Operation` to check their tensors."""

from collections.abc import Sequence

import torch

from anygemm.core.checks import check_dense, check_dtype
from anygemm.core.errors import bad_argument


def check_tensor(operation: str, name: str, tensor: object, dtypes: Sequence[torch.dtype], min_ndim: int = 0) -> None:
    tensor = check_dense(operation, name, tensor)
    check_dtype(operation, name, tensor.dtype, dtypes)
    if tensor.ndim < min_ndim:
        raise bad_argument(operation, name, f"have {min_ndim} or more dimensions", f"shape {list(tensor.shape)}")
