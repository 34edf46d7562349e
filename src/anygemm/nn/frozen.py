"""A frozen weight: its formats, and the way from floating point and back."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch.nn import Parameter

from anygemm.core.checks import check_dtype
from anygemm.core.dtypes import FP4, FP4_DTYPES, FP8, NVFP4_WORDS, PACKED_UE8M0, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Quantized
from anygemm.core.integers import ceil_div
from anygemm.core.settings import scoped
from anygemm.core.views import allocate
from anygemm.formats import nvfp4
from anygemm.formats.functions import dequantize, quantize
from anygemm.formats.narrow_floats import can_read
from anygemm.formats.records import (
    MX_BLOCK,
    QUANTIZED_DTYPES,
    WHOLE_AXIS,
    Block,
    check_scale_dtype,
    check_wide_block,
    usual_block,
)
from anygemm.nn.operands import WEIGHT_BLOCK

LAYER = "nn.Linear"
WEIGHT, SCALES = "weight", "weight_scale_inv"
SUFFIX = SCALES.removeprefix(WEIGHT)  # Of the name of any weight's scales.
_UE8M0_NAN = 255

Change = Callable[[torch.Tensor], torch.Tensor]


def check_format(
    operation: str, block: Block | None, dtype: torch.dtype, scale_dtype: torch.dtype | None, trainable: bool
) -> tuple[int, int]:
    """Check how a weight is to be held, and give its block."""
    check_dtype(operation, "the frozen weights (weight_dtype)", dtype, QUANTIZED_DTYPES)
    if trainable and dtype == FP4:
        raise bad_argument(operation, "trainable", "be False, as only frozen weights can be FP4", trainable)
    usual = usual_block(dtype, scale_dtype) if dtype == FP4 else WEIGHT_BLOCK
    sides = check_wide_block(operation, usual if block is None else block, dtype)
    if scale_dtype is not None:
        check_scale_dtype(operation, scale_dtype, dtype, sides)
    return sides


def spell_block(block: tuple[int, int]) -> Block:
    """As callers give it."""
    rows, columns = (None if side == WHOLE_AXIS else side for side in block)
    return rows, columns


def freeze(
    weight: torch.Tensor, block: tuple[int, int], dtype: torch.dtype = FP8, scale_dtype: torch.dtype | None = None
) -> tuple[Parameter, Parameter]:
    if dtype == FP4:
        data, scales = _fp4_bytes(weight, block, scale_dtype)
    elif weight.is_meta:
        data, scales = weight.new_empty(weight.shape, dtype=FP8), weight.new_empty(_scale_shape(weight, block)).float()
    else:
        with _able_backend(weight):
            data, scales = quantize(weight.detach(), block, power_of_two=scale_dtype == UE8M0)
    return Parameter(data, requires_grad=False), Parameter(scales.contiguous(), requires_grad=False)


def thaw(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values of a checkpoint's pair."""
    if data.is_meta:
        return data.new_empty(*data.shape[:-1], data.shape[-1] * (2 if data.dtype in FP4_DTYPES else 1), dtype=dtype)
    with _able_backend(data):
        return dequantize(Quantized(data.detach(), scales.detach().to(data.device)), dtype)


def widen(scales: torch.Tensor) -> torch.Tensor:
    """A checkpoint's scales of FP8 as the layers hold them. Bytes are exponents."""
    return (scales.view(UE8M0) if scales.dtype == torch.uint8 else scales).float()


def explicit_scales(data: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """Scales whose type and shape state the layer's format, as a plain pair has nothing else to go by."""
    if data.dtype not in FP4_DTYPES:
        return scales
    columns = 2 * data.shape[-1]
    could_be_nvfp4 = min(block[1], columns) < MX_BLOCK
    if scales.dtype == PACKED_UE8M0 and (scales.shape[-1] == 1 or could_be_nvfp4):  # One word fits several blocks.
        exponents = scales.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return exponents[..., : ceil_div(columns, block[1])].view(UE8M0)
    return scales.view(UE8M0) if scales.dtype == torch.uint8 and could_be_nvfp4 else scales


def without_casts(change: Change, weights: Sequence[torch.Tensor], scales: Sequence[torch.Tensor]) -> Change:
    """For `Module._apply`: frozen weights and their scales only follow the other tensors between devices."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if not any(tensor is kept for kept in (*weights, *scales)):
            return change(tensor)
        probe = change(allocate((0,), (1,), tensor.dtype, tensor.device))
        moved = change(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)
        # After `to_empty`, scales that no loader writes must not give a number.
        is_blank = tensor.is_meta and not moved.is_meta and any(tensor is each for each in scales)
        if is_blank and moved.dtype == NVFP4_WORDS:
            moved.view(torch.int32).fill_(-1)
        elif is_blank:
            moved.fill_(torch.nan if moved.is_floating_point() else _UE8M0_NAN)
        elif tensor.is_meta and can_read(moved):  # Reused memory might already hold the weight that is to come.
            moved.view(torch.uint8).fill_(_UE8M0_NAN)
        return moved

    return move


def _able_backend(weight: torch.Tensor) -> AbstractContextManager[None]:
    """A model that will run on a forced GPU back end is still built and loaded on the CPU. The bits are the same.

    Compile mode would replace its weights with uninitialised memory.
    """
    return scoped(compile_only=False, backend=None) if weight.is_cpu else scoped(compile_only=False)


def _fp4_bytes(weight: torch.Tensor, block: tuple[int, int], scale_dtype: torch.dtype | None) -> list[torch.Tensor]:
    """Codes and exponents are uint8, which all of torch's copies and collectives take."""
    *rows, columns = weight.shape
    if columns % 2:
        raise bad_argument(LAYER, "in_features", "be even for FP4", columns)
    if weight.is_meta:
        data = weight.new_empty([*rows, columns // 2], dtype=torch.uint8)
        if scale_dtype == FP8:
            return [data, weight.new_empty([*rows, nvfp4.word_count(columns)], dtype=NVFP4_WORDS)]
        held = torch.float32 if scale_dtype == torch.float32 else torch.uint8
        return [data, weight.new_empty(_scale_shape(weight, block), dtype=held)]
    # Engines keep one global scale for the weights that they fuse. With powers of two, these can take each other's.
    with _able_backend(weight):
        pair = quantize(weight.detach(), block, dtype=FP4, scale_dtype=scale_dtype, power_of_two=scale_dtype == FP8)
    return [part.view(torch.uint8) if part.dtype in (FP4, UE8M0) else part for part in pair]


def _scale_shape(weight: torch.Tensor, block: tuple[int, int]) -> list[int]:
    return [*weight.shape[:-2], *map(ceil_div, weight.shape[-2:], block)]
