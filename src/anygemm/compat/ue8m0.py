"""FP32 powers of two, and their exponents packed four to an int32."""

import torch

from anygemm.compat.checks import check_tensor
from anygemm.core.dtypes import FLOAT_DTYPES, PACKED_UE8M0
from anygemm.core.errors import bad_argument
from anygemm.formats.backends.reference import round_up_to_power_of_two
from anygemm.formats.narrow_floats import is_traced
from anygemm.formats.words import join_words, split_words

_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1
_SMALLEST = 1 << 22  # The bits of 2^-127, which is exponent 0 and subnormal in FP32.
_NAN = 255


def ceil_to_ue8m0(x: torch.Tensor) -> torch.Tensor:
    """Round magnitudes up to FP32 powers of two, from 2^-126 to 2^127."""
    check_tensor("ceil_to_ue8m0", "x", x, (*FLOAT_DTYPES, torch.float64))
    return round_up_to_power_of_two(x.float()).clamp(2.0**-126, 2.0**127)


def pack_ue8m0_to_int(x: torch.Tensor) -> torch.Tensor:
    """Pack the exponents of powers of two along the last axis, low byte first. Zeros fill the last word.

    Any other number is refused on the CPU. On a GPU, and in compiled code, it becomes NaN.
    """
    check_tensor("pack_ue8m0_to_int", "x", x, (torch.float32,), min_ndim=1)
    if can_check(x):
        check_powers("pack_ue8m0_to_int", "x", x)
    return pack_exponents(x)


def unpack_ue8m0_from_int(packed_sf: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_ue8m0_to_int`: four FP32 scales for each word."""
    check_tensor("unpack_ue8m0_from_int", "packed_sf", packed_sf, (PACKED_UE8M0,), min_ndim=1)
    return (split_words(packed_sf).to(torch.int32) << _MANTISSA_BITS).view(torch.float32)


def pack_exponents(scales: torch.Tensor) -> torch.Tensor:
    """A scale that is not a power of two gets UE8M0's NaN, which spoils only the results that use it."""
    exponents = (scales.view(torch.int32) >> _MANTISSA_BITS) & 0xFF
    return join_words(exponents.where(_has_exponent(scales), _NAN).to(torch.uint8))


def can_check(scales: torch.Tensor) -> bool:
    """Whether the host can read the values without waiting for a device."""
    return scales.is_cpu and has_values(scales)


def has_values(scales: torch.Tensor) -> bool:
    return not (is_traced(scales) or scales.is_meta)


def check_powers(operation: str, name: str, scales: torch.Tensor) -> None:
    """Reads them on the host. NaN passes, as it stays NaN."""
    others = scales.detach()[~(_has_exponent(scales) | scales.isnan())]
    if others.numel():
        expected = "hold powers of two, as only exponents are packed: quantise with use_ue8m0=True, or keep FP32 scales"
        raise bad_argument(operation, name, expected, others[0].item())


def _has_exponent(scales: torch.Tensor) -> torch.Tensor:
    """Zero, of either sign, stands for the smallest power."""
    bits = scales.view(torch.int32)
    return ((bits > 0) & (bits & _MANTISSA == 0)) | (bits == _SMALLEST) | (bits & 0x7FFFFFFF == 0)
