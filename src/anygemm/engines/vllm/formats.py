"""The formats of weights that the plug-in knows, and the GPUs on which it takes each."""

import contextlib
from typing import Literal, NamedTuple

from anygemm.core import settings
from anygemm.engines.vllm.deployment import FINEST_DEPTH, MARLIN, ROW_BYTES, Deployment, first_reason

FormatName = Literal["fp8_block", "fp8_rows", "fp8_tensor", "mxfp8", "nvfp4", "mxfp4", "compressed_mxfp4", "gpt_oss"]
UNKNOWN = "the plug-in does not take the checkpoint's format"


class WeightFormat(NamedTuple):
    label: str
    linear: tuple[int, ...]  # The compute capabilities on which its linear layers are taken.
    experts: tuple[int, ...]
    grain: int  # K must be a multiple of this.
    keeps_floats: bool = False  # Tokens stay in 16 bits on Hopper too, as they do in vLLM's kernels.


# On SM89 a long prompt's FP8 products would run on its FP8 tensor cores, which no other GPU can time.
FORMATS: dict[FormatName, WeightFormat] = {
    "fp8_block": WeightFormat("block-FP8", (80, 86, 90), (80, 86, 90), ROW_BYTES),
    "fp8_rows": WeightFormat("per-channel FP8", (80, 86, 90), (80, 86, 90), ROW_BYTES),
    "fp8_tensor": WeightFormat("per-tensor FP8", (80, 86, 90), (80, 86, 90), ROW_BYTES),
    "mxfp8": WeightFormat("MXFP8", (80, 86, 90), (80, 86, 90), FINEST_DEPTH, keeps_floats=True),
    "nvfp4": WeightFormat("NVFP4", (80, 86, 90), (80, 86, 90), FINEST_DEPTH, keeps_floats=True),
    "mxfp4": WeightFormat("MXFP4", (), (80, 86, 89, 90), FINEST_DEPTH),  # DeepSeek-V4's and Kimi K3's.
    "compressed_mxfp4": WeightFormat("MXFP4", (80, 86, 90), (80, 86, 89, 90), FINEST_DEPTH, keeps_floats=True),
    "gpt_oss": WeightFormat("gpt-oss's", (), (80, 86, 89, 90), FINEST_DEPTH, keeps_floats=True),
}

# The code of these models reads weights in the other formats as vLLM's kernels lay them out.
_READ_LAYOUTS = (
    "DeepseekV41", "DSparkV41", "Ergo", "Flint", "Glm5Next", "Inkling", "MuseSpark", "Nemotron4", "NemotronShortcut",
    "Zaya",
)  # fmt: skip


def refusal(
    name: FormatName, kind: Literal["linear", "experts"], deployment: Deployment, stock_kernel: str
) -> str | None:
    """`stock_kernel` is what vLLM would run the layer on. Before Hopper, only Marlin is replaced."""
    stored, gpu = FORMATS[name], deployment.gpu
    layers = f"{stored.label} {'linear layers' if kind == 'linear' else kind}"
    reads_layout = name not in ("fp8_block", "mxfp4") and deployment.architecture.startswith(_READ_LAYOUTS)
    loads_its_own = kind == "experts" and deployment.architecture.startswith("GptOss") and name != "gpt_oss"
    reasons = (
        (reads_layout or loads_its_own, "the model has its own"),
        (
            deployment.is_weight_only and stock_kernel != MARLIN,
            f"on {gpu.name} the plug-in replaces only {MARLIN}, and not {stock_kernel}",
        ),
        (gpu.capability not in getattr(stored, kind), f"on {gpu.name} the plug-in leaves {layers} to the engine"),
    )
    return first_reason(reasons)


def keeps_floats(name: FormatName | None, deployment: Deployment) -> bool:
    return deployment.is_weight_only or (name is not None and FORMATS[name].keeps_floats)


def needs_weight_only_setting(name: FormatName, deployment: Deployment) -> bool:
    """Whether Hopper's back end would quantise tokens that are to stay in 16 bits."""
    return FORMATS[name].keeps_floats and not deployment.is_weight_only and name != "nvfp4"


def weight_only(is_needed: bool) -> contextlib.AbstractContextManager[None]:
    """The user's own setting wins."""
    is_set = is_needed and settings.current().weight_only is None
    return settings.scoped(weight_only=True) if is_set else contextlib.nullcontext()
