import pytest

from ranks import four_ranks


@pytest.fixture(scope="module")
def ranks():
    with four_ranks() as started:
        yield started
