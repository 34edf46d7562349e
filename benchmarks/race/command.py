"""`python -m benchmarks.race`: start the engines side by side, and time them in turn once all are ready."""

import contextlib
import json
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.race.engines import PREFIXES, Launcher, Process, stop
from benchmarks.race.models import CONFIGS
from benchmarks.race.precompile import DSV32_WEIGHTS

_LOG_KEPT, LOG_SHOWN = 40000, 4000  # Characters from the end.
PLUG_IN_LINE = re.compile("anygemm( takes| loaded| could not|'s plug-in)")
_ENTRANT_HELP = f"A model ({', '.join(CONFIGS)}) and an engine ({', '.join(PREFIXES)}), as in qwen:ours."

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def race(
    out: Annotated[Path, typer.Argument(metavar="OUT.json", help="Gets each engine's times, profile and log.")],
    entrants: Annotated[list[str], typer.Argument(metavar="MODEL:ENGINE", help=_ENTRANT_HELP)],
    patience: Annotated[
        float, typer.Option(min=0, help="Seconds after which an engine that is not ready is out.")
    ] = 420,
    caches: Annotated[Path | None, typer.Option(help="Keep DeepGEMM's and vLLM's compiled code here.")] = None,
    as_sm80: Annotated[bool, typer.Option("--as-sm80", help="Tell the engines that the GPU is SM80.")] = False,
) -> None:
    """Race whole vLLM engines on one GPU."""
    for name in entrants:
        model, _, engine = name.partition(":")
        if model not in CONFIGS or engine not in PREFIXES:
            raise typer.BadParameter(f"{name!r} is not an entrant. {_ENTRANT_HELP}")
    reports: dict[str, dict[str, Any]] = {}
    out.write_text("{}")  # A bad path must not cost a whole race.
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as processes:
        folder = Path(scratch)
        launcher = Launcher(folder, caches or folder, as_sm80, processes)
        engines, helpers = _start(launcher, folder, list(dict.fromkeys(entrants)))
        _wait_until_ready(folder, engines, patience)
        for helper in helpers:  # They would use the GPU during the timings.
            stop(helper)
        (folder / "go").touch()
        for name, process in engines.items():
            process.wait()
            result, log = folder / f"{name}.json", (folder / f"{name}.log").read_text(errors="replace")
            reports[name] = {**(json.loads(result.read_text()) if result.exists() else {}), "log": log[-_LOG_KEPT:]}
            out.write_text(json.dumps(reports))
            print("\n".join(describe(name, reports[name], log)), flush=True)
    for line in compare(reports):
        print(line)
    raise typer.Exit(0 if all(map(_jobs, reports.values())) else 1)


def _start(launcher: Launcher, folder: Path, names: list[str]) -> tuple[dict[str, Process], list[Process]]:
    """The engines, and the processes that compile DeepGEMM's kernels for them."""
    for model, config in CONFIGS.items():
        (folder / model).mkdir()
        (folder / model / "config.json").write_text(json.dumps(config))
    weights = DSV32_WEIGHTS if {"dsv32:stock", "dsv32:deepgemm"} & set(names) and not launcher.as_sm80 else ()
    helpers = [launcher.start([], "precompile", [str(n), str(k)], "precompile") for n, k in weights]
    engines = {
        name: launcher.start(PREFIXES[name.partition(":")[2]], "entrant", [str(folder), name], name) for name in names
    }
    return engines, helpers


def _wait_until_ready(folder: Path, engines: dict[str, Process], patience: float) -> None:
    def late() -> list[str]:
        return [name for name in engines if engines[name].poll() is None and not (folder / f"{name}.ready").exists()]

    deadline = time.monotonic() + patience
    while late() and time.monotonic() < deadline:
        time.sleep(1)
    for name in late():
        print(f"{name} was not ready in {patience:.0f} s", flush=True)
        stop(engines[name])


def _jobs(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {title: job for title, job in report.items() if isinstance(job, dict)}


def describe(name: str, report: dict[str, Any], log: str) -> Iterator[str]:
    if not _jobs(report):
        yield f"{name} failed:\n{log[-LOG_SHOWN:]}"
        return
    yield f"{name} started in {report['start_s']:.0f} s, and held at most {report['peak_bytes'] / 2**20:.0f} MiB"
    yield from (f"  {line}" for line in log.splitlines() if PLUG_IN_LINE.search(line))
    for title, job in _jobs(report).items():
        yield f"  {title:<11}{job['tokens_s']:>9.0f} tokens/s{job['busy_us']:>9} us busy"


def compare(reports: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Each engine beside the stock one of its model."""
    for name, report in reports.items():
        stock = reports.get(f"{name.partition(':')[0]}:stock", {})
        if report is not stock and _jobs(report) and _jobs(stock):
            ratios = [f"{title} {stock[title]['busy_us'] / job['busy_us']:.2f}" for title, job in _jobs(report).items()]
            gaps = [abs(one - other) for one, other in zip(report["logprobs"], stock["logprobs"], strict=True)]
            yield f"{name}: stock's busy time over its own: {', '.join(ratios)}"
            yield f"{name}: log-probabilities differ from stock's by {sum(gaps) / len(gaps):.3f} on average"
