"""Hook the few methods of vLLM, or of Aphrodite, through which the plug-in meets each layer."""

import functools
import importlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from anygemm.engines.imports import after_import

RELEASES = {"vllm": ((0, 26), (0, 36)), "aphrodite": ((0, 22), (0, 22))}  # The oldest and the newest.
HANDLERS = "anygemm.engines.vllm.handlers"

package = "vllm"  # The one that the plug-in has attached to.


class Hook(NamedTuple):
    module: str  # In the engine's package.
    owner: str
    method: str
    handler: str  # It is called in the method's place, with that method and then its arguments.
    is_optional: bool = False  # Some releases lack it.


_QUANTIZATION = "model_executor.layers.quantization"
_SCHEMES = f"{_QUANTIZATION}.compressed_tensors.schemes.compressed_tensors"
_MODELOPT = ("", "Fp8", "Fp8PcPt", "NvFp4", "NvFp4W4A16", "MxFp8")  # Later releases have only the first.
_OTHER_LINEAR_METHODS = (
    (f"{_SCHEMES}_w4a4_nvfp4", "CompressedTensorsW4A4Fp4"),
    (f"{_SCHEMES}_w4a4_mxfp4", "CompressedTensorsW4A4Mxfp4"),
    (f"{_SCHEMES}_w8a8_mxfp8", "CompressedTensorsW8A8Mxfp8"),
    *((f"{_QUANTIZATION}.modelopt", f"ModelOpt{name}LinearMethod") for name in _MODELOPT),
)
HOOKS = (
    Hook(f"{_QUANTIZATION}.fp8", "Fp8LinearMethod", "create_weights", "create_fp8_weights"),
    Hook(f"{_SCHEMES}_w8a8_fp8", "CompressedTensorsW8A8Fp8", "create_weights", "create_fp8_weights"),
    *(Hook(*place, "create_weights", "replace_method", is_optional=True) for place in _OTHER_LINEAR_METHODS),
    Hook("model_executor.layers.fused_moe.routed_experts", "RoutedExperts", "_get_quant_method", "choose_experts"),
    Hook(
        "model_executor.layers.fused_moe.runner.moe_runner", "MoERunner", "__init__", "build_runner", is_optional=True
    ),
    Hook("model_executor.layers.attention.mla_attention", "MLAAttention", "__init__", "build_attention"),
    Hook("model_executor.layers.sparse_attn_indexer", "SparseAttnIndexer", "__init__", "build_indexer"),
    Hook("models.deepseek_v4.nvidia.flashmla", "DeepseekV4FlashMLAAttention", "__init__", "build_window_attention"),
    Hook("v1.worker.gpu_worker", "Worker", "load_model", "load_model"),
)


def attach(engine: str, report: Callable[[str], None]) -> None:
    """`report` is told why, if the plug-in does not attach."""
    global package
    module = importlib.import_module(engine)
    if obstacle := _unknown_release(engine, module.__version__) or _missing_module(Path(module.__path__[0])):
        report(obstacle)
        return
    package, attachment = engine, _Attachment(report)
    # As they are imported, vLLM's layers read variables that it sets only after it has loaded its plug-ins.
    for name in dict.fromkeys(hook.module for hook in HOOKS):
        after_import(f"{engine}.{name}", functools.partial(attachment.install, name))


def _unknown_release(engine: str, version: str) -> str | None:
    oldest, newest = RELEASES[engine]
    # A development build has the number of the next release, and the code of none.
    if oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest and "dev" not in version:
        return None
    known = " to ".join(dict.fromkeys("{}.{}".format(*release) for release in (oldest, newest)))
    return f"it supports {engine} {known}, and this is {version}"


def _missing_module(folder: Path) -> str | None:
    needed = (hook.module for hook in HOOKS if not hook.is_optional)
    absent = (module for module in needed if not (folder / f"{module.replace('.', '/')}.py").exists())
    return next((f"this release has no {module}" for module in absent), None)


class _Attachment:
    def __init__(self, report: Callable[[str], None]) -> None:
        self._report, self._is_on = report, True

    def install(self, module: str) -> None:
        for hook in HOOKS:
            if hook.module == module:
                self._wrap(hook)

    def _wrap(self, hook: Hook) -> None:
        try:
            owner = getattr(importlib.import_module(f"{package}.{hook.module}"), hook.owner)
            stock = getattr(owner, hook.method)
        except AttributeError as error:
            if not hook.is_optional:
                self._turn_off(error)
            return

        @functools.wraps(stock)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            handler = self._handler(hook)
            return handler(stock, *args, **kwargs) if handler else stock(*args, **kwargs)

        setattr(owner, hook.method, hooked)

    def _handler(self, hook: Hook) -> Any:
        """The handlers import and check all that they use of the engine, which by now is past its own imports."""
        if self._is_on:
            try:
                return getattr(importlib.import_module(HANDLERS), hook.handler)
            except Exception as error:  # noqa: BLE001 - no failure of ours may stop the engine.
                self._turn_off(error)
        return None

    def _turn_off(self, error: Exception) -> None:
        if self._is_on:
            self._report(repr(error))
        self._is_on = False
