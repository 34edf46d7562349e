"""`convert`: turn a model's linears into `Linear`s."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.nn import Module, Parameter

from anygemm.core.checks import check_dtype, check_flag
from anygemm.core.dtypes import FLOAT_DTYPES, FP8
from anygemm.core.errors import bad_argument
from anygemm.nn.frozen import check_format, freeze
from anygemm.nn.layer import Linear
from anygemm.nn.loading import add_load_hook
from anygemm.nn.pairing import Pairing
from anygemm.nn.readers import modules_whose_weight_is_read
from anygemm.runtime.operation import logger

_NAME = "nn.convert"

Model = TypeVar("Model", bound=Module)
Skip = str | Iterable[str] | Callable[[str, torch.nn.Linear], bool]


def convert(
    model: Model,
    *,
    trainable: bool = False,
    skip: Skip = (),
    block: tuple[int, int] | None = None,
    weight_dtype: torch.dtype = FP8,
) -> Model:
    """Turn each `torch.nn.Linear` of a model into an `anygemm.nn.Linear`, in place. An error changes nothing.

    A linear that would no longer work, or no longer be tied, is left as it is and named in a warning.

    Hooks and references to the modules stay valid, and linears that shared a weight still do. With `trainable`, the
    parameters stay the same objects, and frozen layers stay frozen. While freezing, both forms of all weights are in
    memory for a moment.

    Args:
        model: Any module, on any device, the meta device included.
        trainable: Keep the float parameters, and quantise them in each call. Otherwise they are frozen as FP8.
        skip: Linears to leave alone. Names or shell patterns, each of which matches whole parts of a dotted name
            ("lm_head", "layers.0", "*_gate"), or a function of the name and the linear.
        block: The rows and columns that share a scale in a checkpoint, and in a frozen weight. By default 128x128,
            or that of a layer that is already ours; and 1x32 for FP4.
        weight_dtype: `torch.float4_e2m1fn_x2` freezes them as MXFP4 instead.

    Returns:
        `model`.
    """
    if not isinstance(model, Module):
        raise bad_argument(_NAME, "model", "be a torch.nn.Module", type(model).__name__)
    trainable = check_flag(_NAME, "trainable", trainable)
    keeps_blocks = block is None and weight_dtype == FP8
    block = check_format(_NAME, block, weight_dtype, trainable)
    is_skipped = _as_filter(skip)
    names: dict[Any, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        is_done = isinstance(module, Linear) and (trainable or module.weight_scale_inv is not None)
        if isinstance(module, torch.nn.Linear) and not is_done:
            names[module].append(name)
    wanted = [layer for layer in names if not any(is_skipped(name, layer) for name in names[layer])]
    obstacles = _find_obstacles(model, wanted, trainable)
    layers = [layer for layer in wanted if layer not in obstacles]

    for layer in layers:
        for name, parameter in layer.named_parameters(names[layer][0], recurse=False):
            check_dtype(_NAME, name, parameter.dtype, FLOAT_DTYPES)
    blocks = {layer.weight: block for layer in layers}
    blocks |= {layer.weight: layer.block for layer in layers if keeps_blocks and isinstance(layer, Linear)}
    frozen = {} if trainable else {weight: freeze(weight, blocks[weight], weight_dtype) for weight in blocks}
    pairings = {weight: Pairing() for weight in blocks}  # Layers that share a weight are half loaded together.
    for layer in layers:
        layer.__class__ = Linear  # Hooks, and every reference to the module, stay valid.
        layer._adopt(blocks[layer.weight], frozen.get(layer.weight), pairings[layer.weight])
    if not isinstance(model, Linear):
        add_load_hook(model)
    for obstacle in dict.fromkeys(obstacles.values()):
        left = ", ".join(names[layer][0] or "the model" for layer in obstacles if obstacles[layer] == obstacle)
        logger.warning("%s: not converted, as %s: %s. Pass them in skip to silence this.", _NAME, obstacle, left)
    return model


def _as_filter(skip: Skip) -> Callable[[str, torch.nn.Linear], bool]:
    if callable(skip) and not isinstance(skip, (Module, type)):
        return skip
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise bad_argument(_NAME, "skip", "be names or a function of (name, linear)", repr(skip))
    return lambda name, _: any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _find_obstacles(model: Module, layers: list[torch.nn.Linear], trainable: bool) -> dict[Module, str]:
    obstacles: dict[Module, str] = {}
    for layer in layers:
        if type(layer) not in (torch.nn.Linear, Linear) or "forward" in vars(layer):
            obstacles[layer] = "they are subclasses or have a forward of their own"
        elif type(layer.weight) is not Parameter:
            obstacles[layer] = "their weights are not plain parameters"
    if trainable:
        return obstacles  # The parameters stay as they are for whoever else uses them.

    converted = set(layers) - set(obstacles)
    for parent in model.modules():
        for child in modules_whose_weight_is_read(parent):
            if child in converted:
                obstacles[child] = "their parents read their weights"
    converted -= set(obstacles)
    held = {tensor for module in model.modules() if module not in converted for tensor in module.parameters(False)}
    tied = [layer for layer in layers if layer in converted and layer.weight in held]
    return obstacles | dict.fromkeys(tied, "their weights are tied to modules that stay in floating point")
