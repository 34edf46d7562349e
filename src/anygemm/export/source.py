"""The checkpoint that is read: its description, its files of weights, and the files that go with them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from anygemm.core.errors import ArgumentError
from anygemm.models.checkpoint import Checkpoint, read_checkpoint
from anygemm.models.config import read_config
from anygemm.models.modules import Tensor
from anygemm.models.sources import hub
from anygemm.models.sources.headers import INDEX, read_headers
from anygemm.models.statements.files import FILES

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot")
_FETCHED = ("*.safetensors", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "*.md", "LICENSE*")
_MAX_INDEX = 256 << 20


class Source(NamedTuple):
    folder: Path
    config: dict[str, Any]  # All of config.json.
    checkpoint: Checkpoint
    tensors: dict[str, Tensor]
    files: dict[Path, list[str]]  # The tensors of each.


def open_source(model: str) -> Source:
    """`model` is a folder or a Hub id. Raises `ArgumentError` unless it is a whole checkpoint in floating point."""
    repository = hub.as_repository(model)
    folder = hub.fetch_files(repository, _FETCHED) if repository else Path(os.path.expanduser(model))
    if not os.path.isdir(folder):  # noqa: PTH112 - `is_dir` raises inside a closed folder.
        raise ArgumentError(f"{model} is not a folder. Give a model's folder, or its Hub id as ORG/NAME")
    config = dict(read_config(folder / "config.json").values)
    if not (tensors := read_headers(folder)):
        raise ArgumentError(
            f"{folder} has no model in safetensors files. Load it in transformers, merge any adapter, and write it "
            "with save_pretrained"
        )
    checkpoint = read_checkpoint(folder)
    if checkpoint.notes:  # It describes the model from its config when the weights are incomplete.
        raise ArgumentError(f"{folder} is not a whole checkpoint. {checkpoint.notes[0]}")
    if stored := next((matrix for matrix in checkpoint.matrices if matrix.storage.is_quantised), None):
        raise ArgumentError(
            f"{folder} is quantised already: {stored.name} is in {stored.storage.label}. Start from the model in "
            "BF16, FP16 or FP32"
        )
    return Source(folder, config, checkpoint, tensors, _locate(folder))


def _locate(folder: Path) -> dict[Path, list[str]]:
    from safetensors import SafetensorError, safe_open

    listed = read_config(folder / INDEX, _MAX_INDEX).section("weight_map").values if (folder / INDEX).exists() else {}
    names = sorted(set(map(str, listed.values()))) or [path.name for path in folder.glob("model.safetensors")]
    others = (path for path in folder.glob("*.safetensors") if not path.name.startswith((".", "adapter_model")))
    files, homes = {}, dict[str, Path]()
    for path in [folder / name for name in names] or sorted(others):
        try:
            with safe_open(path, "pt") as file:
                files[path] = file.offset_keys()
        except (SafetensorError, OSError) as error:
            raise ArgumentError(f"cannot read {path}: {error}") from error
        for name in files[path]:
            if homes.setdefault(name, path) != path:
                raise ArgumentError(f"{name} is in both {homes[name]} and {path}. Remove the stale file")
    if absent := next((name for name in listed if name not in homes), None):
        raise ArgumentError(f"{folder / INDEX} lists {absent}, which {listed[absent]} does not hold")
    return files


def companions(folder: Path) -> Iterator[Path]:
    """The tokenizer and all else that is not hidden, not weights, and not in a subfolder that has weights."""
    for parent, folders, names in os.walk(folder, onerror=_raise):
        is_top = Path(parent) == folder
        if not is_top and any(name.endswith(_WEIGHTS) for name in names):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        for name in sorted(names):
            is_weights = name.removesuffix(".index.json").endswith(_WEIGHTS)
            if not (name.startswith(".") or is_weights or (is_top and name in FILES)):
                yield Path(parent, name).relative_to(folder)


def _raise(error: OSError) -> None:
    raise error
