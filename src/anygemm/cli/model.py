"""What `doctor --model` and `warmup` share: their options, and the report on a model."""

from typing import Annotated

import torch
from typer import Option

from anygemm.cli.terminal import say
from anygemm.core import settings
from anygemm.core.device import TARGETS, Device
from anygemm.core.errors import AnygemmError, bad_argument
from anygemm.formats.records import WHOLE_AXIS
from anygemm.models import layers
from anygemm.models.layers import Layer, Model, Weight, is_unquantised, unsupported_format, weights_of
from anygemm.models.planning import explain_layer
from anygemm.runtime.backends import describe_device

MODEL_OPTION = Option(metavar="PATH", help="A model's folder, or its config.json.")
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


def print_heading(model: Model, tp: int, ep: int) -> None:
    say(f"{model.family} with --tp {tp} --ep {ep}", "bold")
    for title, is_routed in (("dense weights:", False), ("experts:", True)):
        chosen = [layer for layer in model.layers if isinstance(layer, layers.Experts) == is_routed]
        for index, line in enumerate(_formats(chosen)):
            say(f"{'' if index else title:<15}{line}")


def _formats(chosen: list[Layer]) -> list[str]:
    """Each format, with its layers if there are several."""
    names: dict[str, list[str]] = {}
    for layer in chosen:
        for label in dict.fromkeys(weight.storage.label for weight in weights_of(layer)):
            names.setdefault(label, []).append(layer.name)
    return [f"{label}: {', '.join(names[label])}" if len(names) > 1 else label for label in names]


def refusal(layer: Layer) -> str | None:
    found = unsupported_format(layer)
    return found and f"{found} is not supported"


def print_layers(model: Model, device: Device) -> list[str]:
    """Print each layer's shape and back end, and return the names of those that cannot run."""
    rows, notes, failed = [("layer", "shape on a rank", "scale blocks", "back end")], [], []
    for layer in model.layers:
        verdict, warnings, runs = _verdict(layer, model.dtype, device)
        blocks = " ".join(dict.fromkeys(map(_block, weights_of(layer))))
        rows.append((layer.name, _shape(layer), blocks, verdict))
        notes += [f"{layer.name}: {warning}" for warning in warnings]
        failed += [] if runs else [layer.name]
    say(f"\n{device.name}", "bold")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip(), "red" if row[0] in failed else None)
    for note in notes:
        say(f"  {note}", "yellow")
    return failed


def _verdict(layer: Layer, dtype: torch.dtype, device: Device) -> tuple[str, tuple[str, ...], bool]:
    """The back end or why there is none, the warnings, and whether the layer runs."""
    if reason := refusal(layer):
        return f"none: {reason}", (), False
    strict = settings.current().strict
    try:
        explanation = explain_layer(layer, dtype, device)
    except AnygemmError as error:
        return "none", (str(error),), False
    if explanation.warnings and strict:
        return "none: strict mode refuses its slow path", explanation.warnings, False
    conditions = ", once quantised" * is_unquantised(layer) + ", on a slow path" * bool(explanation.warnings)
    return explanation.backend + conditions, explanation.warnings, True


def _shape(layer: Layer) -> str:
    match layer:
        case layers.Linear():
            return str(layer.weight)
        case layers.BatchedLinear():
            return f"{layer.batches} x {layer.weight}"
        case layers.Experts():
            return f"{layer.local} x {layer.w13} {layer.w2}, top {layer.top_k} of {layer.total}"
        case layers.Prenorm():
            return f"({layer.n}, {layer.k})"
        case layers.Indexer():
            return f"{layer.heads} heads of {layer.head_size}, top {layer.top_k}"
        case layers.SparseAttention():
            return f"{layer.heads} heads of {layer.width}"


def _block(weight: Weight) -> str:
    block = weight.storage.format.block if weight.storage.format else ()
    return "x".join("all" if length == WHOLE_AXIS else str(length) for length in block)
