"""The checks for nvcc by which vLLM and transformers turn DeepGEMM off, and the variables that pass them."""

import contextlib
import enum
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

PLACEHOLDER_TOOLKIT = Path(__file__).parent / "placeholder_toolkit"
STANDARD_TOOLKIT = Path("/usr/local/cuda")
# Where transformers looks for a toolkit's release, in order.
_RECORDS = (
    ("version.json", rb'"cuda_nvcc"[^}]*"version"\s*:\s*"(\d+)\.(\d+)'),
    ("version.json", rb'"cuda"[^}]*"version"\s*:\s*"(\d+)\.(\d+)'),
    ("version.txt", rb"CUDA Version (\d+)\.(\d+)"),
    ("include/cuda.h", rb"#define CUDA_VERSION (\d+)(\d\d)\d"),
)


class Checker(str, enum.Enum):
    VLLM = "vllm"
    TRANSFORMERS = "transformers"


def obstacle(checker: Checker, variables: Mapping[str, str], capability: int) -> str | None:
    """Why its check would fail, if it would."""
    toolkit, oldest = _toolkit(variables), (12, 9)
    nvcc = str(toolkit / "bin" / "nvcc")
    if checker is Checker.VLLM:
        nvcc = variables.get("DG_JIT_NVCC_COMPILER", variables.get("DJ_JIT_NVCC_COMPILER", "")) or nvcc
        if not os.access(toolkit, os.F_OK) or shutil.which(nvcc, path=variables.get("PATH")) is None:
            return "finds no nvcc"
        release = _reported_release(nvcc) or oldest
    else:
        if not os.access(nvcc, os.F_OK):
            return "finds no nvcc"
        if (recorded := _recorded_release(toolkit)) is None:
            return f"cannot read the release of the toolkit in {toolkit}"
        release, oldest = recorded, oldest if capability >= 100 else (12, 3)
    return "wants nvcc {}.{} and finds {}.{}".format(*oldest, *release) if release < oldest else None


def passing_variables(checker: Checker, variables: Mapping[str, str]) -> dict[str, str]:
    """One set cannot serve both: FlashInfer, inside vLLM, runs any `bin/nvcc`, and transformers demands one."""
    if checker is Checker.TRANSFORMERS:
        return {"CUDA_HOME": str(PLACEHOLDER_TOOLKIT)}
    # vLLM takes any folder for the toolkit, and any program that names no old release for the compiler.
    folder = {} if os.access(_toolkit(variables), os.F_OK) else {"CUDA_HOME": str(Path(__file__).parent)}
    return folder | {"DG_JIT_NVCC_COMPILER": sys.executable}


def _toolkit(variables: Mapping[str, str]) -> Path:
    if named := variables.get("CUDA_HOME") or variables.get("CUDA_PATH"):
        return Path(named)
    nvcc = shutil.which("nvcc", path=variables.get("PATH"))
    return Path(nvcc).parent.parent if nvcc else STANDARD_TOOLKIT


def _reported_release(nvcc: str) -> tuple[int, int] | None:
    try:
        done = subprocess.run([nvcc, "--version"], input=b"", capture_output=True, timeout=60, check=False)
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(rb"release (\d+)\.(\d+)", done.stdout)
    return (int(found[1]), int(found[2])) if found else None


def _recorded_release(toolkit: Path) -> tuple[int, int] | None:
    for name, pattern in _RECORDS:
        with contextlib.suppress(OSError):
            if found := re.search(pattern, (toolkit / name).read_bytes()):
                return int(found[1]), int(found[2])
    return None
