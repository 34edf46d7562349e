"""`load_state_dict` outside our own layers: plain linears that meet a quantised weight, and tied parameters."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter

from anygemm.core.dtypes import FLOAT_DTYPES, FP8
from anygemm.core.errors import ArgumentError
from anygemm.formats.records import FP8_MAX
from anygemm.nn.checkpoints import check_together
from anygemm.nn.frozen import LAYER, SCALES, SUFFIX, WEIGHT
from anygemm.nn.stacked import projections, thaw_for


@functools.cache
def guard_plain_linears() -> None:
    """Make `torch.nn.Linear` refuse a quantised weight, whose codes it would take for values with `strict=False`.

    Torch has no global hook for loading. A tensor subclass in the state dict would not survive a file, and breaks
    offloading and `torch.compile`.
    """
    wrapped = vars(torch.nn.Linear).get("_load_from_state_dict")

    def load(layer: torch.nn.Linear, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        is_float = getattr(state_dict.get(prefix + WEIGHT), "dtype", None) in FLOAT_DTYPES
        if prefix + SCALES in state_dict and _is_plain(layer) and not (is_float or layer._load_state_dict_pre_hooks):
            remedy = "Call anygemm.nn.convert on the model first, with the checkpoint's weight_dtype."
            raise _dropped_scales("a torch.nn.Linear", prefix + WEIGHT, remedy)
        proceed = wrapped.__get__(layer) if wrapped else super(torch.nn.Linear, layer)._load_from_state_dict
        proceed(state_dict, prefix, *args, **kwargs)

    torch.nn.Linear._load_from_state_dict = load  # type: ignore[method-assign, assignment]


def check_dropped_keys(model: Module, keys: Iterable[str]) -> None:
    """For `from_pretrained`, which casts FP8 codes into plain linears without calling their `load_state_dict`."""
    base = f"{getattr(model, 'base_model_prefix', '')}."  # Either the model or the checkpoint may have a head.
    dropped = {key.removeprefix(base) for key in keys}
    for key, layer, weight in _plain_weights(model):
        # Codes reach at least half of FP8's range. A weight that was dequantised stays far below.
        if (key + SUFFIX).removeprefix(base) in dropped and (weight.is_meta or weight.abs().max() >= FP8_MAX / 2):
            remedy = "Build the model from its config, call anygemm.nn.convert, and load the file into that."
            raise _dropped_scales(f"a plain {type(layer).__name__}", key, remedy)


def _dropped_scales(holder: str, key: str, remedy: str) -> ArgumentError:
    return ArgumentError(f"{LAYER}: {holder} cannot hold the quantised {key}, as it would drop {key}{SUFFIX}. {remedy}")


def add_load_hook(model: Module) -> None:
    """Prepare a checkpoint for what `convert` left of this model."""
    if not any(getattr(hook, "hook", None) is _prepare_entries for hook in model._load_state_dict_pre_hooks.values()):
        model.register_load_state_dict_pre_hook(_prepare_entries)


def _prepare_entries(model: Module, entries: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """It runs before anything of the model is written, on torch's own copy of the state dict."""
    _thaw_for_plain_layers(model, entries, prefix)
    if metadata.get("assign_to_params_buffers"):
        _keep_ties(model, entries, prefix)


def _thaw_for_plain_layers(model: Module, entries: dict[str, Any], prefix: str) -> None:
    """A layer that was not converted would take FP8 codes for its values."""
    for name, layer, held in _plain_weights(model):
        key = prefix + name
        if isinstance(weight := entries.get(key), torch.Tensor) and weight.dtype == FP8:
            check_together(key, weight, entries.get(key + SUFFIX))
            entries[key] = thaw_for(layer, weight, entries.pop(key + SUFFIX), held.dtype)


def _plain_weights(model: Module) -> Iterator[tuple[str, Module, torch.Tensor]]:
    """Those of linears and experts that are not ours, with their keys."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name in (WEIGHT,) if isinstance(module, torch.nn.Linear) else projections(module):
            if _is_plain(module, name):
                yield f"{path}.{name}" if path else name, module, getattr(module, name)


def _is_plain(layer: Module, name: str = WEIGHT) -> bool:
    """Whether it has a float weight, and no place for scales."""
    return getattr(layer._parameters.get(name), "dtype", None) in FLOAT_DTYPES and not hasattr(layer, name + SUFFIX)


def _keep_ties(model: Module, entries: dict[str, Any], prefix: str) -> None:
    """Checkpoints hold a tied parameter under one of its names, and `assign=True` would leave the others empty."""
    names: dict[Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(prefix + name)
    for keys in names.values():
        given = [entries[key] for key in keys if key in entries] if len(keys) > 1 else []
        if given and all(type(each) in (torch.Tensor, Parameter) and _is_same_view(each, given[0]) for each in given):
            entries.update(dict.fromkeys(keys, Parameter(given[0], requires_grad=False)))


def _is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())
