"""`python -m benchmarks.tune`."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from anygemm.bench.report import triton_version
from anygemm.bench.timing import default_device
from anygemm.cli.terminal import say, without_traceback
from anygemm.core.errors import AnygemmError
from anygemm.gemm.backends.hopper.heuristics import cost_model_for
from anygemm.runtime.backends import describe_device
from benchmarks.tune.fit import Slowdown, as_source, fit_model, is_held_out, slowdown, usable_times
from benchmarks.tune.measure import compile_kernels, needed_kernels, time_shapes
from benchmarks.tune.shapes import DENSE, draw_shapes
from benchmarks.tune.timings import Conditions, read_timings, start_file

_SHAPES_A_SECOND = 3  # More than a card gets through.
_MAX_SHAPES = 1200
_SECONDS_HELP = "Start no new shape after this long. Compiling counts."

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.command("time")
@without_traceback
def time_configurations(
    out: Annotated[Path, typer.Argument(metavar="OUT.csv", help="An existing file of this card is continued.")],
    seconds: Annotated[int, typer.Option(min=1, help=_SECONDS_HELP)] = 300,
) -> None:
    """Time the Hopper GEMM's configurations on the first visible GPU."""
    deadline, device = time.time() + seconds, default_device()
    card = describe_device(device)
    if card.capability != 90:
        raise AnygemmError(f"tune: timing needs an SM90 GPU, and the device is {card.name}")
    conditions = Conditions(card, str(torch.__version__), triton_version())
    start_file(out, conditions)
    say(str(conditions), "bold")

    # The last shape of an earlier run may be incomplete, so it is visited again.
    earlier = max(len({timing.shape for timing in read_timings(out)[1]}) - 1, 0)
    shapes = draw_shapes(min(earlier + math.ceil(_SHAPES_A_SECOND * seconds), _MAX_SHAPES))[earlier:]
    compile_kernels(needed_kernels(shapes, card), card, deadline)
    time_shapes(out, shapes, card, device, deadline)

    timings = read_timings(out)[1]
    say(f"{out} has {len(timings)} configurations of {len({timing.shape for timing in timings})} shapes.")
    if failures := sum(timing.microseconds is None for timing in timings):
        raise AnygemmError(f"tune: {failures} of them failed or were wrong, and have no time. The others can be fitted")


@app.command()
@without_traceback
def fit(timings: Annotated[Path, typer.Argument(metavar="TIMINGS.csv")]) -> None:
    """Fit the cost model to a file of timings, compare it with the shipped one, and print it."""
    conditions, rows = read_timings(timings)
    card = conditions.card
    times, shipped = usable_times(rows, card), cost_model_for(card)
    training = {shape: own for shape, own in times.items() if not is_held_out(shape)}
    if not training:
        raise AnygemmError(f"tune: {timings} has too few timings to fit")
    fitted, unchanged = fit_model(shipped, training, card)
    fitted = dataclasses.replace(fitted, card=card.name.removeprefix("NVIDIA "))

    say(f"{conditions}: {sum(map(len, times.values()))} timings of {len(times)} shapes", "bold")
    say("How much slower the chosen configuration is than the fastest:")
    for kind, is_dense in (("dense", True), ("grouped", False)):
        for part, held_out in (("in the fit", False), ("held out", True)):
            key = is_dense, held_out
            subset = {shape: own for shape, own in times.items() if (shape.layout == DENSE, is_held_out(shape)) == key}
            say(f"{len(subset)} {kind} shapes {part}")
            for name, model in (("shipped", shipped), ("fitted", fitted)) if subset else ():
                say(f"  {name + ':':9}{_describe(slowdown(model, subset, card))}")
    say(f"No timing depends on these, so they keep the shipped values: {', '.join(unchanged)}\n")
    say(as_source(fitted))


def _describe(found: Slowdown | None) -> str:
    if found is None:
        return "none of its choices was timed"
    untimed = f"; its choice was not timed on {found.untimed}" if found.untimed else ""
    return f"mean {found.mean:.1%}, worst {found.worst:.1%} ({found.worst_shape}){untimed}"
