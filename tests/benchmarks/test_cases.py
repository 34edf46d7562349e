"""Host time, the cold sweep, and the kernels that memory bandwidth bounds."""

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.bench.libraries import Library
from anygemm.bench.timing import ROUNDS, default_device
from benchmarks.cold_sweep import ColdSweep
from benchmarks.host_time import HostTime
from benchmarks.moe_steps import Activate, Permute, Unpermute
from benchmarks.quantization import Quantization
from groups import KINDS
from stand_in_peer import install_dense_peer

CPU = torch.device("cpu")
OURS, PEER = Library("anygemm"), Library("deepgemm")
STEPS = [Permute(9, 4, 2, 256), *(Activate(9, 4, 2, 128, kind) for kind in KINDS), Unpermute(9, 4, 2, 256)]


@pytest.fixture(autouse=True)
def _short_graphs(monkeypatch):
    monkeypatch.setattr("anygemm.bench.timing.MAX_SETS", 2)


@pytest.fixture
def peer(monkeypatch):
    return install_dense_peer(monkeypatch)


@pytest.mark.parametrize("case", [*STEPS, Quantization(600, 1024, (1, 128))], ids=repr)
def test_a_case_warms_up_and_gives_a_checked_time(case):
    case.call_once(OURS, default_device())
    result = case.measure([OURS], default_device())[OURS]
    assert result.problem is None
    assert result.time > 0
    assert result.plan


@pytest.mark.parametrize(
    ("case", "operation", "spoil"),
    [
        (STEPS[0], "permute", lambda permuted: permuted.x.scales[0].mul_(2)),
        (STEPS[0], "permute", lambda permuted: permuted.slot_rows.copy_(permuted.slot_rows.flip(1))),
        (STEPS[3], "activate", lambda pair: pair.scales.mul_(1.08)),
        (STEPS[4], "unpermute", lambda y: y.mul_(1.02)),
    ],
)
def test_a_wrong_step_is_caught(case, operation, spoil, monkeypatch):
    right = getattr(anygemm, operation)

    def wrong(*arguments, **options):
        result = right(*arguments, **options)
        spoil(result)
        return result

    monkeypatch.setattr(anygemm, operation, wrong)
    assert "wrong result" in case.measure([OURS], CPU)[OURS].problem


def test_host_time_catches_an_unwritten_row_although_a_peer_wrote_it(peer, monkeypatch):
    def skip_last_row(a, b, d, **options):
        anygemm.linear((a[0][:-1], a[1][:-1]), b, out=d[:-1])

    monkeypatch.setattr(compat, "fp8_gemm_nt", skip_last_row)
    results = HostTime(8, 256, 256, burst=1).measure([PEER, OURS], CPU)
    assert results[PEER].time
    assert results[OURS].time is None
    assert "wrong result" in results[OURS].problem


def test_host_time_never_repeats_an_address(peer):
    results = HostTime(4, 256, 256, burst=2).measure([OURS, PEER], CPU)
    assert all(result.time for result in results.values())
    timed = peer.calls[:-1]  # The last call repeats one, to check its result.
    assert len(timed) == 1 + 2 * ROUNDS
    assert len({tensor.data_ptr() for a, b, d, _ in timed for tensor in (*a, *b, d)}) == 5 * len(timed)


def test_a_cold_sweep_runs_in_a_process_of_its_own():
    result = ColdSweep(8, 256, 256).measure([OURS], CPU)[OURS]
    assert (result.problem, result.kernels_compiled) == (None, 0)
    assert result.time > 0
