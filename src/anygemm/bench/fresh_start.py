"""Measurements of a start: in a process that has compiled nothing, on caches of its own."""

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from anygemm.bench.libraries import Library

Outcome = TypeVar("Outcome")

_CACHE_VARIABLES = ("ANYGEMM_CACHE_DIR", "DG_JIT_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


@contextlib.contextmanager
def empty_caches() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="anygemm-cold-") as folder:
        yield Path(folder)


def in_fresh_process(caches: Path, function: Callable[..., Outcome], *arguments: object) -> Outcome:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_caches, (caches,)) as process:
        return process.submit(function, *arguments).result()


def compiled_kernels(library: Library, caches: Path) -> int:
    pattern = "ANYGEMM_CACHE_DIR/*.kernel" if library.is_ours else "DG_JIT_CACHE_DIR/**/kernel.cubin"
    return len(list(caches.glob(pattern)))


def _use_caches(caches: Path) -> None:
    os.environ.update({name: str(caches / name) for name in _CACHE_VARIABLES})
