"""Some engines turn DeepGEMM off when they find no CUDA toolkit, although anygemm needs none."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

STANDARD_TOOLKIT = Path("/usr/local/cuda")

Release = tuple[int, int]


class NvccCheck(NamedTuple):
    """A restatement of an engine's check. Both functions take the engine's environment variables.

    Only one engine's check can be passed at a time: transformers demands a `bin/nvcc`, and FlashInfer, inside vLLM,
    runs any that it finds.
    """

    obstacle: Callable[[Mapping[str, str], int], str | None]  # Why it would fail on this compute capability, or None.
    passing_variables: Callable[[Mapping[str, str]], dict[str, str]]


def toolkit_folder(variables: Mapping[str, str]) -> Path:
    """Where an engine looks for the toolkit. It need not exist."""
    if named := variables.get("CUDA_HOME") or variables.get("CUDA_PATH"):
        return Path(named)
    nvcc = shutil.which("nvcc", path=variables.get("PATH"))
    return Path(nvcc).parent.parent if nvcc else STANDARD_TOOLKIT


def too_old(release: Release, oldest: Release) -> str | None:
    return "wants nvcc {}.{} and finds {}.{}".format(*oldest, *release) if release < oldest else None
