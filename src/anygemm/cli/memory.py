"""Whether a rank's weights fit in a GPU's memory."""

import contextlib

import torch

from anygemm.cli.model import visible_gpus
from anygemm.cli.prediction import under_plug_in
from anygemm.cli.terminal import say
from anygemm.core.device import TARGETS, Device
from anygemm.core.errors import ArgumentError
from anygemm.engines.serving import obstacles
from anygemm.models.checkpoint import Checkpoint
from anygemm.models.layers import Model
from anygemm.models.rank import describe_rank
from anygemm.runtime.backends import describe_device

_GIB = 1 << 30
# What the driver reports for the card of each target, rounded down.
_TARGET_GIB = {"sm80": 79, "sm86": 22, "sm89": 44, "sm90": 79, "sm100": 179, "sm120": 31, "gfx942": 191}
_USABLE = 0.9  # Servers keep about a tenth free.
_RANKS = (2, 4, 8, 16, 32, 64)


def print_memory(checkpoint: Checkpoint, model: Model, device: Device, given_gib: float | None) -> None:
    if model.size is None:
        say("  The size of this format is unknown. With its safetensors files, the weights' memory is counted.")
        return
    taken = f"  The weights take {model.size / _GIB:.{1 if model.size >= _GIB else 2}f} GiB a rank"
    total = given_gib * _GIB if given_gib else _memory_of(device)
    if total is None:
        say(f"{taken}.")
    elif model.size <= _USABLE * total:
        say(f"{taken}, and fit: {(total - model.size) / _GIB:.1f} of {total / _GIB:.0f} GiB are left.")
    else:
        problem = "do not fit in" if model.size > total else "leave no room for a KV cache in"
        remedy = _remedy(checkpoint, device, total, model.tp)
        say(f"{taken}, and {problem} {total / _GIB:.0f} GiB. {remedy}", "yellow")


def _memory_of(device: Device) -> float | None:
    visible = [gpu for gpu in visible_gpus() if describe_device(gpu) == device]
    sizes = [torch.cuda.get_device_properties(gpu).total_memory for gpu in visible]
    sizes = sizes or [_TARGET_GIB[name] * _GIB for name, target in TARGETS.items() if target == device]
    return min(sizes, default=None)


def _remedy(checkpoint: Checkpoint, device: Device, total: float, tp: int) -> str:
    """The least --tp with which they fit. It may cut scale blocks that no engine loads, and so would a larger one."""
    for ranks in (ranks for ranks in _RANKS if ranks > tp):
        with contextlib.suppress(ArgumentError):  # The model does not divide among that many.
            model = describe_rank(checkpoint, ranks, 1)
            if (model.size or 0) > _USABLE * total:
                continue
            if obstacles(under_plug_in(model, [device if device.is_gpu else TARGETS["sm90"]]), gpus=[]):
                return f"No engine starts with --tp {ranks}, where they would fit. Add --ep or pipeline parallelism."
            return f"They fit with --tp {ranks}."
    return "No --tp alone makes them fit."
