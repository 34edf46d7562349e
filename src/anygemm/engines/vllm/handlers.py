"""What the hooks call. In a release that the plug-in does not fit, this import fails before any layer is touched."""

from collections.abc import Callable
from typing import Any

from anygemm.engines.vllm import startup
from anygemm.engines.vllm.experts_method import choose_experts
from anygemm.engines.vllm.linear_method import create_fp8_weights, replace_method
from anygemm.engines.vllm.sparse_layers import build_attention, build_indexer, build_window_attention

__all__ = [
    "build_attention",
    "build_indexer",
    "build_window_attention",
    "choose_experts",
    "create_fp8_weights",
    "load_model",
    "replace_method",
]


def load_model(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A worker loads its model and any draft model."""
    result = stock(*args, **kwargs)
    startup.finish_loading()
    return result
