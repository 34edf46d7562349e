"""Building a group: the ranks compare their settings, and choose a transport together."""

import contextlib
import functools
import os
import socket
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from anygemm.core import settings
from anygemm.core.backends import BACKENDS
from anygemm.core.checks import check_count, check_dtype, check_lengths, is_number
from anygemm.core.dtypes import FP8
from anygemm.core.errors import ArgumentError, SlowPathError, bad_argument
from anygemm.experts.parallel.all_to_all import AllToAll
from anygemm.experts.parallel.config import GroupConfig
from anygemm.experts.parallel.launch import SymmetricBuffers
from anygemm.experts.parallel.symmetric import SymmetricMemory
from anygemm.experts.parallel.transport import Transport
from anygemm.experts.routing import check_expert_count
from anygemm.runtime.operation import warn_once

NAME = "ExpertGroup"
TRANSPORTS = ("symmetric_memory", "all_to_all")
SHARING = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"

_Outcome = TypeVar("_Outcome")


def choose_device(device: torch.device | str | int | None) -> torch.device:
    try:
        chosen = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    except (RuntimeError, TypeError):
        raise bad_argument(NAME, "device", "name a torch device", repr(device)) from None
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise bad_argument(NAME, "device", f"be the CPU or one of this machine's {count} GPUs", chosen)
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if chosen.type == "cpu" else chosen


def agree_on_config(process_group: dist.ProcessGroup, device: torch.device, given: dict[str, Any]) -> GroupConfig:
    """Compare the ranks' arguments before checking them, so that every rank gets the same error."""
    texts = {name: str(value) if is_number(value) else repr(value) for name, value in given.items()}
    texts["the device's type"] = device.type
    everyone = _gather(process_group, device, texts)
    for name, first in everyone[0].items():
        for rank, theirs in enumerate(everyone):
            if theirs[name] != first:
                actual = f"{first} on rank 0 and {theirs[name]} on rank {rank}"
                raise bad_argument(NAME, name, "be the same on all ranks", actual)
    if given["transport"] not in ("auto", *TRANSPORTS):
        raise bad_argument(NAME, "transport", f"be one of auto, {', '.join(TRANSPORTS)}", repr(given["transport"]))
    check_dtype(NAME, "the tokens (token_dtype)", given["token_dtype"], (FP8, torch.bfloat16))
    experts, top_k, hidden, capacity = (
        check_count(NAME, name, given[name], least=1) for name in ("num_experts", "top_k", "hidden", "capacity")
    )
    config = GroupConfig(len(everyone), experts, top_k, hidden, capacity, given["token_dtype"] == torch.bfloat16)
    if experts % config.ranks:
        raise bad_argument(NAME, "num_experts", f"be a multiple of the {config.ranks} ranks", experts)
    check_expert_count(NAME, config.local_experts)
    check_lengths(NAME, "the slots of all ranks", (config.ranks * capacity * top_k, hidden))
    return config


def connect(
    process_group: dist.ProcessGroup, device: torch.device, config: GroupConfig, wanted: str
) -> tuple[str, Transport]:
    if wanted != "all_to_all":
        facts = socket.gethostname(), device.index, settings.current().backend
        hosts, indices, backends = zip(*_gather(process_group, device, facts), strict=True)
        obstacle = _needs_all_to_all(device, hosts, backends)
        if obstacle is None:
            transport = _symmetric_memory(process_group, device, config, indices)
            if not isinstance(transport, str):
                return "symmetric_memory", transport
            obstacle = transport
            if wanted == "auto":
                _report_fallback(obstacle)
        if wanted != "auto":
            raise ArgumentError(f"{NAME}: symmetric memory cannot serve this group, as {obstacle}")
    return "all_to_all", AllToAll(config, process_group.rank(), process_group, device)


