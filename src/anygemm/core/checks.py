"""Checks of the arguments that are numbers or flags."""

import numbers
import operator
from collections.abc import Hashable
from typing import Any, SupportsIndex

import torch

from anygemm.core.errors import bad_argument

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
