"""The table of a model's layers on one device: their shapes and formats, and what runs them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from anygemm.cli.prediction import NOT_LOADED, Prediction, predict
from anygemm.cli.terminal import say
from anygemm.core import settings
from anygemm.core.device import Device
from anygemm.core.errors import AnygemmError
from anygemm.models import layers
from anygemm.models.layers import Layer, Model, Weight, is_unquantised, missing_from_moe, unsupported_format, weights_of
from anygemm.models.planning import explain_layer

_SHORT_NAMES = {"fp8_rows": "FP8 per row", "fp8_tensor": "FP8 per tensor"}
_NO_METHOD = (
    "vLLM finds no quantisation method in this checkpoint, and would build its layers unquantised. It needs "
    'quant_method in the quantization_config of config.json or, with no such section, "producer": {"name": "modelopt"} '
    "in hf_quant_config.json."
)


class _Verdict(NamedTuple):
    text: str  # The back end, or why there is none.
    runs: bool
    notes: tuple[str, ...] = ()


def refusal(layer: Layer) -> str | None:
    found = unsupported_format(layer)
    return found and f"{found} is not supported"


def print_layers(model: Model, device: Device) -> list[str]:
    """Return the names of the layers that anygemm cannot run."""
    verdicts = [(layer, _verdict(layer, model.dtype, device)) for layer in model.layers]
    predictions = [(layer, predict(layer, model, device)) for layer in model.layers if device.is_gpu]
    failed = [layer.name for layer, verdict in verdicts if not verdict.runs]
    rows = [["layer", "shape on a rank", "format", "anygemm", *["vLLM runs it on"] * device.is_gpu]]
    rows += [[layer.name, _shape(layer), _format(layer, model.dtype), verdict.text] for layer, verdict in verdicts]
    for row, (_, prediction) in zip(rows[1:], predictions, strict=False):
        row.append(prediction.kernel)
    say(f"\n{device.name}", "bold")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip(), "red" if row[0] in failed else None)
    for note, names in _grouped((layer, note) for layer, verdict in verdicts for note in verdict.notes).items():
        say(f"  {names}: {note}", "yellow")
    if predictions:
        _print_plug_in(predictions)
    return failed


def _print_plug_in(predictions: Sequence[tuple[Layer, Prediction]]) -> None:
    taken = [layer for layer, prediction in predictions if prediction.workload]
    linear = sum(layer.repeats for layer in taken if isinstance(layer, (layers.Linear, layers.BatchedLinear)))
    moe = sum(layer.repeats for layer in taken if isinstance(layer, layers.Experts))
    sparse = [
        f", and the {layer.name}" for layer in taken if isinstance(layer, (layers.Indexer, layers.SparseAttention))
    ]
    say(f"  The plug-in takes {f'{linear} linear and {moe} MoE layers' if taken else 'no layer'}{''.join(sparse)}.")
    for reason, names in _grouped((layer, each.refusal) for layer, each in predictions if each.refusal).items():
        say(f"  vLLM keeps {names}: {reason}.")
    if any(prediction.kernel == NOT_LOADED for _, prediction in predictions):
        say(f"  {_NO_METHOD}", "yellow")


def _grouped(notes: Iterable[tuple[Layer, str]]) -> dict[str, str]:
    """The names of the layers that have each note."""
    names: dict[str, dict[str, None]] = {}
    for layer, note in notes:
        names.setdefault(note, {})[layer.name] = None
    return {note: ", ".join(found) for note, found in names.items()}


def _verdict(layer: Layer, dtype: torch.dtype, device: Device) -> _Verdict:
    if reason := refusal(layer):
        return _Verdict(f"none: {reason}", False)
    strict = settings.current().strict
    try:
        explanation = explain_layer(layer, dtype, device)
    except AnygemmError as error:
        return _Verdict("none", False, (str(error),))
    notes = explanation.warnings
    if notes and strict:
        return _Verdict("none: strict mode refuses its slow path", False, notes)
    conditions = ", once quantised" * is_unquantised(layer) + ", on a slow path" * bool(notes)
    if isinstance(layer, layers.Experts) and (missing := missing_from_moe(layer)):
        conditions += ", GEMMs only"
        notes += (f"anygemm.moe does not have {' or '.join(missing)}. The GEMMs run through grouped_linear.",)
    return _Verdict(explanation.backend + conditions, True, notes)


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


def _format(layer: Layer, dtype: torch.dtype) -> str:
    return ", ".join(dict.fromkeys(_short_name(weight, dtype) for weight in weights_of(layer)))


def _short_name(weight: Weight, dtype: torch.dtype) -> str:
    """With the block that the split leaves, where the name does not give it."""
    storage = weight.storage
    if not storage.is_quantised:
        return "FP16" if dtype == torch.float16 else "BF16"
    if storage.format is None or storage.scheme in _SHORT_NAMES:
        return _SHORT_NAMES.get(storage.scheme, storage.label)
    return f"{storage.label.split()[0]} {storage.format.block[0]}x{storage.format.block[1]}"
