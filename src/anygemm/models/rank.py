"""One rank's layers and memory: a checkpoint's matrices, fused and split as vLLM and SGLang do it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from anygemm.core.errors import ArgumentError
from anygemm.models import roles
from anygemm.models.checkpoint import Checkpoint, read_checkpoint
from anygemm.models.layers import BatchedLinear, Experts, Indexer, Layer, Linear, Model, Prenorm, SparseAttention
from anygemm.models.matrices import Matrix
from anygemm.models.names import is_embedding
from anygemm.models.roles import Role
from anygemm.models.shards import Shards
from anygemm.models.split import Split, column_parallel_shard, row_parallel_shard
from anygemm.models.storage import Storage
from anygemm.models.traits import activation_of, traits_of

_Placed = tuple[Matrix, Role]


def describe_model(model: str | Path, tp: int = 1, ep: int = 1) -> Model:
    """The layers of one rank. Raises `ArgumentError` for a bad config or an impossible split."""
    return describe_rank(read_checkpoint(model), tp, ep)


def describe_rank(checkpoint: Checkpoint, tp: int, ep: int) -> Model:
    return _Rank(checkpoint, Split(tp, ep)).model()


class _Rank:
    def __init__(self, checkpoint: Checkpoint, split: Split) -> None:
        self._checkpoint = checkpoint
        self._config = checkpoint.config
        self._traits = traits_of(checkpoint.family)
        self._split = split
        self._shares: dict[str, float] = {}  # The part of each split matrix that this rank holds.

    def model(self) -> Model:
        checkpoint, blocks = self._checkpoint, defaultdict(list)
        for matrix in checkpoint.matrices:
            if matrix.role and matrix.layer:
                blocks[matrix.layer].append((self._upright(matrix), matrix.role))
        found: dict[Layer, list[int]] = defaultdict(list)
        for (_, index), placed in sorted(blocks.items()):
            for layer in dict.fromkeys(self._layers(index, placed)):
                found[layer].append(index)
        layers = [*_named_apart(found), *self._head()]
        if not layers:
            raise ArgumentError(f"{self._config.path} describes no decoder layer with a matrix in it")
        if self._split.ep > 1 and not any(isinstance(layer, Experts) for layer in layers):
            raise ArgumentError(f"this model has no routed experts for --ep {self._split.ep} to split")
        self._split.check()
        notes = (*checkpoint.notes, *self._unknown_splits())
        ranks, stated = (self._split.tp, self._split.ep), (checkpoint.method, checkpoint.architecture)
        return Model(checkpoint.family, checkpoint.dtype, layers, *ranks, self._size(), *stated, notes)

    def _upright(self, matrix: Matrix) -> Matrix:
        return matrix._replace(shape=matrix.shape[::-1]) if self._traits.is_transposed else matrix

    def _layers(self, index: int, placed: Sequence[_Placed]) -> Iterator[Layer]:
        fused: dict[str, list[_Placed]] = defaultdict(list)
        for matrix, role in sorted(placed, key=lambda each: roles.part_position(each[0].name)):
            fused[role.name].append((matrix, role))
        shards = Shards(self._config, self._split, placed)
        for name in sorted(fused, key=roles.position):
            first, role = fused[name][0]
            if name == "experts":
                yield self._experts(index, fused[name])
            elif role == roles.PRENORM:
                yield Prenorm(name, *first.shape)
            else:
                yield from self._linears(index, fused[name], shards)
            if role == roles.INDEXER_QUERY:
                yield from self._sparse_attention()

    def _linears(self, index: int, placed: Sequence[_Placed], shards: Shards) -> Iterator[Layer]:
        """Only parts that share a format can be fused."""
        role, ranks = placed[0][1], self._split.tp
        fused: dict[tuple[Storage, int, bool], list[int]] = defaultdict(list)
        for matrix, part in placed:
            rows, k = shards.shape(matrix, part)
            self._shares[matrix.name] = sum(rows) * k / math.prod(matrix.shape)
            fused[matrix.storage, k, bool(matrix.bias)] += rows
        for (storage, k, bias), parts in fused.items():
            if role.cut == "groups":
                groups = self._split.share(self._config.size("o_groups"), "output groups (o_groups)")
                yield BatchedLinear(
                    role.name, groups, column_parallel_shard([sum(parts) // max(groups, 1)], k, storage, 1)
                )
            elif role.cut in ("columns", "head columns"):
                weight, is_expert = row_parallel_shard(sum(parts), k, storage, ranks), role.name.startswith("shared")
                yield Linear(role.name, weight, (), bias, None, weight.storage != storage, is_expert, split="k")
            else:
                is_split = role.cut not in ("whole", "unknown")
                weight = column_parallel_shard(parts, k, storage, ranks if is_split else 1)
                is_gated = role.part and len(parts) == 2
                activation = activation_of(self._config, self._traits, index, False)[1] if is_gated else None
                yield Linear(role.name, weight, tuple(parts), bias, activation, split="n" if is_split else None)

    def _experts(self, index: int, placed: Sequence[_Placed]) -> Experts:
        config, split, traits = self._config, self._split, self._traits
        firsts = [matrix for matrix, role in placed if role.part != "down"]
        downs = [matrix for matrix, role in placed if role.part == "down"]
        is_gated = any(role.part in ("gate", "gate and up") for _, role in placed)
        experts, hidden, intermediate = _expert_sizes(firsts, downs, is_gated)
        top_k, ranks = config.size("num_experts_per_tok"), split.expert_tp
        if top_k > experts:
            raise config.fault("num_experts_per_tok", f"be at most the {experts} routed experts")
        local, width = split.share(experts, "experts", split.ep), split.share(intermediate, "expert columns", ranks)
        self._shares |= {matrix.name: 1 / (split.ep * ranks) for matrix, _ in placed}
        stored = _common_storage(firsts), downs[0].storage
        w13 = column_parallel_shard((width,) * (1 + is_gated), hidden, stored[0], ranks)
        w2 = row_parallel_shard(hidden, width, stored[1], ranks)
        function, activation = activation_of(config, traits, index, True, is_gated)
        return Experts(
            *("experts", local, experts, top_k, w13, w2, activation),
            cuts_blocks=(w13.storage, w2.storage) != stored,
            function=function,
            is_gated=is_gated,
            bias=any(matrix.bias for matrix, _ in placed),
            is_interleaved=traits.is_interleaved,
            weights_the_input=traits.weights_the_input,
        )

    def _sparse_attention(self) -> Iterator[Layer]:
        config = self._config
        heads, head_size, top_k = map(config.size, ("index_n_heads", "index_head_dim", "index_topk"))
        value = config.count("kv_lora_rank") or config.size("head_dim")
        rotary = config.count("qk_rope_head_dim") if config.count("kv_lora_rank") else 0
        local = self._split.share(config.size("num_attention_heads"), "attention heads")
        yield Indexer("indexer", heads, head_size, top_k)
        yield SparseAttention("sparse attention", local, value + rotary, value, top_k)

    def _head(self) -> Iterator[Layer]:
        """Engines pad the vocabulary, so it always divides."""
        for matrix in self._checkpoint.matrices:
            if matrix.role == roles.HEAD or is_embedding(matrix.name):
                self._shares[matrix.name] = 1 / self._split.tp
            if matrix.role == roles.HEAD and matrix.storage.is_quantised:
                rows, k = math.ceil(matrix.shape[0] / self._split.tp), matrix.shape[1]
                yield Linear(roles.HEAD.name, column_parallel_shard([rows], k, matrix.storage, 1))

    def _size(self) -> int | None:
        sizes = [(matrix.size, self._shares.get(matrix.name, 1)) for matrix in self._checkpoint.matrices]
        if any(size is None for size, _ in sizes):
            return None
        return round(sum((size or 0) * share for size, share in sizes))

    def _unknown_splits(self) -> Iterator[str]:
        matrices = self._checkpoint.matrices
        names = dict.fromkeys(matrix.role.name for matrix in matrices if matrix.role and matrix.role.cut == "unknown")
        if names and self._split.tp > 1:
            yield f"How an engine splits {', '.join(names)} is not known, so each rank is given the whole"


def _expert_sizes(firsts: Sequence[Matrix], downs: Sequence[Matrix], is_gated: bool) -> tuple[int, int, int]:
    """The experts, their hidden size and their intermediate size. Some models stack transposed weights."""
    if firsts and len(downs) == 1 and all(len(matrix.shape) == 3 for matrix in (*firsts, *downs)):
        experts, *sizes = downs[0].shape
        for n, k in ((1, 2), (2, 1)):
            hidden, intermediate = sizes[n - 1], sizes[k - 1]
            is_whole = sum(matrix.shape[n] for matrix in firsts) == intermediate * (1 + is_gated)
            if is_whole and all((matrix.shape[0], matrix.shape[k]) == (experts, hidden) for matrix in firsts):
                return experts, hidden, intermediate
    shapes = ", ".join(f"{matrix.name} {list(matrix.shape)}" for matrix in (*firsts, *downs))
    raise ArgumentError(f"these weights do not make a layer of experts: {shapes}")


def _common_storage(matrices: Sequence[Matrix]) -> Storage:
    first, *others = dict.fromkeys(matrix.storage for matrix in matrices)
    return Storage(f"a mix of {first.label} and {others[0].label}") if others else first


def _named_apart(found: dict[Layer, list[int]]) -> Iterator[Layer]:
    """A layer that differs between decoder layers says in its name which of them it stands for."""
    everywhere: dict[str, set[int]] = defaultdict(set)
    for layer, indices in found.items():
        everywhere[layer.name].update(indices)
    for layer in sorted(found, key=lambda layer: roles.position(layer.name)):
        indices = found[layer]
        is_alone = set(indices) == everywhere[layer.name]
        named = layer._replace(name=layer.name if is_alone else f"{layer.name} ({_spell_layers(indices)})")
        yield named._replace(repeats=len(indices)) if isinstance(named, (Linear, BatchedLinear, Experts)) else named


def _spell_layers(indices: Sequence[int]) -> str:
    """As "layers 0-2, 7"."""
    present = sorted(set(indices))
    firsts, lasts = ([index for index in present if index + step not in present] for step in (-1, 1))
    runs = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    return f"layer{'s' * (len(present) > 1)} {', '.join(runs if len(runs) <= 4 else [*runs[:3], '...'])}"
