"""Give each of a model's modules its role, its format and its shape in values."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anygemm.core.errors import ArgumentError
from anygemm.models import roles
from anygemm.models.config import Config
from anygemm.models.modules import Module
from anygemm.models.names import is_draft, is_embedding, is_head, place_of, usual_path
from anygemm.models.roles import Role
from anygemm.models.sources.stored import stored_weight
from anygemm.models.statements.files import Statements
from anygemm.models.storage import UNQUANTISED, Storage

_FLOAT_BYTES = 2  # Engines load FP32 checkpoints in 16 bits.


class Matrix(NamedTuple):
    """A whole module, before any split. One with no role may have any shape, and counts only as memory."""

    name: str
    layer: tuple[str, int] | None  # Its stack, and its number there.
    role: Role | None
    shape: tuple[int, ...]  # (N, K), or (experts, N, K) in either order of N and K.
    storage: Storage
    bias: int  # Values.
    size: int | None  # Bytes, with scales and bias. None if unknown.

    @property
    def parameters(self) -> int:
        return math.prod(self.shape) + self.bias


def describe_matrices(modules: Iterable[Module], config: Config, statements: Statements, is_tied: bool) -> list[Matrix]:
    """Of what an engine loads: no layers for speculative decoding, and tied embeddings once."""
    depth = config.count("num_hidden_layers")
    loaded = [module for module in modules if _is_loaded(module.name, depth)]
    if is_tied and any(is_embedding(module.name) for module in loaded):
        loaded = [module for module in loaded if not is_head(module.name)]
    siblings = defaultdict(list)
    for module in loaded:
        if (place := place_of(module.name)) and len(module.data.shape) == 2:
            siblings[module.name.rpartition(".")[0]].append(_path(place.path))
    return [_describe(module, siblings[module.name.rpartition(".")[0]], statements) for module in loaded]


def _is_loaded(name: str, depth: int) -> bool:
    place = place_of(name)
    return not is_draft(name) and not (place and depth and place.layer >= depth)


def _path(path: str) -> str:
    return usual_path(path).removesuffix(".linear")  # Gemma wraps its linear layers.


def _describe(module: Module, siblings: Sequence[str], statements: Statements) -> Matrix:
    place, data = place_of(module.name), module.data
    role, shape = _role(module, siblings), data.shape
    experts = shape[0] if role and role.name == "experts" else 0
    storage = UNQUANTISED
    if role:
        storage = statements.storage(module.name, experts, role.only_if_named)
    if role and data.dtype:
        storage, shape = stored_weight(module, storage)
    bias = module.parts["bias"].numel if "bias" in module.parts and module.data_part != "bias" else 0
    size: int | None = None
    if data.dtype:
        parts = module.parts.values()
        is_float = data.dtype == "F32"
        size = sum(part.numel * _FLOAT_BYTES if is_float else part.size for part in parts)
    elif storage.bits:
        size = round(math.prod(shape) * (storage.bits + storage.scale_bits) / 8) + bias * _FLOAT_BYTES
    return Matrix(module.name, place and (place.stack, place.layer), role, shape, storage, bias, size)


def _role(module: Module, siblings: Sequence[str]) -> Role | None:
    place, axes = place_of(module.name), len(module.data.shape)
    if not module.data.numel or axes < 2:
        return None
    if place is None:
        return roles.HEAD if is_head(module.name) and axes == 2 else None
    path = _path(place.path)
    leaf = path.rpartition(".")[2]
    if axes > 2 and leaf in roles.EXPERTS:
        return roles.EXPERTS[leaf]
    if "experts" in path.split(".") and "norm" not in leaf and "router" not in path:
        raise ArgumentError(f"{module.name} holds experts in a layout that anygemm does not know")
    is_weight = module.data_part not in ("", "bias")
    return roles.role_of(path, tuple(siblings), is_weight) if axes == 2 else None
