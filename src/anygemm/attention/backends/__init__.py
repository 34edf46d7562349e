"""The back ends of sparse attention. A GPU that has none of its own here gets the portable one."""

from anygemm.attention.backend import AttentionBackend
from anygemm.attention.backends.hopper.backend import Hopper
from anygemm.attention.backends.portable.backend import Portable
from anygemm.attention.backends.reference import Reference

BACKENDS: dict[str, AttentionBackend] = {"hopper": Hopper(), "portable": Portable(), "reference": Reference()}
