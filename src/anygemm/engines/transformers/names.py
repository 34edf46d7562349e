"""Between the tensors of a quantised checkpoint and the parameters of transformers' model."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from anygemm.core.dtypes import NVFP4_WORDS, UE8M0
from anygemm.core.errors import ArgumentError
from anygemm.core.integers import ceil_div
from anygemm.engines.transformers.row_scales import Part
from anygemm.export.schemes import FP8_ROWS, MXFP4, NVFP4, Scheme
from anygemm.formats.operands import full_scale_shape
from anygemm.formats.records import values_per_item
from anygemm.models.modules import Tensor
from anygemm.nn.frozen import SUFFIX

_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_BYTES = ("U8", "I8")
_SCALE_NAMES = (".weight_scale_inv", ".weight_scale", ".scale", SUFFIX, "_scale")
_GLOBAL_SCALE_NAMES = (".weight_scale_2", ".weight_global_scale")
_UNAPPLIED = (".pre_quant_scale", ".weight_g_idx")
_GRANITE_STACK = r"block_sparse_moe\.input_linear\.weight"
_SCALE_DTYPES = {"U8": torch.uint8, "F8_E8M0": UE8M0}  # Floats are loaded as FP32.


class Stored(NamedTuple):
    scheme: Scheme
    scale_dtype: torch.dtype


def load_conversions(conversions: list[Any], model: Any) -> list[Any]:
    """The model's own, after those that give every spelling of data and scales one name."""
    spellings = [
        WeightRenaming(r"\.weight_packed$", ".weight"),
        WeightRenaming(r"\.weight_scale$", ".weight" + SUFFIX),
        WeightRenaming(r"_proj_scale$", "_proj" + SUFFIX),
    ]
    if not any(name.endswith(".scale") for name, _ in model.named_parameters()):
        spellings.append(WeightRenaming(r"\.scale$", ".weight" + SUFFIX))
    return spellings + conversions + granite_conversions(conversions)


def granite_conversions(conversions: list[Any]) -> list[Any]:
    """Engines take Granite's quantised experts only one by one, and transformers has no rule that stacks them."""
    if not any(_GRANITE_STACK in each.source_patterns for each in conversions):
        return []
    gate, up, down = (f".experts.*.{name}.weight" for name in ("gate_proj", "up_proj", "down_proj"))
    return [
        WeightConverter([gate, up], ".experts.gate_up_proj", [MergeModulelist(dim=0), Concatenate(dim=1)]),
        WeightConverter([down], ".experts.down_proj", [MergeModulelist(dim=0)]),
    ]


