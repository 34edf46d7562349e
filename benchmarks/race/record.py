"""What an engine launched while it passed for SM80. `tools/ampere_check.py` reads it on a machine with no GPU."""

import contextlib
import json
import lzma
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

_OPTIONS = ("num_warps", "num_ctas", "num_stages", "maxnreg", "enable_fp_fusion")


class TritonKernel(NamedTuple):
    name: str
    ttir: str  # Triton's first IR, which holds nothing of the GPU's yet.
    options: dict[str, Any]


class Record(NamedTuple):
    versions: dict[str, str]  # Of vllm and triton.
    torch_targets: list[str]  # Those that torch has code for, as sm_80.
    config: dict[str, Any]  # The model's config.json.
    launched: list[str]  # Every kernel's name, from the engine's start to its last request.
    triton_kernels: list[TritonKernel]  # All that were compiled, apart from anygemm's.


def write(path: Path, records: Mapping[str, Record]) -> None:
    path.write_bytes(lzma.compress(json.dumps({name: each._asdict() for name, each in records.items()}).encode()))


def read(path: Path) -> dict[str, Record]:
    stored = json.loads(lzma.decompress(path.read_bytes()))
    return {
        name: Record(**fields | {"triton_kernels": [TritonKernel(*each) for each in fields["triton_kernels"]]})
        for name, fields in stored.items()
    }


@contextlib.contextmanager
def noting_launches(names: set[str]) -> Iterator[None]:
    """It also sees the kernels of a CUDA graph's replay."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        yield
        torch.cuda.synchronize()
    profiler: Any = trace.profiler
    events = profiler.kineto_results.events()  # `trace.events()` would take minutes over a start-up's.
    names.update(event.name() for event in events if event.device_type().name == "CUDA")


def compiled_under(folder: Path) -> list[TritonKernel]:
    """From each of Triton's caches there."""
    found = {}
    for path in sorted(folder.rglob("*.ttir")):
        metadata = json.loads(path.with_suffix(".json").read_text())
        kernel = TritonKernel(metadata["name"], path.read_text(), {name: metadata[name] for name in _OPTIONS})
        found[repr(kernel)] = kernel
    return list(found.values())
