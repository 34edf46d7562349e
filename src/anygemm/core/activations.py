"""The functions between an expert's two GEMMs. All but `Ungated` join a gate and an up projection."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from anygemm.core.checks import FP32_MAX, check_fp32, is_number
from anygemm.core.errors import bad_argument

Function = Literal["relu2", "gelu", "gelu_tanh", "silu"]
UNGATED_FUNCTIONS: tuple[Function, ...] = get_args(Function)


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


@dataclass(frozen=True)
class GeGLU:
    """`gelu(gate) * up`. `approximate` is as in `torch.nn.GELU`: "none" for the error function, or "tanh"."""

    approximate: Literal["none", "tanh"] = "none"

    def __post_init__(self) -> None:
        if self.approximate not in ("none", "tanh"):
            raise bad_argument("GeGLU", "approximate", 'be "none" or "tanh"', repr(self.approximate))

    @property
    def function(self) -> Function:
        """That of the gate, by its name in `Ungated`."""
        return "gelu_tanh" if self.approximate == "tanh" else "gelu"


@dataclass(frozen=True)
class Ungated:
    """`function(up)`, for experts with no gate. "relu2" is the square of ReLU."""

    function: Function

    def __post_init__(self) -> None:
        if self.function not in UNGATED_FUNCTIONS:
            raise bad_argument("Ungated", "function", f"be one of {', '.join(UNGATED_FUNCTIONS)}", repr(self.function))


Activation = SwiGLU | SiTU | GeGLU | Ungated


def projections(activation: Activation) -> int:
    """How many of the first GEMM's columns make one of the activation."""
    return 1 if isinstance(activation, Ungated) else 2


def kernel_form(activation: Activation) -> tuple[str, float, float, float]:
    """What `primitives.gating.gated` takes: its compile-time FORM, then alpha, beta and the clamp."""
    if isinstance(activation, (GeGLU, Ungated)):
        return activation.function, 1.0, 0.0, math.inf
    alpha, beta = float(activation.alpha), float(activation.beta)
    if isinstance(activation, SiTU):
        return "situ" if beta else "situ gate", alpha, beta, math.inf
    if activation == SwiGLU():
        return "silu", alpha, beta, math.inf
    clamp = activation.clamp or math.inf
    form = "swiglu step" if isinstance(activation, StepSwiGLU) else "swiglu"
    return form, alpha, beta, float(clamp) if clamp <= FP32_MAX else math.inf
