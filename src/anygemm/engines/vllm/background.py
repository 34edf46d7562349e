"""Compile into the disk cache in other processes, while the engine loads its weights and compiles its graphs.

Threads would share the engine's GIL, and its workers are daemons, which `multiprocessing` allows no children. So this
module runs as a program that reads workloads, and forks its own workers.
"""

import contextlib
import json
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
from collections.abc import Hashable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from anygemm.core import settings
from anygemm.core.device import Device
from anygemm.engines.vllm import warmup
from anygemm.engines.vllm.workloads import Workload
from anygemm.runtime.disk_cache import cache_dir, why_unwritable

_PATIENCE_SECONDS = 300  # For a process that hangs. The engine then compiles what is left.


class BackgroundCompiler:
    """If its process fails in any way, it only answers nothing."""

    def __init__(self, workers: int) -> None:
        self._workloads: list[Workload] = []
        self._process: subprocess.Popen[bytes] | None = None
        self.is_open = True
        path = os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[3])])
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-m", "anygemm.engines.vllm.background", str(workers)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,
            )

    def add(self, workload: Workload, gpu: Device) -> None:
        self._workloads.append(workload)
        self._send((workload, gpu, settings.current()))

    def close(self) -> None:
        """The end is said outright, as a fork of the engine would hold the pipe open."""
        if self.is_open:
            self._send(None)
        self.is_open = False

    def wait(self) -> dict[Workload, list[int] | None]:
        """Each workload's `covering_counts`, or None."""
        self.close()
        answers: list[list[int]] = []
        if self._process:
            try:
                output = self._process.communicate(timeout=_PATIENCE_SECONDS)[0]
                answers = json.loads(output.splitlines()[-1]) if self._process.returncode == 0 else []
            except subprocess.TimeoutExpired:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
        return dict.fromkeys(self._workloads) | dict(zip(self._workloads, answers, strict=False))

    def _send(self, message: object) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(pickle.dumps(message))


def _requests() -> Iterator[tuple[Workload, Device, settings.Settings]]:
    with contextlib.suppress(EOFError):  # The engine has died.
        yield from iter(lambda: pickle.load(sys.stdin.buffer), None)


def _serve(workers: int) -> None:
    from anygemm.runtime.compiler import compile_call, is_cached  # It imports Triton.

    answers, seen = [], set[Hashable]()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        for workload, gpu, current in _requests():
            with settings.scoped(**current._asdict()):
                answers.append(warmup.covering_counts(workload, gpu))
                kernels = warmup.kernels_at(workload, answers[-1], gpu)
            if why_unwritable(cache_dir()):
                continue  # The engine would wait for these kernels, and then compile them again.
            missing = [kernel for variant, kernel in kernels.items() if variant not in seen and not is_cached(*kernel)]
            seen |= kernels.keys()
            random.shuffle(missing)  # Ranks share the cache, so each starts on different kernels.
            for kernel in missing:
                pool.submit(compile_call, *kernel)  # The engine meets any error again, and reports it.
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), b"\n" + json.dumps(answers).encode())


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
