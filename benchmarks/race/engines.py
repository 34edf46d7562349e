"""Start an engine in a process of its own, and stop it."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

PREFIXES = {  # What comes before each engine's command.
    "stock": [],
    "deepgemm": ["env", "VLLM_USE_DEEP_GEMM=1"],
    "shim": ["env", "ANYGEMM_VLLM_PLUGIN=0", sys.executable, "-m", "anygemm", "run", "--"],
    "ours": [sys.executable, "-m", "anygemm", "run", "--"],
    "fp8-tokens": ["env", "ANYGEMM_WEIGHT_ONLY=0", sys.executable, "-m", "anygemm", "run", "--"],
}
_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "2",
}
_AS_SM80 = Path(__file__).resolve().parents[2] / "tests" / "as_sm80"

Process = subprocess.Popen[bytes]


class Launcher(NamedTuple):
    logs: Path
    caches: Path
    as_sm80: bool
    stack: contextlib.ExitStack  # Its end stops the processes.

    def start(self, prefix: Sequence[str], module: str, arguments: Sequence[str], name: str) -> Process:
        """`module` is one of this package. It is told of `as_sm80` by ANYGEMM_ARCH."""
        variables = os.environ | _VARIABLES
        own = self.caches / "vllm-cache" / (name.replace(":", "-") + "-sm80" * self.as_sm80)
        variables |= {"DG_JIT_CACHE_DIR": str(self.caches / "deepgemm-cache"), "VLLM_CACHE_ROOT": str(own)}
        if self.as_sm80:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_AS_SM80), os.environ.get("PYTHONPATH")]))
            # These would hold this card's code under SM80's name, so they must not be the user's.
            variables |= {"TRITON_CACHE_DIR": str(own / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(own / "inductor")}
        command = [*prefix, sys.executable, "-m", f"benchmarks.race.{module}", *arguments]
        with (self.logs / f"{name}.log").open("a") as log:
            process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        self.stack.callback(stop, process)
        return process


def stop(process: Process) -> None:
    process.kill()
    process.wait()
