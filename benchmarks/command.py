"""`python -m benchmarks`: the options and the report of `anygemm bench`, over more families."""

from typing import Annotated

import typer

from anygemm.cli import bench
from anygemm.cli.terminal import without_traceback
from anygemm.core.errors import AnygemmError
from benchmarks.families import ONLY_WHEN_NAMED, all_families

_FAMILY_HELP = f"Any of {', '.join(all_families())}. By default, all but {', '.join(ONLY_WHEN_NAMED)}."
_SEED_HELP = "Draw other shapes for `random`. Default: 0."

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
@without_traceback
def benchmarks(
    families: Annotated[list[str] | None, typer.Argument(metavar="FAMILY", help=_FAMILY_HELP)] = None,
    shape: bench.Shapes = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help=_SEED_HELP)] = None,
    peer: bench.Peers = None,
    backend: bench.Backends = None,
    arch: bench.Architectures = None,
    pdl: bench.DependentLaunch = False,
    warm_up: bench.WarmUp = True,
    json: bench.JsonFile = None,
    chart: bench.ChartFile = None,
    saved: bench.SavedReport = None,
) -> None:
    """Time anygemm beside whichever peers are installed."""
    if seed is not None and saved:
        raise AnygemmError("bench: --from times nothing, so it takes no --seed")
    if seed is not None and "random" not in (families or []):
        raise AnygemmError("bench: --seed draws the shapes of the family `random`, which is not named")
    known = all_families(seed or 0)
    if not (families or shape or saved):
        families = [name for name in known if name not in ONLY_WHEN_NAMED]
    bench.run_benchmark(known, families, shape, peer, backend, arch, pdl, warm_up, json, chart, saved)
