"""Fill the libraries' disk caches from parallel processes, as each compiles one kernel at a time.

A finished job leaves an empty marker in the library's cache, so that a warm cache starts no process.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from anygemm.bench.case import Case
from anygemm.bench.libraries import Library
from anygemm.bench.report import triton_version
from anygemm.bench.timing import synchronize
from anygemm.core.errors import AnygemmError
from anygemm.core.processes import default_workers, run_in_processes
from anygemm.runtime import sources
from anygemm.runtime.backends import describe_device
from anygemm.runtime.disk_cache import cache_dir

_WORKER_BYTES = 4 << 30  # GPU memory for a context and one case's operands.


class Job(NamedTuple):
    case: Case
    library: Library
    marker: Path


def pending_jobs(cases: Iterable[Case], libraries: Sequence[Library], device: torch.device) -> list[Job]:
    caches = {library: cache for library in libraries if (cache := _cache(library))}
    jobs = []
    for case in cases:
        for library, (folder, build) in caches.items():
            identity = repr((case, library, build, describe_device(device)))
            marker = folder / "anygemm-bench" / hashlib.sha256(identity.encode()).hexdigest()[:32]
            if case.warms_up and case.admits(library) and not os.access(marker, os.F_OK):
                jobs.append(Job(case, library, marker))
    return jobs


def useful_workers(jobs: int, device: torch.device) -> int:
    """Zero where starting them would take longer than compiling in place."""
    if device.type != "cuda" or jobs < 3:
        return 0
    workers = min(jobs, default_workers(), torch.cuda.mem_get_info(device)[0] // _WORKER_BYTES)
    return workers if workers > 1 else 0


def run_jobs(jobs: Sequence[Job], workers: int, device: torch.device) -> Generator[None, None, None]:
    """Yield as each job ends. A failure is left for the measurement to meet and report."""
    ended = run_in_processes(_run_job, [(job, device) for job in jobs], workers)
    with contextlib.suppress(BrokenExecutor, AnygemmError), contextlib.closing(ended):
        for _ in ended:
            yield


def _run_job(job: Job, device: torch.device) -> None:
    logging.disable(logging.WARNING)  # The measurement logs each warning once.
    with job.library.selected():
        job.case.call_once(job.library, device)
    synchronize(device)
    job.marker.parent.mkdir(parents=True, exist_ok=True)
    job.marker.touch()


def _cache(library: Library) -> tuple[Path, object] | None:
    """The folder of a library that compiles, and what its kernels depend on."""
    if library.kind == "deepgemm":
        folder = Path(os.environ.get("DG_JIT_CACHE_DIR") or Path.home() / ".deep_gemm")
        return folder, (library.module.__file__, getattr(library.module, "__version__", None))
    if library.is_ours and library.backend != "reference":
        return cache_dir(), (sources.DIGEST, triton_version())
    return None
