"""The Mega MoE calls: anygemm's MoE layer on a buffer's rows, with the weights read in the clients' layouts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from anygemm.compat.checks import check_tensor
from anygemm.compat.mega.buffers import SymmBuffer
from anygemm.compat.mega.options import BF16_MMA_TYPE, FP8_MMA_TYPES, check_choice, named_activation
from anygemm.compat.mega.transforms import BLOCK, GATE_UP_INTERLEAVE
from anygemm.compat.recipes import Recipe
from anygemm.core.activations import Activation
from anygemm.core.dtypes import FP4_DTYPES, FP8, PACKED_UE8M0, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.experts.layer import run_layer
from anygemm.formats.functions import dequantize, quantize
from anygemm.formats.records import MX_BLOCK, values_per_item
from anygemm.gemm.problem import CHECKPOINT_ORDER, RowOrder

_Weights = torch.Tensor | Pair


class _Layout(NamedTuple):
    data_dtypes: tuple[torch.dtype, ...]
    scale_rows: int  # Rows of data that share a row of scales.
    l1_order: RowOrder
    l2_order: RowOrder = CHECKPOINT_ORDER
    scale_depth: int = BLOCK  # Values that a column of scales covers.


# Each function's layouts, by the dtype of the scales.
_Layouts = Mapping[torch.dtype | None, _Layout]
_FP8_LAYOUTS: _Layouts = {torch.float32: _Layout((FP8,), BLOCK, RowOrder(GATE_UP_INTERLEAVE))}
FP8_FP4_LAYOUTS: _Layouts = {
    torch.float32: _Layout((FP8,), BLOCK, RowOrder(GATE_UP_INTERLEAVE, BLOCK)),
    PACKED_UE8M0: _Layout(
        (FP8, *FP4_DTYPES), 1, RowOrder(GATE_UP_INTERLEAVE, GATE_UP_INTERLEAVE, True), RowOrder(shuffles_scales=True)
    ),
}
BF16_LAYOUTS: _Layouts = {None: _Layout((torch.bfloat16,), 0, RowOrder(GATE_UP_INTERLEAVE))}

_Experts = tuple[_Weights, _Weights, tuple[RowOrder, RowOrder]]


class Shared(NamedTuple):
    """The shared experts' tokens, and their weights as the caller gives them."""

    x: _Weights | None
    weights: Sequence[_Weights | None]
    layouts: _Layouts


def fp8_mega_moe(
    y: torch.Tensor,
    l1_weights: Pair,
    l2_weights: Pair,
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    recipe: Recipe = (128, 128, 128),
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    num_tokens_bound: int | None = None,
) -> None:
    """SGLang's form of `fp8_fp4_mega_moe`, for weights as `transform_weights_for_mega_moe_sm90` lays them out."""
    name = "fp8_mega_moe"
    check_call(name, y, sym_buffer, FP8_MMA_TYPES)
    check_choice(name, "recipe", _as_tuple(recipe), ((BLOCK, BLOCK, BLOCK), (1, BLOCK, BLOCK)))
    function = named_activation(name, activation, activation_clamp, None, None)
    _run(
        name,
        y,
        sym_buffer,
        _FP8_LAYOUTS,
        (l1_weights, l2_weights),
        (None, None),
        cumulative_local_expert_recv_stats,
        function,
    )


