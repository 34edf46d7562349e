"""The back ends of the indexer's logits."""

from anygemm.indexer.backend import LogitsBackend
from anygemm.indexer.backends.hopper.backend import Hopper
from anygemm.indexer.backends.portable.backend import Portable
from anygemm.indexer.backends.reference import Reference

BACKENDS: dict[str, LogitsBackend] = {"hopper": Hopper(), "portable": Portable(), "reference": Reference()}
