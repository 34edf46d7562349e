"""Pairs of real tensors, outside any plan: infer their format, or check one that the caller states."""

import torch

from anygemm.core.checks import check_dense, check_dtype, check_fp32
from anygemm.core.dtypes import FLOAT_DTYPES, FP4, FP8, PACKED_UE8M0, SCALES_PER_WORD, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Quantized
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.formats import nvfp4
from anygemm.formats.narrow_floats import can_read, reinterpret, to_bits
from anygemm.formats.operands import Operand, could_be_nvfp4, describe_operand, full_scale_shape, value_shape
from anygemm.formats.records import ELEMENTS, NVFP4_BLOCK, QUANTIZED_DTYPES, Format, check_block
from anygemm.formats.words import split_words

_BYTE_SCALES = (UE8M0, FP8)  # They may also come as uint8, or four to an int32.


def describe_pair(operation: str, data: torch.Tensor, scales: torch.Tensor) -> Operand:
    return describe_operand(operation, "weight", *_views(operation, data, scales))


def to_plain_pair(operation: str, data: torch.Tensor, scales: torch.Tensor, stated: Format) -> Quantized:
    """A pair with the same values, whose dtypes and shapes give its format."""
    if not isinstance(stated, Format):
        raise bad_argument(operation, "format", "be None or an anygemm.Format", type(stated).__name__)
    values = value_shape(_views(operation, data, scales)[0])
    check_dtype(operation, "the elements of format", stated.element, QUANTIZED_DTYPES)
    check_dtype(operation, "the scales of format", stated.scale, (*FLOAT_DTYPES, *_BYTE_SCALES, PACKED_UE8M0))
    is_nvfp4 = (stated.element, stated.scale) == (FP4, FP8) and check_block(operation, stated.block) == (1, NVFP4_BLOCK)
    if not (is_nvfp4 and isinstance(stated.global_scale, torch.Tensor)):
        check_fp32(operation, "the global scale of format", stated.global_scale)
    check_dtype(operation, "the data of weight", data.dtype, ELEMENTS[stated.element].stored_as)
    if len(values) < 2:
        raise bad_argument(operation, "weight", "have shape [..., N, K]", list(values))
    rows, depth = check_block(operation, stated.block)
    counts = [*values[:-2], ceil_div(values[-2], rows), ceil_div(values[-1], depth)]
    scales = _one_for_each_block(operation, scales.detach(), stated, counts)
    if is_nvfp4:
        return Quantized(data, nvfp4.join_scales(to_bits(scales), _by_row(operation, stated.global_scale, data)))
    if scales.dtype != UE8M0 or stated.global_scale != 1:
        scales = (scales.double() * stated.global_scale).float()
    return Quantized(data, scales)


def refuse_nvfp4_values(operation: str, name: str, data: torch.Tensor, scales: torch.Tensor, depth: int) -> None:
    """For FP4 whose integer scales, in rows, are declared to be exponents. Only their values can contradict that.

    E4M3 scales fit so closely that every block reaches 6, which powers of two do only by chance. As exponents they
    would also be absurdly small or far apart.
    """
    k = 2 * data.shape[-1]
    if not (could_be_nvfp4(scales.dtype, k, depth) and k % NVFP4_BLOCK == 0 and can_read(data) and can_read(scales)):
        return
    codes = (split_words(scales) if scales.dtype == PACKED_UE8M0 else scales)[..., : k // NVFP4_BLOCK].to(data.device)
    blocks = to_bits(data).unflatten(-1, (k // NVFP4_BLOCK, NVFP4_BLOCK // 2))
    is_normal = codes >= 8  # A subnormal E4M3 is too coarse to fit.
    is_counted, reaches_six = is_normal & (blocks & 0x77).any(-1).bool(), (blocks & 7 == 7) | (blocks & 0x70 == 0x70)
    found = codes[is_counted].unique().tolist()
    if found and (len(found) > 8 or found[-1] < 96) and reaches_six.any(-1)[is_counted].all():
        expected = f"be exponents; view NVFP4's scales as {FP8}, and pass them in FP32 times the global scale"
        raise bad_argument(operation, name, expected, f"{scales.dtype} whose values are those of NVFP4")


def _by_row(operation: str, global_scale: float | torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    name, rows = "the global scale of format", (*data.shape[:-1], 1)
    if not isinstance(global_scale, torch.Tensor):
        return torch.full(rows, global_scale, dtype=torch.float32, device=data.device)
    check_dense(operation, name, global_scale)
    check_dtype(operation, name, global_scale.dtype, FLOAT_DTYPES)
    shape = full_scale_shape(operation, name, data.shape, global_scale.shape)
    if any(length not in (1, whole) for length, whole in zip(shape, rows, strict=True)):
        expected = f"have one number for the weight, for each expert or for each row of {list(rows[:-1])}"
        raise bad_argument(operation, name, expected, f"shape {list(global_scale.shape)}")
    return global_scale.detach().to(data.device, torch.float32).reshape(shape).expand(rows).contiguous()


def _one_for_each_block(operation: str, scales: torch.Tensor, stated: Format, counts: list[int]) -> torch.Tensor:
    kind = UE8M0 if stated.scale == PACKED_UE8M0 else stated.scale
    assert kind is not None
    carriers = (kind, torch.uint8, torch.int32) if kind in _BYTE_SCALES else (kind,)
    check_dtype(operation, "the scales of weight", scales.dtype, carriers)
    is_packed = scales.dtype == torch.int32
    shape = [*counts[:-1], ceil_div(counts[-1], SCALES_PER_WORD if is_packed else 1)]
    if list(scales.shape) != shape:
        expected = f"have shape {shape} for blocks of {list(stated.block)}"
        raise bad_argument(operation, "the scales of weight", expected, f"shape {list(scales.shape)}")
    return reinterpret(split_words(scales)[..., : counts[-1]] if is_packed else to_bits(scales), kind)


def _views(operation: str, data: torch.Tensor, scales: torch.Tensor) -> tuple[View, View]:
    """They read no address, so they trace."""
    check_dense(operation, "the data of weight", data)
    check_dense(operation, "the scales of weight", scales)
    if scales.device != data.device:
        raise bad_argument(operation, "the scales of weight", f"be on {data.device} like its data", scales.device)
    first, second = (View(0, tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in (data, scales))
    return first, second
