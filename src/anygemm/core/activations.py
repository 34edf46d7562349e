"""The functions that join an expert's gate and up projections."""

import math
from dataclasses import dataclass

from anygemm.core.checks import FP32_MAX, check_fp32, is_number
from anygemm.core.errors import bad_argument


@dataclass(frozen=True)
class SwiGLU:
    """`gate * sigmoid(alpha * gate) * (up + beta)`, after `gate = min(gate, clamp)` and `up = clip(up, ±clamp)`."""

    clamp: float | None = None
    alpha: float = 1.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        if self.clamp is not None and not (is_number(self.clamp) and self.clamp > 0):
            raise bad_argument("SwiGLU", "clamp", "be None or a number above 0", repr(self.clamp))
        check_fp32("SwiGLU", "alpha", self.alpha)
        check_fp32("SwiGLU", "beta", self.beta)


@dataclass(frozen=True)
class StepSwiGLU(SwiGLU):
    """Mega MoE's "swiglustep": the clamp bounds `gate * sigmoid(alpha * gate)` from above, and not the gate."""


@dataclass(frozen=True)
class SiTU:
    """`alpha * tanh(gate / alpha) * sigmoid(gate) * beta * tanh(up / beta)`. With `beta=0`, `up` is used as it is."""

    alpha: float = 4.0
    beta: float = 25.0

    def __post_init__(self) -> None:
        check_fp32("SiTU", "alpha", self.alpha)
        check_fp32("SiTU", "beta", self.beta)
        if self.alpha == 0:
            raise bad_argument("SiTU", "alpha", "differ from 0", self.alpha)


Activation = SwiGLU | SiTU


def kernel_form(activation: Activation) -> tuple[str, float, float, float]:
    """What `primitives.gating.gated` takes: its compile-time FORM, then alpha, beta and the clamp."""
    alpha, beta = float(activation.alpha), float(activation.beta)
    if isinstance(activation, SiTU):
        return "situ" if beta else "situ gate", alpha, beta, math.inf
    if activation == SwiGLU():
        return "silu", alpha, beta, math.inf
    clamp = activation.clamp or math.inf
    form = "swiglu step" if isinstance(activation, StepSwiGLU) else "swiglu"
    return form, alpha, beta, float(clamp) if clamp <= FP32_MAX else math.inf
