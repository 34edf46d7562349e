"""The cases that are timed against vLLM's kernels."""

import sys
import types

import pytest
import torch

import anygemm
from anygemm.bench import vllm_peers
from anygemm.bench.attention import DecodeAttention, PrefillAttention
from anygemm.bench.layers import Experts, Linear, Nvfp4Linear, PerChannel
from anygemm.bench.libraries import PEERS, Library, why_unavailable
from anygemm.bench.random_data import random_exact_tokens, random_nvfp4
from anygemm.bench.runner import Run
from anygemm.bench.selection import SelectTopk

CPU, OURS = torch.device("cpu"), Library("anygemm")
CASES = {
    "linear": Linear(3, 128, 256),
    "per-channel": PerChannel(3, 128, 256),
    "FP8 experts": Experts(2, 9, 128, 128),
    "MXFP4 experts": Experts(2, 9, 128, 128, "mxfp4"),
    "NVFP4 linear": Nvfp4Linear(3, 128, 256),
    "NVFP4 experts": Experts(2, 9, 128, 128, "nvfp4"),
    "top-k": SelectTopk(3, 500, True, k=200),
    "correlated": PrefillAttention(3, 2, 16, 100, is_correlated=True),
    "decode": DecodeAttention(3, 2, 16, 100),
    "FP8 decode": DecodeAttention(3, 2, 16, 100, is_fp8=True),
}


@pytest.fixture(autouse=True)
def _short_graphs(monkeypatch):
    monkeypatch.setattr("anygemm.bench.layers._ROUTINGS", 2)


@pytest.fixture
def vllm(monkeypatch):
    """A stand-in that has vLLM's module of operations, and nothing in it."""
    ops = types.ModuleType("vllm._custom_ops")
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    monkeypatch.setitem(sys.modules, ops.__name__, ops)
    return ops


@pytest.mark.parametrize("name", CASES)
def test_a_case_warms_up_and_gets_a_checked_time(name):
    CASES[name].call_once(OURS, CPU)
    assert CASES[name].measure([OURS], CPU)[OURS].time > 0


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("linear", lambda out: out[1].mul_(1.05)),
        ("per-channel", lambda out: out[2, 5].fill_(torch.nan)),
        ("FP8 experts", lambda out: out[1].mul_(1.2)),
        ("NVFP4 linear", lambda out: out[1].mul_(1.05)),
        ("NVFP4 experts", lambda out: out[1].mul_(1.2)),
        ("top-k", lambda indices: indices[1, 0].copy_(indices[1, 1])),
        ("FP8 decode", lambda out, lse: lse[2].add_(0.01)),
    ],
)
def test_a_wrong_result_is_caught(name, spoil, monkeypatch):
    case = CASES[name]
    bind = type(case).bind

    def spoiled(self, library, sets):
        function, sets = bind(self, library, sets)

        def call(*operands):
            results = function(*operands)
            spoil(*results)
            return results

        return call, sets

    monkeypatch.setattr(type(case), "bind", spoiled)
    assert "wrong result" in case.measure([OURS], CPU)[OURS].problem


def test_exact_tokens_lose_nothing_in_fp8():
    x = random_exact_tokens(3, 256, torch.Generator().manual_seed(0))
    for block in (32, 128):
        assert torch.equal(anygemm.dequantize(anygemm.quantize(x, (1, block))), x.float())


def test_marlin_is_given_the_values_of_our_nvfp4():
    pair = random_nvfp4(3, 8, 48, torch.Generator().manual_seed(0))
    data, scales, global_scales = vllm_peers._as_stored(*pair)
    assert (data.dtype, scales.dtype, global_scales.unique().shape) == (torch.uint8, torch.float8_e4m3fn, (3,))
    values = anygemm.dequantize((data, scales.float() * global_scales[:, None, None]))
    assert torch.equal(values, anygemm.dequantize(pair))


def test_neighbours_share_most_of_their_correlated_keys_and_far_tokens_few():
    indices = PrefillAttention(600, 1, 256, 2048, is_correlated=True).indices(torch.Generator().manual_seed(0))
    shared = [torch.isin(indices[first], indices[second]).float().mean() for first, second in ((255, 256), (0, 599))]
    assert shared[0] > 0.7 > 0.2 > shared[1]
    assert (indices.diff() > 0).all()


def test_each_decoded_token_has_slots_of_its_own():
    indices = CASES["decode"].indices(torch.Generator().manual_seed(0))
    assert torch.equal(indices // 100, torch.arange(3)[:, None].expand(3, 16))


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (lambda x, weight, x_scales, scales, dtype: (x.float() @ weight.float() * x_scales * scales).to(dtype), None),
        (lambda x, *_: x.new_zeros(1, 5, dtype=torch.bfloat16), "RuntimeError"),
        (None, "ImportError"),
    ],
)
def test_a_peers_failure_costs_only_its_own_time(vllm, kernel, problem):
    if kernel:
        vllm.cutlass_scaled_mm = kernel
    ours, peer = CASES["per-channel"].measure([OURS, Library("cutlass")], CPU).values()
    assert ours.time > 0
    assert (peer.problem and peer.problem.partition(":")[0]) == problem


def test_a_peer_is_left_out_where_it_cannot_run(vllm, monkeypatch):
    def present(capability):
        return {kind for kind in vllm_peers.NAMES if not vllm_peers.why_unavailable(kind, capability)}

    assert (present(80), present(90)) == ({"marlin", "topk"}, set(vllm_peers.NAMES))
    assert present(90) - present(120) == {"fa3", "flashmla"}
    monkeypatch.delitem(sys.modules, vllm.__name__)
    assert "importing vLLM failed" in vllm_peers.why_unavailable("marlin", 90)


def test_only_the_peers_that_have_a_format_are_asked_for():
    run = Run({"family": [CASES["MXFP4 experts"], CASES["FP8 decode"]]}, [OURS], list(PEERS), CPU)
    assert list(run.report.absent_peers) == ["Marlin", "FlashMLA"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Linear(32, 1024, 1024),
        PerChannel(32, 1024, 1024),
        Experts(8, 16, 1024, 256),
        Experts(8, 16, 1024, 256, "mxfp4"),
        Nvfp4Linear(32, 1024, 1024),
        Experts(8, 16, 1024, 256, "nvfp4"),
        *(SelectTopk(rows, 8192, is_decode) for rows, is_decode in ((4, True), (64, True), (64, False))),
        PrefillAttention(64, 16, 2048, 8192, is_correlated=True),
        DecodeAttention(32, 16, 2048, 4096, is_fp8=True),
    ],
    ids=repr,
)
def test_vllms_kernels_run_and_pass_the_check(case):
    pytest.importorskip("vllm._custom_ops")
    device = torch.device("cuda", 0)
    peers = [Library(kind) for kind in case.peers if not why_unavailable(Library(kind), device)]
    results = case.measure([OURS, *filter(case.admits, peers)], device)
    assert {library.name: result.problem for library, result in results.items() if result.problem} == {}
