"""A checkpoint's tensors, from the headers of its safetensors files. No weight is read."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from anygemm.core.errors import ArgumentError
from anygemm.models.config import read_config
from anygemm.models.modules import Tensor

INDEX = "model.safetensors.index.json"
_MAX_HEADER = 100_000_000  # The format's own limit.
_MAX_INDEX = 256 << 20  # With 900 experts a layer, an index lists half a million tensors.


class HeaderError(ArgumentError):
    """The weights' headers are there, but do not give the model's shapes and formats."""


def read_headers(folder: Path) -> dict[str, Tensor]:
    """Empty if the folder has no safetensors file."""
    files = find_weights(folder) if any(folder.glob("*.safetensors")) else {}
    return {name: tensor for file in files for name, tensor in _read_header(file).items()}


def find_weights(folder: Path) -> dict[Path, list[str]]:
    """The model's files, with the tensors that an index lists in each. Other files may hold the same weights again."""
    if os.path.lexists(folder / INDEX):
        return _read_index(folder)
    files = sorted(folder.glob("*.safetensors"))
    if folder / "model.safetensors" in files:
        return {folder / "model.safetensors": []}
    files = [file for file in files if not file.name.startswith((".", "adapter_model"))]
    _check_none_missing(files)
    return {file: [] for file in files}


def _read_index(folder: Path) -> dict[Path, list[str]]:
    try:
        homes = read_config(folder / INDEX, _MAX_INDEX).section("weight_map").values
    except ArgumentError as error:
        raise HeaderError(str(error)) from error
    listed = defaultdict(list)
    for name, home in homes.items():
        listed[str(home)].append(name)
    return {folder / home: listed[home] for home in sorted(listed)}


def _check_none_missing(files: list[Path]) -> None:
    """Shards are named as "model-00001-of-00004.safetensors"."""
    for file in files:
        total = file.stem.rpartition("-of-")[2]
        if total.isdecimal() and len(files) < int(total):
            raise HeaderError(f"{file.parent} has {len(files)} of {int(total)} safetensors files")


def _read_header(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            length, available = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size - 8
            if length > min(_MAX_HEADER, available):
                raise HeaderError(f"{path} has no safetensors header: it may be a Git LFS pointer, or cut short")
            entries = json.loads(file.read(length))
        tensors = {name: _tensor(entry) for name, entry in entries.items() if name != "__metadata__"}
    except OSError as error:
        raise HeaderError(f"cannot read {path}: {error.strerror}") from error
    except HeaderError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise HeaderError(f"{path} has a damaged header") from error
    if length + sum(tensor.size for tensor in tensors.values()) > available:
        raise HeaderError(f"{path} is cut short")
    return tensors


def _tensor(entry: dict[str, Any]) -> Tensor:
    shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, end - start)):
        raise ValueError(entry)
    return Tensor(shape, str(entry["dtype"]), end - start)
