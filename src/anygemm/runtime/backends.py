"""Which back ends a device may get, and why."""

import functools
import importlib.util
import os
from typing import Any

import torch

from anygemm.core.backends import BACKENDS, PORTABLE, REFERENCE, Backend
from anygemm.core.device import TARGETS, Device
from anygemm.core.errors import AnygemmError, bad_argument
from anygemm.core.settings import Settings

_ASK_FOR_REFERENCE = "ANYGEMM_BACKEND=reference computes in plain PyTorch instead, slowly"


@functools.cache
def describe_device(device: torch.device) -> Device:
    """Query a device. A CUDA device needs its index."""
    if device.type != "cuda":
        return Device(device.type, device.type.upper())
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        processor = card.gcnArchName.partition(":")[0]
        return Device("amd", card.name, processor, card.multi_processor_count, warp_size=card.warp_size)
    arch = card.major * 10 + card.minor
    facts = Device("nvidia", card.name, arch, card.multi_processor_count, card.shared_memory_per_block_optin)
    if arch == 90 and is_installed("cuda.bindings"):
        from anygemm.runtime import driver

        return facts._replace(clusters=driver.cluster_capacity(device.index, facts.shared_memory))
    return facts


def planning_device(operation: str, device: torch.device, settings: Settings) -> Device:
    """The facts to plan with: the device's own, unless the `target` or `arch` setting replaces them."""
    facts = settings.target or describe_device(device)
    if settings.arch is None or facts.kind != "nvidia":
        return facts
    if settings.arch > facts.capability:
        raise bad_argument(operation, "the arch setting", f"be at most {facts.name}'s {facts.arch}", settings.arch)
    shared_memory = min(facts.shared_memory, TARGETS[f"sm{settings.arch}"].shared_memory)
    return facts._replace(arch=settings.arch, shared_memory=shared_memory, clusters=(), sm_memory=facts.shared_memory)


def eligible_backends(operation: str, device: Device, settings: Settings) -> tuple[tuple[Backend, ...], str]:
    """The back ends that may serve a call, the preferred one first, and why that one is preferred."""
    if settings.backend is not None:
        forced = BACKENDS[settings.backend]
        if obstacle := _obstacle(forced, device, settings):
            raise bad_argument(operation, "the forced back end", "suit the tensors", f"{forced.name}: {obstacle}")
        return (forced, PORTABLE) if forced.tuned_for else (forced,), "forced by the backend setting"
    if device.kind == "cpu":
        return (REFERENCE,), "the tensors are on the CPU"
    if obstacle := _obstacle(PORTABLE, device, settings):
        raise AnygemmError(f"{operation}: no kernel can run, as {obstacle}. {_ASK_FOR_REFERENCE}.")
    arch = f"SM{device.arch}" if device.kind == "nvidia" else device.arch
    fact = f"{device.name} {'runs as' if settings.arch else 'is'} {arch}"
    tuned = [backend for backend in BACKENDS.values() if device.capability in backend.tuned_for]
    return (*tuned, PORTABLE), fact if tuned else f"{fact}, which has no back end of its own"


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def _obstacle(backend: Backend, device: Device, settings: Settings) -> str | None:
    if not backend.has_kernels:
        return None
    if backend.tuned_for and device.capability not in backend.tuned_for:
        wanted = " or ".join(f"SM{arch}" for arch in backend.tuned_for)
        return f"it needs an {wanted} GPU, and the tensors are on {device.name}"
    if device.kind == "cpu" and not is_interpreting():
        return "CPU tensors need TRITON_INTERPRET=1"
    if device.kind != "cpu" and not device.is_gpu:
        return f"Triton does not support {device.name} tensors"
    if device.kind == "nvidia" and device.capability < 80:
        return f"{device.name} is SM{device.arch} and the kernels need SM80 or later"
    if settings.target is not None:
        return None
    if device.is_gpu and is_interpreting():
        return "TRITON_INTERPRET is set, which serves CPU tensors only"
    if not is_installed("triton"):
        return "Triton is not installed (a GPU build of torch brings it)"
    if device.kind == "nvidia" and not is_installed("cuda.bindings"):
        return "cuda-bindings is not installed"
    return None
