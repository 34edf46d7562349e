"""The activations of `core.activations` in FP32, for Triton and Gluon kernels alike."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOG2_SQRT_2PI = tl.constexpr(1.3257480647361592)
_SQRT_8_OVER_PI = tl.constexpr(1.5957691216057308)


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, beta: tl.tensor, clamp: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """NaN stays NaN: the clamps compare, as `minimum` would drop it. An `Ungated` passes 1 as `up`."""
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
    elif FORM == "gelu":
        values = gate * _normal_cdf(gate) * up
    elif FORM == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z).
        values = _times_sigmoid(gate, gate * _SQRT_8_OVER_PI * (1.0 + 0.044715 * gate * gate)) * up
    elif FORM == "relu2":
        values = tl.where(gate < 0.0, 0.0, gate * gate) * up
    else:
        values = _times_sigmoid(_soft_cap(gate, alpha), gate) * (_soft_cap(up, beta) if FORM == "situ" else up)
    return values


@triton.jit
def swiglu_slopes(
    gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, beta: tl.tensor, clamp: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The derivatives of `gated` by the gate and by `up`, in the form "silu" or "swiglu"."""
    if FORM == "silu":
        sigmoid = _times_sigmoid(1.0, gate)
        swish = gate * sigmoid
        return (sigmoid + swish - swish * sigmoid) * up, swish
    else:
        is_high, is_wide = gate > clamp, tl.abs(up) > clamp
        gate = tl.where(is_high, clamp, gate)
        factor = tl.where(is_wide, tl.where(up < 0.0, -clamp, clamp), up) + beta
        sigmoid = _times_sigmoid(1.0, alpha * gate)
        swish = gate * sigmoid
        slope = sigmoid + alpha * (swish - swish * sigmoid)
        return tl.where(is_high, 0.0, slope * factor), tl.where(is_wide, 0.0, swish)


@triton.jit
def _times_sigmoid(factor: tl.tensor, x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(x * -_LOG2_E))  # One instruction, where a division is several.
    return factor * root * root


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    """Abramowitz and Stegun's 26.2.17, which is within 1e-7. `tl.erf` makes Hopper's epilogue spill registers."""
    root = tl.rsqrt(1.0 + 0.2316419 * tl.where(x < 0.0, -x, x))
    t = root * root
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail = series * tl.exp2(x * x * (-0.5 * _LOG2_E) - _LOG2_SQRT_2PI)
    return tl.where(x < 0.0, tail, 1.0 - tail)


@triton.jit
def _soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(x / cap)`. Near zero the exponential form cancels, so a series is used there."""
    ratio = x * (1.0 / cap)
    square = ratio * ratio
    return tl.where(square < 0.01, x * (1.0 - square * (1 / 3)), _times_sigmoid(2.0 * cap, 2.0 * ratio) - cap)
