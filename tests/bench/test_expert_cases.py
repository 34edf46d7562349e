import sys
import types

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.bench.families import FAMILIES
from anygemm.bench.grouped import Grouped
from anygemm.bench.libraries import Library
from anygemm.bench.moe import Moe
from anygemm.bench.random_data import uniform_routing
from anygemm.bench.report import Limits
from anygemm.bench.timing import default_device
from groups import KINDS

CPU = torch.device("cpu")
OURS, PEER = Library("anygemm"), Library("deepgemm")
LAYER = Moe(12, 8, 5, 3, 256, 128)


@pytest.fixture(autouse=True)
def _short_graphs(monkeypatch):
    monkeypatch.setattr("anygemm.bench.timing.MAX_SETS", 2)


@pytest.fixture
def peer(monkeypatch):
    """A stand-in for DeepGEMM that computes correctly and notes how it is called."""
    module = types.ModuleType("deep_gemm")
    module.calls, module.set_pdl = [], lambda enabled: None

    def noting(gemm):
        def noted(*arguments, **options):
            module.calls.append((*arguments, options))
            gemm(*arguments, **options)

        return noted

    for name in ("m_grouped_fp8_gemm_nt_contiguous", "m_grouped_fp8_fp4_gemm_nt_masked"):
        setattr(module, name, noting(getattr(compat, name)))
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    return module


@pytest.mark.parametrize("case", [*(Grouped(kind, 3, 10, 128, 256) for kind in KINDS), LAYER], ids=repr)
def test_a_case_warms_up_and_gives_each_library_a_checked_time(case, peer):
    libraries = [library for library in (OURS, PEER) if case.admits(library)]
    for library in libraries:
        case.call_once(library, default_device())
    results = case.measure(libraries, default_device())
    assert [results[library].problem for library in libraries] == [None] * len(libraries)
    assert all(result.time > 0 for result in results.values())


@pytest.mark.parametrize(
    ("kind", "rows", "strides", "rest"),
    [
        ("row_experts", (384,), (1, 384), [{}]),
        ("ends", (512,), (1, 512), [{"use_psum_layout": True, "expected_m_for_psum_layout": 20}]),
        ("counts", (3, 512), (1024, 1, 512), [20, {}]),
    ],
)
def test_the_peer_is_called_as_the_method_says(peer, kind, rows, strides, rest):
    Grouped(kind, 3, 20, 128, 256).call_once(PEER, CPU)
    (((a, a_scales), (_, b_scales), _, _, *given),) = peer.calls
    assert (a.shape[:-1], a_scales.stride(), given) == (rows, strides, rest)
    assert b_scales.is_contiguous()


def test_the_peers_two_gemms_have_the_layers_routing_and_no_dead_block(peer):
    LAYER.call_once(PEER, CPU)
    ids = LAYER.operands(CPU)[5]
    assert [tuple(b.shape) for _, (b, _), *_ in peer.calls] == [(5, 256, 256), (5, 256, 128)]
    for *_, row_experts, _ in peer.calls:
        assert torch.equal(row_experts[row_experts >= 0], ids[ids < 5].sort().values)
        assert (row_experts[::128] >= 0).all()


def test_an_unwritten_row_is_caught_outside_the_sample(monkeypatch):
    def skip_a_row(a, b, d, counts, expected_m):
        anygemm.grouped_linear(a, b, counts=counts - (torch.arange(8) == 1).int(), out=d)

    monkeypatch.setattr(compat, "m_grouped_fp8_fp4_gemm_nt_masked", skip_a_row)
    assert "wrong result" in Grouped("counts", 8, 4, 16, 128).measure([OURS], CPU)[OURS].problem


def test_a_wrong_layer_is_caught(monkeypatch):
    right = anygemm.moe
    monkeypatch.setattr(anygemm, "moe", lambda *arguments, **options: right(*arguments, **options).mul_(1.08))
    assert "wrong result" in LAYER.measure([OURS], CPU)[OURS].problem


def test_the_limit_counts_live_rows_and_experts_that_have_some():
    limits = Limits("FP8", 1500e12, 4.28e12)
    few_tokens, _, many_tokens, *_ = FAMILIES["moe"]
    busy = len(set(uniform_routing(8, 128, 8).flatten().tolist()))
    assert limits.microseconds(*few_tokens.work) == pytest.approx(busy * 3 * 2048 * 768 / 4.28e6, rel=0.01)
    assert limits.microseconds(*many_tokens.work) == pytest.approx(206.2, rel=0.001)
    assert [case.work for case in FAMILIES["psum"]] == [case.work for case in FAMILIES["contiguous"]]
