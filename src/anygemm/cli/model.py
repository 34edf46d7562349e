"""What `doctor --model` and `warmup` share: their options, and the heading of their report."""

from typing import Annotated

import torch
from typer import Option

from anygemm.cli.terminal import say
from anygemm.core.device import TARGETS, Device
from anygemm.core.errors import bad_argument
from anygemm.models import layers
from anygemm.models.checkpoint import Checkpoint
from anygemm.models.layers import Layer, Model, weights_of
from anygemm.runtime.backends import describe_device

MODEL_OPTION = Option(metavar="MODEL", help="A model's folder, its config.json, or its Hub id: ORG/NAME[@REVISION].")
TensorRanks = Annotated[int, Option("--tp", min=1, metavar="N", help="Tensor-parallel ranks.")]
ExpertRanks = Annotated[int, Option("--ep", min=1, metavar="N", help="Expert-parallel ranks.")]
Targets = Annotated[
    list[str] | None,
    Option(metavar="GPU", help=f"Any of {', '.join(TARGETS)}. Repeatable. By default, the visible GPUs."),
]


def visible_gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]


def chosen_devices(command: str, targets: list[str] | None) -> list[Device]:
    """The targets, or else each kind of visible GPU once. Empty if there are neither."""
    names = [target.lower().replace("_", "") for target in targets or []]
    for name in names:
        if name not in TARGETS:
            raise bad_argument(command, "--target", f"be one of {', '.join(TARGETS)}", repr(name))
    return list(dict.fromkeys([TARGETS[name] for name in names] or map(describe_device, visible_gpus())))


def print_heading(checkpoint: Checkpoint, model: Model) -> None:
    say(f"{model.family} with --tp {model.tp} --ep {model.ep}", "bold")
    count = checkpoint.parameters
    amount = f"{count / 1e9:.1f} billion" if count >= 1e9 else f"{count / 1e6:.1f} million"
    say(f"{'parameters:':<15}{amount}, from {checkpoint.source}")
    for title, is_routed in (("dense weights:", False), ("experts:", True)):
        chosen = [layer for layer in model.layers if isinstance(layer, layers.Experts) == is_routed]
        for index, line in enumerate(_formats(chosen)):
            say(f"{'' if index else title:<15}{line}")
    for note in model.notes:
        say(f"{note}.", "yellow")


def _formats(chosen: list[Layer]) -> list[str]:
    """Each format, with its layers if there are several."""
    names: dict[str, list[str]] = {}
    for layer in chosen:
        for label in dict.fromkeys(weight.storage.label for weight in weights_of(layer)):
            names.setdefault(label, []).append(layer.name)
    return [f"{label}: {', '.join(names[label])}" if len(names) > 1 else label for label in names]
