"""What the engines demand of a GPU before they call DeepGEMM, and the variables that steer them."""

from typing import NamedTuple

import torch

from anygemm.core.device import Device
from anygemm.core.settings import ON_WORDS
from anygemm.runtime.backends import is_installed


class Switch(NamedTuple):
    name: str
    on: bool  # The state in which calls reach us.
    otherwise: str  # What the other state costs.

    @property
    def value(self) -> str:
        return str(int(self.on))

    def agrees_with(self, value: str) -> bool:
        return (value.strip().lower() in ON_WORDS) == self.on


def _of_vllm_and_aphrodite(name: str, on: bool, otherwise: str) -> list[Switch]:
    return [Switch(f"{engine.upper()}_{name}", on, f"{engine} {otherwise}") for engine in ("vLLM", "Aphrodite")]


REPLACE = Switch("ANYGEMM_REPLACE", True, "another DeepGEMM comes first")
GEMMS = _of_vllm_and_aphrodite("USE_DEEP_GEMM", True, "runs no GEMM on anygemm")
SMALL_BATCHES = _of_vllm_and_aphrodite("BLOCKSCALE_FP8_GEMM_FLASHINFER", False, "gives few rows to FlashInfer")
# Never set. Spelt out, `*_USE_DEEP_GEMM` forces experts onto DeepGEMM's padded path, which is slower in decode than
# the engine's own, and the engine stops if that path cannot serve them.
RIGHT_BY_DEFAULT = [
    *GEMMS,
    Switch("SGLANG_ENABLE_JIT_DEEPGEMM", True, "SGLang runs no GEMM on anygemm"),
    Switch("USE_HUB_KERNELS", True, "transformers does not load anygemm"),
    Switch("TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR", False, "transformers runs no linear layer on anygemm"),
]


def is_blackwell(gpu: Device) -> bool:
    """Or later: DeepGEMM is tuned there, and anygemm is not."""
    return gpu.capability >= 100


def is_accepted(gpu: Device) -> bool:
    """Whether vLLM and Aphrodite run DeepGEMM's GEMMs on it."""
    return gpu.capability // 10 in (9, 10, 12)


def caveat(gpu: Device) -> str | None:
    """What a user of an engine should know about this GPU."""
    if is_blackwell(gpu):
        return (
            f"{gpu.name} is Blackwell (SM{gpu.arch}), where DeepGEMM is tuned and anygemm is not: "
            "an engine keeps a DeepGEMM that works, unless ANYGEMM_REPLACE=1 is set"
        )
    if gpu.capability == 90:
        return None
    family = {80: "Ampere", 86: "Ampere", 87: "Ampere", 89: "Ada"}.get(gpu.capability)
    refusal = f"vLLM, Aphrodite, SGLang and transformers refuse DeepGEMM's GEMMs on {gpu.name}"
    if gpu.kind == "nvidia":
        refusal += f" ({family}, SM{gpu.arch})" if family else f" (SM{gpu.arch})"
    if gpu.kind == "nvidia" and gpu.capability < 80:
        return f"{refusal}, and anygemm has no kernels for it either"
    return f"{refusal}; here anygemm's kernels are reached through its native interface and anygemm.nn"


def identify_gpus() -> list[Device]:
    """Each kind of visible card once. Unlike `describe_device`, this makes no context that could take its memory."""
    if not (torch.version.cuda or torch.version.hip):  # The engine may live in another environment.
        return list(dict.fromkeys(_ask_the_driver()))
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
    kind = "amd" if torch.version.hip else "nvidia"
    found = [Device(kind, card.name, 0 if torch.version.hip else card.major * 10 + card.minor) for card in cards]
    return list(dict.fromkeys(found))


def _ask_the_driver() -> list[Device]:
    if not is_installed("cuda.bindings"):
        return []
    from anygemm.runtime import driver

    return [Device("nvidia", name, arch) for name, arch in driver.list_gpus()]
