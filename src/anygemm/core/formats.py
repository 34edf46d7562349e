"""Quantised operands: their types, and how blocks follow from the shape of their scales."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from anygemm.core.checks import is_number
from anygemm.core.errors import bad_argument
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import ALIGNMENT, View, row_major

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP4 = torch.float4_e2m1fn_x2
FP4_MAX = 6.0
FP4_DTYPES = (FP4, torch.int8, torch.uint8)
FP4_PAIRS = torch.uint8  # How plans see FP4 data: two E2M1 codes a byte along K, the even one in the low half.
MX_BLOCK = 32
NVFP4_BLOCK = 16
UE8M0 = torch.float8_e8m0fnu
PACKED_UE8M0 = torch.int32
SCALES_PER_WORD = 4
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
SCALE_DTYPES = (torch.float32, UE8M0, PACKED_UE8M0)

BLOCKS = (128, 64, 32, 16, 8, 4, 2, 1)
WHOLE_AXIS = 1 << 31  # The block of a single scale that covers an axis longer than 128.
MAX_LENGTH = (1 << 31) - (1 << 16)  # Coordinates are 32-bit, and a tile may reach past the end.

# Up to this K, a row of packed scales is a single word under several blocks, so its shape does not give the block.
MAX_AMBIGUOUS_K = 256


class Quantized(NamedTuple):
    """FP8 or FP4 data with one scale for each block of it."""

    data: torch.Tensor
    scales: torch.Tensor


Pair = Quantized | tuple[torch.Tensor, torch.Tensor] | Sequence[torch.Tensor]


class Operand(NamedTuple):
    """The metadata of a quantised pair, with the block length along each axis."""

    data: View
    scales: View
    block: tuple[int, ...]  # In values, of which FP4 data has two a byte.

    @property
    def is_fp4(self) -> bool:
        return self.data.dtype == FP4_PAIRS

    @property
    def shape(self) -> tuple[int, ...]:
        """In values."""
        return value_shape(self.data)


def value_shape(data: View) -> tuple[int, ...]:
    if data.dtype in FP4_DTYPES and data.ndim:
        return (*data.shape[:-1], 2 * data.shape[-1])
    return data.shape


def shape_of(data: View) -> str:
    """For messages."""
    values = f", which holds {list(value_shape(data))} FP4 values" if data.dtype in FP4_DTYPES else ""
    return f"shape {list(data.shape)}{values}"


def split_pair(operation: str, name: str, pair: Pair) -> Sequence[torch.Tensor]:
    if not isinstance(pair, (tuple, list)):
        raise bad_argument(operation, name, "be a pair (data, scales)", type(pair).__name__)
    if len(pair) != 2:
        raise bad_argument(operation, name, "be a pair (data, scales)", f"{len(pair)} items")
    return pair


def check_dense(operation: str, name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise bad_argument(operation, name, "be a tensor", type(tensor).__name__)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise bad_argument(operation, name, "be a dense tensor", "a sparse or nested one")
    return tensor


def check_dtype(operation: str, name: str, dtype: object, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise bad_argument(operation, name, f"have dtype {' or '.join(map(str, allowed))}", dtype)


def check_block(operation: str, block: Any) -> tuple[int, int]:
    if not (isinstance(block, (tuple, list)) and len(block) == 2 and all(is_number(n) and n in BLOCKS for n in block)):
        raise bad_argument(operation, "block", "be (rows, columns), each a power of two up to 128", repr(block))
    return int(block[0]), int(block[1])


def check_lengths(operation: str, name: str, shape: Sequence[int]) -> None:
    if max(shape, default=0) > MAX_LENGTH:
        raise bad_argument(operation, name, f"have at most {MAX_LENGTH} rows and columns", f"shape {list(shape)}")


def check_output(
    operation: str, name: str, out: View, shape: tuple[int, ...], dtypes: Sequence[torch.dtype] = FLOAT_DTYPES
) -> None:
    check_dtype(operation, name, out.dtype, dtypes)
    if out.shape != shape:
        raise bad_argument(operation, name, f"have shape {list(shape)}", list(out.shape))
    if out.overlaps_itself:
        expected = "have its own memory for each element and no interleaved axes"
        raise bad_argument(operation, name, expected, f"strides {list(out.strides)}")


def check_formats(operation: str, name: str, data: View, scales: View) -> tuple[View, View]:
    """Checkpoints hold FP4 and its exponents in several types. Plans see one."""
    check_dtype(operation, f"the data of {name}", data.dtype, (FP8, *FP4_DTYPES))
    if data.dtype != FP8:
        data = data._replace(dtype=FP4_PAIRS)
        check_dtype(operation, f"the scales of {name}", scales.dtype, (*SCALE_DTYPES, torch.uint8))
        scales = scales._replace(dtype=UE8M0) if scales.dtype == torch.uint8 else scales
    check_dtype(operation, f"the scales of {name}", scales.dtype, SCALE_DTYPES)
    return data, scales


def describe_operand(
    operation: str, name: str, data: View, scales: View, block: tuple[int, ...] | None = None
) -> Operand:
    """Check a pair, and take its blocks from the shape of its scales unless `block` gives them."""
    stored = scales
    data, scales = check_formats(operation, name, data, scales)
    if data.ndim == 0:
        raise bad_argument(operation, f"the data of {name}", "have at least 1 dimension", "a scalar")
    given = f"shape {list(scales.shape)}"
    if scales.numel == 1:
        scales = scales._replace(shape=(1,) * data.ndim, strides=(1,) * data.ndim)
    if scales.ndim != data.ndim:
        raise bad_argument(operation, f"the scales of {name}", f"have {data.ndim} dimensions like its data", given)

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
    return Operand(data, scales, block)


def could_be_nvfp4(scale_dtype: torch.dtype, k: int, depth: int) -> bool:
    """Whether FP4's scales, in blocks of `depth`, are integers that may hold E4M3 numbers as well as exponents."""
    return scale_dtype in (torch.uint8, PACKED_UE8M0) and min(k, depth) == NVFP4_BLOCK


