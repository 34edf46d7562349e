"""The `anygemm` command."""

from collections.abc import Callable
from typing import Annotated

import typer

import anygemm
from anygemm.cli import bench, demo, doctor, quantize, run, warmup
from anygemm.cli.terminal import without_traceback

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_COMMANDS: tuple[Callable[..., None], ...] = (demo.demo, doctor.doctor, warmup.warmup, quantize.quantize, bench.bench)
for _command in _COMMANDS:
    app.command()(without_traceback(_command))
app.command(context_settings={"allow_interspersed_args": False})(without_traceback(run.run))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"anygemm {anygemm.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Block-scaled FP8 GEMM for any shape, GPU and Python."""


def main() -> None:
    app(prog_name="anygemm")
