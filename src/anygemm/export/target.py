"""The folder that is written. It gets its config.json last, so no loader takes an unfinished one for a model."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from anygemm.core.errors import AnygemmError, ArgumentError
from anygemm.models.sources.headers import INDEX

DRAFT = "incomplete"
SHARD_BYTES = 2 << 30


def check_unused(target: Path) -> None:
    real = Path(os.path.realpath(target))  # A path such as new/../old exists only once its parents are made.
    with _reporting(target):
        if any(map(os.path.lexists, (target, real))) and not real.is_dir():
            raise ArgumentError(f"{target} is not a folder")
        if (real / DRAFT).exists():
            raise ArgumentError(f"another run is writing {target}, or was killed. If so, remove {target / DRAFT}")
        if real.exists() and any(real.iterdir()):
            raise ArgumentError(f"{target} is not empty. Name a new folder: nothing is overwritten")


@contextlib.contextmanager
def drafting(target: Path, size: int) -> Iterator[Path]:
    """A folder for about `size` bytes, whose contents become the target's. After an error, nothing is left.

    It lies inside the target, which may be a mount point.
    """
    check_unused(target)
    target = Path(os.path.realpath(target))
    draft = target / DRAFT
    with _reporting(target), contextlib.ExitStack() as undo:
        for folder in reversed((target, *target.parents)):
            if not folder.exists():
                folder.mkdir()
                undo.callback(_remove_if_empty, folder)
        if (free := shutil.disk_usage(target).free) < size:
            raise AnygemmError(f"{target} needs {size / 2**30:.1f} GiB, and its disk has {free / 2**30:.1f} GiB free")
        draft.mkdir()  # Of two runs, only one gets past this.
        undo.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            undo.callback(path.rename(target / path.name).rename, path)
        draft.rmdir()
        undo.pop_all()


class Shards:
    """Writes tensors as they come, and holds at most one file's worth of them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, torch.Tensor] = {}
        self._held_bytes = 0
        self._written: list[list[str]] = []
        self.size = 0

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if self._held and self._held_bytes + tensor.nbytes > SHARD_BYTES:
            self._flush()
        self._held[name] = tensor
        self._held_bytes += tensor.nbytes
        self.size += tensor.nbytes

    def finish(self) -> None:
        """The files' names hold their number, which is known only now."""
        self._flush()
        count, homes = len(self._written), dict[str, str]()
        for number, names in enumerate(self._written, 1):
            home = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            self._unnamed(number).rename(self._folder / home)
            homes |= dict.fromkeys(names, home)
        if count > 1:
            write_json(self._folder / INDEX, {"metadata": {"total_size": self.size}, "weight_map": homes})

    def _unnamed(self, number: int) -> Path:
        return self._folder / f".shard-{number}"

    def _flush(self) -> None:
        from safetensors.torch import save_file

        self._written.append(list(self._held))
        path = self._unnamed(len(self._written))
        path.touch()
        mode = path.stat().st_mode
        save_file(self._held, path, {"format": "pt"})
        path.chmod(mode)  # The library's files are private, and a server may run as another user.
        self._held, self._held_bytes = {}, 0


def write_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _reporting(target: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, SafetensorError) as error:
        raise AnygemmError(f"cannot write {target}: {error}") from error
