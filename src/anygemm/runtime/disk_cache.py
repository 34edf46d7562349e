"""Compiled kernels on disk: one checksummed file each, named by content. Any failure here is only a miss."""

import contextlib
import hashlib
import logging
import os
import uuid
from pathlib import Path

logger = logging.getLogger("anygemm")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    """Read anew each time, as engines set these variables after importing us."""
    if own := os.environ.get("ANYGEMM_CACHE_DIR"):
        return Path(os.path.expanduser(own))
    parent = os.environ.get("DG_JIT_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    parent = os.path.expanduser(parent)
    return Path(os.devnull if parent.startswith("~") else parent, "anygemm")  # A user with no home has no cache.


def read(key: str) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Publish by renaming, so that a reader sees a whole file or none."""
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(key, payload) + payload)
        draft.replace(path)
    except OSError as error:
        logger.info("A compiled kernel was not saved: %s", error)
        with contextlib.suppress(OSError):
            draft.unlink()


def _path(key: str) -> Path:
    return cache_dir() / f"{key}.kernel"


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
