"""DeepGEMM's FP8 casts: `scale = max(amax, 1e-4) / 448`, with data and scales row-major."""

from collections.abc import Sequence

import torch

from anygemm.compat.checks import check_tensor
from anygemm.compat.recipes import Block, check_granularity
from anygemm.core.checks import check_dtype, check_flag, is_integer
from anygemm.core.dtypes import FLOAT_DTYPES, FP8, PACKED_UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.formats.backends.reference import divide_exactly, round_up_to_power_of_two
from anygemm.formats.functions import allocate_quantized, check_float_input, plan_dequantize, plan_quantize
from anygemm.formats.operands import describe_operand
from anygemm.formats.records import FP8_MAX
from anygemm.formats.scheme import Scheme
from anygemm.runtime.gradients import without_gradient
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

SMALLEST_AMAX = 1e-4


def per_token_cast_to_fp8(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise in blocks of 1 x `gran_k`. `use_ue8m0` rounds the scales up to powers of two, which can be packed."""
    data, scales = _per_token((x,), use_ue8m0, gran_k, use_packed_ue8m0)
    return data, scales


def per_block_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise in blocks of `gran_k` x `gran_k`."""
    data, scales = _per_block((x,), use_ue8m0, gran_k)
    return data, scales


def per_channel_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise in blocks of `gran_k` x 1."""
    data, scales = _per_channel((x,), use_ue8m0, gran_k)
    return data, scales


def per_custom_dims_cast_to_fp8(
    x: torch.Tensor, dims: Sequence[int], use_ue8m0: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise with one scale for each position along `dims`. The scales have no axis of length 1."""
    name = "per_custom_dims_cast_to_fp8"
    check_tensor(name, "x", x, FLOAT_DTYPES)
    if not isinstance(dims, (tuple, list)) or not all(is_integer(dim) and -x.ndim <= dim < x.ndim for dim in dims):
        raise bad_argument(name, "dims", f"be a tuple of axes of x, which has {x.ndim}", repr(dims))
    check_flag(name, "use_ue8m0", use_ue8m0)
    values = x.detach().float()
    largest = values.abs()
    for axis in set(range(x.ndim)) - {int(dim) % x.ndim for dim in dims}:
        # `amax` refuses an empty axis, where `sum` gives the zeros that we want.
        largest = largest.amax(axis, keepdim=True) if x.shape[axis] else largest.sum(axis, keepdim=True)
    scales = divide_exactly(largest.clamp(min=SMALLEST_AMAX), FP8_MAX)
    if use_ue8m0:
        scales = round_up_to_power_of_two(scales)
    data = (values * scales.reciprocal()).to(FP8).contiguous()
    return without_gradient(name, data, [x]), without_gradient(name, scales.squeeze().contiguous(), [x])


def cast_back_from_fp8(
    x: torch.Tensor, sf: torch.Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> torch.Tensor:
    """The FP32 values of a result of `per_token_cast_to_fp8`."""
    return _cast_back((x, sf), gran_k, use_packed_ue8m0)[0]


def _plan_per_token(plan: Plan, x: View, use_ue8m0: bool, gran_k: int, use_packed_ue8m0: bool) -> tuple[View, View]:
    block = 1, check_granularity(plan.operation, "gran_k", gran_k)
    return _plan_cast(plan, x, block, use_ue8m0, _scale_dtype(plan.operation, use_packed_ue8m0))


def _plan_per_block(plan: Plan, x: View, use_ue8m0: bool, gran_k: int) -> tuple[View, View]:
    side = check_granularity(plan.operation, "gran_k", gran_k)
    return _plan_cast(plan, x, (side, side), use_ue8m0, torch.float32)


def _plan_per_channel(plan: Plan, x: View, use_ue8m0: bool, gran_k: int) -> tuple[View, View]:
    return _plan_cast(plan, x, (check_granularity(plan.operation, "gran_k", gran_k), 1), use_ue8m0, torch.float32)


def _plan_cast(plan: Plan, x: View, block: Block, use_ue8m0: bool, scale_dtype: torch.dtype) -> tuple[View, View]:
    check_float_input(plan.operation, "x", x)
    if block[0] > 1 and x.ndim < 2:
        raise bad_argument(plan.operation, "x", "have 2 or more dimensions", f"shape {list(x.shape)}")
    power_of_two = check_flag(plan.operation, "use_ue8m0", use_ue8m0)
    if scale_dtype == PACKED_UE8M0 and not power_of_two:
        raise bad_argument(plan.operation, "use_ue8m0", "be True, as only powers of two can be packed", use_ue8m0)
    return plan_quantize(plan, x, Scheme(block, scale_dtype, power_of_two, column_major=False, floor=SMALLEST_AMAX))[:2]


def _plan_cast_back(plan: Plan, x: View, sf: View, gran_k: int, use_packed_ue8m0: bool) -> tuple[View]:
    name = plan.operation
    scale_dtype = _scale_dtype(name, use_packed_ue8m0)
    check_dtype(name, f"sf, as use_packed_ue8m0 is {use_packed_ue8m0},", sf.dtype, (scale_dtype,))
    check_dtype(name, "the data of x", x.dtype, (FP8,))
    block = (1,) * (x.ndim - 1) + (check_granularity(name, "gran_k", gran_k),)
    return (plan_dequantize(plan, "x", describe_operand(name, "x", x, sf, block), torch.float32),)


def _scale_dtype(operation: str, use_packed_ue8m0: bool) -> torch.dtype:
    return PACKED_UE8M0 if check_flag(operation, "use_packed_ue8m0", use_packed_ue8m0) else torch.float32


def _results(plan: Plan, x: View, block: Block, use_packed_ue8m0: bool = False) -> tuple[View, View]:
    scheme = Scheme((int(block[0]), int(block[1])), _scale_dtype(plan.operation, use_packed_ue8m0), column_major=False)
    return allocate_quantized(plan, x.shape, scheme)[:2]


_per_token = Operation(
    "per_token_cast_to_fp8",
    ("x",),
    _plan_per_token,
    results=lambda plan, x, _, gran_k, use_packed_ue8m0: _results(plan, x, (1, gran_k), use_packed_ue8m0),
)
_per_block = Operation(
    "per_block_cast_to_fp8",
    ("x",),
    _plan_per_block,
    results=lambda plan, x, _, gran_k: _results(plan, x, (gran_k, gran_k)),
)
_per_channel = Operation(
    "per_channel_cast_to_fp8",
    ("x",),
    _plan_per_channel,
    results=lambda plan, x, _, gran_k: _results(plan, x, (gran_k, 1)),
)
_cast_back = Operation(
    "cast_back_from_fp8",
    ("x", "sf"),
    _plan_cast_back,
    results=lambda plan, x, *_: [plan.allocate(x.shape, torch.float32)],
)
