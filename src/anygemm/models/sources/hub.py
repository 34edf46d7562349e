"""Models on the Hugging Face Hub. Only their JSON files and the headers of their weights are fetched."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from anygemm.core.errors import ArgumentError
from anygemm.models.modules import Tensor
from anygemm.models.sources.headers import HeaderError
from anygemm.runtime.backends import is_installed

_ID = re.compile(r"(\w[\w.-]*)/([\w.-]+)(?:@([\w./-]+))?", re.ASCII)


class Repository(NamedTuple):
    name: str
    revision: str | None


def as_repository(model: str | Path) -> Repository | None:
    """Whatever could be a path here is one, so a mistyped folder is not sent to the Hub."""
    found = _ID.fullmatch(model) if isinstance(model, str) else None
    if not found or os.path.lexists(found[1]) or found[2].endswith(".json"):
        return None
    return Repository(f"{found[1]}/{found[2]}", found[3])


def fetch_files(repository: Repository, names: Iterable[str]) -> Path:
    """The folder in the Hub's cache that holds those of the files that exist."""
    if not is_installed("huggingface_hub"):
        raise ArgumentError(
            f"there is no folder {repository.name}. To read it from the Hugging Face Hub, install anygemm[models]"
        )
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            repository.name, revision=repository.revision, allow_patterns=list(names)
        )
    except Exception as error:  # Its HTTP client, and so its errors, differ between releases.
        raise ArgumentError(
            f"there is no folder {repository.name}, and the Hugging Face Hub did not give it: {_cause(error)}. "
            "Check the name. For a gated or private model, run `hf auth login`"
        ) from error
    return Path(str(folder))


def fetch_headers(repository: Repository, folder: Path) -> dict[str, Tensor]:
    """`folder` is that of `fetch_files`. Its name is the commit, so the headers belong to the same config."""
    import huggingface_hub

    try:
        files = huggingface_hub.get_safetensors_metadata(repository.name, revision=folder.name).files_metadata
    except Exception as error:
        raise HeaderError(f"the Hub gave no safetensors headers: {_cause(error)}") from error
    return {
        name: Tensor(tuple(entry.shape), entry.dtype, entry.data_offsets[1] - entry.data_offsets[0])
        for file in files.values()
        for name, entry in file.tensors.items()
    }


def _cause(error: Exception) -> str:
    return " ".join(str(error).split("\n")[:3]).strip().rstrip(".") or type(error).__name__
