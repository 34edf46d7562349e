"""Tests against the engines' own wheels. `make test-engines` fetches them and names their folder."""

import os
from pathlib import Path

import pytest

FOLDER = os.environ.get("ANYGEMM_ENGINES")
collect_ignore_glob = [] if FOLDER else ["*.py"]


@pytest.fixture(scope="session")
def unpacked():
    """Holds a folder for each engine, and one for the libraries that their wrappers import."""
    return Path(FOLDER).resolve()
