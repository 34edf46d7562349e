"""Fit a `CostModel` to timings, and judge a model by the configurations that it chooses."""

import math
import statistics
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from anygemm.core.device import Device
from anygemm.core.errors import AnygemmError
from anygemm.gemm.backends.hopper.heuristics.cost_model import CostModel
from benchmarks.tune.model import candidates, choice, estimate
from benchmarks.tune.shapes import DENSE, Shape
from benchmarks.tune.timings import Config, Timing

Times = Mapping[Shape, Mapping[Config, float]]  # In microseconds.

_LAUNCH_TIME = 2.0  # A first guess at the microseconds that every configuration takes beyond its estimate.
_OUTLIER = 0.05  # Relative errors above this count linearly, not squared, so that a few odd timings move little.
_PRIOR_WEIGHT = 0.01  # Pulls each constant towards its old value, which matters only where the timings say little.
_MAX_CHANGE = math.log(8)  # A constant changes at most eightfold, which keeps `soft_maximum` from overflowing.


class Slowdown(NamedTuple):
    """How much longer a model's choice takes than a shape's fastest configuration, as a fraction."""

    mean: float
    worst: float
    worst_shape: Shape
    untimed: int  # Shapes that are left out, as the choice has no time.


def usable_times(timings: Iterable[Timing], card: Device) -> Times:
    """Without the failures, and without configurations that are no longer candidates."""
    times: dict[Shape, dict[Config, float]] = {}
    for shape, config, microseconds in timings:
        if microseconds is not None:
            times.setdefault(shape, {})[config] = microseconds
    known = {shape: candidates(shape, card).keys() & own.keys() for shape, own in times.items()}
    return {shape: {config: times[shape][config] for config in sorted(own)} for shape, own in known.items() if own}


def is_held_out(shape: Shape) -> bool:
    """True for about a quarter of the shapes, which the fit does not see. It is the same quarter in every file."""
    return zlib.crc32(str(shape).encode()) % 4 == 0


def fit_model(start: CostModel, times: Times, card: Device) -> tuple[CostModel, list[str]]:
    """Least squares on the logarithms of the times. Also return the constants that no timing depends on."""
    try:
        from scipy.optimize import least_squares
    except ImportError as error:
        raise AnygemmError(f"tune: fitting needs SciPy, from the extra anygemm[benchmarks] ({error})") from error
    configs = {shape: candidates(shape, card) for shape in times}
    points = [(shape, configs[shape][name], time) for shape, own in times.items() for name, time in own.items()]

    def estimates(model: CostModel) -> list[float]:
        return [estimate(model, shape, config, card) for shape, config, _ in points]

    old, at_start = start.constants(), estimates(start)
    free = [name for name, value in old.items() if estimates(start.with_constants({name: 1.5 * value})) != at_start]

    # The unknowns are the logarithms of factors, so that constants stay positive and are all of one scale. The last
    # two are for the launch times of dense and of grouped products, which affect no choice and are not kept.
    def model_at(logs: Sequence[float]) -> CostModel:
        return start.with_constants(
            {name: old[name] * math.exp(log) for name, log in zip(free, logs[:-2], strict=True)}
        )

    def residuals(logs: Sequence[float]) -> list[float]:
        dense_launch, grouped_launch = (_LAUNCH_TIME * math.exp(log) for log in logs[-2:])
        errors = [
            math.log((estimated + (dense_launch if shape.layout == DENSE else grouped_launch)) / measured)
            for estimated, (shape, _, measured) in zip(estimates(model_at(logs)), points, strict=True)
        ]
        return errors + [_PRIOR_WEIGHT * log for log in logs]

    bounds = -_MAX_CHANGE, _MAX_CHANGE
    found = least_squares(
        residuals, [0.0] * (len(free) + 2), bounds=bounds, loss="soft_l1", f_scale=_OUTLIER, ftol=1e-5
    )
    rounded = {name: float(f"{value:.3g}") for name, value in model_at(found.x).constants().items() if name in free}
    return start.with_constants(rounded), [name for name in old if name not in free]


def slowdown(model: CostModel, times: Times, card: Device) -> Slowdown | None:
    chosen = {shape: own.get(choice(model, shape, card)) for shape, own in times.items()}
    excess = {shape: time / min(times[shape].values()) - 1 for shape, time in chosen.items() if time}
    if not excess:
        return None
    worst = max(excess, key=excess.__getitem__)
    return Slowdown(statistics.fmean(excess.values()), excess[worst], worst, len(times) - len(excess))


def as_source(model: CostModel) -> str:
    """The Python expression that builds the model."""
    lines = ["CostModel(", f'    card="{model.card}",', "    k_block_times={"]
    lines += [*(f'        "{name}": {time:g},' for name, time in model.k_block_times.items()), "    },"]
    for section, costs in vars(model).items():
        if isinstance(costs, tuple):
            fields = [f"        {name}={value:g}," for name, value in costs._asdict().items()]  # type: ignore[attr-defined]
            lines += [f"    {section}={type(costs).__name__}(", *fields, "    ),"]
    return "\n".join([*lines, ")"])
