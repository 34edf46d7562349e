import pytest

from ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4) as started:
        yield started
