"""FP32 powers of two, and their exponents packed four to an int32. No value is checked, as that needs the host."""

import torch

from anygemm.compat.checks import check_tensor
from anygemm.compat.words import join_words, split_words
from anygemm.core.formats import FLOAT_DTYPES, PACKED_UE8M0
from anygemm.quant.reference import round_up_to_power_of_two

_MANTISSA_BITS = 23


def ceil_to_ue8m0(x: torch.Tensor) -> torch.Tensor:
    """Round magnitudes up to FP32 powers of two, from 2^-126 to 2^127."""
    check_tensor("ceil_to_ue8m0", "x", x, (*FLOAT_DTYPES, torch.float64))
    return round_up_to_power_of_two(x.float()).clamp(2.0**-126, 2.0**127)


def pack_ue8m0_to_int(x: torch.Tensor) -> torch.Tensor:
    """Pack the exponents of powers of two along the last axis, low byte first. Zeros fill the last word."""
    check_tensor("pack_ue8m0_to_int", "x", x, (torch.float32,), min_ndim=1)
    return join_words((x.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8))


def unpack_ue8m0_from_int(packed_sf: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_ue8m0_to_int`: four FP32 scales for each word."""
    check_tensor("unpack_ue8m0_from_int", "packed_sf", packed_sf, (PACKED_UE8M0,), min_ndim=1)
    return (split_words(packed_sf).to(torch.int32) << _MANTISSA_BITS).view(torch.float32)
