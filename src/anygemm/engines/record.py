"""The record that describes an engine."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from anygemm.core.device import Device
from anygemm.core.settings import ON_WORDS
from anygemm.engines.nvcc import NvccCheck
from anygemm.gemm.problem import LayoutKind
from anygemm.models.layouts import Layouts


class Switch(NamedTuple):
    """An environment variable that decides whether calls reach anygemm."""

    name: str
    on: bool  # The state in which they do.
    otherwise: str  # What happens in the other state.

    @property
    def value(self) -> str:
        return str(int(self.on))

    def agrees_with(self, value: str) -> bool:
        return (value.strip().lower() in ON_WORDS) == self.on


class HubKernel(NamedTuple):
    """A local stand-in for a kernel that the engine would fetch from the Hugging Face Hub."""

    repository: str
    folder: Path


class PlugIn(NamedTuple):
    """A plug-in that the engine finds by an entry point, and that does nothing until its switch is on."""

    switch: Switch
    entry_point: str
    folder: Path  # On the path, it declares that entry point where anygemm is not installed.
    allow_list: str  # The variable that, if set, lists the only entry points that the engine loads.
    capabilities: tuple[int, ...]  # Those on which it may take a layer.


class Environment(NamedTuple):
    """What `anygemm run` checks and sets."""

    default_switches: tuple[Switch, ...]  # Their defaults suit us, so they are never set, only checked.
    tuned_switches: tuple[Switch, ...] = ()  # Set where the calls that they redirect would reach our tuned kernels.
    nvcc: NvccCheck | None = None
    hub_kernel: HubKernel | None = None
    plug_in: PlugIn | None = None

    def has_default_switches(self, variables: Mapping[str, str]) -> bool:
        return all(each.agrees_with(variables.get(each.name, each.value)) for each in self.default_switches)


class BatchInvariance(NamedTuple):
    """How to see that the engine's batch-invariant mode is on. It tells DeepGEMM nothing of that."""

    variables: tuple[str, ...] = ()
    flags: tuple[tuple[str, str], ...] = ()  # Each is a module, and the name of a global in it.


class WarmUp(NamedTuple):
    """How the engine calls DeepGEMM with many row counts before it serves."""

    in_compile_mode: bool
    expert_kinds: tuple[LayoutKind, ...]


class Limits(NamedTuple):
    """What keeps the engine from starting a model, even though anygemm has kernels for it."""

    sparse_attention_from: int  # The oldest NVIDIA compute capability on which it has sparse attention.
    whole_blocks_for: tuple[torch.dtype, ...]  # Weights of these elements must be split between their scale blocks.


class Engine(NamedTuple):
    name: str
    package: str
    accepts: Callable[[Device], bool]  # Whether it gives GEMMs to DeepGEMM on this GPU.
    environment: Environment
    layouts: Layouts  # Of the batches that it serves on Hopper, at its default settings.
    batch_invariance: BatchInvariance = BatchInvariance()
    # A library that is not a server has neither of these.
    warm_up: WarmUp | None = None
    limits: Limits | None = None
