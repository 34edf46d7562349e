"""The facts that all layers of a model share, and the reasons among them to leave a layer."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from anygemm.core.device import Device

HOPPER, AMPERE_TO_HOPPER = (90,), (80, 86, 89, 90)
MARLIN = "Marlin"
# Before Hopper we replace only Marlin: in these kinds of layer, on these compute capabilities. On SM89 a long
# prompt's FP8 products would run on its FP8 tensor cores, which no other GPU can time.
TAKEN_FROM_MARLIN = {
    "FP8 linear layers": (80, 86),
    "FP8 experts": (80, 86),
    "MXFP4 experts": (80, 86, 89),
}
BLOCK = 128
FINEST_DEPTH = 32  # Tensor cores cannot apply a finer scale block along K.
ROW_BYTES = 16  # A weight whose rows are not a multiple of this is copied in each call.


class Deployment(NamedTuple):
    """With the defaults, layers are taken."""

    gpu: Device
    dtype: torch.dtype = torch.bfloat16
    architecture: str = ""  # As in config.json.
    is_offloaded: bool = False
    shares_weights: bool = False  # With another process, which may expect them in vLLM's layout.

    @property
    def is_weight_only(self) -> bool:
        """Whether tokens stay in 16 bits, as they do in Marlin."""
        return self.gpu.capability not in HOPPER


def refusal(deployment: Deployment) -> str | None:
    reasons = (
        (deployment.gpu.capability not in AMPERE_TO_HOPPER, f"the plug-in does not take them on {deployment.gpu.name}"),
        (deployment.dtype not in (torch.bfloat16, torch.float16), f"the activations are {deployment.dtype}"),
        (deployment.is_offloaded, "weights are offloaded"),
        (deployment.shares_weights, "weights are shared with another process"),
    )
    return first_reason(reasons)


def marlin_refusal(deployment: Deployment, kind: str, stock_kernel: str) -> str | None:
    """`kind` is a key of `TAKEN_FROM_MARLIN`, and `stock_kernel` is what vLLM would run the layer on."""
    gpu = deployment.gpu
    reasons = (
        (stock_kernel != MARLIN, f"on {gpu.name} the plug-in replaces only {MARLIN}, and not {stock_kernel}"),
        (gpu.capability not in TAKEN_FROM_MARLIN[kind], f"on {gpu.name} the plug-in leaves {kind} to {MARLIN}"),
    )
    return first_reason(reasons) if deployment.is_weight_only else None


def first_reason(reasons: Iterable[tuple[object, str]]) -> str | None:
    """Each is whether it applies, and its words."""
    return next((reason for applies, reason in reasons if applies), None)
