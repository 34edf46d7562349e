"""The activations in plain PyTorch, in their input's dtype and with gradients."""

import torch

from anygemm.core.activations import Activation, GeGLU, SiTU, StepSwiGLU, Ungated


def activated(gate_up: torch.Tensor, activation: Activation, interleaved: bool = False) -> torch.Tensor:
    if isinstance(activation, Ungated):
        return _apply(activation.function, gate_up)
    gate, up = gate_up.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else gate_up.chunk(2, -1)
    if isinstance(activation, GeGLU):
        return _apply(activation.function, gate) * up
    alpha, beta = float(activation.alpha), float(activation.beta)
    if isinstance(activation, SiTU):
        return alpha * (gate / alpha).tanh() * gate.sigmoid() * (beta * (up / beta).tanh() if beta else up)
    if activation.clamp is None or activation.clamp > torch.finfo(gate.dtype).max:
        gate = _swish(gate, alpha)
    else:
        limit, is_late = float(activation.clamp), isinstance(activation, StepSwiGLU)
        gate = _swish(gate, alpha).clamp(max=limit) if is_late else _swish(gate.clamp(max=limit), alpha)
        up = up.clamp(-limit, limit)
    return gate * (up + beta if beta else up)


def _swish(x: torch.Tensor, alpha: float) -> torch.Tensor:
    return torch.nn.functional.silu(x) if alpha == 1 else x * (alpha * x).sigmoid()


def _apply(function: str, x: torch.Tensor) -> torch.Tensor:
    if function == "relu2":
        return x.relu().square()
    if function == "silu":
        return torch.nn.functional.silu(x)
    return torch.nn.functional.gelu(x, approximate="tanh" if function == "gelu_tanh" else "none")
