"""Recognise the modules in which transformers stacks a layer's experts, and tell whether `moe` computes the same."""

import itertools
from typing import Any

import torch
from torch.nn import Module, Parameter

from anygemm.core.activations import UNGATED_FUNCTIONS, Activation, GeGLU, SwiGLU, Ungated
from anygemm.core.checks import is_number
from anygemm.experts.formulas import activated
from anygemm.experts.routing import MAX_EXPERTS
from anygemm.nn.frozen import thaw

BIAS = "_bias"  # The end of the name of a projection's biases.
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")  # Its experts interface sets them.


def projections(module: Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def as_multiplied(module: Module, weight: torch.Tensor) -> torch.Tensor:
    """Between a float weight as the module holds it and [experts, N, K], which is how a quantised one always lies."""
    is_transposed = getattr(module, "is_transposed", False) and _has_interface(module)
    return weight.mT if is_transposed and weight.ndim == 3 else weight


def thaw_for(module: Module, data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values of a pair, as a linear or experts hold them in floating point."""
    return as_multiplied(module, thaw(data, scales, dtype)).contiguous()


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
    if getattr(module, "has_post_expert_norm", False):
        return "moe does not run experts with a norm of their own"
    parameters = dict(module.named_parameters())
    names = {name + end for name in projections(module) for end in ("", BIAS * module.has_bias)}
    if parameters.keys() != names or any(type(each) is not Parameter for each in parameters.values()):
        return "their weights are not plain parameters"
    if not 0 < len(module.down_proj) <= MAX_EXPERTS:
        return f"moe runs from 1 to {MAX_EXPERTS} experts"
    return None if find_activation(module) else "moe does not have these experts' activation"


def is_interleaved(module: Any) -> bool:
    return bool(module.has_gate and not module.is_concatenated)


def find_activation(module: Any) -> Activation | None:
    """By its values, as models spell one function in many ways, and different ones alike."""
    magnitudes = torch.logspace(-2, 4, 25, device="cpu", dtype=torch.float32)
    values = torch.cat([-magnitudes, magnitudes])
    gate_up = torch.stack(torch.meshgrid(values, values, indexing="ij"), -1 if is_interleaved(module) else 1).flatten(1)
    expected = (module._apply_gate if module.has_gate else module.act_fn)(gate_up.clone())
    for activation in _candidates(module):
        if torch.allclose(activated(gate_up, activation, is_interleaved(module)), expected, rtol=1e-4, atol=1e-6):
            return activation
    return None


def _candidates(module: Any) -> list[Activation]:
    if not module.has_gate:
        return [Ungated(function) for function in UNGATED_FUNCTIONS]
    clamps, alphas = _numbers(module, "limit", "swiglu_limit"), _numbers(module, "alpha", "swiglu_alpha")
    options = itertools.product([None, *clamps], [1.0, *alphas], [0.0, 1.0])
    return [*itertools.starmap(SwiGLU, options), GeGLU(), GeGLU("tanh")]


def _has_interface(module: Module) -> bool:
    return all(hasattr(module, flag) for flag in _FLAGS)


def _numbers(module: Module, *names: str) -> list[float]:
    values: list[Any] = [getattr(module, name, None) for name in names]
    return [float(value) for value in values if is_number(value) and 0 < value < 1e30]
