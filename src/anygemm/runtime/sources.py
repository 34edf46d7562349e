"""A digest of the package's source, which keys its compiled kernels."""

import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_WITHOUT_KERNELS = ("bench", "cli", "models")


def _read_digest() -> str | None:
    """Hashes contents and no paths, so that a moved installation keeps its cache."""
    digest = hashlib.sha256()
    try:
        for path in sorted(_PACKAGE.rglob("*.py")):
            if path.relative_to(_PACKAGE).parts[0] not in _WITHOUT_KERNELS:
                digest.update(path.read_bytes())
    except OSError:  # An installer is at work.
        return None
    return digest.hexdigest()


DIGEST = _read_digest()  # Taken on import: by the first compilation, an upgrade may have replaced the files.
_has_changed = DIGEST is None


def have_changed() -> bool:
    """Whether the files have differed from those of `DIGEST`. Kernels are imported late, so they may be of either."""
    global _has_changed
    _has_changed = _has_changed or _read_digest() != DIGEST
    return _has_changed
