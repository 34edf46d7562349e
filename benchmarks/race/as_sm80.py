"""`python -m benchmarks.race.as_sm80`: show that stock vLLM cannot start dsv32 on SM80, and that ours serves it."""

import contextlib
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.race import record
from benchmarks.race.audit import KINDS, Finding
from benchmarks.race.command import LOG_SHOWN, PLUG_IN_LINE
from benchmarks.race.engines import PREFIXES, Launcher
from benchmarks.race.witness import RUNS

_STOCK_ERROR = re.compile(r"\w+Error: No valid attention backend.*")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def prove(
    out: Annotated[Path, typer.Argument(metavar="FOLDER", help="Gets each engine's log, and record.json.xz.")],
    patience: Annotated[float, typer.Option(min=0, help="Seconds after which an engine is stopped.")] = 600,
) -> None:
    """Run dsv32 in vLLM, which is told that the GPU is SM80. Check its layers, and record its kernels."""
    out.mkdir(parents=True, exist_ok=True)
    for name in RUNS:
        (out / f"{name}.log").write_text("")
    records, is_proved = dict[str, record.Record](), True
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder, deadline = Path(scratch), time.monotonic() + patience
        launcher = Launcher(out, folder, True, stack)
        engines = {
            name: launcher.start(PREFIXES[run.engine], "witness", [scratch, name], name) for name, run in RUNS.items()
        }
        for name, process in engines.items():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            if (folder / f"{name}.record").exists():
                records |= record.read(folder / f"{name}.record")
                record.write(out / "record.json.xz", records)
            log = (out / f"{name}.log").read_text(errors="replace")
            for is_right, line in judge(name, log, folder / f"{name}.json"):
                print(f"{'ok' if is_right else 'FAILED':<8}{name}: {line}", flush=True)
                is_proved &= is_right
    raise typer.Exit(0 if is_proved else 1)


def judge(name: str, log: str, result: Path) -> Iterator[tuple[bool, str]]:
    if RUNS[name].engine == "stock":
        error = _STOCK_ERROR.search(log)
        yield (True, f"it stops with {error[0]}") if error else (False, f"its log ends with\n{log[-LOG_SHOWN:]}")
        return
    yield from (("could not" not in line, line) for line in log.splitlines() if PLUG_IN_LINE.search(line))
    if not result.exists():
        yield False, f"it did not finish, and its log ends with\n{log[-LOG_SHOWN:]}"
        return
    report = json.loads(result.read_text())
    for kind in KINDS:
        if kind not in report["findings"]:
            yield False, f"{kind} never ran on anygemm"
            continue
        tokens, worst = Finding(*report["findings"][kind])
        yield worst <= 1, f"{kind} is off float64 by {worst:.2f} of what is allowed, in batches of {tokens} tokens"
    yield not any(report["graph_gaps"]), f"CUDA graphs change each batch's log-probabilities by {report['graph_gaps']}"


if __name__ == "__main__":
    app()
