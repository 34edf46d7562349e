"""Checks of single arguments: numbers, flags and tensors."""

import numbers
import operator
from collections.abc import Hashable, Sequence
from typing import Any, SupportsIndex

import torch

from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.views import MAX_LENGTH, View

FP32_MAX = torch.finfo(torch.float32).max

_REALS = (int, float, numbers.Real, torch.SymInt, torch.SymFloat)


def is_number(value: object) -> bool:
    """A Python, NumPy or traced number. A tensor is none: it could change under a plan that was cached for it."""
    return isinstance(value, _REALS) or (type(value).__module__ == "numpy" and isinstance(value, Hashable))


def is_integer(value: object) -> bool:
    if type(value) is int:
        return True
    return is_number(value) and isinstance(value, SupportsIndex) and not isinstance(value, bool)


def check_count(operation: str, name: str, value: Any, least: int = 0) -> int:
    if type(value) is int and value >= least:
        return value  # `operator.index` would make a constant of a traced size.
    if not is_integer(value) or operator.index(value) < least:
        raise bad_argument(operation, name, f"be an integer of {least} or more", repr(value))
    return operator.index(value)


def check_flag(operation: str, name: str, value: Any) -> bool:
    if not is_number(value) or value not in (0, 1):
        raise bad_argument(operation, name, "be True or False", repr(value))
    return bool(value)


def check_fp32(operation: str, name: str, value: Any) -> None:
    if not (is_number(value) and abs(value) <= FP32_MAX):
        raise bad_argument(operation, name, "be a number that is finite in FP32", repr(value))


def check_dense(operation: str, name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise bad_argument(operation, name, "be a tensor", type(tensor).__name__)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise bad_argument(operation, name, "be a dense tensor", "a sparse or nested one")
    return tensor


def check_dtype(operation: str, name: str, dtype: object, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise bad_argument(operation, name, f"have dtype {' or '.join(map(str, allowed))}", dtype)


def check_lengths(operation: str, name: str, shape: Sequence[int]) -> None:
    if max(shape, default=0) > MAX_LENGTH:
        raise bad_argument(operation, name, f"have at most {MAX_LENGTH} rows and columns", f"shape {list(shape)}")


def check_output(
    operation: str, name: str, out: View, shape: tuple[int, ...], dtypes: Sequence[torch.dtype] = FLOAT_DTYPES
) -> None:
    check_dtype(operation, name, out.dtype, dtypes)
    if out.shape != shape:
        raise bad_argument(operation, name, f"have shape {list(shape)}", list(out.shape))
    if out.overlaps_itself:
        expected = "have its own memory for each element and no interleaved axes"
        raise bad_argument(operation, name, expected, f"strides {list(out.strides)}")
