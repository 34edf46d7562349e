"""A digest of the source that kernels may be compiled from. It is part of each key in the disk cache."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# No kernel imports these, so editing them keeps the cache. Whatever is not listed counts.
_WITHOUT_KERNELS = {"__main__.py", "bench", "cli", "engines", "models", "nn", "core/processes.py", "core/worker.py"}


def _digested_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name != "__pycache__" and path.relative_to(_PACKAGE).as_posix() not in _WITHOUT_KERNELS:
            if path.suffix == ".py":
                yield path
            elif path.is_dir():
                yield from _digested_files(path)


def _read_digest() -> str | None:
    """Hashes contents and no paths, so that a moved installation keeps its cache."""
    digest = hashlib.sha256()
    try:
        for path in _digested_files(_PACKAGE):
            digest.update(path.read_bytes())
    except OSError:  # An installer is replacing the files.
        return None
    return digest.hexdigest()


DIGEST = _read_digest()  # Taken on import: by the first compilation, an upgrade may have replaced the files.
_has_changed = DIGEST is None


def have_changed() -> bool:
    """Whether the files have changed since the import. Kernels load lazily, so their version is then unknown."""
    global _has_changed
    _has_changed = _has_changed or _read_digest() != DIGEST
    return _has_changed
