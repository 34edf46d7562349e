"""The back ends that store and gather records. That is bound by memory, so one kernel serves every GPU."""

from typing import Protocol

from anygemm.attention.caches import Cache
from anygemm.attention.latent.backends import reference
from anygemm.attention.latent.backends.portable import launch as portable
from anygemm.attention.latent.scaling import Scaling
from anygemm.core.views import View
from anygemm.runtime.plan import Plan


class LatentBackend(Protocol):
    """The cache is quantised and has slots. The views are not empty, and may have any strides."""

    def plan_store(self, plan: Plan, values: View, tail: View, slots: View, cache: Cache, scaling: Scaling) -> None:
        """`values` are the columns to quantise, and `tail` the others."""

    def plan_gather(self, plan: Plan, cache: Cache, slots: View, out: View) -> None: ...


BACKENDS: dict[str, LatentBackend] = {"portable": portable, "reference": reference}
