"""Attach to a release of vLLM that the plug-in has run in."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

from anygemm.engines.imports import after_import


class Release(NamedTuple):
    module: str  # Ours. It holds all else that depends on the release, and has an `attach`.
    trigger: str  # vLLM's, with the class that ours extends.


RELEASES = {
    "0.26": Release("anygemm.engines.vllm.release_0_26", "vllm.model_executor.layers.fused_moe.routed_experts"),
}


def attach(report: Callable[[str], None]) -> None:
    """`report` is told why, if the plug-in does not attach."""
    version = importlib.import_module("vllm").__version__
    release = RELEASES.get(".".join(version.split(".")[:2]))
    # A development build has the number of the next release, and the code of none.
    if release is None or "dev" in version:
        report(f"it supports vLLM {', '.join(RELEASES)}, and this is {version}")
        return

    def attach_now() -> None:
        try:
            importlib.import_module(release.module).attach()
        except Exception as error:  # noqa: BLE001 - it would break an import of vLLM's.
            report(repr(error))

    # As they are imported, vLLM's layers read variables that it sets only after it has loaded its plug-ins.
    after_import(release.trigger, attach_now)
