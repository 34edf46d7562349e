"""The back ends that store and gather keys. That is bound by memory, so one kernel serves every GPU."""

from typing import Protocol

from anygemm.core.views import View
from anygemm.formats.scheme import Scheme
from anygemm.indexer.cache.backends import reference
from anygemm.indexer.cache.backends.portable import launch as portable
from anygemm.indexer.keys import Keys
from anygemm.runtime.plan import Plan


class CacheBackend(Protocol):
    """The views are not empty, and may have any strides."""

    def plan_store(self, plan: Plan, keys: View, scales: View | None, slots: View, cache: Keys, scheme: Scheme) -> None:
        """Quantise `keys` by `scheme`. With `scales`, a word for each key, they are quantised bytes already."""

    def plan_gather(
        self, plan: Plan, cache: Keys, page_table: View, cu_lengths: View, data: View, scales: View
    ) -> None:
        """Copy bits, whatever the format: `data` is viewed as bytes and `scales` as FP32."""


BACKENDS: dict[str, CacheBackend] = {"portable": portable, "reference": reference}