def refuse_nvfp4_bytes(operation: str, name: str, scale_dtype: torch.dtype, k: int, depth: int) -> None:
    if could_be_nvfp4(scale_dtype, k, depth):
        expected = (
            "state their format, as one byte for every 16 FP4 values may be NVFP4's E4M3 or an exponent: view"
            f" exponents as {UE8M0}; view E4M3 as {FP8}, convert it to FP32 and multiply it by the global scale"
        )
        raise bad_argument(operation, name, expected, scale_dtype)


def is_single_word(scale_dtype: torch.dtype, shape: Sequence[int]) -> bool:
    return scale_dtype == PACKED_UE8M0 and shape[-1] == 1


def has_tma_columns(strides: Sequence[int]) -> bool:
    """Whether words lie as DeepGEMM requires: in columns that are a multiple of 16 bytes apart."""
    return len(strides) > 0 and strides[-1] > 0 and strides[-1] * PACKED_UE8M0.itemsize % ALIGNMENT == 0


def single_word_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Contiguous, and with TMA columns: a single column can be both."""
    rows, multiple = torch.sym_max(math.prod(shape[:-1]), 1), ALIGNMENT // PACKED_UE8M0.itemsize
    # Inductor sorts strides, and would compile a batch anew where its padded rows equal the unpadded ones.
    return (*row_major(shape)[:-1], rows * multiple if len(shape) > 2 else align(rows, multiple))


def with_default_block(words: torch.Tensor) -> torch.Tensor:
    """View contiguous words in blocks of 128 so that they need no recipe."""
    return words.as_strided(words.shape, single_word_strides(words.shape)) if words.shape[-1] == 1 else words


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
