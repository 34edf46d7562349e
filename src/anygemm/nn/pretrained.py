"""Make Hugging Face's `save_pretrained` write frozen layers in floating point, and `from_pretrained` refuse FP8 ones.

Left alone, the latter casts FP8 weights into plain linears and only warns about the scales that it drops.
A layer cannot see the model above it, so the methods are wrapped on the libraries' base classes. That happens only in a
process that has a frozen layer, or that has called `register`, and changes nothing for a model and a
checkpoint without one.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module, Parameter

from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.nn.converted import Converted, frozen_layers
from anygemm.nn.frozen import SUFFIX, explicit_scales
from anygemm.nn.loading import check_dropped_keys
from anygemm.nn.pairing import half_loaded
from anygemm.nn.stacked import thaw_for

Weights = dict[tuple[Module, str], Parameter]  # By their layers and names.
# Given a model, its frozen layers and the arguments of `save_pretrained`, one may give a model to save as it is.
quantised_savers: list[Callable[[Any, dict[str, Converted], dict[str, Any]], Module | None]] = []

_BASE_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "huggingface_hub.hub_mixin": "PyTorchModelHubMixin",
}


def wrap_imported() -> None:
    for module, name in _BASE_CLASSES.items():
        if (base := getattr(sys.modules.get(module), name, None)) is not None:
            _wrap(base)


@functools.cache
def _wrap(base: Any) -> None:
    save: Callable[..., Any] = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        layers = _layers_to_thaw(model)
        if not layers:
            return save(model, *args, **kwargs)
        call, dtype = inspect.signature(save).bind(model, *args, **kwargs), _float_dtype(model)
        for saver in quantised_savers:
            if (twin := saver(model, layers, call.arguments)) is not None:
                return save(twin, *call.args[1:], **call.kwargs)
        if (given := call.arguments.get("state_dict")) is None:
            weights = _thaw_layers(layers, dtype)
        else:
            call.arguments["state_dict"] = _thaw_entries(given, layers, dtype)
            weights = {(each, name): _placeholder(dtype) for each in layers.values() for name in each._weight_names}
        return save(with_weights(model, weights), *call.args[1:], **call.kwargs)

    base.save_pretrained = save_pretrained
    if base.__name__ == "PreTrainedModel" and inspect.ismethod(base.from_pretrained):  # A test may have mocked it.
        _wrap_from_pretrained(base)


def _wrap_from_pretrained(base: Any) -> None:
    load: Callable[..., Any] = base.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(cls: type, /, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, report = load(cls, *args, output_loading_info=True, **kwargs)
        check_dropped_keys(model, (report or {}).get("unexpected_keys", ()))
        return (model, report) if output_loading_info else model

    base.from_pretrained = classmethod(from_pretrained)


def _layers_to_thaw(model: Any) -> dict[str, Converted]:
    """The frozen layers that `from_pretrained` would build as plain ones, by the prefix of their keys."""
    if not isinstance(model, Module) or getattr(model, "_hf_peft_config_loaded", False):  # Only adapters are saved.
        return {}
    layers = frozen_layers(model)
    for prefix, layer in layers.items():
        layer._check_whole(prefix)
    rebuilt = frozen_layers(_rebuild(model)) if layers else {}
    return {prefix: layer for prefix, layer in layers.items() if prefix not in rebuilt}


def _rebuild(model: Any) -> Module:
    """The model as its own class builds it from its configuration, which may be with frozen layers."""
    kind = type(model)
    try:
        with torch.device("meta"):
            if hasattr(model, "_hub_mixin_config"):
                rebuilt: Module = kind(**model._hub_mixin_config or {})
            elif hasattr(kind, "from_config"):
                rebuilt = kind.from_config(model.config)
            else:
                rebuilt = kind(copy.deepcopy(model.config))
    except Exception:  # noqa: BLE001 - the constructor is the user's, and may need more than the configuration.
        return Module()
    return rebuilt


def _float_dtype(model: Module) -> torch.dtype:
    dtypes = (tensor.dtype for name, tensor in model.named_parameters() if not name.endswith(SUFFIX))
    return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), torch.float32)


def _thaw_layers(layers: dict[str, Converted], dtype: torch.dtype) -> Weights:
    by_weight: dict[torch.Tensor, Parameter] = {}  # Shared weights stay shared.
    for prefix, layer in layers.items():
        for name in layer._weight_names:
            if (weight := getattr(layer, name)) not in by_weight:
                scales = getattr(layer, name + SUFFIX)
                by_weight[weight] = Parameter(_values(prefix + name, layer, weight, scales, dtype))
    return {(layer, name): by_weight[getattr(layer, name)] for layer in layers.values() for name in layer._weight_names}


def _thaw_entries(given: dict[str, Any], layers: dict[str, Converted], dtype: torch.dtype) -> dict[str, Any]:
    entries = dict(given)
    for prefix, layer in layers.items():
        for key in (prefix + name for name in layer._weight_names):
            weight, scales = entries.get(key), entries.pop(key + SUFFIX, None)
            if weight is not None and weight.dtype not in FLOAT_DTYPES:
                entries[key] = _values(key, layer, weight, scales, dtype)
            elif scales is not None:
                raise half_loaded(key)
    return entries


def _values(
    key: str, layer: Converted, weight: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """On the CPU, as the GPU may have room for the quantised model only."""
    if scales is None:
        raise half_loaded(key + SUFFIX)
    if weight.is_meta or scales.is_meta:
        expected = "be in memory: load it, or move the model off its offload"
        raise bad_argument("save_pretrained", key, expected, "a tensor on the meta device")
    return thaw_for(layer, weight, explicit_scales(weight, scales, layer.block), dtype).cpu()


def _placeholder(dtype: torch.dtype) -> Parameter:
    """The given state dict is what is saved. The model only has to name the dtype."""
    return Parameter(torch.empty(0, dtype=dtype, device="meta"))


def with_weights(module: Module, weights: Weights) -> Module:
    """A shallow copy with these float weights, so that the model itself can go on serving."""
    twin = object.__new__(type(module))
    children = {
        name: None if child is None else with_weights(child, weights) for name, child in module._modules.items()
    }
    vars(twin).update(vars(module), _modules=children)
    if isinstance(module, Converted) and (module, module._weight_names[0]) in weights:
        floats = {name: weights[module, name] for name in module._weight_names}
        vars(twin)["_parameters"] = module._parameters | floats | {name + SUFFIX: None for name in floats}
        vars(twin)["_pairings"] = {}
    return twin
