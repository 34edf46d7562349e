"""The back ends of the steps around the experts' GEMMs. Those are bound by memory, so one kernel serves every GPU."""

from anygemm.experts.backend import ExpertsBackend
from anygemm.experts.backends.portable.backend import Portable
from anygemm.experts.backends.reference import Reference

BACKENDS: dict[str, ExpertsBackend] = {"portable": Portable(), "reference": Reference()}
