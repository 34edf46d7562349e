"""The utilities in plain PyTorch have no gradient, like the operations."""

from collections.abc import Sequence

import torch

from anygemm.runtime.gradients import block_backward, block_traced_backward


def without_gradient(operation: str, result: torch.Tensor, inputs: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """Make a backward pass raise at `result`, a new tensor that was computed from the detached `inputs`."""
    if torch.compiler.is_dynamo_compiling():
        return block_traced_backward(operation, [result], (), inputs)[0]
    block_backward(operation, [result], inputs)
    return result
