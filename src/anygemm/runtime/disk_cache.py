"""Compiled kernels on disk: one checksummed file each, named by content. Any failure here is only a miss."""

import contextlib
import hashlib
import logging
import os
import re
import tempfile
import uuid
from pathlib import Path

logger = logging.getLogger("anygemm")

MAX_BYTES = 1 << 30

# A user may name a folder that holds other things.
_OUR_FILE = re.compile(r"\w+-[0-9a-f]{32}\.(kernel|[0-9a-f]{32}\.tmp)")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    """Read anew each time, as engines set these variables after importing us."""
    return _folders()[0]


def why_unwritable(folder: Path) -> str | None:
    """Why files cannot be written in the folder, or None. It need not exist yet, and is not created."""
    try:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
        with tempfile.TemporaryFile(dir=nearest):
            return None
    except OSError as error:
        return error.strerror or str(error)


def read(key: str) -> bytes | None:
    for folder in _folders():
        path = folder / f"{key}.kernel"
        try:
            stored = path.read_bytes()
        except OSError:
            continue
        checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, payload):
            with contextlib.suppress(OSError):
                os.utime(path)  # For `_trim`. Many file systems keep no time of access.
            return payload
    return None


def write(key: str, payload: bytes) -> None:
    """Publish by renaming, so that a reader sees a whole file or none."""
    path = cache_dir() / f"{key}.kernel"
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _trim(path.parent, MAX_BYTES - _CHECKSUM_BYTES - len(payload))
        draft.write_bytes(_checksum(key, payload) + payload)
        draft.replace(path)
    except OSError as error:
        logger.info("A compiled kernel was not saved: %s", error)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _folders() -> list[Path]:
    """The folders to read, of which the first is also written.

    An engine may set DG_JIT_CACHE_DIR, while `anygemm warmup` ran without it, so the default folder is read too.
    """
    if own := os.environ.get("ANYGEMM_CACHE_DIR"):
        return [Path(os.path.expanduser(own))]
    named = os.environ.get("DG_JIT_CACHE_DIR"), os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    parents = [os.path.expanduser(parent) for parent in named if parent]
    # A user with no home has no cache.
    return [Path(os.devnull if parent.startswith("~") else parent, "anygemm") for parent in parents]


def _trim(folder: Path, room: int) -> None:
    """Delete our least recently used files, stale temporary ones included, until the rest fit in `room` bytes."""
    files = []
    for path in folder.iterdir():
        if _OUR_FILE.fullmatch(path.name):
            with contextlib.suppress(OSError):  # Another process has just deleted it.
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
