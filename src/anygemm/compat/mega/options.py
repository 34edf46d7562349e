"""Mega MoE's named options."""

from anygemm.core.activations import Activation, SiTU, StepSwiGLU, SwiGLU
from anygemm.core.errors import bad_argument

FP8_MMA_TYPES = ("fp8xfp4", "fp8xfp8")
BF16_MMA_TYPE = "bf16xbf16"
MMA_TYPES = (*FP8_MMA_TYPES, BF16_MMA_TYPE)
ACTIVATIONS = ("swiglu", "swiglustep", "situ")


def check_choice(operation: str, name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise bad_argument(operation, name, f"be {' or '.join(map(repr, choices))}", repr(value))


def named_activation(
    operation: str, name: str, clamp: float | None, alpha: float | None, beta: float | None
) -> Activation:
    """SGLang names "situ" with no values and means Kimi K3's. vLLM leaves out an alpha of 1 and a beta of 0."""
    check_choice(operation, "activation", name, ACTIVATIONS)
    values = 1.0 if alpha is None else alpha, 0.0 if beta is None else beta
    if name != "situ":
        return (SwiGLU if name == "swiglu" else StepSwiGLU)(clamp, *values)
    if clamp is not None:
        raise bad_argument(operation, "activation_clamp", "be None with 'situ'", repr(clamp))
    return SiTU() if alpha is None and beta is None else SiTU(*values)
