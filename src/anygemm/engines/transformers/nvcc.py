"""transformers demands a `bin/nvcc`, and files that record release 12.3 or later, or 12.9 on Blackwell."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from anygemm.engines.nvcc import NvccCheck, Release, too_old, toolkit_folder

PLACEHOLDER_TOOLKIT = Path(__file__).parent / "placeholder_toolkit"
# Where it looks for a toolkit's release, in order.
_RELEASE_FILES = (
    ("version.json", rb'"cuda_nvcc"[^}]*"version"\s*:\s*"(\d+)\.(\d+)'),
    ("version.json", rb'"cuda"[^}]*"version"\s*:\s*"(\d+)\.(\d+)'),
    ("version.txt", rb"CUDA Version (\d+)\.(\d+)"),
    ("include/cuda.h", rb"#define CUDA_VERSION (\d+)(\d\d)\d"),
)


def _obstacle(variables: Mapping[str, str], capability: int) -> str | None:
    toolkit = toolkit_folder(variables)
    if not os.access(toolkit / "bin" / "nvcc", os.F_OK):
        return "finds no nvcc"
    if (release := _recorded_release(toolkit)) is None:
        return f"cannot read the release of the toolkit in {toolkit}"
    return too_old(release, (12, 9) if capability >= 100 else (12, 3))


def _recorded_release(toolkit: Path) -> Release | None:
    for name, pattern in _RELEASE_FILES:
        with contextlib.suppress(OSError):
            if found := re.search(pattern, (toolkit / name).read_bytes()):
                return int(found[1]), int(found[2])
    return None


CHECK = NvccCheck(_obstacle, lambda _: {"CUDA_HOME": str(PLACEHOLDER_TOOLKIT)})
