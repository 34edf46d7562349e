"""`moe`, and the entry with more options that DeepGEMM's Mega MoE takes to the same layer."""

from collections.abc import Callable, Sequence
from types import MethodType

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from anygemm.core.activations import Activation
from anygemm.core.formats import Pair, split_pair
from anygemm.experts.activation import SILU
from anygemm.experts.arguments import LayerOptions, LayerTensors
from anygemm.experts.local import local_layer
from anygemm.experts.parallel.group import ExpertGroup, run_expert_parallel
from anygemm.gemm.problem import CHECKPOINT_ORDER, RowOrder
from anygemm.runtime.gradients import check_writable

# Calling a class gathers its keywords in a dict, which doubles the cost. Dynamo needs the class itself.
_eager_tensors: Callable[..., LayerTensors] = MethodType(LayerTensors.__new__, LayerTensors)
_eager_options: Callable[..., LayerOptions] = MethodType(LayerOptions.__new__, LayerOptions)
_DEFAULT_OPTIONS = LayerOptions(activation=SILU)


def moe(
    x: torch.Tensor | Pair,
    w13: torch.Tensor | Pair,
    w2: torch.Tensor | Pair,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None = None,
    group: ExpertGroup | None = None,
    *,
    activation: Activation = SILU,
    interleaved: bool = False,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Send each token through its experts in block-scaled FP8, and sum their weighted results.

    A slot is one of a token's top-k choices. One whose id leads to no local expert is skipped, whatever its weight,
    so a token with no such expert gives zeros. A repeated id counts twice. Each slot's result is rounded to BF16,
    and a token's are weighted and added in FP32, in slot order. With a few tokens, one FP32 sum may cover all slots.

    Any H and I work, but one that is not a multiple of 16 costs a copy of the weights in each call, with a warning.
    In deterministic mode a token's bits depend neither on its batch nor on the size of the workspace.

    Args:
        x: [..., H]. A pair `(data, scales)`, or a float tensor, which is quantised per row in blocks of 128.
            Where `linear` leaves a float tensor in 16 bits, so does this, and the activation is BF16.
        w13: A pair of shape [local experts, 2I, H] in FP8 or FP4, gate rows first, for up to 4096 experts. Scale
            blocks run over all 2I rows, so halves that were quantised apart can be concatenated only if I is a
            multiple of the block. With an `Ungated` activation it is [local experts, I, H]. Either weight's MXFP4
            data may be in blocks, [local experts, N, K/32, 16]. Both may be BF16 tensors, with BF16 tokens, and
            nothing is quantised then.
        w2: A pair of shape [local experts, H, I].
        topk_ids: [..., top-k], int32 or int64.
        topk_weights: [..., top-k], in BF16, FP16, FP32 or FP64.
        expert_map: [all experts], int32 or int64: each id's local expert, or -1. Without it, ids are local.
        group: The ranks that share the experts. All call together, with global ids and no `expert_map`.
        activation: A `SwiGLU`, `SiTU`, `GeGLU` or `Ungated`. Its result is quantised per row in blocks of 128.
        interleaved: The rows of w13 are gate, up, gate, up, and so on.
        w13_bias: [local experts, 2I] in BF16, FP16 or FP32, a value for each row of w13.
        w2_bias: [local experts, H]. It is added to a slot's result in FP32, and weighted with it.
        workspace: Contiguous, 16-byte aligned uint8 scratch memory, which no other stream may use meanwhile. With
            less than `moe_workspace_size`, the tokens run in more chunks. By default each call allocates its own.
        out: [..., H] in BF16, FP16 or FP32, with any strides.

    Returns:
        `out`, or a new contiguous tensor of x's dtype, BF16 for a pair. A backward pass through it raises.
    """
    w13_data, w13_scales = _data_and_scales("w13", w13)
    w2_data, w2_scales = _data_and_scales("w2", w2)
    x_data, x_scales = (x, None) if isinstance(x, torch.Tensor) else split_pair("moe", "x", x)
    is_traced = is_dynamo_compiling()
    tensors = (LayerTensors if is_traced else _eager_tensors)(
        x=x_data,
        x_scales=x_scales,
        w13=w13_data,
        w13_scales=w13_scales,
        w2=w2_data,
        w2_scales=w2_scales,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        expert_map=expert_map,
        w13_bias=w13_bias,
        w2_bias=w2_bias,
        workspace=workspace,
        out=out,
    )
    if is_traced:
        return _run(tensors, LayerOptions(activation, interleaved), group)
    is_default = activation is SILU and interleaved is False
    return _run(tensors, _DEFAULT_OPTIONS if is_default else _eager_options(activation, interleaved), group)


def run_layer(
    x: torch.Tensor | Pair,
    w13: torch.Tensor | Pair,
    w2: torch.Tensor | Pair,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    group: ExpertGroup | None = None,
    *,
    activation: Activation = SILU,
    orders: tuple[RowOrder, RowOrder] = (CHECKPOINT_ORDER, CHECKPOINT_ORDER),
    addend: torch.Tensor | None = None,
    statistics: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Like `moe`.

    Args:
        orders: How w13 and w2 store their rows.
        addend: Shaped like the result, and may be `out`. It is added before the last rounding.
        statistics: int32 [local experts]. The number of slots that each expert receives is added to it.
    """
    x_data, x_scales = _data_and_scales("x", x)
    w13_data, w13_scales = _data_and_scales("w13", w13)
    w2_data, w2_scales = _data_and_scales("w2", w2)
    is_traced = is_dynamo_compiling()
    tensors = (LayerTensors if is_traced else _eager_tensors)(
        x=x_data,
        x_scales=x_scales,
        w13=w13_data,
        w13_scales=w13_scales,
        w2=w2_data,
        w2_scales=w2_scales,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        addend=addend,
        statistics=statistics,
        out=out,
    )
    options = (LayerOptions if is_traced else _eager_options)(
        activation=activation, w13_order=tuple(orders[0]), w2_order=tuple(orders[1])
    )
    return _run(tensors, options, group)


def _data_and_scales(name: str, operand: torch.Tensor | Pair) -> Sequence[torch.Tensor | None]:
    if isinstance(operand, tuple) and len(operand) == 2:  # First, as asking whether it is a tensor is slow.
        return operand
    return (operand, None) if isinstance(operand, torch.Tensor) else split_pair("moe", name, operand)


def _run(tensors: LayerTensors, options: LayerOptions, group: ExpertGroup | None) -> torch.Tensor:
    out: torch.Tensor | None = tensors.out
    if out is not None and getattr(out, "requires_grad", False):
        check_writable("moe", out)
    if group is not None:
        results = run_expert_parallel(group, tensors, options)
    else:
        results = local_layer(tensors, *options) if is_compiling() else local_layer.run(tensors, options)
    return results[0] if out is None else out
