"""Each test here runs a small sample, or with `--stress` its full size, which is meant for a GPU."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--stress", action="store_true", help="Run tests/stress at full size.")
    parser.addoption("--first-seed", type=int, default=0, help="The seed of each stress test's first draw.")
    parser.addoption("--draws", type=int, help="The random calls of each operation on each back end.")
    parser.addoption("--seconds", type=float, default=300, help="How long the soak run keeps its servers busy.")


@pytest.fixture
def is_full(request):
    return request.config.getoption("--stress")


@pytest.fixture
def first_seed(request):
    return request.config.getoption("--first-seed")


@pytest.fixture(autouse=True)
def _leave_memory_to_other_workers():
    yield
    torch.cuda.empty_cache()