def find_stored(
    model: Any, files: list[str] | None, fp8: list[Scheme]
) -> tuple[dict[str, Stored], dict[str, list[Part]]]:
    """The model's parameters that the files hold quantised, and the parts of those whose scales we read ourselves.

    Raises if one would not be loaded as it was meant.
    """
    tensors, parameters = _read_headers(files), model.state_dict()
    conversions = load_conversions(get_model_conversion_mapping(model), model)
    renamings, converters = (
        [each for each in conversions if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
    )

    def rename(key: str) -> Any:
        return rename_source_key(key, renamings, converters, model.base_model_prefix, parameters)

    stored: dict[str, Stored] = {}
    names, parts = {}, defaultdict(list)
    for key, tensor in tensors.items():
        if key.endswith(_UNAPPLIED):
            raise ArgumentError(f"the checkpoint has {key}, which anygemm's layers do not apply")
        is_fp4 = tensor.dtype in _BYTES and key.endswith((".weight", ".weight_packed", "_proj"))
        if not (is_fp4 or (tensor.dtype == "F8_E4M3" and not key.endswith("_scale"))):
            continue
        if (first := _EXPERT.sub("0", key)) not in names:  # Renaming is slow, and a layer's experts share a parameter.
            names[first] = rename(first)
        name, pattern = names[first] if names[first][1] or first == key else rename(key)
        if name not in parameters:  # A layer for speculative decoding is not.
            continue
        scales = _find_beside(key, tensors, _SCALE_NAMES, "scales")
        scheme, place = _fitting_scheme(key, tensor, tensors[scales], [MXFP4, NVFP4] if is_fp4 else fp8), (0, 0)
        if pattern:
            converter = next(each for each in converters if pattern in each.source_patterns)
            _check_conversion(key, tensor, scheme, converter)
            place = int(next(iter(_EXPERT.findall(key)), 0)), converter.source_patterns.index(pattern)
        found = Stored(scheme, _SCALE_DTYPES.get(tensors[scales].dtype, torch.float32))
        if scheme in (NVFP4, FP8_ROWS):
            found = Stored(scheme, NVFP4_WORDS if is_fp4 else torch.float32)
            parts[name].append(Part(*place, tensor.shape[:-1], scales, _find_global(key, tensors) if is_fp4 else None))
        if stored.setdefault(name, found) != found:
            raise ArgumentError(f"{key} differs in format from the other weights of {name}")
    return stored, dict(parts)


def _read_headers(files: list[str] | None) -> dict[str, Tensor]:
    if not files or any(Path(file).suffix != ".safetensors" for file in files):
        raise ArgumentError("anygemm loads a quantised checkpoint only from safetensors files")
    tensors: dict[str, Tensor] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            tensors |= {key: Tensor(tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()}
    return tensors


def _find_beside(key: str, tensors: dict[str, Tensor], endings: tuple[str, ...], what: str) -> str:
    """transformers would go on with uninitialised memory in place of missing scales."""
    module = key.removesuffix("_packed").removesuffix(".weight")
    if (name := next((module + end for end in endings if module + end in tensors), None)) is None:
        raise ArgumentError(f"the checkpoint has the quantised {key}, but no {what} for it")
    return name


def _find_global(key: str, tensors: dict[str, Tensor]) -> str:
    name = _find_beside(key, tensors, _GLOBAL_SCALE_NAMES, "global scale")
    if not _is_by_row(tensors[name].shape, tensors[key].shape):
        raise ArgumentError(f"{name} has shape {list(tensors[name].shape)}, which does not fit {key}")
    return name


def _fitting_scheme(key: str, data: Tensor, scales: Tensor, schemes: list[Scheme]) -> Scheme:
    *leading, rows, columns = data.shape
    for scheme in schemes:
        counts = (*leading, *map(ceil_div, (rows, columns * values_per_item(scheme.dtype)), scheme.block))
        has_type = (
            scales.dtype in _SCALE_DTYPES if scheme == MXFP4 else (scales.dtype == "F8_E4M3") == (scheme == NVFP4)
        )
        if has_type and (_is_by_row(scales.shape, data.shape) if scheme == FP8_ROWS else scales.shape == counts):
            return scheme
    stated = " or ".join(scheme.label for scheme in schemes) or "a config that states no FP8"
    actual = f"{scales.dtype} {list(scales.shape)}"
    raise ArgumentError(f"the scales of {key} {list(data.shape)} are {actual}, which does not fit {stated}")


def _is_by_row(scales: tuple[int, ...], data: tuple[int, ...]) -> bool:
    """Whether there is one for the tensor, or for each expert or row."""
    try:
        counts = full_scale_shape("from_pretrained", "the scales", data, scales)
    except ArgumentError:
        return False
    return all(count in (1, length) for count, length in zip(counts, (*data[:-1], 1), strict=True))


def only_stacks(converter: Any) -> bool:
    """Whether it does nothing but stack experts and join their rows, which scales can follow."""
    is_stack = isinstance(converter.operations[0], MergeModulelist)
    return is_stack and all(isinstance(each, Concatenate) and each.dim == 1 for each in converter.operations[1:])


def _check_conversion(key: str, tensor: Tensor, scheme: Scheme, converter: Any) -> None:
    if not only_stacks(converter):
        raise ArgumentError(
            f"transformers rearranges {key} as it loads, and anygemm cannot do that to its scales. Load this model "
            "without register()"
        )
    if len(converter.operations) > 1 and tensor.shape[-2] % scheme.block[0]:
        raise ArgumentError(
            f"{key} has {tensor.shape[-2]} rows, so its scales cannot be joined with those of the next projection in "
            f"blocks of {scheme.block[0]}. Quantise the model again with a smaller --block"
        )
