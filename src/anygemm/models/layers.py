"""One rank's part of a model: the layers that can reach an operation of ours."""

from typing import NamedTuple

import torch

from anygemm.core.activations import Activation
from anygemm.models.storage import Storage


class Weight(NamedTuple):
    n: int
    k: int
    storage: Storage  # Its block is the shard's, which may be finer than the checkpoint's.

    def __str__(self) -> str:
        return f"({self.n}, {self.k})"


class Linear(NamedTuple):
    name: str
    weight: Weight
    parts: tuple[int, ...] = ()  # The rows of each module that servers fuse into it. transformers runs them apart.
    bias: bool = False
    activation: Activation | None = None  # Set for a fused gate and up projection.
    cuts_blocks: bool = False  # Whether the split of K ends inside the checkpoint's scale blocks.
    is_expert: bool = False  # A shared expert's down projection, which engines can pad or replicate.


class BatchedLinear(NamedTuple):
    name: str
    batches: int
    weight: Weight


class Experts(NamedTuple):
    name: str
    local: int  # Experts on this rank.
    total: int
    top_k: int
    w13: Weight
    w2: Weight
    activation: Activation
    cuts_blocks: bool = False


class Prenorm(NamedTuple):
    name: str
    n: int
    k: int


class Indexer(NamedTuple):
    name: str
    heads: int
    head_size: int
    top_k: int


class SparseAttention(NamedTuple):
    name: str
    heads: int
    width: int  # Values in a query head, and in a cached latent vector.
    value_size: int
    top_k: int


Layer = Linear | BatchedLinear | Experts | Prenorm | Indexer | SparseAttention


class Model(NamedTuple):
    family: str
    dtype: torch.dtype  # Of the activations.
    layers: list[Layer]


def weights_of(layer: Layer) -> tuple[Weight, ...]:
    if isinstance(layer, Experts):
        return layer.w13, layer.w2
    return (layer.weight,) if isinstance(layer, (Linear, BatchedLinear)) else ()


def is_unquantised(layer: Layer) -> bool:
    return not all(weight.storage.is_quantised for weight in weights_of(layer))


def unsupported_format(layer: Layer) -> str | None:
    return next((weight.storage.label for weight in weights_of(layer) if weight.storage.format is None), None)
