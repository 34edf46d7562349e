"""Convert checkpoints' weights to the layouts that the Mega MoE functions read. This runs once, in plain PyTorch.

Engines also build these layouts themselves, so kernels read them in place. The functions for DeepGEMM's private SM90
encodings return their arguments, so weights that DeepGEMM's own versions have rewritten cannot be used here.
"""

from typing import TypeVar

import torch

from anygemm.compat.checks import check_tensor
from anygemm.compat.mega.options import ACTIVATIONS, MMA_TYPES, check_choice
from anygemm.compat.ue8m0 import check_powers, has_values, pack_exponents
from anygemm.core.checks import check_flag
from anygemm.core.dtypes import FP4_DTYPES, FP8, PACKED_UE8M0, SCALE_DTYPES, SCALES_PER_WORD
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.formats.layouts import to_tma_columns
from anygemm.formats.narrow_floats import reinterpret, to_bits
from anygemm.formats.records import MX_BLOCK, NVFP4_BLOCK, values_per_item
from anygemm.formats.words import join_words

BLOCK = 128  # The block of FP32 scales, the values under one word of MX scales, and the rows of the scales' shuffle.
NVFP4_WORD_DEPTH = NVFP4_BLOCK * SCALES_PER_WORD
GATE_UP_INTERLEAVE = 8  # The rows of `l1_weights` are this many gates, then as many ups, and so on.

Tensors = tuple[torch.Tensor, torch.Tensor]
Weights = TypeVar("Weights", torch.Tensor, Tensors)


def transform_weights_for_mega_moe(
    l1_weights: Weights,
    l2_weights: Weights,
    activation: str = "swiglu",
    arch_major: int | str | None = None,
    mma_type: str = "fp8xfp4",
) -> tuple[Weights, Weights]:
    """Lay out BF16 weights for `bf16_mega_moe`, or FP8 and FP4 pairs for `fp8_fp4_mega_moe`.

    For `nvfp4_mega_moe`, the scales are int32 words of four E4M3 numbers.

    The layout follows from the scales, and is the same on every GPU. SGLang's fork has `mma_type` in fourth place.
    """
    name = "transform_weights_for_mega_moe"
    check_choice(name, "activation", activation, ACTIVATIONS)
    check_choice(name, "mma_type", arch_major if isinstance(arch_major, str) else mma_type, MMA_TYPES)
    if isinstance(l1_weights, torch.Tensor):
        _check_data(name, "l1_weights", l1_weights, (torch.bfloat16,), is_l1=True)
        _check_data(name, "l2_weights", l2_weights, (torch.bfloat16,), is_l1=False)
        return _interleave(l1_weights, GATE_UP_INTERLEAVE), l2_weights
    l1, l2 = (split_pair(name, *named) for named in (("l1_weights", l1_weights), ("l2_weights", l2_weights)))
    l1_scales, l2_scales = (
        _laid_out_scales(name, "l1_weights", l1, True),
        _laid_out_scales(name, "l2_weights", l2, False),
    )
    return (_interleave(l1[0], GATE_UP_INTERLEAVE), l1_scales), (l2[0], l2_scales)


def transform_weights_for_mega_moe_sm90(l1_weights: Pair, l2_weights: Pair) -> tuple[Tensors, Tensors]:
    """Lay out FP8 pairs in blocks of 128x128 for `fp8_mega_moe`. Only the first one's data changes."""
    name = "transform_weights_for_mega_moe_sm90"
    l1, l2 = split_pair(name, "l1_weights", l1_weights), split_pair(name, "l2_weights", l2_weights)
    _check_block_pair(name, "l1_weights", l1, is_l1=True)
    _check_block_pair(name, "l2_weights", l2, is_l1=False)
    return (_interleave(l1[0], GATE_UP_INTERLEAVE), l1[1]), (l2[0], l2[1])


def transform_fp8_block_sf_for_sm90_mega_moe(w: torch.Tensor, sf: torch.Tensor, is_l1: bool) -> torch.Tensor:
    """The FP32 block scales of `w` in padded columns, with the gates' and the ups' rows interleaved if `is_l1`."""
    name = "transform_fp8_block_sf_for_sm90_mega_moe"
    _check_block_pair(name, "w", (w, sf), check_flag(name, "is_l1", is_l1))
    return _laid_out_blocks(sf, is_l1)


def relayout_fp4_weights_for_sm90_mega_moe(w: torch.Tensor) -> torch.Tensor:
    """`w` itself: anygemm reads FP4 codes as checkpoints have them."""
    check_tensor("relayout_fp4_weights_for_sm90_mega_moe", "w", w, FP4_DTYPES)
    return w


def transform_fp4_sf_for_sm90_mega_moe(sf: torch.Tensor, w: torch.Tensor | None = None) -> torch.Tensor:
    """`sf` itself: anygemm reads words of four exponents as they are."""
    check_tensor("transform_fp4_sf_for_sm90_mega_moe", "sf", sf, (PACKED_UE8M0,))
    return sf


