"""A back end answers for itself, whatever its name."""

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.core import backends, settings
from anygemm.core.device import TARGETS
from anygemm.gemm.backend import GemmBackend
from anygemm.gemm.backends import BACKENDS
from anygemm.runtime.plan import Refusal
from planning import empty, pair, plan


class Recording(GemmBackend):
    """It has the default needs, and refuses per-row scales of the weight."""

    def __init__(self):
        self.problems = []

    def refusal(self, product):
        return Refusal("it takes no scales by row", "Use blocks") if product.b.block[-2] == 1 else None

    def plan_dense(self, plan, problem):
        self.problems.append(problem)

    plan_grouped = plan_k_grouped = plan_dense


@pytest.fixture
def ampere(monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "ampere", backends.Backend("ampere", tuned_for=(80, 86)))
    monkeypatch.setitem(BACKENDS, "ampere", Recording())
    return BACKENDS["ampere"]


def test_a_new_back_end_gets_its_gpus_and_its_padding_copies(ampere):
    planned = plan(anygemm.linear, empty(5, 100), pair(8, 100, (128, 128)), target="sm86")
    assert (planned.backend, planned.reason) == ("ampere", "A10 is SM86")
    assert [(operand.data.shape[1], operand.data.has_aligned_rows) for operand in ampere.problems[0][1:3]] == [
        (112, True)
    ] * 2
    assert plan(anygemm.linear, empty(5, 128), pair(8, 128, (128, 128)), target="sm89").backend == "portable"


def test_what_it_refuses_goes_to_the_portable_one_with_its_remedy(ampere):
    planned = plan(anygemm.linear, empty(5, 128), pair(8, 128, (1, 128)), target="sm80")
    assert (planned.backend, planned.reason, ampere.problems) == ("portable", "it takes no scales by row", [])
    assert planned.slow_paths == ["it takes no scales by row. Use blocks."]


def test_it_can_be_forced_only_on_its_gpus(ampere):
    refusal = pytest.raises(anygemm.ArgumentError, match="ampere: it needs an SM80 or SM86 GPU")
    with anygemm.override(backend="ampere"), settings.scoped(target=TARGETS["sm90"], arch=None), refusal:
        anygemm.quantize(empty(5, 128))


def test_an_operation_names_the_back_end_that_really_runs():
    values = empty(4, 64, 64, dtype=torch.bfloat16)
    assert plan(anygemm.linear, values, pair(8, 64, (128, 128))).backend == "hopper"
    assert plan(compat.cublaslt_gemm_nt, *values[:3]).backend == "reference"
    for call in (anygemm.quantize, values), (compat.einsum, "bmk,bnk->mn", values, values, empty(64, 64)):
        planned = plan(*call)
        assert (planned.backend, planned.slow_paths) == ("portable", [])
