"""The MoE layer in a group of one rank, against the local layer: what the transport costs with no link to wait for."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

import anygemm
from anygemm.bench.case import Trial, output_rotation, race_trials, writing_trial
from anygemm.bench.libraries import Library
from anygemm.bench.moe import Moe
from anygemm.bench.report import Result
from anygemm.bench.timing import Call, rotation


@dataclass(frozen=True)
class MoeInGroup(Moe):
    """The group holds only the local experts, so it skips the other ids as the local layer does."""

    capacity: int = 8192

    peers = ("local",)

    def call_once(self, library: Library, device: torch.device) -> None:
        operands, out = self.operands(device), self.output(device)
        if library.is_ours:
            with self._group(device) as group:
                self._bind_shared(group, operands, out)()
        else:
            self.bind(operands, out)()

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        operands = self.operands(device)
        sets = rotation(operands)
        outputs = output_rotation(self.output(device), len(sets))
        with self._group(device) as group:

            def prepare(library: Library) -> Trial:
                bind = functools.partial(self._bind_shared, group) if library.is_ours else self.bind
                return writing_trial(bind, sets, outputs, functools.partial(self.worst_error, operands))

            return race_trials(libraries, prepare, device)

    def _bind_shared(self, group: anygemm.ExpertGroup, operands: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
        x, w13, w2, ids, weights = operands[0], operands[1:3], operands[3:5], *operands[5:7]
        return functools.partial(anygemm.moe, x, w13, w2, ids, weights, group=group, out=out)

    @contextlib.contextmanager
    def _group(self, device: torch.device) -> Iterator[anygemm.ExpertGroup]:
        from torch._C._distributed_c10d import HashStore  # Not every build of torch has it.

        dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
        try:
            group = anygemm.ExpertGroup(
                num_experts=self.local_experts,
                top_k=self.top_k,
                hidden=self.hidden,
                capacity=self.capacity,
                device=device,
            )
            with contextlib.closing(group):
                yield group
        finally:
            dist.destroy_process_group()
