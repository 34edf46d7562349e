"""Experts on tokens that an all-to-all has already batched by expert, as DeepEP's low-latency mode does."""

import torch

from anygemm.core.activations import Activation
from anygemm.core.formats import Pair
from anygemm.experts.activation import activate
from anygemm.gemm.grouped import grouped_linear


def run_batched(
    x: Pair,
    w13: Pair,
    w2: Pair,
    counts: torch.Tensor,
    expected_rows: float,
    activation: Activation,
    gate_up: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Expert e has the first `counts[e]` rows of `x[e]`. The scratch memory `gate_up` may overlap `out`."""
    grouped_linear(x, w13, counts=counts, expected_rows=expected_rows, out=gate_up)
    activated = activate(gate_up, counts=counts, activation=activation)
    grouped_linear(activated, w2, counts=counts, expected_rows=expected_rows, out=out)
