"""The plug-in's entry points. They lie outside the package, so that anygemm is imported only if it is wanted."""

import functools
import logging
import os
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def register(engine: str = "vllm") -> None:
    """Attach the plug-in if `anygemm run` has turned it on. No failure may stop the engine."""
    if os.environ.get("ANYGEMM_VLLM_PLUGIN", "").strip().lower() not in ("1", "true", "yes", "y", "on"):
        return
    try:
        ownership = ModuleType("anygemm_ownership")
        ownership.__file__ = str(Path(__file__).parents[2] / "engines" / "ownership.py")
        SourceFileLoader(ownership.__name__, ownership.__file__).exec_module(ownership)
        ownership.adopt_own_package()
        from anygemm.engines.vllm.plugin import attach

        attach(engine, functools.partial(_report, engine))
    except Exception as error:  # noqa: BLE001 - the engine's Python may be unable to import anygemm.
        _report(engine, repr(error))


def register_aphrodite() -> None:
    register("aphrodite")


def _report(engine: str, obstacle: str) -> None:
    logger = logging.getLogger(f"{engine}.anygemm")
    logger.warning("anygemm's plug-in is off, and %s keeps its layers: %s", engine, obstacle)
