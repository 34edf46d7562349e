"""Quantised operands as plans see them, and how a plain pair's format follows from its dtypes and shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from anygemm.core.checks import check_dtype
from anygemm.core.dtypes import FP4, FP4_PAIRS, FP8, NVFP4_WORDS, PACKED_UE8M0, SCALES_PER_WORD, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.formats import nvfp4
from anygemm.formats.records import BLOCKS, ELEMENTS, MX_BLOCK, NVFP4_BLOCK, WHOLE_AXIS, Format, values_per_item
from anygemm.formats.words import MAX_AMBIGUOUS_K, has_tma_columns, is_single_word


class Operand(NamedTuple):
    """The metadata of a quantised pair. Its format has a block length for every axis."""

    data: View
    scales: View
    format: Format

    @classmethod
    def of(cls, data: View, scales: View, block: tuple[int, ...]) -> "Operand":
        """For a pair that has been checked, or that a plan has allocated."""
        return cls(data, scales, Format(ELEMENTS[data.dtype].dtype, scales.dtype, block))

    @property
    def block(self) -> tuple[int, ...]:
        return self.format.block

    @property
    def shape(self) -> tuple[int, ...]:
        """In values."""
        return value_shape(self.data)


def value_shape(data: View) -> tuple[int, ...]:
    count = values_per_item(data.dtype)
    return (*data.shape[:-1], count * data.shape[-1]) if count > 1 and data.ndim else data.shape


def shape_of(data: View) -> str:
    """For messages."""
    is_packed = values_per_item(data.dtype) > 1
    values = f", which holds {list(value_shape(data))} {ELEMENTS[data.dtype].name} values" if is_packed else ""
    return f"shape {list(data.shape)}{values}"


def check_formats(operation: str, name: str, data: View, scales: View) -> tuple[View, View]:
    """Checkpoints hold FP4 and its exponents in several types. Plans see one."""
    check_dtype(operation, f"the data of {name}", data.dtype, tuple(ELEMENTS))
    element = ELEMENTS[data.dtype]
    if scales.dtype == FP8 and element.dtype == FP4:
        expected = "come from anygemm.prepare, which takes NVFP4's global scale in its format"
        raise bad_argument(operation, f"the scales of {name}", expected, scales.dtype)
    check_dtype(operation, f"the scales of {name}", scales.dtype, element.scale_dtypes)
    data = data if data.dtype == element.planned_as else data._replace(dtype=element.planned_as)
    return data, scales._replace(dtype=UE8M0) if scales.dtype == torch.uint8 else scales


def describe_operand(
    operation: str, name: str, data: View, scales: View, block: tuple[int, ...] | None = None
) -> Operand:
    """Check a pair, and take its blocks from the shape of its scales unless `block` gives them."""
    stored = scales
    data, scales = check_formats(operation, name, data, scales)
    if data.ndim == 0:
        raise bad_argument(operation, f"the data of {name}", "have at least 1 dimension", "a scalar")
    given, scales = f"shape {list(scales.shape)}", _with_all_axes(operation, name, data, scales)
    if scales.dtype == NVFP4_WORDS:
        return _describe_nvfp4(operation, name, data, scales, block)

    packing = [1] * (data.ndim - 1) + [SCALES_PER_WORD if scales.dtype == PACKED_UE8M0 else 1]
    values = value_shape(data)
    if block is None:
        block = tuple(map(_infer_block, values, scales.shape, packing))
        if not all(block):
            expected = f"split its shape {list(values)} into blocks of a power of two up to 128, or be one per axis"
            raise bad_argument(operation, f"the scales of {name}", expected, given)
        if is_single_word(scales.dtype, scales.shape) and 1 < values[-1] <= MAX_AMBIGUOUS_K and data.numel:
            block = (*block[:-1], _block_of_word(operation, name, data, stored))
        elif data.dtype == FP4_PAIRS and ceil_div(values[-1], MX_BLOCK * packing[-1]) == scales.shape[-1]:
            block = (*block[:-1], MX_BLOCK)  # As good as a larger one, and the tuned path.
    else:
        shape = [ceil_div(n, b * p) for n, b, p in zip(values, block, packing, strict=True)]
        if list(scales.shape) != shape:
            expected = f"have shape {shape} for data of shape {list(values)} in blocks of {list(block)}"
            raise bad_argument(operation, f"the scales of {name}", expected, given)
    if data.dtype == FP4_PAIRS and data.numel:
        refuse_nvfp4_bytes(operation, f"the scales of {name}", stored.dtype, values[-1], block[-1])
    return Operand.of(data, scales, block)


def full_scale_shape(operation: str, name: str, data: Sequence[int], scales: Sequence[int]) -> tuple[int, ...]:
    """The shape of a checkpoint's scales with one axis for each of the data's. Only axes of length 1 come or go.

    Fewer axes are the data's first ones: a scale for each row, or each expert. Stacking experts' single scales
    leaves a 1 after those, and ModelOpt puts one after each count of blocks.
    """
    data, scales, rank = tuple(data), tuple(scales), len(data)
    if len(scales) == rank:
        return scales
    if all(length == 1 for length in scales):
        return (1,) * rank
    if len(scales) == rank + 2 >= 4 and scales[-1] == scales[-3] == 1:
        return (*scales[:-3], scales[-2])
    leading = scales[:-1] if 1 < len(scales) < rank and scales[-1] == 1 else scales
    if len(leading) == 1 and rank == 3 and data[0] == data[1] == leading[0]:
        expected = f"have shape {[data[0], 1, 1]} or {[1, data[1], 1]}, as there are as many experts as rows"
    elif len(leading) < rank and leading == data[: len(leading)]:
        return leading + (1,) * (rank - len(leading))
    else:
        expected = f"have {rank} dimensions like its data, or one scale for each index of its first axes"
    raise bad_argument(operation, name, expected, f"shape {list(scales)}")


def _with_all_axes(operation: str, name: str, data: View, scales: View) -> View:
    if scales.numel == 1:
        return scales._replace(shape=(1,) * data.ndim, strides=(1,) * data.ndim)
    if scales.ndim == data.ndim:
        return scales
    shape = full_scale_shape(operation, f"the scales of {name}", data.shape, scales.shape)
    strides = iter([stride for length, stride in zip(scales.shape, scales.strides, strict=True) if length != 1])
    return scales._replace(shape=shape, strides=tuple(1 if length == 1 else next(strides) for length in shape))


def _describe_nvfp4(operation: str, name: str, data: View, words: View, block: tuple[int, ...] | None) -> Operand:
    own = (1,) * (data.ndim - 1) + (NVFP4_BLOCK,)
    shape = (*data.shape[:-1], nvfp4.word_count(value_shape(data)[-1]))
    if words.shape != shape or block not in (None, own):
        expected = f"be as anygemm.prepare gives NVFP4's, of shape {list(shape)} and with no recipe"
        raise bad_argument(operation, f"the scales of {name}", expected, f"{words.dtype} of shape {list(words.shape)}")
    return Operand.of(data, words, own)


def could_be_nvfp4(scale_dtype: torch.dtype, k: int, depth: int) -> bool:
    """Whether FP4's scales, in blocks of `depth`, are integers that may hold E4M3 numbers as well as exponents."""
    return scale_dtype in (torch.uint8, PACKED_UE8M0) and min(k, depth) == NVFP4_BLOCK


