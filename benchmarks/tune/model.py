"""The Hopper back end's heuristics, asked about a `Shape` as the planner asks about the same call."""

import functools

from anygemm.bench.layouts import ALIGNMENT
from anygemm.core.device import Device
from anygemm.gemm.backends.hopper.heuristics import cost_model_for, dense, grouped, traits_under
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig, ProblemTraits
from anygemm.gemm.backends.hopper.heuristics.cost_model import CostModel
from anygemm.gemm.backends.hopper.spec.operands import FP8_WEIGHTS, MXFP4_WEIGHTS
from anygemm.gemm.grouped import with_coarse_hint
from benchmarks.tune.shapes import DENSE, Shape
from benchmarks.tune.timings import Config

_TRAITS = {"fp8": ProblemTraits(FP8_WEIGHTS), "mxfp4": ProblemTraits(MXFP4_WEIGHTS, can_fold_scales=True)}
_HOPELESS = 3  # A configuration that is estimated to take this many times as long as the best is not worth timing.


def candidates(shape: Shape, card: Device) -> dict[Config, HopperConfig]:
    """Every configuration that the planner may choose."""
    traits = _TRAITS[shape.weights]
    if shape.layout == DENSE:
        configs = list(dense.configs(shape.rows, shape.n, shape.k, traits, card, card.sms))
    else:
        configs = grouped.configs(_grouped_shape(shape), traits, card.sms)
    return {name_of(config): config for config in configs}


def contenders(shape: Shape, card: Device) -> dict[Config, HopperConfig]:
    """The candidates that are worth timing."""
    configs = candidates(shape, card)
    times = {name: estimate(cost_model_for(card), shape, config, card) for name, config in configs.items()}
    limit = _HOPELESS * min(times.values())
    return {name: config for name, config in configs.items() if times[name] <= limit}


def estimate(model: CostModel, shape: Shape, config: HopperConfig, card: Device) -> float:
    """In microseconds, without the launch and whatever else all configurations take alike."""
    if shape.layout == DENSE:
        return dense.estimate_time(model, config, shape.rows, shape.n, shape.k, card.sms)
    return grouped.estimate_time(model, config, _grouped_shape(shape), card.sms)


def choice(model: CostModel, shape: Shape, card: Device) -> Config:
    traits = traits_under(model, card, _TRAITS[shape.weights])
    if shape.layout == DENSE:
        return name_of(dense.choose_config(model, shape.rows, shape.n, shape.k, traits, card, card.sms, False))
    return name_of(grouped.choose_config(model, _grouped_shape(shape), traits, card.sms, card.sms))


def name_of(config: HopperConfig) -> Config:
    spec = config.spec
    return Config(spec.tile.tokens, spec.features, int(spec.tile.swap_ab), config.split_k, config.multicast)


@functools.cache
def _grouped_shape(shape: Shape) -> grouped.GroupedShape:
    if shape.hint is None:
        rows = shape.row_axes[0] / shape.experts
        return grouped.GroupedShape(shape.experts, rows, ALIGNMENT, shape.n, shape.k, is_padded=True)
    (hint,) = with_coarse_hint((), shape.hint)
    assert isinstance(hint, float)
    return grouped.GroupedShape(shape.experts, hint, 1 if shape.layout == "counts" else ALIGNMENT, shape.n, shape.k)
