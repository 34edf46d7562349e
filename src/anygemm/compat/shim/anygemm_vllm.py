"""vLLM's entry point. It lies outside the package, so that a vLLM which does not want anygemm never imports it."""

import logging
import os
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def register() -> None:
    """Attach the plug-in if `anygemm run` has turned it on. No failure may stop the engine."""
    if os.environ.get("ANYGEMM_VLLM_PLUGIN", "").strip().lower() not in ("1", "true", "yes", "y", "on"):
        return
    try:
        ownership = ModuleType("anygemm_ownership")
        ownership.__file__ = str(Path(__file__).parents[2] / "engines" / "ownership.py")
        SourceFileLoader(ownership.__name__, ownership.__file__).exec_module(ownership)
        ownership.adopt_own_package()
        from anygemm.engines.vllm.plugin import attach

        attach(_report)
    except Exception as error:  # noqa: BLE001 - the engine's Python may be unable to import anygemm.
        _report(repr(error))


def _report(obstacle: str) -> None:
    logging.getLogger("vllm.anygemm").warning("anygemm's plug-in is off, and vLLM keeps its experts: %s", obstacle)
