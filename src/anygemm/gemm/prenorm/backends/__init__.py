"""The prenorm GEMM's back ends. It is bound by memory, so one kernel serves every GPU."""

from anygemm.gemm.prenorm.backends import reference
from anygemm.gemm.prenorm.backends.portable import launch as portable

BACKENDS = {"portable": portable.plan_projection, "reference": reference.plan_projection}
