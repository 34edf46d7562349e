"""The checks of a checkpoint's entries for one layer. Torch would cast whatever it is given."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from anygemm.core.checks import check_dtype
from anygemm.core.dtypes import (
    FLOAT_DTYPES,
    FP4_DTYPES,
    FP8,
    NVFP4_WORDS,
    PACKED_UE8M0,
    SCALE_DTYPES,
    SCALES_PER_WORD,
    UE8M0,
)
from anygemm.core.errors import bad_argument
from anygemm.core.integers import ceil_div
from anygemm.formats import nvfp4
from anygemm.formats.operands import full_scale_shape
from anygemm.formats.stated import refuse_nvfp4_values
from anygemm.nn.converted import Converted
from anygemm.nn.frozen import LAYER, SCALES, SUFFIX, WEIGHT, spell_block
from anygemm.nn.stacked import as_multiplied

if TYPE_CHECKING:
    from anygemm.nn.layer import Linear


def check_entries(layer: "Linear", entries: dict[str, Any], prefix: str) -> None:
    """A frozen layer's weight and scales may come from different shards."""
    weight, scales = entries.get(prefix + WEIGHT), entries.get(prefix + SCALES)
    (_check_fp4 if layer.weight.dtype in FP4_DTYPES else _check_fp8)(layer, prefix, weight, scales)
    if layer.weight_scale_inv is None:
        check_together(prefix + WEIGHT, weight, scales)
    if layer.bias is not None and prefix + "bias" in entries:
        _check_entry(prefix + "bias", entries[prefix + "bias"], [layer.out_features])


def restore_axes(entries: dict[str, Any], key: str, data_shape: Sequence[int]) -> None:
    """Checkpoints leave out, or add, axes of length 1."""
    if isinstance(scales := entries.get(key), torch.Tensor) and scales.ndim != len(data_shape):
        entries[key] = scales.reshape(full_scale_shape(LAYER, key, data_shape, scales.shape))


def check_stack(key: str, weight: Any, scales: Any, layer: Converted, held: torch.Tensor) -> None:
    """The entries for one projection of all experts, which the layer holds like `held`."""
    block, is_frozen, is_fp4 = layer.block, layer._is_frozen, held.dtype in FP4_DTYPES
    held = held if is_frozen else as_multiplied(layer, held)
    shape = [*held.shape[:-1], held.shape[-1] * (2 if is_fp4 else 1)]
    if weight is not None and scales is None and getattr(weight, "dtype", None) in FLOAT_DTYPES:
        _check_entry(key, weight, list(as_multiplied(layer, torch.empty(shape, device="meta")).shape))
    elif weight is not None:
        _check_entry(key, weight, list(held.shape), FP4_DTYPES if is_fp4 else (FP8,))
    if scales is not None and is_fp4 and layer._scale_dtype == FP8:
        _check_words(key + SUFFIX, scales, shape)
    elif scales is not None:
        counts = [shape[0], *map(ceil_div, shape[1:], block)]
        floats = FLOAT_DTYPES if not is_fp4 or layer._scale_dtype == torch.float32 else ()
        _check_entry(key + SUFFIX, scales, counts, (*floats, torch.uint8, UE8M0), _for_block(layer))
    if not is_frozen:
        check_together(key, weight, scales)


def check_together(key: str, weight: torch.Tensor | None, scales: torch.Tensor | None) -> None:
    if (weight is not None and weight.dtype == FP8) != (scales is not None):
        expected = "come together, as a layer with a float weight holds their product"
        raise bad_argument(LAYER, f"an FP8 {key} and {key}{SUFFIX}", expected, "only one")


def _check_fp8(layer: "Linear", prefix: str, weight: torch.Tensor | None, scales: torch.Tensor | None) -> None:
    shape = [layer.out_features, layer.in_features]
    if weight is not None:
        _check_entry(prefix + WEIGHT, weight, shape, (FP8, *FLOAT_DTYPES) if scales is None else (FP8,))
    if scales is not None:
        counts = list(map(ceil_div, shape, layer.block))
        _check_entry(prefix + SCALES, scales, counts, (*FLOAT_DTYPES, UE8M0, torch.uint8), _for_block(layer))


def _check_fp4(layer: "Linear", prefix: str, weight: torch.Tensor | None, scales: torch.Tensor | None) -> None:
    shape = [layer.out_features, layer.in_features]
    if weight is not None and scales is None and getattr(weight, "dtype", None) in FLOAT_DTYPES:
        _check_entry(prefix + WEIGHT, weight, shape, FLOAT_DTYPES)
    elif weight is not None:
        _check_entry(prefix + WEIGHT, weight, list(layer.weight.shape), FP4_DTYPES)
    if scales is not None and layer._scale_dtype == FP8:
        _check_words(prefix + SCALES, scales, shape)
    elif scales is not None:
        rows, depth = layer.block
        depth *= SCALES_PER_WORD if getattr(scales, "dtype", None) == PACKED_UE8M0 else 1
        counts = list(map(ceil_div, shape, (rows, depth)))
        _check_entry(prefix + SCALES, scales, counts, (*SCALE_DTYPES, torch.uint8), _for_block(layer))
    missing = layer._find_missing()  # The other half may have come in an earlier shard.
    weight = layer.weight if weight is None and missing == SCALES else weight
    scales = layer.weight_scale_inv if scales is None and missing == WEIGHT else scales
    if weight is not None and weight.dtype in FP4_DTYPES and scales is not None and layer.block[0] == 1:
        refuse_nvfp4_values(LAYER, prefix + SCALES, weight, scales, layer.block[1])


def _check_words(key: str, scales: torch.Tensor, shape: list[int]) -> None:
    if getattr(scales, "dtype", None) == FP8:
        raise bad_argument(LAYER, key, "come from anygemm.prepare, which adds NVFP4's global scale", FP8)
    _check_entry(key, scales, [*shape[:-1], nvfp4.word_count(shape[-1])], (NVFP4_WORDS,), " for NVFP4")


def _for_block(layer: Converted) -> str:
    return f" for block={spell_block(layer.block)}"


def _check_entry(
    name: str, entry: object, shape: list[int], dtypes: tuple[torch.dtype, ...] | None = None, why: str = ""
) -> None:
    if not isinstance(entry, torch.Tensor):
        raise bad_argument(LAYER, name, "be a tensor", type(entry).__name__)
    check_dtype(LAYER, name, entry.dtype, dtypes or (entry.dtype,))
    if list(entry.shape) != shape:
        raise bad_argument(LAYER, name, f"have shape {shape}{why}", list(entry.shape))
