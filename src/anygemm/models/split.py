"""How tensor and expert parallelism divide a model's weights."""

from collections.abc import Sequence

from anygemm.core.errors import ArgumentError
from anygemm.formats.records import WHOLE_AXIS
from anygemm.formats.sharding import finer_block
from anygemm.models.layers import Weight
from anygemm.models.storage import Storage


class Split:
    """Collects what does not divide, so that one error can name it all."""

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
        """Where there are fewer than ranks, several ranks hold the same one."""
        return 1 if self.tp % count == 0 else self.share(count, "key-value heads")

    def check(self) -> None:
        if self._faults:
            reasons = "; ".join(dict.fromkeys(self._faults))
            raise ArgumentError(f"--tp {self.tp} --ep {self.ep} is impossible for this model: {reasons}")


def split_outputs(parts: Sequence[int], k: int, storage: Storage, ranks: int) -> Weight:
    """The weight that `shard` leaves a rank, which has these rows of each fused part."""
    return Weight(sum(parts), k, _restated(storage, 0, parts, ranks))


def split_inputs(n: int, k: int, storage: Storage, ranks: int) -> Weight:
    return Weight(n, k, _restated(storage, 1, [k], ranks))


def _restated(storage: Storage, axis: int, lengths: Sequence[int], ranks: int) -> Storage:
    if storage.block is None or ranks == 1 or storage.block[axis] == WHOLE_AXIS:
        return storage
    (rows, depth), finer = storage.block, finer_block(storage.block[axis], lengths)
    return storage._replace(block=(rows, finer) if axis else (finer, depth))
