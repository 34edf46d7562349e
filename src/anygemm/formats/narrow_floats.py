"""Move FP4, FP8 and UE8M0 tensors as bytes, as not every operation of torch takes them."""

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from anygemm.core.dtypes import FP4, UE8M0


def is_traced(tensor: torch.Tensor) -> bool:
    """Torch's `is_compiling` would not do: it is true in all threads while any one of them compiles."""
    return torch.compiler.is_dynamo_compiling() or is_fake(tensor)


def can_read(tensor: torch.Tensor) -> bool:
    """Whether it has values of its own, which the host can wait for without spoiling a trace or a capture."""
    if is_traced(tensor) or tensor.is_meta or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():  # type: ignore[attr-defined, no-untyped-call]
        return False
    is_wrapper = is_traceable_wrapper_subclass(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not (is_wrapper or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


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
