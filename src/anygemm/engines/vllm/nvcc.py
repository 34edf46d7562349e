"""vLLM demands a toolkit's folder, and an nvcc that reports no release below 12.9."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from anygemm.engines.nvcc import NvccCheck, Release, too_old, toolkit_folder

_OLDEST = (12, 9)


def _obstacle(variables: Mapping[str, str], _capability: int) -> str | None:
    toolkit = toolkit_folder(variables)
    named = variables.get("DG_JIT_NVCC_COMPILER", variables.get("DJ_JIT_NVCC_COMPILER", ""))
    nvcc = named or str(toolkit / "bin" / "nvcc")
    if not os.access(toolkit, os.F_OK) or shutil.which(nvcc, path=variables.get("PATH")) is None:
        return "finds no nvcc"
    return too_old(_reported_release(nvcc) or _OLDEST, _OLDEST)


def _passing_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Any folder passes for the toolkit, and any program that names no old release for the compiler."""
    folder = {} if os.access(toolkit_folder(variables), os.F_OK) else {"CUDA_HOME": str(Path(__file__).parent)}
    return folder | {"DG_JIT_NVCC_COMPILER": sys.executable}


def _reported_release(nvcc: str) -> Release | None:
    try:
        done = subprocess.run([nvcc, "--version"], input=b"", capture_output=True, timeout=60, check=False)
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(rb"release (\d+)\.(\d+)", done.stdout)
    return (int(found[1]), int(found[2])) if found else None


CHECK = NvccCheck(_obstacle, _passing_variables)