def _symmetric_memory(
    process_group: dist.ProcessGroup, device: torch.device, config: GroupConfig, indices: tuple[int, ...]
) -> SymmetricMemory | str:
    """The transport, or on every rank the reason why one of them cannot have it."""

    def on_all_ranks(outcome: _Outcome | str) -> _Outcome | str:
        faults = _gather(process_group, device, outcome if isinstance(outcome, str) else None)
        return next(filter(None, faults), outcome)

    memory = on_all_ranks(_no_peer_access(device, indices) or _allocate(SymmetricBuffers.of(0, config).size, device))
    if isinstance(memory, str):
        return memory
    mapped = on_all_ranks(_map_peers(memory, process_group))
    return mapped if isinstance(mapped, str) else SymmetricMemory(config, process_group.rank(), memory, *mapped)


def _gather(process_group: dist.ProcessGroup, device: torch.device, value: Any) -> list[Any]:
    values = [None] * process_group.size()
    with _selected(device):  # NCCL takes the current GPU.
        dist.all_gather_object(values, value, process_group)
    return values


def _selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _needs_all_to_all(device: torch.device, hosts: tuple[str, ...], backends: tuple[str | None, ...]) -> str | None:
    """Why all-to-all is the normal transport for these ranks, if it is. That is no fallback, and gets no warning."""
    if device.type != "cuda":
        return f"the ranks are on the {device.type.upper()}"
    if torch.version.hip:
        return "its kernels need NVIDIA GPUs"
    if len(set(hosts)) > 1:
        return "the ranks are on several machines"
    without_kernels = [name for name in backends if name and not BACKENDS[name].has_kernels]
    return f"the {without_kernels[0]} back end is forced" if without_kernels else None


def _no_peer_access(device: torch.device, indices: tuple[int, ...]) -> str | None:
    if len(set(indices)) < len(indices) and os.environ.get(SHARING) != "1":
        return f"several ranks have the same GPU index, which torch allows only with {SHARING}=1"
    for index in set(indices) - {device.index}:
        if index >= torch.cuda.device_count() or not torch.cuda.can_device_access_peer(device.index, index):
            return f"GPU {device.index} cannot access GPU {index}"
    return None


def _allocate(size: int, device: torch.device) -> torch.Tensor | str:
    """The memory, or why there is none. A rank that raised here would leave the others waiting."""
    from torch._C._distributed_c10d import _SymmetricMemory
    from torch.distributed._symmetric_memory import get_backend

    if (kind := get_backend(device)) in ("NVSHMEM", "NCCL"):  # Some releases' barrier returns at once, or raises.
        return f"torch's symmetric memory is set to {kind}, and only with CUDA is its barrier sure to wait"
    try:  # Not from torch's pool, which never frees, and may hand two ranks the blocks of different closed groups.
        memory = _SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, device)
    except RuntimeError as error:
        return f"{size} bytes of it could not be allocated ({_first_line(error)})"
    torch.cuda.synchronize(device)  # Let torch finish clearing it before another rank can write to it.
    return memory


def _map_peers(memory: torch.Tensor, process_group: dist.ProcessGroup) -> tuple[list[int], Any] | str:
    """Each rank's address and the barrier, or why not: containers that share a host's name may fail to swap handles.

    In torch 2.11 this times out unless all ranks have set up symmetric memory equally often before.
    """
    import torch.distributed._symmetric_memory as symmetric_memory

    try:
        with _selected(memory.device):
            handle = symmetric_memory.rendezvous(memory, process_group)
    except RuntimeError as error:
        return f"the ranks could not map each other's memory ({_first_line(error)})"
    milliseconds = max(_timeout(process_group, memory.device) // timedelta(milliseconds=1), 1)
    return handle.buffer_ptrs, functools.partial(handle.barrier, channel=0, timeout_ms=milliseconds)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _timeout(process_group: dist.ProcessGroup, device: torch.device) -> timedelta:
    """The process group's timeout, which torch has no public way to read."""
    try:
        backend: Any = process_group._get_backend(device)
        timeout: timedelta = backend.options._timeout
    except (AttributeError, RuntimeError):
        return dist.constants.default_pg_timeout
    return timeout


def _report_fallback(obstacle: str) -> None:
    message = f"{NAME}: {obstacle}, so tokens travel by all-to-all, which no CUDA graph can capture."
    message += ' Ask for transport="all_to_all" if that is intended.'
    if settings.current().strict:
        raise SlowPathError(f"{message} Strict mode makes this an error.")
    warn_once(message)
