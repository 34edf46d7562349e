"""The facts that all layers of a model share, and the reasons among them to leave a layer."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from anygemm.core.device import Device

HOPPER, AMPERE_TO_HOPPER = (90,), (80, 86, 89, 90)
MARLIN, CUTLASS = "Marlin", "CUTLASS"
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


def first_reason(reasons: Iterable[tuple[object, str]]) -> str | None:
    """Each is whether it applies, and its words."""
    return next((reason for applies, reason in reasons if applies), None)
