"""The product of a taken linear layer, which a compiled graph sees as one op."""

from typing import Any

import torch

from anygemm.engines.vllm import formats, startup
from anygemm.gemm.functions import linear


def _linear(
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype | None = None,
    weight_only: bool = False,
) -> torch.Tensor:
    if startup.compilers:
        startup.load_kernels()
    if x_scales is not None:
        return linear((x, x_scales), (weight, scales), bias, out_dtype=dtype)
    with formats.weight_only(weight_only):
        return linear(x, (weight, scales), bias)


def _fake_linear(
    x: torch.Tensor, x_scales: Any, weight: torch.Tensor, _: Any, __: Any, dtype: Any = None, *___: Any
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=x.dtype if x_scales is None else dtype)


# `linear` traces by itself, but through an op that decodes its options in each call.
_library = torch.library.Library("anygemm", "FRAGMENT")
_library.define(
    "engine_linear(Tensor x, Tensor? x_scales, Tensor weight, Tensor scales, Tensor? bias, ScalarType? dtype=None, "
    "bool weight_only=False) -> Tensor"
)
_library.impl("engine_linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("anygemm::engine_linear", _fake_linear, lib=_library)


def multiply(*arguments: Any) -> torch.Tensor:
    """They are those of `_linear`, whose `dtype` is the result's for FP8 tokens."""
    return (torch.ops.anygemm.engine_linear if torch.compiler.is_compiling() else _linear)(*arguments)
