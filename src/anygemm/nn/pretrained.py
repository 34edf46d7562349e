"""Make Hugging Face's `save_pretrained` write frozen layers in floating point, and `from_pretrained` refuse FP8 ones.

Left alone, the latter casts FP8 weights into plain linears and only warns about the scales that it drops.
A layer cannot see the model above it, so the methods are wrapped on the libraries' base classes. That happens only in a
process that has a frozen layer, and changes nothing for a model and a checkpoint without one.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module, Parameter

from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.nn.frozen import SCALES, WEIGHT, explicit_scales, thaw
from anygemm.nn.loading import check_dropped_keys
from anygemm.nn.pairing import half_loaded

if TYPE_CHECKING:
    from anygemm.nn.layer import Linear

_BASE_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "huggingface_hub.hub_mixin": "PyTorchModelHubMixin",
}


def wrap_save_pretrained() -> None:
    """Wrap it in the libraries that are imported, and in the others when they build a model."""
    _wrap_imported()
    _watch_new_models()


@functools.cache
def _watch_new_models() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_wrap_imported)


def _wrap_imported(*_: object) -> None:
    if torch.compiler.is_dynamo_compiling():  # A slice of a ModuleList registers modules.
        return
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
        if (given := call.arguments.get("state_dict")) is None:
            weights = _thaw_layers(layers, dtype)
        else:
            call.arguments["state_dict"] = _thaw_entries(given, layers, dtype)
            weights = {layer: _placeholder(layer, dtype) for layer in layers.values()}
        return save(_with_weights(model, weights), *call.args[1:], **call.kwargs)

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


def _layers_to_thaw(model: Any) -> dict[str, "Linear"]:
    """The frozen layers that `from_pretrained` would build as plain linears, by the prefix of their keys."""
    if not isinstance(model, Module) or getattr(model, "_hf_peft_config_loaded", False):  # Only adapters are saved.
        return {}
    layers = _frozen_layers(model)
    for prefix, layer in layers.items():
        if missing := layer._find_missing():
            raise half_loaded(missing, prefix)
    rebuilt = _frozen_layers(_rebuild(model)) if layers else {}
    return {prefix: layer for prefix, layer in layers.items() if prefix not in rebuilt}


def _frozen_layers(model: Module) -> dict[str, "Linear"]:
    from anygemm.nn.layer import Linear  # It imports this module.

    modules = model.named_modules(remove_duplicate=False)
    return {
        f"{name}.": each for name, each in modules if isinstance(each, Linear) and each.weight_scale_inv is not None
    }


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
    dtypes = (tensor.dtype for name, tensor in model.named_parameters() if not name.endswith(SCALES))
    return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), torch.float32)


def _thaw_layers(layers: dict[str, "Linear"], dtype: torch.dtype) -> dict[Module, Parameter]:
    by_weight: dict[torch.Tensor, Parameter] = {}  # Shared weights stay shared.
    for prefix, layer in layers.items():
        if layer.weight not in by_weight:
            by_weight[layer.weight] = Parameter(_values(prefix, layer, layer.weight, layer.weight_scale_inv, dtype))
    return {layer: by_weight[layer.weight] for layer in layers.values()}


def _thaw_entries(given: dict[str, Any], layers: dict[str, "Linear"], dtype: torch.dtype) -> dict[str, Any]:
    entries = dict(given)
    for prefix, layer in layers.items():
        weight, scales = entries.get(prefix + WEIGHT), entries.pop(prefix + SCALES, None)
        if weight is not None and weight.dtype not in FLOAT_DTYPES:
            entries[prefix + WEIGHT] = _values(prefix, layer, weight, scales, dtype)
        elif scales is not None:
            raise half_loaded(WEIGHT, prefix)
    return entries


def _values(
    prefix: str, layer: "Linear", weight: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """On the CPU, as the GPU may have room for the quantised model only."""
    if scales is None:
        raise half_loaded(SCALES, prefix)
    if weight.is_meta or scales.is_meta:
        expected = "be in memory: load it, or move the model off its offload"
        raise bad_argument("save_pretrained", prefix + WEIGHT, expected, "a tensor on the meta device")
    return thaw(weight, explicit_scales(weight, scales, layer.block), dtype).cpu()


def _placeholder(layer: "Linear", dtype: torch.dtype) -> Parameter:
    return Parameter(torch.empty(layer.out_features, layer.in_features, dtype=dtype, device="meta"))


def _with_weights(module: Module, weights: dict[Module, Parameter]) -> Module:
    """A shallow copy with these float weights, so that the model itself can go on serving."""
    twin = object.__new__(type(module))
    children = {
        name: None if child is None else _with_weights(child, weights) for name, child in module._modules.items()
    }
    vars(twin).update(vars(module), _modules=children)
    if module in weights:
        vars(twin)["_parameters"] = {**module._parameters, WEIGHT: weights[module], SCALES: None}
    return twin
