"""Plans for GPUs that are not at hand, made on tensors that hold no memory."""

import torch
from oracle import FP8

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.runtime.operation import record_plans


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def pair(rows, k, block):
    return empty(rows, k, dtype=FP8), empty(-(-rows // block[0]), -(-k // block[1]))


def plan(function, *args, target="sm90", changes=None, **kwargs):
    device = TARGETS.get(target, target)
    with settings.scoped(**{"target": device, "backend": None, "arch": None, **(changes or {})}), record_plans() as plans:
        function(*args, **kwargs)
    return plans[0]


def plan_linear(m, n, k, block=(128, 128), target="sm90", dtype=torch.bfloat16, bias=False, add=False, **changes):
    operands = pair(m, k, (1, block[1])), pair(n, k, block), empty(n, dtype=dtype) if bias else None
    return plan(anygemm.linear, *operands, out=empty(m, n, dtype=dtype), accumulate=add, target=target, changes=changes)
