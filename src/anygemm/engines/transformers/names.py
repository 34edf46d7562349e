"""Between the tensors of a quantised checkpoint and the parameters of transformers' model."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from anygemm.core.dtypes import UE8M0
from anygemm.core.errors import ArgumentError
from anygemm.core.integers import ceil_div
from anygemm.export.schemes import MXFP4, Scheme
from anygemm.models.modules import Tensor
from anygemm.nn.frozen import SUFFIX

_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_BYTES = ("U8", "I8")
_SCALE_NAMES = (".weight_scale_inv", ".weight_scale", ".scale")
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


def find_stored(model: Any, files: list[str] | None, fp8: Scheme) -> dict[str, Stored]:
    """The model's parameters that the files hold quantised. Raises if one would not be loaded as it was meant."""
    tensors, parameters = _read_headers(files), model.state_dict()
    conversions = load_conversions(get_model_conversion_mapping(model), model)
    renamings, converters = (
        [each for each in conversions if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
    )

    def rename(key: str) -> Any:
        return rename_source_key(key, renamings, converters, model.base_model_prefix, parameters)

    stored, names = {}, {}
    for key, tensor in tensors.items():
        is_fp4 = tensor.dtype in _BYTES and key.endswith((".weight", ".weight_packed", "_proj"))
        if not (is_fp4 or tensor.dtype == "F8_E4M3"):
            continue
        scheme, first = MXFP4 if is_fp4 else fp8, _EXPERT.sub("0", key)
        if first not in names:  # Renaming is slow, and all of a layer's experts go to one parameter.
            names[first] = rename(first)
        name, pattern = names[first] if names[first][1] or first == key else rename(key)
        if name in parameters:  # A layer for speculative decoding is not.
            if pattern:
                _check_conversion(
                    key, tensor, scheme, next(each for each in converters if pattern in each.source_patterns)
                )
            stored[name] = Stored(scheme, _SCALE_DTYPES.get(_find_scales(key, tensors, scheme).dtype, torch.float32))
    return stored


def _read_headers(files: list[str] | None) -> dict[str, Tensor]:
    from safetensors import safe_open

    if not files or any(Path(file).suffix != ".safetensors" for file in files):
        raise ArgumentError("anygemm loads a quantised checkpoint only from safetensors files")
    tensors: dict[str, Tensor] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            tensors |= {key: Tensor(tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()}
    return tensors


def _find_scales(key: str, tensors: dict[str, Tensor], scheme: Scheme) -> Tensor:
    """transformers would go on with uninitialised memory in place of missing ones."""
    module = key.removesuffix("_packed").removesuffix(".weight")
    names = [module + end for end in (*_SCALE_NAMES, SUFFIX, "_scale")]
    if (scales := next((tensors[name] for name in names if name in tensors), None)) is None:
        raise ArgumentError(f"the checkpoint has the quantised {key}, but no scales for it")
    *leading, rows, columns = tensors[key].shape
    shape = (*leading, *map(ceil_div, (rows, columns * (2 if scheme == MXFP4 else 1)), scheme.block))
    if scales.shape != shape or (scheme == MXFP4 and scales.dtype not in _SCALE_DTYPES):
        actual = f"{scales.dtype} {list(scales.shape)}"
        raise ArgumentError(f"the scales of {key} are {actual}, which does not fit {scheme.label}: {list(shape)}")
    return scales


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