def refuse_nvfp4_bytes(operation: str, name: str, scale_dtype: torch.dtype, k: int, depth: int) -> None:
    if could_be_nvfp4(scale_dtype, k, depth):
        expected = (
            "state their format, as one byte for every 16 FP4 values may be NVFP4's E4M3 or an exponent: view"
            f" exponents as {UE8M0}, or give anygemm.prepare the format, with scales of {FP8} for NVFP4"
        )
        raise bad_argument(operation, name, expected, scale_dtype)


def _block_of_word(operation: str, name: str, data: View, word: View) -> int:
    """DeepGEMM's layout has DeepGEMM's default, unless MXFP4's blocks of 32 fit too."""
    k = value_shape(data)[-1]
    if has_tma_columns(word.strides) and not (data.dtype == FP4_PAIRS and k <= MX_BLOCK * SCALES_PER_WORD):
        return 128
    expected = (
        f"state their block, as one packed word fits several at K = {k}: give DeepGEMM's functions a recipe, or pass"
        f" the scales unpacked, in FP32 or {UE8M0}, as `compat.unpack_ue8m0_from_int(scales)[..., :blocks]` does"
    )
    raise bad_argument(operation, f"the scales of {name}", expected, f"{word.dtype} of shape {list(word.shape)}")


def _infer_block(length: int, count: int, packing: int) -> int:
    """The block that gives `count` scales or words along an axis, or 0 where none does."""
    for block in BLOCKS:
        if ceil_div(length, block * packing) == count:
            return block
    return WHOLE_AXIS if count == 1 and packing == 1 else 0
