"""Make the engine's own kernels around DeepSeek-V4's attention run before Hopper.

Those in CuTe DSL convert FP8 in hardware. Each has a twin in Triton, which gets our software casts.
"""

import functools
import importlib
from typing import Any

from anygemm.engines.vllm.plugin import package

_MODEL = "models.deepseek_v4"
_ASKING_FOR_CUTE = ("utils.import_utils", f"{_MODEL}.common.ops.cache_utils", f"{_MODEL}.common.ops.fused_indexer_q")


class _NotCuda:
    """The compressor takes CuTe DSL on every NVIDIA GPU, and Triton on the others."""

    def __init__(self, platform: Any) -> None:
        self._platform = platform

    def __getattr__(self, name: str) -> Any:
        return getattr(self._platform, name)

    def is_cuda(self) -> bool:
        return False


@functools.cache
def install() -> None:
    """It lasts as long as the process, which could not have served this model without it."""
    for module in _ASKING_FOR_CUTE:
        _names_in(module)["has_cutedsl"] = lambda: False
    compressor = _names_in(f"{_MODEL}.compressor")
    compressor["current_platform"] = _NotCuda(compressor["current_platform"])
    # Only FlashMLA reads this schedule, and a build for these GPUs may lack it.
    _names_in("v1.attention.backends.mla.sparse_swa")["get_mla_metadata"] = lambda: ((), None)
    # In earlier releases this kernel needs an argument that its caller gives only where there is dependent launch.
    kernel = _names_in(f"{_MODEL}.common.ops.fused_inv_rope_fp8_quant").get("_fused_inv_rope_fp8_quant_per_head")
    if kernel is not None and "launch_pdl" in kernel.arg_names:
        kernel.run = functools.partial(kernel.run, launch_pdl=False)


def _names_in(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(f"{package}.{module}"))
