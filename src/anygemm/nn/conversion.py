"""`convert`: turn a model's linears into `Linear`s, and its stacked experts into `Experts`."""

import fnmatch
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch.nn import Module, Parameter

from anygemm.core.checks import check_dtype, check_flag
from anygemm.core.dtypes import FLOAT_DTYPES, FP4_DTYPES, FP8
from anygemm.core.errors import bad_argument
from anygemm.formats.records import Block
from anygemm.nn import stacked
from anygemm.nn.adapters import wrap_adapter
from anygemm.nn.converted import Converted
from anygemm.nn.experts import Experts
from anygemm.nn.frozen import SUFFIX, WEIGHT, check_format, freeze
from anygemm.nn.layer import Linear
from anygemm.nn.loading import add_load_hook
from anygemm.nn.pairing import Pairing
from anygemm.nn.readers import modules_whose_weight_is_read
from anygemm.nn.sharded import freeze_sharded, is_sharded, managed_by_fsdp
from anygemm.runtime.operation import logger

_NAME = "nn.convert"

Model = TypeVar("Model", bound=Module)
Skip = str | Iterable[str] | Callable[[str, torch.nn.Linear], bool]


def convert(
    model: Model,
    *,
    trainable: bool = False,
    skip: Skip = (),
    block: Block | None = None,
    weight_dtype: torch.dtype = FP8,
    scale_dtype: torch.dtype | None = None,
) -> Model:
    """Turn a model's `torch.nn.Linear`s into `Linear`s, and transformers' stacked experts into `Experts`, in place.

    A layer that would no longer work, or no longer be tied, is left as it is and named in a warning. The share of the
    parameters that is converted is logged too, as a warning if any layer was left. An error changes nothing.

    Hooks and references to the modules stay valid, and linears that shared a weight still do. With `trainable`, the
    parameters stay the same objects, and frozen layers stay frozen. While freezing, both forms of all weights are in
    memory for a moment.

    Args:
        model: Any module, on any device, the meta device included.
        trainable: Keep the float parameters, and quantise them in each call. Otherwise they are frozen as FP8.
        skip: Layers to leave alone. Names or shell patterns, each of which matches whole parts of a dotted name
            ("lm_head", "layers.0", "*_gate"), or a function of the name and the linear. For experts, it
            gets a linear on the meta device in the shape of each of their projections.
        block: The rows and columns that share a scale in a checkpoint, and in a frozen weight. By default 128x128,
            or that of a layer that is already ours; and 1x32 for FP4. FP8 may take (1, None) for a scale in each row,
            or (None, None) for one in each matrix.
        weight_dtype: `torch.float4_e2m1fn_x2` freezes them as MXFP4 instead.
        scale_dtype: As for `Linear`: with it, weights are frozen as NVFP4 or MXFP8.

    Returns:
        `model`.
    """
    if not isinstance(model, Module):
        raise bad_argument(_NAME, "model", "be a torch.nn.Module", type(model).__name__)
    trainable = check_flag(_NAME, "trainable", trainable)
    keeps_blocks = block is None and weight_dtype == FP8
    sides = check_format(_NAME, block, weight_dtype, scale_dtype, trainable)
    is_skipped = _as_filter(skip)
    names: dict[Any, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        is_done = isinstance(module, Converted) and (trainable or module._is_frozen)
        if (isinstance(module, torch.nn.Linear) or stacked.holds_experts(name, module)) and not is_done:
            names[module].append(name)
    wanted = [
        layer for layer in names if not any(is_skipped(name, each) for name in names[layer] for each in _linears(layer))
    ]
    obstacles = find_obstacles(model, wanted, trainable)
    layers = [layer for layer in wanted if layer not in obstacles]

    for layer in layers:
        for name, parameter in layer.named_parameters(names[layer][0], recurse=False):
            check_dtype(_NAME, name, parameter.dtype, FLOAT_DTYPES)
    blocks = {weight: sides for layer in layers for weight in weights_of(layer)}
    for layer in layers:
        if keeps_blocks and isinstance(layer, Converted):
            blocks |= dict.fromkeys(weights_of(layer), layer.block)
    owners = {weight: layer for layer in (() if trainable else layers) for weight in weights_of(layer)}
    frozen = {
        weight: freeze_sharded(weight, blocks[weight], weight_dtype, scale_dtype)
        if is_sharded(weight)
        else freeze(stacked.as_multiplied(layer, weight), blocks[weight], weight_dtype, scale_dtype)
        for weight, layer in owners.items()
    }
    adopt(model, {layer: blocks[weights_of(layer)[0]] for layer in layers}, frozen)
    for layer in layers:
        layer._scale_dtype = scale_dtype
    for obstacle in dict.fromkeys(obstacles.values()):
        left = ", ".join(names[layer][0] or "the model" for layer in obstacles if obstacles[layer] == obstacle)
        logger.warning("%s: not converted, as %s: %s. Pass them in skip to silence this.", _NAME, obstacle, left)
    converted, total = _count_parameters(model)
    level, share = logging.WARNING if obstacles else logging.INFO, f"{converted / (total or 1):.1%}"
    logger.log(level, "%s: %s of the model's %s parameters are converted.", _NAME, share, f"{total:,}")
    return model


def adopt(
    model: Module, blocks: Mapping[Any, tuple[int, int]], frozen: Mapping[Any, tuple[Parameter, Parameter]]
) -> None:
    """Convert the layers that `blocks` has. Those of their weights that `frozen` has become its pairs."""
    pairings: dict[torch.Tensor, Pairing] = defaultdict(Pairing)  # Layers that share a weight are half loaded together.
    for layer, block in blocks.items():
        if isinstance(layer, torch.nn.Linear):
            layer.__class__ = Linear  # Hooks, and every reference to the module, stay valid.
            Linear._adopt(layer, block, frozen.get(layer.weight), pairings[layer.weight])  # type: ignore[arg-type]
        else:
            Experts.adopt(layer, block, frozen)
    if not isinstance(model, Converted):
        add_load_hook(model)
    for module in model.modules():
        wrap_adapter(module)


def weights_of(layer: Module) -> list[Parameter]:
    return [
        getattr(layer, name)
        for name in ((WEIGHT,) if isinstance(layer, torch.nn.Linear) else stacked.projections(layer))
    ]


def _linears(layer: Module) -> list[torch.nn.Linear]:
    """What a `skip` function is shown of a layer."""
    if isinstance(layer, torch.nn.Linear):
        return [layer]
    stacks = [stacked.as_multiplied(layer, each) for each in layer.parameters(recurse=False) if each.ndim == 3]
    return [torch.nn.Linear(each.shape[-1], each.shape[-2], False, "meta") for each in stacks]


def _count_parameters(model: Module) -> tuple[int, int]:
    """Those of converted layers, and all. Scales are none, and a byte of FP4 is two."""
    counts, converted = {}, set()
    for module in model.modules():
        is_ours = isinstance(module, Converted)
        for name, parameter in module.named_parameters(recurse=False):
            if not (name.endswith(SUFFIX) or torch.nn.parameter.is_lazy(parameter)):
                counts[parameter] = parameter.numel() * (2 if is_ours and parameter.dtype in FP4_DTYPES else 1)
                converted |= {parameter} if is_ours else set()
    return sum(map(counts.__getitem__, converted)), sum(counts.values())


def _as_filter(skip: Skip) -> Callable[[str, torch.nn.Linear], bool]:
    if callable(skip) and not isinstance(skip, (Module, type)):
        return skip
    patterns: list[Any] = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise bad_argument(_NAME, "skip", "be names or a function of (name, linear)", repr(skip))
    return lambda name, _: any(matches(name, pattern) for pattern in patterns)


def matches(name: str, pattern: str) -> bool:
    """Whether a shell pattern matches whole parts of a dotted name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def find_obstacles(model: Module, layers: list[Any], trainable: bool) -> dict[Module, str]:
    """Why some of these linears and experts cannot be converted."""
    obstacles: dict[Module, str] = {}
    for layer in layers:
        if not isinstance(layer, torch.nn.Linear):
            if not isinstance(layer, Experts) and (obstacle := stacked.find_obstacle(layer)):
                obstacles[layer] = obstacle
        elif type(layer) not in (torch.nn.Linear, Linear) or "forward" in vars(layer):
            obstacles[layer] = "they are subclasses or have a forward of their own"
        elif type(layer.weight) is not Parameter and not (
            is_sharded(layer.weight) and isinstance(layer.weight, Parameter)
        ):
            obstacles[layer] = "their weights are not plain parameters"
    if trainable:
        return obstacles  # The parameters stay as they are for whoever else uses them.

    managed = managed_by_fsdp(model)
    obstacles = {layer: "FSDP holds their weights already" for layer in layers if layer in managed} | obstacles
    converted = set(layers) - set(obstacles)
    for parent in model.modules():
        for child in modules_whose_weight_is_read(parent):
            if child in converted and isinstance(child, torch.nn.Linear):
                obstacles[child] = "their parents read their weights"
    converted -= set(obstacles)
    held = {tensor for module in model.modules() if module not in converted for tensor in module.parameters(False)}
    tied = [layer for layer in layers if layer in converted and not held.isdisjoint(weights_of(layer))]
    return obstacles | dict.fromkeys(tied, "their weights are tied to modules that stay in floating point")
