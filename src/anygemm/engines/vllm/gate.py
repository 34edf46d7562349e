"""Multiply few tokens by the gate of a taken layer, where the engine would call cuBLAS, which does not start early."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from anygemm.core import settings
from anygemm.core.views import ALIGNMENT
from anygemm.engines.vllm import releases, startup, workloads
from anygemm.engines.vllm.deployment import HOPPER

MAX_TOKENS = 256  # Past these, latency no longer bounds the product.

_GATES = ("ReplicatedLinear", "GateLinear")


def take_gate(runner: Any) -> None:
    """A gate that its runner does not hold is a part of the model's compiled graph, and stays there."""
    gate = runner.gate
    if releases.own_class_name(gate) not in _GATES or "forward" in vars(gate):
        return
    is_plain = releases.own_class_name(gate.quant_method) == "UnquantizedLinearMethod" and gate.return_bias
    if not is_plain or gate.bias is not None or gate.weight.dtype != torch.bfloat16:
        return
    # With two kernels, a token's logits would depend on its batch.
    is_chosen = settings.current().deterministic or releases.current_config().kernel_config.linear_backend != "auto"
    if is_chosen or startup.describe_deployment().gpu.capability not in HOPPER:
        return
    n, k = gate.weight.shape
    workload = workloads.Gate(MAX_TOKENS, n, k, _out_dtype(gate))
    if startup.prepare(gate.prefix, workload) is None:
        gate.forward = functools.partial(_forward, gate.forward, gate, workload)


def _out_dtype(gate: Any) -> torch.dtype:
    return getattr(gate, "out_dtype", None) or torch.bfloat16


def _forward(stock: Callable[..., Any], gate: Any, workload: workloads.Gate, x: torch.Tensor) -> Any:
    # The engine's graphs have no guards, so one that was traced with few tokens would run with any number.
    if torch.compiler.is_compiling() or not _is_covered(gate, workload, x):
        return stock(x)
    if startup.compilers:
        startup.load_kernels()
    return workload.multiply(x, gate.weight), None


def _is_covered(gate: Any, workload: workloads.Gate, x: torch.Tensor) -> bool:
    if x.shape[1:] != (workload.k,) or not releases.tuned_gate_tokens(gate) < len(x) <= workload.max_tokens:
        return False
    return (gate.weight.shape, _out_dtype(gate)) == ((workload.n, workload.k), workload.dtype) and all(
        each.dtype == torch.bfloat16 and each.is_contiguous() and each.data_ptr() % ALIGNMENT == 0
        for each in (x, gate.weight)
    )
