import sys

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.bench import warmup
from anygemm.bench.case import peak_bytes
from anygemm.bench.dense import Dense
from anygemm.bench.key_cache import StoreKeys
from anygemm.bench.libraries import Library, why_no_deepgemm
from anygemm.bench.limits import measure_limits
from anygemm.bench.timing import MIN_CALLS, ROTATED_BYTES, default_device, rotation
from benchmarks.cold_sweep import ColdSweep
from stand_in_peer import install_dense_peer

CPU = torch.device("cpu")
OURS, PEER, BF16 = Library("anygemm"), Library("deepgemm"), Library("bf16")


@pytest.fixture
def peer(monkeypatch):
    return install_dense_peer(monkeypatch)


def test_a_case_gives_each_library_a_checked_time():
    results = Dense(64, 2048, 1024).measure([OURS, BF16], default_device())
    assert [result.problem for result in results.values()] == [None, None]
    assert all(result.time > 0 for result in results.values())
    assert results[OURS].plan


def test_the_peer_is_called_as_the_method_says(peer):
    library = Library("deepgemm", pdl=True)
    assert Dense(5, 256, 384).measure([library], CPU)[library].problem is None
    (_, a_scales), (_, b_scales), _, options = peer.calls[0]
    assert (a_scales.stride(), b_scales.shape, options) == ((1, 8), (2, 3), {"compiled_dims": "nk"})
    assert set(peer.pdl) == {True}


def test_a_refusal_costs_only_that_library_its_time(peer):
    def refuse(*args, **options):
        raise AssertionError("n % 64 == 0")

    peer.fp8_gemm_nt = refuse
    results = Dense(4, 100, 128).measure([PEER, OURS], CPU)
    assert (results[PEER].microseconds, results[PEER].problem) == (None, "AssertionError: n % 64 == 0")
    assert results[OURS].time


def test_an_unwritten_row_is_caught_although_a_peer_wrote_it(peer, monkeypatch):
    def skip_last_row(a, b, d, **options):
        anygemm.linear((a[0][:-1], a[1][:-1]), b, out=d[:-1])

    monkeypatch.setattr(compat, "fp8_gemm_nt", skip_last_row)
    results = Dense(8, 256, 256).measure([PEER, OURS], CPU)
    assert results[PEER].time
    assert results[OURS].time is None
    assert "wrong result" in results[OURS].problem


def test_warming_up_is_not_repeated(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path))
    cases = [Dense(4, 128, 128), StoreKeys(1, 64), ColdSweep(8, 128, 128)]
    jobs = warmup.pending_jobs(cases, [OURS, BF16], CPU)
    assert [(job.case, job.library) for job in jobs] == [(case, OURS) for case in cases[:2]]
    assert len(list(warmup.run_jobs(jobs, 1, CPU))) == 2
    assert warmup.pending_jobs(cases, [OURS, BF16], CPU) == []
    assert warmup.pending_jobs(cases, [Library("anygemm", arch=80)], CPU)


def test_the_peers_markers_lie_in_its_cache(peer, tmp_path, monkeypatch):
    monkeypatch.setenv("DG_JIT_CACHE_DIR", str(tmp_path))
    (job,) = warmup.pending_jobs([Dense(4, 128, 128), StoreKeys(1, 64)], [PEER], CPU)
    assert job.marker.is_relative_to(tmp_path)


def test_only_a_real_deepgemm_is_a_peer(peer, monkeypatch, tmp_path):
    assert why_no_deepgemm() is None
    monkeypatch.setitem(sys.modules, "deep_gemm", compat)
    assert "shim" in why_no_deepgemm()
    monkeypatch.delitem(sys.modules, "deep_gemm")
    (tmp_path / "deep_gemm.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "undefined symbol" in why_no_deepgemm()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1000, 9000, 30000])
def test_rotation_outgrows_the_cache_and_keeps_strides(rows):
    tensor = torch.ones(8192, rows + 4, dtype=torch.uint8, device="cuda").T[:rows]
    copies = [copy for (copy,) in rotation([tensor])]
    assert len(copies) >= MIN_CALLS
    assert len({copy.data_ptr() for copy in copies}) * tensor.nbytes >= ROTATED_BYTES
    assert all(copy.stride() == tensor.stride() and torch.equal(copy, tensor) for copy in copies)


@pytest.mark.gpu
def test_the_limit_uses_fp8_on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an SM90 GPU")
    assert measure_limits(default_device()).precision == "FP8"


@pytest.mark.gpu
def test_memory_that_a_call_frees_again_is_counted():
    assert peak_bytes(lambda: torch.empty(4096, dtype=torch.uint8, device="cuda"), default_device()) == 4096
