"""Measurements of a start: in a process that has compiled nothing, on caches of its own."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from anygemm.bench.libraries import Library
from anygemm.core.processes import run_in_processes

Outcome = TypeVar("Outcome")

_CACHE_VARIABLES = ("ANYGEMM_CACHE_DIR", "DG_JIT_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


@contextlib.contextmanager
def empty_caches() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="anygemm-cold-") as folder:
        yield Path(folder)


def in_fresh_process(caches: Path, function: Callable[..., Outcome], *arguments: object) -> Outcome:
    [job] = run_in_processes(_call_on_caches, [(caches, function, *arguments)], 1)
    outcome: Outcome = job.result()
    return outcome


def compiled_kernels(library: Library, caches: Path) -> int:
    pattern = "ANYGEMM_CACHE_DIR/*.kernel" if library.is_ours else "DG_JIT_CACHE_DIR/**/kernel.cubin"
    return len(list(caches.glob(pattern)))


def _call_on_caches(caches: Path, function: Callable[..., Any], *arguments: object) -> Any:
    os.environ.update({name: str(caches / name) for name in _CACHE_VARIABLES})
    return function(*arguments)
