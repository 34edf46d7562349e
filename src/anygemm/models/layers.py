"""One rank's part of a model: the layers that can reach an operation of ours."""

from typing import Literal, NamedTuple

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
    split: Literal["n", "k"] | None = None  # The axis that tensor parallelism cuts.
    repeats: int = 1  # The model's layers that have it.


class BatchedLinear(NamedTuple):
    name: str
    batches: int
    weight: Weight
    repeats: int = 1


class Experts(NamedTuple):
    name: str
    local: int  # Experts on this rank.
    total: int
    top_k: int
    w13: Weight
    w2: Weight
    activation: Activation | None  # None if anygemm has no such function.
    cuts_blocks: bool = False
    function: str = "silu"  # The activation's name.
    is_gated: bool = True  # Otherwise `w13` has only the up projection.
    bias: bool = False
    is_interleaved: bool = False  # The rows of gate and up alternate.
    weights_the_input: bool = False  # The router's weights scale the tokens, and not the experts' results.
    repeats: int = 1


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
    tp: int = 1
    ep: int = 1
    size: int | None = None  # Bytes of all the rank's weights. None if a format's size is unknown.
    method: str = ""  # The checkpoint's `quant_method`, if vLLM finds one.
    architecture: str = ""  # The name of its class.
    notes: tuple[str, ...] = ()


def weights_of(layer: Layer) -> tuple[Weight, ...]:
    if isinstance(layer, Experts):
        return layer.w13, layer.w2
    return (layer.weight,) if isinstance(layer, (Linear, BatchedLinear)) else ()


def is_unquantised(layer: Layer) -> bool:
    return not all(weight.storage.is_quantised for weight in weights_of(layer))


def unsupported_format(layer: Layer) -> str | None:
    return next((weight.storage.label for weight in weights_of(layer) if weight.storage.format is None), None)


def missing_from_moe(layer: Experts) -> list[str]:
    """What these experts have that `moe` lacks. Their GEMMs run all the same, through `grouped_linear`."""
    needs = (
        (layer.activation is None, f"the activation {layer.function}" + " with no gate" * (not layer.is_gated)),
        (layer.weights_the_input, "router weights on the input"),
    )
    return [feature for is_missing, feature in needs if is_missing]
