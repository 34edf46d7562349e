"""Which back end each of the indexer's operations gets, and what a new one can count on."""

import pytest
import torch

import anygemm
from anygemm.core import backends, settings
from anygemm.core.device import TARGETS
from anygemm.indexer.backend import LogitsBackend
from anygemm.indexer.backends import BACKENDS
from anygemm.runtime.plan import Refusal
from oracle import FP8
from planning import empty, paged_tensors, plan, prefill_tensors

PAGED = paged_tensors(1, 64)
CACHE, TABLE, SLOTS = PAGED[1], PAGED[4], empty(33, dtype=torch.int32)


@pytest.mark.parametrize(
    ("function", "arguments", "options", "backend", "kernel"),
    [
        (anygemm.indexer_logits, prefill_tensors(8, 64), {}, "hopper", "hopper_logits"),
        (anygemm.indexer_topk, (*prefill_tensors(8, 64), 5), {}, "hopper", "hopper_logits"),
        (anygemm.indexer_logits, prefill_tensors(8, 300), {}, "portable", "portable_logits"),
        (anygemm.indexer_topk, (*prefill_tensors(8, 300), 5), {}, "hopper", "portable_logits"),  # For its top-k.
        (anygemm.paged_indexer_topk, (*PAGED, 5), {}, "hopper", "hopper_logits"),
        (anygemm.select_topk, (empty(8, 100), 5), {}, "hopper", "hopper_topk"),
        (anygemm.store_keys, (empty(33, 128), CACHE, SLOTS), {}, "portable", "store_in_slots"),
        (anygemm.gather_keys, (CACHE, TABLE, SLOTS), {"total": 99}, "portable", "gather_from_pages"),
    ],
)
def test_explain_names_the_back_end_whose_kernel_runs_on_hopper(function, arguments, options, backend, kernel):
    with settings.scoped(target=TARGETS["sm90"], backend=None, arch=None):
        told = anygemm.explain(function, *arguments, **options)
    assert (told.backend, told.steps[0].partition(":")[0]) == (backend, kernel)
    assert bool(told.warnings) == (kernel == "portable_logits")  # Only there is a tuned kernel missed.


class Ampere(LogitsBackend):
    """Takes up to 64 heads in aligned rows, and notes what it is given."""

    def __init__(self):
        self.problems = []

    def refusal(self, problem):
        return Refusal("it has too many heads", "Use 64") if problem.heads > 64 else None

    def can_load(self, data):
        return data.has_aligned_rows

    def plan_logits(self, plan, problem, logits):
        self.problems.append(problem)


@pytest.fixture
def ampere(monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "ampere", backends.Backend("ampere", tuned_for=(80,)))
    monkeypatch.setitem(BACKENDS, "ampere", Ampere())
    return BACKENDS["ampere"]


@pytest.mark.parametrize(("function", "options"), [(anygemm.indexer_logits, {}), (anygemm.indexer_topk, {"k": 5})])
def test_a_back_end_under_a_new_name_gets_its_copies(ampere, function, options):
    planned = plan(function, *prefill_tensors(8, 64, 100), target="sm80", **options)  # The portable one needs none.
    (problem,) = ampere.problems
    assert planned.backend == "ampere"
    assert [step.name for step in planned.steps[:2]] == ["copy_matrix"] * 2
    for data in (problem.q.data, problem.keys.data):
        assert (data.shape[2], data.strides[1], data.dtype) == (100, 112, FP8)
        assert data.slot >= planned.inputs


def test_what_a_new_back_end_refuses_goes_uncopied_to_the_portable_one(ampere):
    planned = plan(anygemm.indexer_logits, *prefill_tensors(8, 65, 100), target="sm80")
    assert (planned.backend, planned.slow_paths) == ("portable", ["it has too many heads. Use 64."])
    assert ([step.name for step in planned.steps], ampere.problems) == (["portable_logits"], [])
