"""How the commands write: plain text, times, progress and errors."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from anygemm.core.errors import AnygemmError

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")

_LOG_STEPS = 10

# Messages hold brackets, as in shapes, that rich would take for markup.
console = Console(markup=False, highlight=False, emoji=False)
_errors = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(text: str = "", style: str | None = None) -> None:
    """Lines stay whole, so that they can be searched and pasted."""
    console.print(text, style=style, soft_wrap=True)


def remark(text: str, style: str | None = None) -> None:
    """`say` on standard error, which leaves standard output to the results. A failed write is ignored."""
    with contextlib.suppress(OSError):
        _errors.print(text, style=style, soft_wrap=True)


def format_time(microseconds: float) -> str:
    if microseconds >= 1e6:
        return f"{microseconds / 1e6:.1f} s"
    return f"{microseconds / 1e3:.1f} ms" if microseconds >= 1e4 else f"{microseconds:.1f} us"


def progress_bar() -> Progress:
    """The bar is redrawn only on updates, as a thread that refreshed it would disturb the timings."""
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=_errors, transient=True, auto_refresh=False, disable=not _can_draw())


def tracked(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Show the progress through `items`: as a bar on a terminal, and in a log as a line for each tenth."""
    with progress_bar() as bar:
        task = bar.add_task(description, total=total)
        if bar.disable:
            remark(f"{description}: 0 of {total}")
        for done, item in enumerate(items, 1):
            yield item
            bar.update(task, completed=done, refresh=True)
            if bar.disable and done * _LOG_STEPS // total > (done - 1) * _LOG_STEPS // total:
                remark(f"{description}: {done} of {total}")


def _can_draw() -> bool:
    """FORCE_COLOR, which CI often sets, makes rich take a log for a terminal."""
    return _errors.is_interactive and _errors.file.isatty()


def without_traceback(command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    @functools.wraps(command)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except (AnygemmError, torch.OutOfMemoryError) as error:
            remark(f"error: {error}", "red")
            raise typer.Exit(1) from error

    return guarded
