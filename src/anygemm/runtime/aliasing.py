"""Arguments that overlap in memory. Kernels write while they still read, so an overlapped input is copied first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.runtime.definition import Definition

_ADDENDS = ("c", "addend")  # These may be the output itself, and their operations handle that.
_SCRATCH = "workspace"

# A written slot, another slot, and the open range of address differences (other - written) at which they overlap.
Hazard = tuple[int, int, int, int]


class Separated(NamedTuple):
    tensors: list[Any]
    slow_paths: list[str]


def find_hazards(operation: Definition, views: Sequence[View | None]) -> tuple[Hazard, ...]:
    """The overlaps to test for. They follow from metadata alone, so each call only has to subtract addresses."""
    names, written = operation.tensor_names, operation.written_slots
    spans = [_span(view.shape, view.strides) * view.dtype.itemsize if view else 0 for view in views]
    return tuple(
        (out, other, -span, spans[out])
        for out in written
        if spans[out]
        for other, span in enumerate(spans)
        if span and names[other] not in _ADDENDS and not (other in written and other >= out)
    )


def separate(operation: Definition, hazards: Sequence[Hazard], tensors: Sequence[Any]) -> Separated:
    """Copy each input that is written over, and drop a workspace that overlaps another argument."""
    names, written = operation.tensor_names, operation.written_slots
    own, slow_paths = list(tensors), []
    for out, other, low, high in hazards:
        if own[out] is None or own[other] is None or not low < own[other].data_ptr() - own[out].data_ptr() < high:
            continue
        if _are_side_by_side(own[out], own[other]):
            continue
        overlap = f"{names[out]} and {names[other]} overlap"
        if _SCRATCH in (names[out], names[other]):
            own[names.index(_SCRATCH)] = None
            slow_paths.append(f"{overlap}, so each call allocates a workspace. Keep them apart.")
        elif other not in written:
            own[other] = _copy(own[other])
            slow_paths.append(f"{overlap}, so each call copies {names[other]} first. Keep them apart.")
        elif _is_dense(own[out]) and _is_dense(own[other]):  # Outputs with gaps may be interleaved.
            raise bad_argument(operation.name, names[out], f"have memory apart from {names[other]}", "an overlap")
    return Separated(own, slow_paths)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of storage from a tensor's first element to its last, inclusive."""
    span = 1
    for size, stride in zip(shape, strides):  # noqa: B905 - the keyword is slow.
        if not size:
            return 0
        span += (size - 1) * stride
    return span


def _is_dense(tensor: torch.Tensor) -> bool:
    return _span(tensor.shape, tensor.stride()) == tensor.numel()


def _are_side_by_side(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they are different columns of the same rows."""
    (pitch, width), (other_pitch, other_width) = _rows(first), _rows(second)
    return pitch == other_pitch > 0 and width <= (second.data_ptr() - first.data_ptr()) % pitch <= pitch - other_width


def _rows(tensor: torch.Tensor) -> tuple[int, int]:
    """In bytes: the outermost stride, and the span of what lies inside it."""
    axes = sorted((stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    *inner, (pitch, _) = axes or [(0, 1)]
    width = _span([size for _, size in inner], [stride for stride, _ in inner])
    return pitch * tensor.element_size(), width * tensor.element_size()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Torch copies some 8-bit floats only as bytes."""
    plain = tensor.detach()
    return plain.view(torch.uint8).clone().view(plain.dtype) if plain.element_size() == 1 else plain.clone()
