"""Recognise the modules in which transformers stacks a layer's experts, and tell whether `moe` computes the same."""

import itertools
from typing import Any

import torch
from torch.nn import Module, Parameter

from anygemm.core.activations import SwiGLU
from anygemm.core.checks import is_number
from anygemm.experts.routing import MAX_EXPERTS
from anygemm.nn.routed import swiglu

PROJECTIONS = ("gate_up_proj", "down_proj")
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")  # Its experts interface sets them.


def holds_experts(name: str, module: Module) -> bool:
    is_named = "expert" in f"{name.rpartition('.')[2]} {type(module).__name__}".lower()
    is_candidate = (is_named or _has_interface(module)) and not isinstance(module, torch.nn.Linear)
    return is_candidate and any(parameter.ndim == 3 for parameter in module.parameters(recurse=False))


def find_obstacle(module: Any) -> str | None:
    """Why these experts must stay as they are."""
    dispatch = getattr(type(module).forward, "__code__", None)
    if (
        not _has_interface(module)
        or "forward" in vars(module)
        or "get_interface" not in getattr(dispatch, "co_names", ())
    ):
        return "these experts have a forward of their own"
    lacks = {
        "biases": module.has_bias,
        "interleaved gates": not module.is_concatenated,
        "transposed weights": module.is_transposed,
        "no gate": not module.has_gate,
        "a norm of their own": getattr(module, "has_post_expert_norm", False),
    }
    if any(lacks.values()):
        return f"moe does not run experts with {' and '.join(what for what in lacks if lacks[what])}"
    parameters = dict(module.named_parameters())
    if parameters.keys() != set(PROJECTIONS) or any(type(each) is not Parameter for each in parameters.values()):
        return "their weights are not plain parameters"
    if not 0 < len(module.down_proj) <= MAX_EXPERTS:
        return f"moe runs from 1 to {MAX_EXPERTS} experts"
    return None if find_activation(module) else "moe does not have these experts' activation"


def find_activation(module: Any) -> SwiGLU | None:
    """By its values, as models spell one function in many ways, and different ones alike."""
    magnitudes = torch.logspace(-2, 4, 25, device="cpu", dtype=torch.float32)
    values = torch.cat([-magnitudes, magnitudes])
    gate_up = torch.cartesian_prod(values, values)
    expected = module._apply_gate(gate_up.clone())
    clamps, alphas = _numbers(module, "limit", "swiglu_limit"), _numbers(module, "alpha", "swiglu_alpha")
    for options in itertools.product([None, *clamps], [1.0, *alphas], [0.0, 1.0]):
        if torch.allclose(swiglu(gate_up, SwiGLU(*options)), expected, rtol=1e-4, atol=1e-6):
            return SwiGLU(*options)
    return None


def _has_interface(module: Module) -> bool:
    return all(hasattr(module, flag) for flag in _FLAGS)


def _numbers(module: Module, *names: str) -> list[float]:
    values: list[Any] = [getattr(module, name, None) for name in names]
    return [float(value) for value in values if is_number(value) and 0 < value < 1e30]
