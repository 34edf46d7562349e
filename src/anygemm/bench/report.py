"""What a run found, the figures derived from it, and its JSON form."""

import contextlib
import dataclasses
import importlib.metadata
import json
import math
import statistics
import textwrap
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anygemm.core.errors import AnygemmError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """One library on one case. `microseconds` is the median time of a call, or the whole time of a cold start."""

    microseconds: float | None = None
    problem: str | None = None  # Why it did not run or, beside a time, how its result was wrong.
    plan: str | None = None  # Our back end, kernels and tiles.
    kernels_compiled: int | None = None
    peak_bytes: int | None = None  # The scratch memory and results that our call allocates.
    restart_microseconds: float | None = None  # An engine's warm-up, with its kernels already in the cache.
    gpu_microseconds: float | None = None  # The GPU time of that warm-up alone.
    kernels_compiled_in_serving: int | None = None  # After that warm-up.

    @property
    def time(self) -> float | None:
        """A wrong result has no time that counts."""
        return None if self.problem else self.microseconds


@dataclass(frozen=True)
class Row:
    case: str
    results: dict[str, Result]  # By library name.
    limit_microseconds: float | None = None
    grown_from: str | None = None  # The label of the smaller case that this one is compared with.

    def ratio(self, ours: str, peer: str | None) -> float | None:
        """The peer's time over ours. With no peer, the hardware limit's: our share of it."""
        mine = self.results.get(ours, Result()).time
        theirs = self.limit_microseconds if peer is None else self.results.get(peer, Result()).time
        return theirs / mine if mine and theirs else None


@dataclass(frozen=True)
class Family:
    name: str
    rows: list[Row]

    def ratios(self, ours: str, peer: str | None) -> dict[str, float]:
        return {row.case: ratio for row in self.rows if (ratio := row.ratio(ours, peer))}

    def mean(self, ours: str, peer: str | None) -> float | None:
        ratios = self.ratios(ours, peer)
        return statistics.geometric_mean(ratios.values()) if ratios else None


@dataclass(frozen=True)
class Limits:
    """Rates measured on the card. They leave out the 2 us or so that any launch costs."""

    precision: str
    operations_a_second: float
    bytes_a_second: float
    bf16_operations_a_second: float | None = None  # None where `precision` is BF16 already.

    def microseconds(self, operations: int, least_bytes: int, is_bf16: bool = False) -> float:
        rate = (self.bf16_operations_a_second if is_bf16 else None) or self.operations_a_second
        return max(operations / rate, least_bytes / self.bytes_a_second) * 1e6


@dataclass
class Report:
    device: str
    versions: dict[str, str]
    pdl: bool
    ours: list[str]
    peers: list[str]
    absent_peers: dict[str, str]  # Each with the reason.
    limits: Limits | None
    families: list[Family]

    @property
    def conditions(self) -> str:
        versions = [f"{name} {version}" for name, version in self.versions.items()]
        return ", ".join([self.device, *versions, f"dependent launch {'on' if self.pdl else 'off'}"])

    @property
    def our_failures(self) -> int:
        rows = [row for family in self.families for row in family.rows]
        return sum(bool(result.problem) for row in rows for name, result in row.results.items() if name in self.ours)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1) + "\n"


def read_report(path: Path) -> Report:
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("format_version", None) if isinstance(fields, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"expected format_version {FORMAT_VERSION}, got {version}")
        report: Report = _typed(Report, fields, "report")
    except OSError as error:
        raise AnygemmError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise AnygemmError(f"{path} is not a report of `anygemm bench --json`: {error}") from error
    return report


def summarize(error: BaseException) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 400)


def installed_version(*distributions: str) -> str:
    """The version of the first one that is installed, found without importing it."""
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return "not installed"


def triton_version() -> str:
    return installed_version("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm")


def _typed(kind: Any, value: Any, where: str) -> Any:
    """Rebuild a value of an annotated type from JSON, or say where it does not fit."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _typed(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_typed(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _typed(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return kind(
            **{f.name: _typed(f.type, value.get(f.name), f"{where}.{f.name}") for f in dataclasses.fields(kind)}
        )
    if type(value) in (int, float) and 0 < value < math.inf if kind is float else type(value) is kind:
        return value
    raise ValueError(f"{where} cannot be {textwrap.shorten(json.dumps(value), 40)}")
