"""`save_pretrained` of a model with frozen layers, as a quantised checkpoint."""

import copy
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, apply_renamings, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from anygemm.core.dtypes import FLOAT_DTYPES, FP4, FP8, NVFP4_WORDS
from anygemm.engines.transformers.global_scales import split_global_scales
from anygemm.engines.transformers.names import granite_conversions, only_stacks
from anygemm.export.loaders import engines_name
from anygemm.export.schemes import COMPRESSED_TENSORS, FP8_ROWS, MXFP4, NVFP4, Scheme
from anygemm.formats.records import WHOLE_AXIS, values_per_item
from anygemm.nn import stacked
from anygemm.nn.converted import Converted
from anygemm.nn.frozen import SUFFIX
from anygemm.nn.pretrained import with_weights
from anygemm.runtime.operation import logger


def quantised_twin(model: Any, layers: dict[str, Converted], arguments: dict[str, Any]) -> Module | None:
    """A copy whose config states the format, with its tensors put in `arguments`. None if no config could state it."""
    if not isinstance(model, PreTrainedModel):
        return None
    twin = _twin_or_obstacle(model, layers, arguments)
    if isinstance(twin, Module):
        return twin
    logger.warning("save_pretrained: frozen layers are written dequantised, as %s.", twin)
    return None


def _twin_or_obstacle(model: Any, layers: dict[str, Converted], arguments: dict[str, Any]) -> Module | str:
    if model.dtype not in FLOAT_DTYPES or hasattr(model, "hf_quantizer"):
        return "the model has another quantiser, or is not in BF16, FP16 or FP32"
    if any(map(_could_be_misread, layers.values())):
        return "an engine could not tell these experts from their transposes"
    entries = dict(arguments.get("state_dict") or model.state_dict())
    keys = [prefix + name for prefix, layer in layers.items() for name in layer._weight_names]
    if (scheme := _common_scheme(layers, keys, entries)) is None:
        return "they differ in format, share a weight, or are not plain tensors in a format that a config can state"
    for key in keys if scheme in (FP8_ROWS, NVFP4) else ():  # A scale for each row can be cut as the rows are.
        scales = entries[key + SUFFIX]
        scales = scales.view(torch.int32) if scheme == NVFP4 else scales.float()
        entries[key + SUFFIX] = scales.expand(*entries[key].shape[:-1], -1).contiguous()
    conversions = _conversions(model) if arguments.get("save_original_format", True) else []
    granite = granite_conversions(conversions)
    stacking = [each for each in conversions + granite if isinstance(each, WeightConverter) and _reverts(each, keys)]
    if not all(map(only_stacks, stacking)):
        return "transformers rearranges their weights, and their scales cannot follow"
    others = [each for each in conversions if each not in stacking and not (granite and _reverts(each, keys))]
    is_whole = all(_has_whole_blocks(key, entries[key], scheme) for key in keys)
    stacking = stacking if is_whole else []  # Scale blocks would straddle the projections that it cuts apart.

    twin: Any = with_weights(model, {})
    twin._weight_conversions = others + stacking + [_for_scales(each) for each in stacking]
    entries = revert_weight_conversion(twin, remove_tied_weights_from_state_dict(entries, model))
    keeps_stacks = any(key.endswith("_proj" + SUFFIX) for key in entries)
    if scheme == NVFP4 and (keeps_stacks or not is_whole):
        return "loaders take no NVFP4 in stacked experts or partial blocks"
    if scheme == NVFP4 and (module := split_global_scales(entries, _quantised_modules(entries))):
        return f"{module} would be rounded by the one global scale that engines keep for the projections they fuse"
    arguments["state_dict"], twin._weight_conversions = _with_part_names(entries, scheme), []

    left = _left(model, layers, others)
    has_float_experts = any(name.endswith(".experts") for name in left)
    needs_anygemm = not is_whole or keeps_stacks or (bool(granite) and bool(stacking))
    twin.config = copy.deepcopy(model.config)
    needs_anygemm |= scheme in COMPRESSED_TENSORS and has_float_experts
    needs_anygemm |= scheme == NVFP4 and bool(stacking)  # transformers misreads such experts, with no error.
    twin.config.quantization_config = scheme.config(left, needs_anygemm)
    return twin  # type: ignore[no-any-return]


