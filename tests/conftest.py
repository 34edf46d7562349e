"""One suite for every back end: the `device` fixture runs a test on each that this machine can run."""

import gc
import os
import shutil

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy reads it on import. Its idle threads spin on the other workers' cores.

import hypothesis
import pytest
import torch

HAS_COMPILER = any(map(shutil.which, ("gcc", "clang")))
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    gc.set_threshold(100_000)  # Fewer walks over torch's objects. On a GPU, garbage would hold on to its memory.
torch.set_num_threads(1)  # The workers of pytest-xdist already fill the cores.

import anygemm  # noqa: E402
import ctas  # noqa: E402
from anygemm.runtime.backends import describe_device, is_interpreting  # noqa: E402

if is_interpreting():
    import interpreter

    interpreter.hasten()

hypothesis.settings.register_profile(
    "anygemm",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("anygemm")

CAPABILITY = describe_device(torch.device("cuda", 0)).capability if HAS_GPU else 0
BACKENDS = {"reference": {"backend": "reference"}, "portable": {"backend": "portable"}}
if CAPABILITY == 90:
    BACKENDS["hopper"] = {"backend": "hopper"}
if CAPABILITY > 80:
    BACKENDS["sm80"] = {"backend": "portable", "arch": 80}


@pytest.fixture(params=BACKENDS)
def device(request):
    with anygemm.override(**BACKENDS[request.param]):
        yield torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def ampere():
    """A device on which calls run the Ampere back end: the GPU, or with none, the CPU by emulation."""
    if HAS_GPU and not CAPABILITY:
        pytest.skip("needs an NVIDIA GPU, or none")
    with anygemm.override(backend="ampere", arch=80) if HAS_GPU else ctas.emulated_a100():
        yield torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_graphs_without_a_memory_pool(monkeypatch):
    """Memory checking turns torch's pool off, and a capture cannot allocate without it."""
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: pytest.skip("a capture needs torch's memory pool"))


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if not HAS_COMPILER and item.get_closest_marker("compiler"):
            item.add_marker(pytest.mark.skip(reason="needs a C compiler"))


@pytest.fixture
def card():
    """The facts of an SM90 GPU, with its own back end forced."""
    found = describe_device(torch.device("cuda", 0))
    if found.arch != 90:
        pytest.skip("needs an SM90 GPU")
    with anygemm.override(backend="hopper"):
        yield found
