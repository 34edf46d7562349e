"""SGLang's pre-dispatch: quantise the tokens into a Mega MoE buffer, and copy their routing beside them."""

import functools

import torch

from anygemm.compat.mega.options import FP8_MMA_TYPES, check_choice
from anygemm.core.checks import check_count, check_dtype, check_fp32, check_lengths, check_output
from anygemm.core.dtypes import FLOAT_DTYPES, FP8, INDEX_DTYPES, PACKED_UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.formats.functions import quantize_into
from anygemm.formats.operands import Operand
from anygemm.formats.records import MX_BLOCK
from anygemm.formats.scheme import Scheme
from anygemm.runtime.kernels import KernelCall, Matrices
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

_SLOTS = 512  # In a tile of the routing.


def mega_moe_pre_dispatch_sm90(
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    buf_x: torch.Tensor,
    buf_x_sf: torch.Tensor,
    buf_topk_idx: torch.Tensor,
    buf_topk_weights: torch.Tensor,
    num_tokens: int,
    group_size: int = 128,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Write the first `num_tokens` rows into a buffer with FP32 scales, and give all its other rows no expert.

    The tokens are quantised, and the weights are multiplied by `routed_scaling_factor`.
    """
    check_choice(_stage_fp32_scales.name, "group_size", group_size, (128,))
    tensors = x, topk_idx, topk_weights, buf_x, buf_x_sf, buf_topk_idx, buf_topk_weights
    _stage_fp32_scales(tensors, num_tokens, routed_scaling_factor)


def mega_moe_pre_dispatch(
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    buf_x: torch.Tensor,
    buf_x_sf: torch.Tensor,
    buf_topk_idx: torch.Tensor,
    buf_topk_weights: torch.Tensor,
    num_tokens: int,
    group_size: int = 32,
    mma_type: str = "fp8xfp4",
    buf_x_scales: None = None,
    expert_scales: None = None,
) -> None:
    """The same for a buffer on Blackwell, whose scales are words of four exponents."""
    name = _stage_packed_scales.name
    check_choice(name, "mma_type", mma_type, FP8_MMA_TYPES)
    check_choice(name, "group_size", group_size, (MX_BLOCK,))
    if buf_x_scales is not None or expert_scales is not None:
        raise bad_argument(name, "buf_x_scales and expert_scales", "be None, as they are NVFP4's", "a value")
    _stage_packed_scales((x, topk_idx, topk_weights, buf_x, buf_x_sf, buf_topk_idx, buf_topk_weights), num_tokens, 1.0)


def _plan_staging(
    scheme: Scheme,
    plan: Plan,
    x: View,
    ids: View,
    weights: View,
    data: View,
    scales: View,
    staged_ids: View,
    staged_weights: View,
    tokens: int,
    factor: float,
) -> tuple[()]:
    name, scale_width = plan.operation, scheme.block[1] * scheme.format.scales_per_item
    for argument, view in (("buf_x", data), ("buf_topk_idx", staged_ids)):
        if view.ndim != 2:
            raise bad_argument(name, argument, "have 2 dimensions", f"shape {list(view.shape)}")
    (capacity, hidden), top_k = data.shape, staged_ids.shape[1]
    check_output(name, "buf_x", data, data.shape, (FP8,))
    check_output(name, "buf_x_sf", scales, (capacity, ceil_div(hidden, scale_width)), (scheme.scale_dtype,))
    check_output(name, "buf_topk_idx", staged_ids, (capacity, top_k), (torch.int64,))
    check_output(name, "buf_topk_weights", staged_weights, (capacity, top_k), (torch.float32,))
    check_lengths(name, "buf_topk_idx", (capacity * top_k,))
    if (tokens := check_count(name, "num_tokens", tokens)) > capacity:
        raise bad_argument(name, "num_tokens", f"be at most {capacity}, the buffer's rows", tokens)
    check_fp32(name, "routed_scaling_factor", factor)
    x = _first_rows(name, "x", x, tokens, hidden, FLOAT_DTYPES)
    ids = _first_rows(name, "topk_idx", ids, tokens, top_k, INDEX_DTYPES)
    weights = _first_rows(name, "topk_weights", weights, tokens, top_k, FLOAT_DTYPES)
    if x.numel:
        quantize_into(plan, x, Operand.of(data.rows(0, tokens), scales.rows(0, tokens), scheme.block), scheme)
    if staged_ids.numel:
        _plan_routing(plan, (ids, weights, staged_ids, staged_weights), float(factor))
    return ()


def _first_rows(
    operation: str, name: str, view: View, rows: int, columns: int, dtypes: tuple[torch.dtype, ...]
) -> View:
    check_dtype(operation, name, view.dtype, dtypes)
    if view.ndim != 2 or view.shape[0] < rows or view.shape[1] != columns:
        expected = f"have {rows} or more rows and {columns} columns"
        raise bad_argument(operation, name, expected, f"shape {list(view.shape)}")
    return view.rows(0, rows)


def _plan_routing(plan: Plan, views: tuple[View, View, View, View], factor: float) -> None:
    plan.choose({"portable": _launch_routing, "reference": _compute_routing})(plan, views, factor)


def _compute_routing(plan: Plan, views: tuple[View, View, View, View], factor: float) -> None:
    plan.compute("copy the routing in PyTorch", _copy_routing, *views, factor)


def _launch_routing(plan: Plan, views: tuple[View, View, View, View], factor: float) -> None:
    (tokens, top_k), slots = views[0].shape, views[2].numel
    matrices = zip(("ids", "weights", "staged_ids", "staged_weights"), map(Matrices.scattered, views), strict=True)
    call = KernelCall(
        "anygemm.compat.mega.device.kernels:stage_routing",
        {**dict(matrices), "factor": factor, "tokens": tokens, "top_k": top_k, "slots": slots},
        {"SLOTS": _SLOTS, "ARCH": plan.device.capability},
        grid=plan.grid(ceil_div(slots, _SLOTS)),
        summary="copy the routing, and clear the other rows",
    )
    plan.launch(call)


def _copy_routing(
    ids: torch.Tensor, weights: torch.Tensor, staged_ids: torch.Tensor, staged_weights: torch.Tensor, factor: float
) -> None:
    tokens = len(ids)
    staged_ids[:tokens], staged_weights[:tokens] = ids, weights.float() * factor
    staged_ids[tokens:].fill_(-1)
    staged_weights[tokens:].zero_()


def _operation(name: str, scheme: Scheme) -> Operation:
    staged = ("buf_x", "buf_x_sf", "buf_topk_idx", "buf_topk_weights")
    planner = functools.partial(_plan_staging, scheme)
    return Operation(name, ("x", "topk_idx", "topk_weights", *staged), planner, writes=staged)


_stage_fp32_scales = _operation("mega_moe_pre_dispatch_sm90", Scheme((1, 128), floor=1e-10))
_stage_packed_scales = _operation(
    "mega_moe_pre_dispatch", Scheme((1, MX_BLOCK), PACKED_UE8M0, power_of_two=True, floor=1e-4)
)
