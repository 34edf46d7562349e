"""Who is timed: variants of anygemm, and its peers."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

import anygemm
from anygemm.bench import vllm_peers
from anygemm.bench.report import summarize
from anygemm.core import settings
from anygemm.core.backends import BACKENDS
from anygemm.core.errors import AnygemmError, bad_argument
from anygemm.runtime.backends import describe_device, eligible_backends, planning_device

PEERS = {
    "deepgemm": "DeepGEMM",
    "cublaslt": "cuBLASLt",
    "bf16": "torch BF16",
    "fp32": "torch FP32 scores",
    "decoded": "decode + cuBLAS",  # Each call decodes the whole weight to BF16 first.
    "local": "local layer",  # Our MoE layer with no `ExpertGroup`.
    **vllm_peers.NAMES,
}


@dataclass(frozen=True)
class Library:
    kind: str  # "anygemm", or a key of `PEERS`.
    pdl: bool = False
    backend: str | None = None
    arch: int | None = None

    @property
    def is_ours(self) -> bool:
        return self.kind == "anygemm"

    @property
    def name(self) -> str:
        if not self.is_ours:
            return PEERS[self.kind]
        variant = f"sm{self.arch}" if self.arch else self.backend
        return f"anygemm {variant}" if variant else "anygemm"

    @property
    def module(self) -> ModuleType:
        """DeepGEMM's interface, for the two kinds that have it."""
        return importlib.import_module("anygemm.compat" if self.is_ours else "deep_gemm")

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Calls in the block get this library's settings."""
        if self.kind == "deepgemm":
            self.module.set_pdl(self.pdl)
        with anygemm.override(backend=self.backend, arch=self.arch, pdl=self.pdl):
            yield


def our_variants(backends: Sequence[str], archs: Sequence[int], pdl: bool, device: torch.device) -> list[Library]:
    """One for each back end and one for each architecture; with neither, the one that the settings choose."""
    current = settings.current()
    variants = [Library("anygemm", pdl, None if backend == "auto" else backend) for backend in backends]
    variants += [Library("anygemm", pdl, None, arch) for arch in archs]
    variants = variants or [Library("anygemm", pdl, current.backend, current.arch)]
    for backend in backends:
        if backend not in ("auto", *BACKENDS):
            raise bad_argument("bench", "--backend", f"be one of auto, {', '.join(BACKENDS)}", repr(backend))
    if archs and device.type != "cuda":
        raise AnygemmError("bench: --arch needs an NVIDIA GPU, and torch finds none")
    for variant in variants:
        with variant.selected():
            eligible_backends("bench", planning_device("bench", device, settings.current()), settings.current())
    return list(dict.fromkeys(variants))


def peer_kinds(names: Sequence[str]) -> list[str]:
    """The peers that `--peer` asks for, in the order of `PEERS`: all by default."""
    wanted = {name.lower() for name in names} or set(PEERS)
    if wanted != {"none"} and not wanted <= set(PEERS):
        raise bad_argument("bench", "--peer", f"be any of {', '.join(PEERS)}, or none alone", ", ".join(names))
    return [kind for kind in PEERS if kind in wanted]


def why_unavailable(peer: Library, device: torch.device) -> str | None:
    if peer.kind not in ("bf16", "fp32", "decoded", "local") and (device.type != "cuda" or torch.version.hip):
        return "it needs an NVIDIA GPU"
    if peer.kind in vllm_peers.NAMES:
        return vllm_peers.why_unavailable(peer.kind, describe_device(device).capability)
    return why_no_deepgemm() if peer.kind == "deepgemm" else None


def why_no_deepgemm() -> str | None:
    try:
        module = importlib.import_module("deep_gemm")
    except Exception as error:  # noqa: BLE001 - a binary built for another torch fails in many ways.
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "deep_gemm"
        return "it is not installed" if is_absent else f"importing it failed with {summarize(error)}"
    if module.__name__.startswith("anygemm"):
        return "it is not installed (deep_gemm is anygemm's own shim)"
    missing = [name for name in ("fp8_gemm_nt", "set_pdl") if not hasattr(module, name)]
    return f"this release has no {missing[0]}" if missing else None
