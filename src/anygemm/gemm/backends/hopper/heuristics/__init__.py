"""Choose a `HopperConfig` for a problem: pure functions of its sizes, its traits, the device and a cost model.

`dense` and `grouped` each offer `configs`, which lists the candidates, `estimate_time` and `choose_config`. Nothing is
timed at run time. To time one candidate, run the product under `settings.scoped(tiling=config)`.
"""

import functools

from anygemm.core.device import Device
from anygemm.gemm.backends.hopper.heuristics.config import ProblemTraits
from anygemm.gemm.backends.hopper.heuristics.cost_model import CostModel
from anygemm.gemm.backends.hopper.heuristics.h200 import H200

COST_MODELS = (H200,)


@functools.cache
def cost_model_for(device: Device) -> CostModel:
    """A card with no model of its own gets the H200's: only the order of the times matters, which carries over."""
    return next((model for model in COST_MODELS if model.card in device.name), H200)


def traits_under(model: CostModel, device: Device, traits: ProblemTraits) -> ProblemTraits:
    """Folding scales pays only where DRAM outruns the expansion, as in an H200, so its time does not carry over."""
    return traits if model.card in device.name else traits._replace(can_fold_scales=False)