def clamp_fp4_exponent_span_for_sm90_mega_moe(w: torch.Tensor, sf: torch.Tensor) -> Tensors:
    """Both as they are: anygemm applies a row's exponents however far apart they lie."""
    check_tensor("clamp_fp4_exponent_span_for_sm90_mega_moe", "w", w, FP4_DTYPES)
    check_tensor("clamp_fp4_exponent_span_for_sm90_mega_moe", "sf", sf, (PACKED_UE8M0,))
    return w, sf


def requantize_fp8_weights_for_sm90_mega_moe(weights: Pair, is_sf_transposed_for_utccp: bool = False) -> Tensors:
    """The pair as it is: anygemm applies each of a word's four exponents."""
    name = "requantize_fp8_weights_for_sm90_mega_moe"
    data, scales = split_pair(name, "weights", weights)
    check_tensor(name, "the data of weights", data, (FP8,))
    check_tensor(name, "the scales of weights", scales, (PACKED_UE8M0,))
    return data, scales


def _check_data(operation: str, name: str, data: object, dtypes: tuple[torch.dtype, ...], is_l1: bool) -> list[int]:
    """Return the shape in values, of which FP4 has two a byte."""
    check_tensor(operation, name, data, dtypes, min_ndim=2)
    assert isinstance(data, torch.Tensor)
    shape = [*data.shape[:-1], data.shape[-1] * values_per_item(data.dtype)]
    rows = BLOCK * (1 + is_l1)
    if shape[-2] % rows or shape[-1] % BLOCK:
        expected = f"have a multiple of {rows} rows and of {BLOCK} columns"
        raise bad_argument(operation, name, expected, f"values of shape {shape}")
    return shape


def _check_block_pair(operation: str, name: str, pair: Pair, is_l1: bool) -> None:
    *experts, n, k = _check_data(operation, name, pair[0], (FP8,), is_l1)
    check_tensor(operation, f"the scales of {name}", pair[1], (torch.float32,))
    if list(pair[1].shape) != (shape := [*experts, n // BLOCK, k // BLOCK]):
        raise bad_argument(operation, f"the scales of {name}", f"have shape {shape}", list(pair[1].shape))


def _laid_out_scales(operation: str, name: str, pair: Pair, is_l1: bool) -> torch.Tensor:
    (data, scales), scales_name = pair, f"the scales of {name}"
    *rows, k = _check_data(operation, name, data, (FP8, *FP4_DTYPES), is_l1)
    check_tensor(operation, scales_name, scales, (*SCALE_DTYPES, torch.uint8))
    if data.dtype == FP8 and scales.dtype == torch.float32 and list(scales.shape[:-1]) != rows:
        _check_block_pair(operation, name, pair, is_l1)
        return _laid_out_blocks(scales, is_l1)
    shape = [*rows, k // MX_BLOCK // (SCALES_PER_WORD if scales.dtype == PACKED_UE8M0 else 1)]
    may_be_nvfp4 = data.dtype in FP4_DTYPES and scales.dtype == torch.int32
    if list(scales.shape) != shape and not (may_be_nvfp4 and list(scales.shape) == [*rows, k // NVFP4_WORD_DEPTH]):
        raise bad_argument(operation, scales_name, f"have shape {shape}, in blocks of 1x32", list(scales.shape))
    words = _as_words(operation, scales_name, scales)
    words = _interleave(words, GATE_UP_INTERLEAVE) if is_l1 else words
    # In each 128 rows, row 32j + i moves to 4i + j.
    shuffled = torch.unflatten(words, -2, (-1, 4, 32)).transpose(-3, -2).flatten(-4, -2)
    return to_tma_columns(shuffled)


def _laid_out_blocks(scales: torch.Tensor, is_l1: bool) -> torch.Tensor:
    return to_tma_columns(_interleave(scales, 1) if is_l1 else scales)


def _as_words(operation: str, name: str, scales: torch.Tensor) -> torch.Tensor:
    if scales.dtype != torch.float32:
        return scales if scales.dtype == PACKED_UE8M0 else join_words(to_bits(scales))
    # Weights are laid out once, so an error is worth a wait for the GPU.
    if has_values(scales) and not (scales.is_cuda and torch.cuda.is_current_stream_capturing()):
        check_powers(operation, name, scales)
    return pack_exponents(scales)


def _interleave(matrices: torch.Tensor, run: int) -> torch.Tensor:
    """A contiguous copy that interleaves the two halves of the rows, `run` rows at a time."""
    runs = torch.unflatten(to_bits(matrices), -2, (2, -1, run)).transpose(-4, -3)
    return reinterpret(runs.clone(memory_format=torch.contiguous_format).flatten(-4, -2), matrices.dtype)
