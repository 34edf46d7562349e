"""Move FP4, FP8 and UE8M0 tensors as bytes, as not every operation of torch takes them."""

import torch
from torch._subclasses.fake_tensor import is_fake

from anygemm.core.dtypes import FP4, UE8M0


def is_traced(tensor: torch.Tensor) -> bool:
    """Torch's `is_compiling` would not do: it is true in all threads while any one of them compiles."""
    return torch.compiler.is_dynamo_compiling() or is_fake(tensor)


def to_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Wider types stay as they are."""
    return reinterpret(tensor, torch.uint8) if tensor.dtype.itemsize == 1 else tensor


def reinterpret(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`Tensor.view(dtype)`. Inductor would fuse that into a kernel, and has no code for two types, so it gets an op."""
    if tensor.dtype == dtype:
        return tensor
    if (tensor.dtype in (FP4, UE8M0) or dtype in (FP4, UE8M0)) and is_traced(tensor):
        copy: torch.Tensor = _copy_as(tensor.detach(), dtype)
        return copy
    return tensor.view(dtype)


@torch.library.custom_op("anygemm::copy_as", mutates_args=())
def _copy_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.view(torch.uint8).clone().view(dtype)


_copy_as.register_fake(lambda tensor, dtype: torch.empty_like(tensor, dtype=dtype))
