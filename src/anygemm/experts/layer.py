"""`moe`, and the wider entry that DeepGEMM's mega MoE takes to the same layer."""

from collections.abc import Sequence

import torch

from anygemm.core.activations import Activation
from anygemm.core.formats import Pair, split_pair
from anygemm.experts.activation import SILU
from anygemm.experts.parallel.group import ExpertGroup, run_shared
from anygemm.experts.steps import Orders, local_layer
from anygemm.gemm.problem import CHECKPOINT_ORDER, RowOrder


def moe(
    x: torch.Tensor | Pair,
    w13: Pair,
    w2: Pair,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None = None,
    group: ExpertGroup | None = None,
    *,
    activation: Activation = SILU,
    workspace: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Send each token through its experts in block-scaled FP8, and sum their weighted results in slot order.

    Args:
        x: [..., H]. A pair `(data, scales)`, or a float tensor, which is quantised per row in blocks of 128.
        w13: A pair of shape [local experts, 2I, H] in FP8 or FP4, gate rows first. Scale blocks run over all 2I rows.
        w2: A pair of shape [local experts, H, I].
        topk_ids: [..., top-k], int32 or int64. A slot whose id leads to no local expert is skipped.
        topk_weights: [..., top-k], in a float type.
        expert_map: Each id's local expert or -1, int32 or int64. Without it, ids are local.
        group: The ranks that share the experts. All call together, with global ids and no `expert_map`.
        activation: A `SwiGLU` or a `SiTU`. Its result is quantised per row in blocks of 128.
        workspace: Contiguous uint8 scratch memory; see `moe_workspace_size`. By default each call allocates its own.
        out: [..., H] in BF16, FP16 or FP32, with any strides.

    Returns:
        `out`, or a new contiguous tensor of x's dtype, BF16 for a pair. A backward pass through it raises.
    """
    weights = (*split_pair("moe", "w13", w13), *split_pair("moe", "w2", w2))
    tensors = (*_parts("x", x), *weights, topk_ids, topk_weights, expert_map, None, None, workspace)
    return _run(group, tensors, out, activation, None)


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
    """Like `moe`. Both weights may be BF16 tensors instead, with BF16 tokens: nothing is quantised then.

    Args:
        orders: How w13 and w2 store their rows.
        addend: Like the result, and may be `out`. It is added before the last rounding.
        statistics: int32 [local experts], to which each one's slots are added.
    """
    operands = (*_parts("x", x), *_parts("w13", w13), *_parts("w2", w2))
    tensors = (*operands, topk_ids, topk_weights, None, addend, statistics, None)
    return _run(group, tensors, out, activation, (tuple(orders[0]), tuple(orders[1])))


def _parts(name: str, operand: torch.Tensor | Pair) -> Sequence[torch.Tensor | None]:
    return (operand, None) if isinstance(operand, torch.Tensor) else split_pair("moe", name, operand)


def _run(
    group: ExpertGroup | None,
    tensors: Sequence[torch.Tensor | None],
    out: torch.Tensor | None,
    activation: Activation,
    orders: Orders,
) -> torch.Tensor:
    if group is None:
        return local_layer.into(out, tensors, activation, orders, None)
    return run_shared(group, tensors, out, activation, orders)
