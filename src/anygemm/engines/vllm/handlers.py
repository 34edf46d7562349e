"""What the hooks call. In a release that the plug-in does not fit, this import fails before any layer is touched."""

from collections.abc import Callable
from typing import Any

from anygemm.engines.vllm import startup
from anygemm.engines.vllm.experts_method import AnygemmMoEMethod, choose_experts
from anygemm.engines.vllm.gate import take_gate
from anygemm.engines.vllm.linear_method import create_fp8_weights, replace_method
from anygemm.engines.vllm.router import take_top_k
from anygemm.engines.vllm.sparse_layers import build_attention, build_indexer, build_window_attention

__all__ = [
    "build_attention",
    "build_indexer",
    "build_runner",
    "build_window_attention",
    "choose_experts",
    "create_fp8_weights",
    "load_model",
    "replace_method",
]


def build_runner(stock: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    """A runner holds a layer's experts, their router and often their gate."""
    stock(runner, *args, **kwargs)
    try:
        if isinstance(runner.routed_experts.quant_method, AnygemmMoEMethod):
            take_top_k(runner)
            take_gate(runner)
    except Exception as error:  # noqa: BLE001 - it leaves the router to the engine.
        startup.blame("a router", error)


def load_model(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A worker loads its model and any draft model."""
    result = stock(*args, **kwargs)
    startup.finish_loading()
    return result
