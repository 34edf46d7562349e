"""Gather a model's tensors into modules: a weight with its scales and bias, and with a layer's experts stacked."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from anygemm.core.errors import ArgumentError

_EXPERT = re.compile(r"(?<=experts)\.\d+(?=\.)")
_DATA = ("weight", "weight_packed", "qweight", "blocks", "")  # A stack of experts may be a bare parameter.
_OTHER_PARTS = r"bias|scales?|scale_inv|(?:weight|input|activation)_(?:global_)?scale\w*|weight_shape|weight_zero_point"
_PART = re.compile(rf"(.+?)(?:\.|(?<=_proj)_)({'|'.join(_DATA[:-1])}|{_OTHER_PARTS}|qzeros|(?:weight_)?g_idx|biases)")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = ""  # As safetensors spells it. Only a header gives this and the size.
    size: int = 0  # Bytes.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Module(NamedTuple):
    name: str  # With no expert's number.
    parts: dict[str, Tensor]  # By the end of their names.

    @property
    def data_part(self) -> str:
        return next((part for part in _DATA if part in self.parts), next(iter(self.parts)))

    @property
    def data(self) -> Tensor:
        return self.parts[self.data_part]


def gather_modules(tensors: Mapping[str, Tensor]) -> list[Module]:
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in _with_experts_stacked(tensors).items():
        module, part = found.groups() if (found := _PART.fullmatch(name)) else (name, "")
        modules.setdefault(module, {})[part] = tensor
    return [Module(name, parts) for name, parts in modules.items() if not _is_mask(parts)]


def _is_mask(parts: Mapping[str, Tensor]) -> bool:
    """GPT-2 and its kin store their causal mask as a bias with no weight."""
    return parts.keys() == {"bias"} and len(parts["bias"].shape) > 2


def _with_experts_stacked(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stacked, experts = {}, dict[str, list[Tensor]]()
    for name, tensor in tensors.items():
        if (stack := _EXPERT.sub("", name)) == name:
            stacked[name] = tensor
        else:
            experts.setdefault(stack, []).append(tensor)
    for name, (first, *others) in experts.items():
        if any(other != first for other in others):
            raise ArgumentError(f"the experts of {name} differ in shape or type, so they cannot run as one layer")
        count = 1 + len(others)
        stacked[name] = Tensor((count, *first.shape), first.dtype, count * first.size)
    return stacked
