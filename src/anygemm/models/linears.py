"""A model's linear layers, each once for every format in which the checkpoint stores it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from anygemm.models.checkpoint import Checkpoint
from anygemm.models.layers import Linear, Weight
from anygemm.models.split import column_parallel_shard, row_parallel_shard
from anygemm.models.stack import spell_layers
from anygemm.models.storage import Storage

Form = TypeVar("Form", bound=Hashable)
Parts = Mapping[str, int]  # The rows of each module that engines fuse into one weight.

SHARED_EXPERTS = "mlp.shared_experts"


class Linears:
    """Makes the linear layers inside one module, such as `self_attn`, of some decoder layers."""

    def __init__(self, checkpoint: Checkpoint, indices: Sequence[int], parent: str, ranks: int, hidden: int) -> None:
        self._checkpoint = checkpoint
        self._indices = indices
        self._parent = parent
        self._ranks = ranks
        self._hidden = hidden

    def replicated(self, name: str, parts: Parts, k: int, only_if_named: bool = False) -> Iterator[Linear]:
        for label, (storage, rows) in self._forms(name, parts, only_if_named):
            yield Linear(label, Weight(sum(rows), k, storage), rows)

    def column_parallel(self, name: str, parts: Parts, k: int) -> Iterator[Linear]:
        for label, (storage, rows) in self._forms(name, parts):
            yield Linear(label, column_parallel_shard(rows, k, storage, self._ranks), rows)

    def row_parallel(self, name: str, module: str, k: int) -> Iterator[Linear]:
        is_expert = self._parent == SHARED_EXPERTS
        for label, (storage, _) in self._forms(name, {module: self._hidden}):
            weight = row_parallel_shard(self._hidden, k, storage, self._ranks)
            yield Linear(label, weight, cuts_blocks=weight.storage != storage, is_expert=is_expert)

    def _forms(
        self, name: str, parts: Parts, only_if_named: bool = False
    ) -> Iterator[tuple[str, tuple[Storage, tuple[int, ...]]]]:
        """The label, storage and parts of each fused weight. Only parts that share a format can be fused."""

        def forms(index: int) -> list[tuple[Storage, tuple[int, ...]]]:
            rows: dict[Storage, tuple[int, ...]] = {}
            for module, count in parts.items():
                storage = self._checkpoint.storage(index, f"{self._parent}.{module}", only_if_named)
                rows[storage] = (*rows.get(storage, ()), count)
            return list(rows.items())

        return distinct_forms(name, self._indices, forms)


def distinct_forms(
    name: str, indices: Sequence[int], forms: Callable[[int], Iterable[Form]]
) -> Iterator[tuple[str, Form]]:
    """Each distinct value of `forms` over these decoder layers, with a label that lists its layers if not all."""
    found: dict[Form, list[int]] = {}
    for index in indices:
        for form in dict.fromkeys(forms(index)):
            found.setdefault(form, []).append(index)
    for form, where in found.items():
        yield name if len(where) == len(indices) else f"{name} ({spell_layers(where)})", form
