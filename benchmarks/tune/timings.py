"""The file of timings: a comment that describes the card, then CSV with a row for each configuration of each shape."""

import csv
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from anygemm.core.device import Device
from anygemm.core.errors import AnygemmError
from benchmarks.tune.shapes import FORMATS, LAYOUTS, Shape


class Conditions(NamedTuple):
    """What the timings were taken on. The card's facts let `fit` plan for it on any machine."""

    card: Device
    torch: str
    triton: str

    def __str__(self) -> str:
        return f"{self.card.name} with {self.card.sms} SMs, torch {self.torch}, Triton {self.triton}"


class Config(NamedTuple):
    """The name of a kernel configuration, among those of one shape."""

    block_m: int  # Tokens in a tile.
    block_n: int  # Rows of the weight in a tile.
    swap_ab: int  # 1 where the weights are the MMA's A operand.
    split_k: int
    multicast: int  # CTAs that share a load.


class Timing(NamedTuple):
    shape: Shape
    config: Config
    microseconds: float | None  # None where the configuration failed or gave a wrong result.


_COLUMNS = [*Shape._fields, *Config._fields, "microseconds"]


def start_file(path: Path, conditions: Conditions) -> None:
    """Write the heading, or check that an existing file was timed under the same conditions."""
    if not path.exists():
        facts = json.dumps(conditions._asdict() | {"card": conditions.card._asdict()})
        _append(path, f"# {facts}\n{','.join(_COLUMNS)}\n")
    elif (found := read_timings(path)[0]) != conditions:
        raise AnygemmError(f"tune: {path} holds timings of {found}, and this is {conditions}. Name another file")


def append_timings(path: Path, timings: Iterable[Timing]) -> None:
    rows = [(*shape, *config, "" if time is None else f"{time:.2f}") for shape, config, time in timings]
    _append(path, "".join(",".join(map(str, row)) + "\n" for row in rows))


def read_timings(path: Path) -> tuple[Conditions, list[Timing]]:
    try:
        heading, *lines = path.read_text().splitlines()
        facts = json.loads(heading.removeprefix("#"))
        card = Device(**facts["card"] | {"clusters": tuple(facts["card"]["clusters"])})
        columns, *rows = csv.reader(lines)
        if columns != _COLUMNS:
            raise ValueError(f"its columns are not {', '.join(_COLUMNS)}")
        return Conditions(card, facts["torch"], facts["triton"]), [_parse(row) for row in rows if row]
    except OSError as error:
        raise AnygemmError(f"tune: cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise AnygemmError(f"tune: {path} was not written by `python -m benchmarks.tune time`: {error}") from error


def _parse(row: list[str]) -> Timing:
    if len(row) == len(_COLUMNS):
        layout, weights, *integers, time = row
        numbers, microseconds = list(map(int, integers)), float(time) if time else None
        is_time = microseconds is None or 0 < microseconds < math.inf
        if layout in LAYOUTS and weights in FORMATS and min(numbers[:4]) > 0 and is_time:
            return Timing(Shape(layout, weights, *numbers[:4]), Config(*numbers[4:]), microseconds)
    raise ValueError(f"it has the row {','.join(row)}")


def _append(path: Path, text: str) -> None:
    try:
        with path.open("a") as file:
            file.write(text)
    except OSError as error:
        raise AnygemmError(f"tune: cannot write {path}: {error.strerror}") from error
