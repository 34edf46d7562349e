"""The case that times a group of one rank against the local layer."""

import torch.distributed as dist

from anygemm.bench.libraries import Library
from anygemm.bench.timing import default_device
from benchmarks.moe_group import MoeInGroup


def test_both_layers_are_timed_and_right():
    case, ours, local = MoeInGroup(5, 8, 4, 2, 256, 128, capacity=16), Library("anygemm"), Library("local")
    case.call_once(ours, default_device())
    results = case.measure([ours, local], default_device())
    assert [result.problem for result in results.values()] == [None, None]
    assert min(results[ours].time, results[local].time) > 0
    assert not dist.is_initialized()
