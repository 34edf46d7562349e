"""`anygemm quantize`."""

import contextlib
import enum
import functools
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
from typer import Argument, Option

from anygemm.cli.terminal import say, tracked
from anygemm.core.errors import ArgumentError, bad_argument
from anygemm.export.rounding import Loss
from anygemm.export.schemes import MXFP4, Scheme, block_fp8
from anygemm.export.selection import Selection, select
from anygemm.export.source import open_source
from anygemm.export.target import check_unused
from anygemm.export.writing import REPORT, write_checkpoint

_SIDES = (128, 64, 32)
_NAMED = 20  # Of the files that are not copied.
_FORMAT_HELP = "fp8 for the layers' projections and experts, or mxfp4 for the experts alone."
_BLOCK_HELP = "The side of an FP8 scale block: 128, 64 or 32. By default the largest that divides most widths."
_SKIP_HELP = "Leave these modules in floating point, as in layers.0 or '*_attn'. Repeatable."


class Format(str, enum.Enum):
    fp8 = "fp8"
    mxfp4 = "mxfp4"


def quantize(
    source: Annotated[str, Argument(metavar="SOURCE", help="A model's folder, or its Hub id as ORG/NAME.")],
    target: Annotated[Path, Argument(metavar="TARGET", help="A new or empty folder.")],
    kind: Annotated[Format, Option("--format", case_sensitive=False, help=_FORMAT_HELP)] = Format.fp8,
    block: Annotated[int | None, Option(metavar="N", help=_BLOCK_HELP)] = None,
    skip: Annotated[list[str] | None, Option(metavar="PATTERN", help=_SKIP_HELP)] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")] = None,
) -> None:
    """Write a block-FP8 checkpoint, or one with MXFP4 experts, for vLLM, SGLang and transformers."""
    schemes, chosen, target = _schemes(kind, block), _device(device), Path(os.path.expanduser(target))
    check_unused(target)  # Before any download.
    opened = open_source(source)
    selection = select(opened, schemes, skip or ())
    total, label = opened.checkpoint.parameters, selection.scheme.label
    share = selection.parameters / total
    say(f"{opened.checkpoint.family}: {share:.1%} of {total:,} parameters become {label}, on {chosen}.")
    for reason, matrices in selection.reasons.items():
        more = f" and {len(matrices) - 1} more" * (len(matrices) > 1)
        say(f"Left in floating point, as {reason}: {matrices[0].name}{more}.", "yellow")
    if others := [str(path.relative_to(opened.folder)) for path in opened.others]:
        more = f" and {len(others) - _NAMED} more" * (len(others) > _NAMED)
        say(f"Not copied: {', '.join(others[:_NAMED])}{more}.", "yellow")

    track = functools.partial(tracked, description="Tensors", total=len(opened.tensors))
    with _exiting_on_sigterm():
        written = write_checkpoint(opened, selection, target, chosen, track)
    _print_errors(selection, written.losses)
    before = sum(tensor.size for tensor in opened.tensors.values())
    say(f"Wrote {target}: {_size(written.size)} of weights, from {_size(before)}. {REPORT} has each error.", "green")
    if selection.needs_anygemm:
        say("transformers cannot read this checkpoint by itself. Call anygemm.engines.transformers.register() first.")


def _schemes(kind: Format, block: int | None) -> list[Scheme]:
    if kind == Format.mxfp4 and block is not None:
        raise ArgumentError("quantize: --block is for FP8. MXFP4 has a scale for each 32 values of a row")
    if block not in (None, *_SIDES):
        raise bad_argument("quantize", "--block", "be 128, 64 or 32", block)
    return [MXFP4] if kind == Format.mxfp4 else [block_fp8(side) for side in _SIDES if block in (None, side)]


def _device(name: str | None) -> torch.device:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    names = [*["cuda"] * bool(gpus), "cpu", *(f"cuda:{index}" for index in gpus)]
    if name not in (None, *names):
        raise bad_argument("quantize", "--device", f"be one of this machine's ({', '.join(names)})", name)
    return torch.device(name or names[0])


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """So that a run which a scheduler stops removes its files."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _print_errors(selection: Selection, losses: dict[str, Loss]) -> None:
    layers = defaultdict(set)
    for job in selection.jobs.values():
        if job.matrix.layer:
            layers[job.matrix.layer].add(job.matrix.name)
    say("Error of the weights, as a share of their norm:")
    for (stack, number), modules in sorted(layers.items()):
        whole = functools.reduce(Loss.plus, map(losses.__getitem__, modules))
        layer, worst = f"{stack}.{number}", max(sorted(modules), key=lambda module: losses[module].relative)
        most = f"at most {losses[worst].relative:.2%}, in {worst.removeprefix(f'{layer}.')}"
        say(f"  {layer:<{len(stack) + 4}} {whole.relative:6.2%}  ({most})")


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
