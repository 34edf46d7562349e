"""Take a linear layer in any format but block FP8, by replacing its method once that has created the weights.

The engine's own methods would round fused weights to one scale. Where they quantise tokens, their op for that stays
in the graph, and so is fused with the norm or the activation before it as in stock.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from anygemm.core.dtypes import FP8
from anygemm.engines.vllm import linear_kernel, releases, startup, weights, workloads
from anygemm.engines.vllm.formats import FormatName
from anygemm.engines.vllm.linear import LinearFacts
from anygemm.engines.vllm.linear_layers import decide, runs
from anygemm.engines.vllm.linear_op import multiply
from anygemm.formats.records import MX_BLOCK, NVFP4_BLOCK


class AnygemmLinearMethod(releases.LinearMethodBase):  # type: ignore[misc]
    def __init__(self, stock: Any, names: weights.Names, workload: workloads.Linear, quantiser: Any) -> None:
        self._stock, self._names, self._workload, self._quantiser = stock, names, workload, quantiser
        self._data, self._scales, self._weight_only, self._dtype = (
            names.data,
            names.scales,
            workload.weight_only,
            workload.dtype,
        )
        # As in the engine's FP8 kernels, so that an update in their layout fits, and a square one is not misread.
        self._is_transposed = workload.format in ("fp8_rows", "fp8_tensor")
        self._is_static = quantiser is not None and quantiser.static

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        self._stock.create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        startup.unused.discard(layer.prefix)
        data, scales = weights.lay_out(layer, self._names, self._workload.format, layer.logical_widths, weights.ROWS)
        releases.replace_parameter(layer, self._data, data.t() if self._is_transposed else data)
        releases.replace_parameter(layer, self._scales, scales)
        layer.weight = getattr(layer, self._data)  # MLA and LoRA look for it by this name.
        if self._is_static:
            releases.replace_parameter(layer, "input_scale", layer.input_scale.data.max())

    def apply(self, layer: Any, x: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):  # The layer before has quantised it.
            tokens, scales, shape = x.data.view(-1, x.data.shape[-1]), x.scale.view(-1, 1), x.orig_shape
        elif self._quantiser is not None:
            stored_scale = layer.input_scale if self._is_static else None
            (tokens, scales), shape = self._quantiser(x.reshape(-1, x.shape[-1]), stored_scale), x.shape
        else:
            tokens, scales, shape = x, None, x.shape
        data = getattr(layer, self._data)
        weight = data.t() if self._is_transposed else data, getattr(layer, self._scales)
        out = multiply(tokens, scales, *weight, bias, self._dtype, self._weight_only)
        return out.view(*shape[:-1], out.shape[-1])


def replace_method(stock: Callable[..., None], method: Any, *args: Any, **kwargs: Any) -> None:
    """`method` is a linear method, or a scheme of compressed-tensors."""
    stock(method, *args, **kwargs)
    given = inspect.signature(stock).bind(method, *args, **kwargs).arguments
    layer = given["layer"]
    if not runs(stock, method, layer):
        return
    names = weights.Names.of(layer, "weight")
    workload = decide(given, lambda facts: _with_format(facts, method, layer, names))
    if workload is None:
        return
    quantiser = releases.linear_kernel_of(method).quant_fp8 if workload.receives_fp8 else None
    if quantiser is None:
        releases.stop_asking_for_fp8(layer)
    weights.mark_unloaded(layer, names)
    layer.quant_method = AnygemmLinearMethod(layer.quant_method, names, workload, quantiser)


def create_fp8_weights(stock: Callable[..., None], method: Any, *args: Any, **kwargs: Any) -> None:
    """For a method that has both kinds of scale."""
    (linear_kernel.replace_kernel if method.weight_block_size else replace_method)(stock, method, *args, **kwargs)


def _with_format(facts: LinearFacts, method: Any, layer: Any, names: weights.Names) -> LinearFacts:
    stored = _format(layer, names, facts.k) if releases.is_plain_linear(method) else None
    if stored is None:
        return facts._replace(format=None)
    kernel = releases.kernel_name(releases.linear_kernel_of(method))
    choice = releases.linear_choice(stored) or facts.user_choice or releases.marlin_choice(kernel)
    return facts._replace(format=stored, stock_kernel=kernel, user_choice=choice)


def _format(layer: Any, names: weights.Names, k: int) -> FormatName | None:
    """It is told by the parameters, as releases differ in their methods."""
    data, scales = getattr(layer, names.data), getattr(layer, names.scales, None)
    if scales is None:
        return None
    if (data.dtype, scales.dtype) == (FP8, torch.float32):
        kinds: dict[str, FormatName] = {
            "ChannelQuantScaleParameter": "fp8_rows",
            "PerTensorScaleParameter": "fp8_tensor",
        }
        return kinds.get(type(scales).__name__)
    grouped: dict[tuple[object, ...], FormatName] = {
        (FP8, torch.uint8, k // MX_BLOCK): "mxfp8",
        (torch.uint8, torch.uint8, k // MX_BLOCK): "compressed_mxfp4",
        (torch.uint8, FP8, k // NVFP4_BLOCK): "nvfp4",
    }
    return grouped.get((data.dtype, scales.dtype, scales.shape[-1]))
