"""Output files: checked before the work, and written whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from anygemm.core.errors import AnygemmError


def check_writable(path: Path) -> None:
    with _draft_of(path) as (draft, _):
        draft.touch()


def write_whole(path: Path, content: bytes) -> None:
    with _draft_of(path) as (draft, target):
        draft.write_bytes(content)
        draft.replace(target)


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[tuple[Path, Path]]:
    """A temporary name beside the file, and the file's real path. The temporary file is removed afterwards."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if path.exists() and not path.is_file():
            raise AnygemmError(f"cannot write {path}: it is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):
            raise AnygemmError(f"cannot write {path}: it is read-only")
        yield draft, target
    except OSError as error:
        raise AnygemmError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
