"""`anygemm bench`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from anygemm.bench import warmup
from anygemm.bench.case import Case
from anygemm.bench.chart import chart_format, draw_chart
from anygemm.bench.families import FAMILIES, select_cases
from anygemm.bench.libraries import PEERS, our_variants, peer_kinds
from anygemm.bench.report import Family, Report, read_report
from anygemm.bench.runner import Run
from anygemm.bench.timing import default_device
from anygemm.cli.files import check_writable, write_whole
from anygemm.cli.tables import print_family, print_heading
from anygemm.cli.terminal import progress_bar, tracked
from anygemm.core.backends import BACKENDS
from anygemm.core.errors import AnygemmError, bad_argument

_FAMILY_HELP = f"Any of {', '.join(FAMILIES)}. By default, all."
_PEER_HELP = f"Any of {', '.join(PEERS)}, or none. Repeatable. By default, all that are installed."
_BACKEND_HELP = f"Time this back end of ours: auto, {', '.join(BACKENDS)}. Repeatable."
_ARCH_HELP = "Time our code for an older GPU (80, 86 or 89), beside any --backend. Repeatable."

# Named, so that a command with other families can take the same options.
Shapes = Annotated[list[str] | None, Option(metavar="MxNxK", help="Time this dense GEMM. Repeatable.")]
Peers = Annotated[list[str] | None, Option(metavar="NAME", help=_PEER_HELP)]
Backends = Annotated[list[str] | None, Option(metavar="NAME", help=_BACKEND_HELP)]
Architectures = Annotated[list[int] | None, Option(metavar="SM", help=_ARCH_HELP)]
DependentLaunch = Annotated[bool, Option("--pdl", help="Turn dependent launch on, for anygemm and DeepGEMM.")]
WarmUp = Annotated[bool, Option(help="Compile uncached kernels in parallel processes first.")]
JsonFile = Annotated[Path | None, Option(metavar="FILE", help="Save the report.")]
ChartFile = Annotated[Path | None, Option(metavar="FILE", help="Draw the ratios, as .svg or .png.")]
SavedReport = Annotated[Path | None, Option("--from", metavar="FILE", help="Show a saved report; time nothing.")]


def bench(
    families: Annotated[list[str] | None, Argument(metavar="FAMILY", help=_FAMILY_HELP)] = None,
    shape: Shapes = None,
    peer: Peers = None,
    backend: Backends = None,
    arch: Architectures = None,
    pdl: DependentLaunch = False,
    warm_up: WarmUp = True,
    json: JsonFile = None,
    chart: ChartFile = None,
    saved: SavedReport = None,
) -> None:
    """Time anygemm beside whichever peers are installed."""
    run_benchmark(FAMILIES, families, shape, peer, backend, arch, pdl, warm_up, json, chart, saved)


def run_benchmark(
    known: Mapping[str, list[Case]],
    families: Sequence[str] | None,
    shape: Shapes,
    peer: Peers,
    backend: Backends,
    arch: Architectures,
    pdl: bool,
    warm_up: bool,
    json: Path | None,
    chart: Path | None,
    saved: Path | None,
) -> None:
    """`bench`, where `families` are picked from `known`."""
    image_format = chart_format(chart) if chart else ""
    _check_files(json, chart, saved)
    if saved:
        if shape or peer or backend or arch or pdl:
            raise AnygemmError("bench: --from times nothing, so it takes only families, --json and --chart")
        report = _show_saved(saved, families or [])
    else:
        device = default_device()
        ours, peers = our_variants(backend or [], arch or [], pdl, device), peer_kinds(peer or [])
        cases = select_cases(known, families or [], shape or [], device)
        run = Run(cases, ours, peers, device)
        if chart and not run.report.peers:
            reasons = "".join(f"; {name} is left out: {why}" for name, why in run.report.absent_peers.items())
            raise AnygemmError(f"bench: --chart draws ratios to a peer, and this run has none{reasons}")
        if warm_up:
            _warm_up(run)
        report = _measure(run, cases)
    if json:
        write_whole(json, report.to_json().encode())
    if chart:
        write_whole(chart, draw_chart(report, image_format))
    if report.our_failures and not saved:
        raise AnygemmError(f"bench: anygemm failed or was wrong in {report.our_failures} of its measurements")


def _check_files(json: Path | None, chart: Path | None, saved: Path | None) -> None:
    paths = [os.path.realpath(path) for path in (json, chart, saved) if path]
    if len(set(paths)) < len(paths):
        raise AnygemmError("bench: --json, --chart and --from must name different files")
    for path in filter(None, (json, chart)):
        check_writable(path)


def _show_saved(path: Path, names: Sequence[str]) -> Report:
    report = read_report(path)
    held = {family.name: family for family in report.families}
    for name in names:
        if name not in held:
            raise bad_argument("bench", "each family", f"be one of those in {path} ({', '.join(held)})", repr(name))
    report.families = [held[name] for name in dict.fromkeys(names or held)]
    print_heading(report)
    for family in report.families:
        print_family(report, family)
    return report


def _warm_up(run: Run) -> None:
    jobs = warmup.pending_jobs(run.cases, run.libraries, run.device) if run.device.type == "cuda" else []
    if workers := warmup.useful_workers(len(jobs), run.device):
        with contextlib.closing(warmup.run_jobs(jobs, workers, run.device)) as ended:
            for _ in tracked(ended, f"compiling in {workers} processes", len(jobs)):
                pass


def _measure(run: Run, families: Mapping[str, Sequence[Case]]) -> Report:
    """Each family is printed as it ends, so that an interrupted run still shows something."""
    run.find_limits()
    print_heading(run.report)
    done = 0
    for name, cases in families.items():
        family = Family(name, [])
        with progress_bar() as bar:
            task = bar.add_task(name, total=len(run.cases), completed=done)
            for case in cases:
                bar.update(task, description=f"{name} {case.label}", completed=done, refresh=True)
                family.rows.append(run.measure(case))
                done += 1
        run.report.families.append(family)
        print_family(run.report, family)
    return run.report
