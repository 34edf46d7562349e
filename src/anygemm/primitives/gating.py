"""The activations of `core.activations` in FP32, for Triton and Gluon kernels alike."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, beta: tl.tensor, clamp: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """NaN stays NaN: the clamps compare, as `minimum` would drop it."""
    if FORM == "silu":
        values = _times_sigmoid(gate, gate) * up
    elif FORM == "swiglu":
        gate = tl.where(gate > clamp, clamp, gate)
        up = tl.where(up > clamp, clamp, tl.where(up < -clamp, -clamp, up))
        values = _times_sigmoid(gate, alpha * gate) * (up + beta)
    elif FORM == "swiglu step":
        gate = _times_sigmoid(gate, alpha * gate)
        up = tl.where(up > clamp, clamp, tl.where(up < -clamp, -clamp, up))
        values = tl.where(gate > clamp, clamp, gate) * (up + beta)
    else:
        values = _times_sigmoid(_soft_cap(gate, alpha), gate) * (_soft_cap(up, beta) if FORM == "situ" else up)
    return values


@triton.jit
def _times_sigmoid(factor: tl.tensor, x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(x * -_LOG2_E))  # One instruction, where a division is several.
    return factor * root * root


@triton.jit
def _soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(x / cap)`. Near zero the exponential form cancels, so a series is used there."""
    ratio = x * (1.0 / cap)
    square = ratio * ratio
    return tl.where(square < 0.01, x * (1.0 - square * (1 / 3)), _times_sigmoid(2.0 * cap, 2.0 * ratio) - cap)
