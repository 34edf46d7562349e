import sys
import types

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.bench.attention import SparseAttention
from anygemm.bench.case import allocating_trial
from anygemm.bench.families import FAMILIES
from anygemm.bench.indexer import Paged, Prefill
from anygemm.bench.key_cache import GatherKeys, StoreKeys
from anygemm.bench.libraries import Library
from anygemm.bench.report import Limits
from anygemm.bench.timing import default_device

CPU = torch.device("cpu")
OURS, PEER = Library("anygemm"), Library("deepgemm")
PREFILL, PREFILL_TOPK = Prefill(5, 90, 32), Prefill(5, 90, 32, top_k=16)
PAGED, PAGED_TOPK = Paged(3, 4, 100), Paged(3, 2, 100, top_k=16)
STORE, GATHER = StoreKeys(3, 100), GatherKeys(3, 100)
CASES = [PREFILL, PREFILL_TOPK, PAGED, PAGED_TOPK, Paged(3, 2, 100, top_k=100), STORE, GATHER]


@pytest.fixture(autouse=True)
def _short_graphs(monkeypatch):
    monkeypatch.setattr("anygemm.bench.timing.MAX_SETS", 2)


@pytest.fixture
def peer(monkeypatch):
    """A stand-in for DeepGEMM that notes how it is called, and leaves large values where it does not clean."""
    module = types.ModuleType("deep_gemm")
    module.calls, module.set_pdl, module.get_num_sms = [], lambda enabled: None, lambda: 7
    module.get_paged_mqa_logits_metadata = compat.get_paged_mqa_logits_metadata

    def noting(function):
        def noted(*arguments, clean_logits=False):
            module.calls.append((*arguments, clean_logits))
            logits = function(*arguments, clean_logits=True)
            return logits if clean_logits else logits.nan_to_num_(neginf=1e30)

        return noted

    for name in ("fp8_mqa_logits", "fp8_fp4_paged_mqa_logits"):
        setattr(module, name, noting(getattr(compat, name)))
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    return module


@pytest.mark.parametrize("case", [*CASES, SparseAttention(3, 16, 64, 200)], ids=repr)
def test_a_case_warms_up_and_gives_each_library_a_checked_time(case, peer):
    libraries = [library for library in (OURS, PEER, Library("bf16")) if case.admits(library)]
    for library in libraries:
        case.call_once(library, default_device())
    results = case.measure(libraries, default_device())
    assert [results[library].problem for library in libraries] == [None] * len(libraries)
    assert all(result.time > 0 for result in results.values())


@pytest.mark.parametrize("case", [PREFILL, PREFILL_TOPK], ids=repr)
def test_a_peer_with_only_compressed_rows(peer, case):
    logits = peer.fp8_mqa_logits
    del peer.fp8_mqa_logits
    peer.fp8_fp4_mqa_logits = lambda q, keys, weights, starts, ends, _width: logits(q[0], keys, weights, starts, ends)
    assert case.measure([PEER], default_device())[PEER].problem is None


@pytest.mark.parametrize(("case", "cleans"), [(PREFILL, False), (PREFILL_TOPK, True)])
def test_prefill_is_causal_with_the_queries_last(peer, case, cleans):
    case.call_once(PEER, CPU)
    ((*_, starts, ends, clean_logits),) = peer.calls
    assert (starts.tolist(), ends.tolist(), clean_logits) == ([0] * 5, [86, 87, 88, 89, 90], cleans)


@pytest.mark.parametrize(("case", "shape"), [(PAGED, (12, 1)), (PAGED_TOPK, (3, 2))])
def test_the_peer_gets_at_most_two_queries_a_request(peer, case, shape):
    case.call_once(PEER, CPU)
    (((q, _), cache, _, lengths, table, schedule, columns, clean_logits),) = peer.calls
    assert (q.shape[:2], lengths.shape, len(table)) == (shape, shape, shape[0])
    assert (cache.shape[1:], schedule.shape, clean_logits) == ((64, 1, 132), (8, 2), False)
    assert lengths.max() <= columns < lengths.max() + 64


def test_requests_share_no_page_and_their_pages_are_shuffled():
    case = Paged(4, 1, 1000)
    _, cache, _, lengths, table = case.operands(CPU)
    used = table[torch.arange(table.shape[1]) * 64 < lengths].tolist()
    assert used != sorted(used) == list(range(len(cache)))
    assert 700 <= lengths.min() < lengths.max() <= 1300


@pytest.mark.parametrize(
    ("case", "module", "operation", "spoil"),
    [
        (PREFILL, compat, "fp8_mqa_logits", lambda logits: logits.mul_(1.03)),
        (PAGED, compat, "fp8_fp4_paged_mqa_logits", lambda logits: logits[-1, 64].fill_(torch.nan)),
        (PREFILL_TOPK, anygemm, "indexer_topk", lambda indices: indices.copy_(torch.arange(16))),
        (PAGED_TOPK, anygemm, "paged_indexer_topk", lambda indices: indices[0, 0].copy_(indices[0, 1])),
        (PAGED_TOPK, anygemm, "paged_indexer_topk", lambda indices: indices[0, 0].fill_(-1)),
        (GATHER, anygemm, "gather_keys", lambda keys: keys.scales[-1].mul_(2)),
    ],
)
def test_a_wrong_result_is_caught(case, module, operation, spoil, monkeypatch):
    right = getattr(module, operation)

    def wrong(*arguments, **options):
        result = right(*arguments, **options)
        spoil(result)
        return result

    monkeypatch.setattr(module, operation, wrong)
    assert "wrong result" in case.measure([OURS], CPU)[OURS].problem


def test_a_key_that_is_not_stored_is_caught(monkeypatch):
    store = anygemm.store_keys
    monkeypatch.setattr(anygemm, "store_keys", lambda keys, cache, slots: store(keys[1:], cache, slots[1:]))
    assert "wrong result" in STORE.measure([OURS], CPU)[OURS].problem


def test_only_the_last_of_large_results_are_held():
    checked = []

    def note(results):
        checked.append(len(results[0]))
        return 0

    trial = allocating_trial(lambda x: [x.clone()], [[torch.ones(size)] for size in range(5)], note, kept=2)
    trial.check(lambda: [call() for call in trial.calls])
    assert sorted(checked) == [3, 4]


def test_the_limit_counts_live_keys_only():
    limits = Limits("FP8", 1500e12, 4.28e12)
    prefill = [limits.microseconds(*case.work) for case in FAMILIES["prefill"]]
    assert prefill == pytest.approx([160.4, 5497.6, 80.2, 45.8], rel=0.001)
    decode = FAMILIES["paged"][0]
    assert limits.microseconds(*decode.work) == pytest.approx(sum(decode.contexts) * 136 / 4.28e6, rel=0.01)