def _could_be_misread(layer: Any) -> bool:
    """Engines expect gpt-oss's experts transposed, and only a shape that differs makes them refuse ours."""
    if not getattr(layer, "is_transposed", False):
        return False
    rows, columns = getattr(layer, stacked.projections(layer)[0]).shape[-2:]
    return bool(rows == columns)


def _common_scheme(layers: dict[str, Converted], keys: list[str], entries: dict[str, Any]) -> Scheme | None:
    schemes = {Scheme(layer._weight_dtype, layer.block) for layer in layers.values()}
    scheme, *others = {FP8_ROWS if each.block[1] == WHOLE_AXIS else each for each in schemes}
    pairs: list[Any] = [entries.get(key + end) for key in keys for end in ("", SUFFIX)]
    if others or not all(type(each) is torch.Tensor and not each.is_meta for each in pairs):
        return None
    is_shared = len({each.data_ptr() for each in pairs}) < len(pairs)
    if scheme.dtype == FP4:
        dtypes = torch.uint8, {MXFP4: torch.uint8, NVFP4: NVFP4_WORDS}.get(scheme)
        return scheme if not is_shared and all(each.dtype == dtypes[i % 2] for i, each in enumerate(pairs)) else None
    return scheme if not is_shared and all(each.dtype == FP8 for each in pairs[::2]) else None


def _quantised_modules(entries: dict[str, Any]) -> list[str]:
    return [key.removesuffix(".weight" + SUFFIX) for key in entries if key.endswith(".weight" + SUFFIX)]


def _conversions(model: Any) -> list[Any]:
    """Those that `save_pretrained` would revert."""
    used: list[Any] | None = getattr(model, "_weight_conversions", None)
    if used is not None:
        return used
    return [
        each for each in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(each, PrefixChange)
    ]


def _reverts(conversion: Any, keys: list[str]) -> bool:
    reverse = conversion.reverse_transform()
    return any(reverse.rename_source_key(key)[1] is not None for key in keys)


def _has_whole_blocks(key: str, data: torch.Tensor, scheme: Scheme) -> bool:
    rows, columns = data.shape[-2:]
    return scheme.divides(rows // 2 if key.endswith(".gate_up_proj") else rows, columns * values_per_item(scheme.dtype))


def _for_scales(converter: Any) -> Any:
    sides = converter._original_source_patterns, converter._original_target_patterns
    return converter.copy(*([name + SUFFIX for name in side] for side in sides), operations=converter.operations)


def _with_part_names(entries: dict[str, Any], scheme: Scheme) -> dict[str, Any]:
    modules = _quantised_modules(entries)
    ends = dict(zip(("weight", "weight" + SUFFIX), scheme.parts, strict=True))
    names = {f"{module}.{old}": f"{module}.{new}" for module in modules for old, new in ends.items()}
    return {names.get(key, key): tensor for key, tensor in entries.items()}


def _left(model: Module, layers: dict[str, Converted], conversions: list[Any]) -> list[str]:
    """The modules with float matrices, by transformers' names, the checkpoint's and engines'."""
    renamings = [each.reverse_transform() for each in conversions[::-1] if not isinstance(each, WeightConverter)]
    names = []
    for name, module in model.named_modules(remove_duplicate=False):
        is_matrix = getattr(module._parameters.get("weight"), "ndim", 0) == 2
        if f"{name}." not in layers and (is_matrix or stacked.holds_experts(name, module)):
            names += [name, apply_renamings(f"{name}.weight", renamings).removesuffix(".weight")]
    frozen = {engines_name(prefix.removesuffix(".")) for prefix in layers}
    return list(dict.fromkeys(names + [name for name in map(engines_name, names) if name not in frozen]))
