"""How tensor and expert parallelism divide a model's weights."""

from collections.abc import Sequence

from anygemm.core.errors import ArgumentError
from anygemm.formats.records import WHOLE_AXIS
from anygemm.formats.sharding import finer_block
from anygemm.models.layers import Weight
from anygemm.models.storage import Storage


class Split:
    """Divides sizes among ranks, and collects those that do not divide, so that one error can name them all."""

    def __init__(self, tp: int, ep: int) -> None:
        self.tp = tp
        self.ep = ep
        self.expert_tp = max(tp // ep, 1)  # The ranks that share one expert.
        self._faults: list[str] = []
        if tp % ep and ep % tp:
            self._faults.append("one of the two must be a multiple of the other")

    def share(self, count: int, what: str, ranks: int | None = None) -> int:
        """A rank's share of `count` things, by default among the tensor-parallel ranks."""
        ranks = ranks or self.tp
        if count % ranks:
            self._faults.append(f"{count} {what} do not divide among {ranks} ranks")
        return count // ranks

    def key_heads(self, count: int) -> int:
        """A rank's key-value heads. With fewer heads than ranks, several ranks hold the same head."""
        return 1 if self.tp % count == 0 else self.share(count, "key-value heads")

    def check(self) -> None:
        if self._faults:
            reasons = "; ".join(dict.fromkeys(self._faults))
            raise ArgumentError(f"--tp {self.tp} --ep {self.ep} is impossible for this model: {reasons}")


def column_parallel_shard(parts: Sequence[int], k: int, storage: Storage, ranks: int) -> Weight:
    """A rank's shard of a column-parallel weight. `parts` are its rows from each of the fused modules."""
    return Weight(sum(parts), k, _with_shard_block(storage, 0, parts, ranks))


def row_parallel_shard(n: int, k: int, storage: Storage, ranks: int) -> Weight:
    """A rank's shard of a row-parallel weight. `k` is the shard's own."""
    return Weight(n, k, _with_shard_block(storage, 1, [k], ranks))


def _with_shard_block(storage: Storage, axis: int, lengths: Sequence[int], ranks: int) -> Storage:
    """A shard that ends inside a scale block gets a finer block along that axis, with its scales repeated."""
    if storage.format is None or ranks == 1 or storage.format.block[axis] == WHOLE_AXIS:
        return storage
    block = list(storage.format.block)
    block[axis] = finer_block(block[axis], lengths)
    return storage._replace(format=storage.format._replace(block=tuple(block)))
