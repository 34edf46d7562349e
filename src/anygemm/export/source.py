"""The checkpoint that is read: its description, its files of weights, and the files that go with them."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from anygemm.core.errors import ArgumentError
from anygemm.export.companions import HUB_PATTERNS, find_companions
from anygemm.models.checkpoint import Checkpoint, read_checkpoint
from anygemm.models.config import read_config
from anygemm.models.modules import Tensor
from anygemm.models.sources import hub
from anygemm.models.sources.headers import INDEX, find_weights, read_headers
from anygemm.models.statements.files import FILES


class Source(NamedTuple):
    folder: Path
    config: dict[str, Any]  # All of config.json.
    checkpoint: Checkpoint
    tensors: dict[str, Tensor]
    files: dict[Path, list[str]]  # The tensors of each.
    companions: list[Path]  # The files to copy.
    others: list[Path]  # The files and folders that are not.


def open_source(model: str) -> Source:
    """`model` is a folder or a Hub id. Raises `ArgumentError` unless it is a whole checkpoint in floating point."""
    repository = hub.as_repository(model)
    folder = _fetch(repository) if repository else Path(os.path.expanduser(model))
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
    files = _locate(folder)
    read = {*files, folder / INDEX}
    if (named := config.pop("transformers_weights", None)) and folder / str(named) not in read:
        raise ArgumentError(f"the config.json of {folder} names {named} as its weights, but there are others beside it")
    try:
        companions, others = find_companions(folder)
    except OSError as error:
        raise ArgumentError(f"cannot read {error.filename}: {error.strerror}") from error
    return Source(folder, config, checkpoint, tensors, files, companions, [path for path in others if path not in read])


def _fetch(repository: hub.Repository) -> Path:
    """Many repositories hold their weights twice, so the index comes first. The folder's name is the commit."""
    folder = hub.fetch_files(repository, (*FILES, INDEX, *HUB_PATTERNS))
    listed = [os.path.relpath(path, folder) for path in find_weights(folder)] if (folder / INDEX).exists() else []
    return hub.fetch_files(repository._replace(revision=folder.name), listed or ["*.safetensors"])


def _locate(folder: Path) -> dict[Path, list[str]]:
    from safetensors import SafetensorError, safe_open

    files, homes = {}, dict[str, Path]()
    for path, listed in find_weights(folder).items():
        try:
            with safe_open(path, "pt") as file:
                files[path] = file.offset_keys()
        except (SafetensorError, OSError) as error:
            raise ArgumentError(f"cannot read {path}: {error}") from error
        for name in files[path]:
            if homes.setdefault(name, path) != path:
                raise ArgumentError(f"{name} is in both {homes[name]} and {path}. Remove the stale file")
        if absent := set(listed).difference(files[path]):
            raise ArgumentError(f"{folder / INDEX} lists {min(absent)}, which {path.name} does not hold")
    return files
