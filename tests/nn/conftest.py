import pytest

import anygemm


@pytest.fixture(autouse=True)
def _no_slow_paths():
    with anygemm.override(strict=True):
        yield
