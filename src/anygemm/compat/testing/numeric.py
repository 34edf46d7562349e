"""Comparing and measuring tensors."""

from typing import Any

import torch


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """`1 - 2 sum(xy) / sum(x² + y²)` as an FP64 scalar: 0 for equal tensors, zeros too, and 2 for opposite ones."""
    x, y = x.double(), y.double()
    energy = (x.square() + y.square()).sum()
    return torch.where(energy == 0, 0.0, (x - y).square().sum() / energy)  # The same, with nothing to cancel.


def count_bytes(*tensors: Any) -> int:
    """The bytes of the elements of tensors, which may be nested in tuples and lists. None has none."""
    return sum(
        count_bytes(*item) if isinstance(item, (tuple, list)) else item.numel() * item.element_size()
        for item in tensors
        if item is not None
    )


def assert_bitwise_equal(x: torch.Tensor, y: torch.Tensor, label: str = "") -> None:
    """Raise an AssertionError that names the first difference. NaN equals the same NaN, and 0 does not equal -0."""
    prefix = f"{label}: " if label else ""
    if x.shape != y.shape or x.dtype != y.dtype:
        raise AssertionError(f"{prefix}one is {x.dtype} {list(x.shape)}, and the other {y.dtype} {list(y.shape)}")
    if x.dtype == torch.float4_e2m1fn_x2:  # Torch cannot show its elements.
        x, y = x.view(torch.uint8), y.view(torch.uint8)
    x_bytes, y_bytes = _bytes_of_each(x), _bytes_of_each(y)
    wrong = (x_bytes != y_bytes).any(1).nonzero()[:, 0]
    if len(wrong):
        place = [int(index) for index in torch.unravel_index(wrong[0], x.shape)]
        one, other = (each[wrong[0]].view(x.dtype).item() for each in (x_bytes, y_bytes))
        raise AssertionError(f"{prefix}{len(wrong)} of {x.numel()} elements differ; {place} is {one} and {other}")


def _bytes_of_each(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape).copy_(x.detach()).flatten().view(torch.uint8).view(x.numel(), x.element_size())