def fp8_fp4_mega_moe(
    y: torch.Tensor,
    l1_weights: Pair,
    l2_weights: Pair,
    sym_buffer: SymmBuffer,
    shared_l1_weights: Pair | None = None,
    shared_l2_weights: Pair | None = None,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    recipe: Recipe | None = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    num_tokens_for_block_m: int | None = None,
    *,
    global_num_tokens: int | None = None,
) -> None:
    """Send the buffer's first `len(y)` tokens through their experts on all ranks, and write the sums into `y`.

    Every rank of the buffer's group calls it, with tokens or none. The rules of `ExpertGroup` apply. The activation is
    quantised in blocks of 128 with FP32 scales. DeepGEMM multiplies it by the routing weight first, and anygemm weights
    the expert's result, which differs only by rounding. `fast_math` and both token counts have no effect.

    Args:
        y: [tokens, H] in BF16.
        l1_weights: This rank's experts, a pair of shape [experts, 2I, H] from `transform_weights_for_mega_moe`.
        l2_weights: Likewise [experts, H, I].
        shared_l1_weights: Likewise [2S, H], with S = I * `num_shared_experts`, for this rank's own tokens.
        shared_l2_weights: [H, S].
        cumulative_local_expert_recv_stats: int32 [experts], to which each one's token count is added.
        recipe: If given, it must name the blocks of the buffer's `x_sf`: (1, 1, 128), or (1, 1, 32) on Blackwell.
        activation: "swiglu" or "situ", as `SwiGLU` and `SiTU`; or "swiglustep", which clamps after the sigmoid.
        activation_alpha: By default 1. "situ" with neither alpha nor beta takes 4 and 25, as SGLang expects.
        activation_beta: By default 0.
    """
    name = "fp8_fp4_mega_moe"
    check_call(name, y, sym_buffer, FP8_MMA_TYPES)
    if recipe is not None:
        is_mx = sym_buffer.x_sf.dtype == PACKED_UE8M0
        argument = "recipe, as the buffer's x_sf is " + ("packed," if is_mx else "FP32,")
        check_choice(name, argument, _as_tuple(recipe), ((1, 1, MX_BLOCK if is_mx else BLOCK),))
    function = named_activation(name, activation, activation_clamp, activation_alpha, activation_beta)
    weights = (l1_weights, l2_weights), (shared_l1_weights, shared_l2_weights)
    _run(name, y, sym_buffer, FP8_FP4_LAYOUTS, *weights, cumulative_local_expert_recv_stats, function)


def bf16_mega_moe(
    y: torch.Tensor,
    l1_weights: torch.Tensor,
    l2_weights: torch.Tensor,
    sym_buffer: SymmBuffer,
    shared_l1_weights: torch.Tensor | None = None,
    shared_l2_weights: torch.Tensor | None = None,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    post_expert_norm_gamma: None = None,
    post_expert_norm_eps: float = 0.0,
    weight_layout: str = "native",
) -> None:
    """`fp8_fp4_mega_moe` with BF16 tokens and weights. Nothing is quantised."""
    name = "bf16_mega_moe"
    check_call(name, y, sym_buffer, (BF16_MMA_TYPE,))
    check_choice(name, "weight_layout", weight_layout, ("native",))
    if post_expert_norm_gamma is not None:
        expected = "be None, as anygemm does not normalise the experts' results"
        raise bad_argument(name, "post_expert_norm_gamma", expected, type(post_expert_norm_gamma).__name__)
    function = named_activation(name, activation, activation_clamp, activation_alpha, activation_beta)
    weights = (l1_weights, l2_weights), (shared_l1_weights, shared_l2_weights)
    _run(name, y, sym_buffer, BF16_LAYOUTS, *weights, cumulative_local_expert_recv_stats, function)


def _as_tuple(recipe: object) -> object:
    return tuple(recipe) if isinstance(recipe, list) else recipe


def check_call(operation: str, y: torch.Tensor, buffer: SymmBuffer, mma_types: tuple[str, ...]) -> None:
    if not isinstance(buffer, SymmBuffer) or buffer.buffer is None:
        actual = "a destroyed one" if isinstance(buffer, SymmBuffer) else type(buffer).__name__
        raise bad_argument(operation, "sym_buffer", "be a SymmBuffer", actual)
    check_choice(operation, "the mma_type of sym_buffer", buffer.mma_type, mma_types)
    check_tensor(operation, "y", y, (torch.bfloat16,))
    if y.ndim != 2 or y.shape[1] != buffer.hidden or y.shape[0] > buffer.num_max_tokens_per_rank:
        expected = f"have at most {buffer.num_max_tokens_per_rank} rows, and {buffer.hidden} columns, like sym_buffer"
        raise bad_argument(operation, "y", expected, f"shape {list(y.shape)}")


def _run(
    operation: str,
    y: torch.Tensor,
    buffer: SymmBuffer,
    layouts: _Layouts,
    routed: Sequence[_Weights],
    shared: Sequence[_Weights | None],
    statistics: torch.Tensor | None,
    activation: Activation,
) -> None:
    experts, x = read_routed(operation, buffer, routed, layouts), _tokens(buffer, y.shape[0])
    run_experts(operation, y, buffer, x, experts, Shared(x, shared, layouts), statistics, activation)


