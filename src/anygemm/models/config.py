"""Read a `config.json`, and its values with checks."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anygemm.core.errors import ArgumentError, bad_argument

_MAX_BYTES = 1 << 25  # Anything larger is a file of weights.
_MAX_SIZE = 1 << 20
# Makers and releases of transformers differ on these. The first name of each is ours.
_SYNONYMS = (
    ("n_routed_experts", "num_experts", "num_local_experts"),
    ("n_shared_experts", "num_shared_experts"),
    ("num_experts_per_tok", "num_experts_per_token"),
    ("dtype", "torch_dtype"),
)


class Config:
    """A JSON object. A key that it omits has its default, and one that is null has none."""

    def __init__(self, path: Path, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        self.path = path
        self.values = values
        self.defaults = defaults or {}

    def get(self, key: str) -> Any:
        names = next((names for names in _SYNONYMS if key in names), (key,))
        if not any(name in self.values for name in names):
            return self.defaults.get(key)
        given = {name: self.values[name] for name in names if self.values.get(name) is not None}
        value = next(iter(given.values()), None)
        if len(given) > 1 and any(other != value for other in given.values()):
            raise bad_argument(str(self.path), " and ".join(given), "agree", _spelt(list(given.values())))
        return value

    def size(self, key: str) -> int:
        return self._integer(key, 1)

    def count(self, key: str) -> int:
        """Like `size`, for what a model may lack."""
        return 0 if self.get(key) is None else self._integer(key, 0)

    def number(self, key: str) -> float | None:
        value = self.get(key)
        if value is None:
            return None
        if value == {"__float__": "Infinity"}:  # As transformers 5 writes it.
            return math.inf
        if type(value) not in (int, float) or not value >= 0:
            raise self.fault(key, "be a number of 0 or more")
        return float(value)

    def items(self, key: str) -> list[Any]:
        value = self.get(key) or []
        if not isinstance(value, list):
            raise self.fault(key, "be a list")
        return value

    def section(self, key: str) -> "Config":
        value = self.get(key) or {}
        if not isinstance(value, dict):
            raise self.fault(key, "be an object")
        return Config(self.path, value)

    def fault(self, key: str, expected: str) -> ArgumentError:
        value = self.get(key)
        return bad_argument(str(self.path), key, expected, "none" if value is None else _spelt(value))

    def _integer(self, key: str, least: int) -> int:
        value = self.get(key)
        if type(value) not in (int, float) or not least <= value <= _MAX_SIZE or value % 1:
            raise self.fault(key, f"be an integer from {least} to {_MAX_SIZE}")
        return int(value)


def read_config(path: Path) -> Config:
    """`path` is the file, or the folder that holds it as `config.json`."""
    path = Path(os.path.expanduser(path))
    path = path / "config.json" if os.path.isdir(path) else path  # noqa: PTH112 - `is_dir` raises for a closed folder.
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES)
    except OSError as error:
        remedy = "Give a model's folder or its config.json on this machine; nothing is downloaded"
        raise ArgumentError(f"cannot read {path}: {error.strerror}. {remedy}.") from error
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not JSON: {error}") from error
    if not isinstance(values, dict):
        raise bad_argument(str(path), "the file", "hold a JSON object", _spelt(values))
    return Config(path, values)


def _spelt(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
