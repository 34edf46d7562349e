"""DeepGEMM's FP4 casts in plain PyTorch. An int8 holds two E2M1 codes, the earlier one in its low half."""

import math

import torch
from torch.nn.functional import pad

from anygemm.compat.casts import SMALLEST_AMAX
from anygemm.compat.checks import check_tensor
from anygemm.compat.recipes import check_granularity
from anygemm.compat.ue4m3 import cast_to_ue4m3, pack_ue4m3_to_int
from anygemm.compat.ue8m0 import pack_exponents, unpack_ue8m0_from_int
from anygemm.core.checks import check_flag, is_number
from anygemm.core.dtypes import FLOAT_DTYPES, FP4_DTYPES, PACKED_UE8M0, SCALES_PER_WORD
from anygemm.core.errors import bad_argument
from anygemm.core.integers import ceil_div
from anygemm.formats import e2m1
from anygemm.formats.backends.reference import divide_exactly, round_up_to_power_of_two
from anygemm.formats.records import FP4_MAX, FP8_SMALLEST, NVFP4_BLOCK
from anygemm.formats.stated import refuse_nvfp4_values
from anygemm.formats.words import with_default_block
from anygemm.runtime.gradients import without_gradient


def per_token_cast_to_fp4(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `per_token_cast_to_fp8`, with scales of `max(amax, 1e-4) / 6`. Ties round to even."""
    name = "per_token_cast_to_fp4"
    blocks = _blocks(name, x, gran_k)
    check_flag(name, "use_ue8m0", use_ue8m0)
    if check_flag(name, "use_packed_ue8m0", use_packed_ue8m0) and not use_ue8m0:
        raise bad_argument(name, "use_ue8m0", "be True, as only powers of two can be packed", use_ue8m0)
    largest = blocks.abs().amax(-1).clamp(min=SMALLEST_AMAX)
    scales = divide_exactly(largest, FP4_MAX)
    if use_ue8m0:
        scales = round_up_to_power_of_two(scales)
    data = _encode(blocks * scales.reciprocal()[..., None], x.shape[-1])
    if not use_packed_ue8m0:
        return data, without_gradient(name, scales.contiguous(), [x])
    words = pack_exponents(pad(scales, (0, -scales.shape[-1] % SCALES_PER_WORD), value=1.0))
    return data, with_default_block(words) if gran_k == 128 else words


def per_token_cast_to_nvfp4(
    x: torch.Tensor,
    gran_k: int = 16,
    use_packed_e4m3: bool = False,
    global_scale: float | None = None,
    *,
    use_packed_ue4m3: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise so that x is about `data * scale * global_scale`, with scales in E4M3. Ties round to even.

    The scales are returned in FP32, or as `pack_ue4m3_to_int` gives them if either name of that option is True.

    A scale is `amax / 6 / global_scale`, and at least 2^-9. Packing needs blocks of 16. The GEMMs take only the FP32
    scales.
    """
    name = "per_token_cast_to_nvfp4"
    blocks = _blocks(name, x, gran_k)
    is_packed = check_flag(name, "use_packed_e4m3", use_packed_e4m3)
    is_packed |= check_flag(name, "use_packed_ue4m3", use_packed_ue4m3)
    if is_packed and gran_k != NVFP4_BLOCK:
        expected = f"be {NVFP4_BLOCK} unless the scales stay FP32, as a GEMM would take other words for exponents"
        raise bad_argument(name, "gran_k", expected, gran_k)
    outer = 1.0 if global_scale is None else global_scale
    if not (is_number(outer) and 0 < outer < math.inf):
        raise bad_argument(name, "global_scale", "be None or a positive, finite number", repr(global_scale))
    wanted = blocks.abs().amax(-1) * (1 / FP4_MAX) * (1 / outer)
    scales = cast_to_ue4m3(wanted.clamp(min=FP8_SMALLEST))
    data = _encode(blocks / (scales * outer)[..., None], x.shape[-1])
    return data, pack_ue4m3_to_int(scales) if is_packed else without_gradient(name, scales.contiguous(), [x])


def cast_back_from_fp4(
    packed: torch.Tensor, sf: torch.Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> torch.Tensor:
    """The FP32 values of a result of `per_token_cast_to_fp4`, or of an NVFP4 cast with FP32 scales."""
    name = "cast_back_from_fp4"
    check_tensor(name, "packed", packed, FP4_DTYPES, min_ndim=1)
    is_packed = check_flag(name, "use_packed_ue8m0", use_packed_ue8m0)
    check_tensor(name, f"sf, as use_packed_ue8m0 is {is_packed},", sf, (PACKED_UE8M0 if is_packed else torch.float32,))
    block, length = check_granularity(name, "gran_k", gran_k), 2 * packed.shape[-1]
    shape = [*packed.shape[:-1], ceil_div(length, block * (SCALES_PER_WORD if is_packed else 1))]
    if list(sf.shape) != shape:
        raise bad_argument(name, "sf", f"have shape {shape} for rows of {length} in blocks of {block}", list(sf.shape))
    refuse_nvfp4_values(name, "sf", packed, sf, block)
    scales = unpack_ue8m0_from_int(sf) if is_packed else sf
    return e2m1.decode(packed).float() * scales.repeat_interleave(block, -1)[..., :length]


def transpose_packed_fp4(a: torch.Tensor) -> torch.Tensor:
    """The codes of an [M, K] matrix, stored as [M, K / 2], as those of its transpose: [K, M / 2]."""
    check_tensor("transpose_packed_fp4", "a", a, FP4_DTYPES, min_ndim=2)
    if a.shape[-2] % 2:
        raise bad_argument("transpose_packed_fp4", "a", "have an even number of rows", f"shape {list(a.shape)}")
    return e2m1.transpose(a).view(a.dtype)


def _blocks(operation: str, x: torch.Tensor, gran_k: int) -> torch.Tensor:
    """[..., blocks, gran_k] in FP32, with zeros past the end of each row."""
    check_tensor(operation, "x", x, FLOAT_DTYPES, min_ndim=1)
    block, length = check_granularity(operation, "gran_k", gran_k), x.shape[-1]
    if length % 2:
        raise bad_argument(operation, "x", "have an even number of columns", f"shape {list(x.shape)}")
    count = ceil_div(length, block)
    return torch.unflatten(pad(x.detach().float(), (0, count * block - length)), -1, (count, block))


def _encode(blocks: torch.Tensor, length: int) -> torch.Tensor:
    return e2m1.encode(blocks.flatten(-2)[..., :length]).view(torch.int8)