def read_routed(operation: str, buffer: SymmBuffer, weights: Sequence[_Weights], layouts: _Layouts) -> _Experts:
    experts = (len(buffer._expert_group.local_experts),)
    return _read_experts(operation, "", weights, layouts, experts, buffer.hidden, buffer.intermediate_hidden)


def run_experts(
    operation: str,
    y: torch.Tensor,
    buffer: SymmBuffer,
    x: _Weights,
    routed: _Experts,
    shared: Shared,
    statistics: torch.Tensor | None,
    activation: Activation,
) -> None:
    (w13, w2, orders), group, tokens, addend = routed, buffer._expert_group, y.shape[0], None
    experts = (len(group.local_experts),)
    if statistics is not None:
        check_shaped(operation, "cumulative_local_expert_recv_stats", statistics, (torch.int32,), experts)
    if shared.weights[0] is not None or shared.weights[1] is not None:
        if shared.x is None or not buffer.num_shared_experts:
            raise bad_argument(operation, "sym_buffer", "have shared experts, as their weights are given", "none")
        width = buffer.intermediate_hidden * buffer.num_shared_experts
        shared_w13, shared_w2, shared_orders = _read_experts(
            operation, "shared_", shared.weights, shared.layouts, (), buffer.hidden, width
        )
        ids, ones = buffer._shared_routing
        addend = run_layer(
            shared.x, shared_w13, shared_w2, ids[:tokens], ones[:tokens], activation=activation, orders=shared_orders
        )
    routing = buffer.topk_idx[:tokens], buffer.topk_weights[:tokens]
    run_layer(
        x, w13, w2, *routing, group, activation=activation, orders=orders, addend=addend, statistics=statistics, out=y
    )


def _tokens(buffer: SymmBuffer, count: int) -> _Weights:
    x: torch.Tensor = buffer.x[:count]
    if buffer.x_sf is None:
        return x
    scales = buffer.x_sf[:count]
    if scales.dtype != PACKED_UE8M0:
        return x, scales
    # Tokens travel with a scale for each 128 values. A power-of-two scale changes only the values' exponents.
    return quantize(dequantize((x, scales.view(UE8M0)), torch.bfloat16), power_of_two=True)


def _read_experts(
    operation: str,
    prefix: str,
    weights: Sequence[Any],
    layouts: _Layouts,
    experts: tuple[int, ...],
    hidden: int,
    width: int,
) -> _Experts:
    w13, l1 = _read_weight(operation, f"{prefix}l1_weights", weights[0], layouts, (*experts, 2 * width, hidden))
    w2, l2 = _read_weight(operation, f"{prefix}l2_weights", weights[1], layouts, (*experts, hidden, width))
    return w13, w2, (l1.l1_order, l2.l2_order)


def _read_weight(
    operation: str, name: str, weight: Any, layouts: _Layouts, shape: tuple[int, ...]
) -> tuple[_Weights, _Layout]:
    """Check that a weight holds values of `shape`, and view it as a batch of experts."""
    if None in layouts:
        check_shaped(operation, name, weight, layouts[None].data_dtypes, shape)
        return _as_batch(weight), layouts[None]
    (data, scales), (*experts, n, k) = split_pair(operation, name, weight), shape
    scales_name, dtypes = f"the scales of {name}", [dtype for dtype in layouts if dtype is not None]
    check_tensor(operation, scales_name, scales, dtypes)
    layout, columns = layouts[scales.dtype], k // values_per_item(getattr(data, "dtype", FP8))
    check_shaped(operation, f"the data of {name}", data, layout.data_dtypes, (*experts, n, columns))
    counts = (*experts, n // layout.scale_rows, k // layout.scale_depth)
    check_shaped(operation, scales_name, scales, (scales.dtype,), counts)
    if scales.dtype == PACKED_UE8M0 and counts[-1] == 1:  # One word leaves the block ambiguous, and its bytes do not.
        scales = _as_batch(scales).squeeze(-1).unsqueeze(-1).view(UE8M0)
    return (_as_batch(data), _as_batch(scales)), layout


def _as_batch(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim == 3 else tensor[None]


def check_shaped(operation: str, name: str, tensor: Any, dtypes: Sequence[torch.dtype], shape: tuple[int, ...]) -> None:
    check_tensor(operation, name, tensor, dtypes)
    if tensor.shape != shape:
        raise bad_argument(operation, name, f"have shape {list(shape)} for this sym_buffer", list(tensor.shape))
