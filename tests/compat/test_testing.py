import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.compat import testing
from anygemm.compat.testing.bench import _mean_seconds, _silenced


def test_calc_diff_follows_its_formula():
    x, y = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 1.0], dtype=torch.bfloat16)
    assert testing.calc_diff(x, y).item() == pytest.approx(1 - 2 * 5 / 15)
    assert [testing.calc_diff(*pair).item() for pair in ((x, x), (x, -x), (0 * x, 0 * x))] == [0, 2, 0]
    assert not testing.calc_diff(x, x * torch.nan) < 1


def test_count_bytes_looks_inside_pairs():
    assert testing.count_bytes((torch.empty(3, 2), [torch.empty(5, dtype=torch.int8), None]), None) == 29


def test_bitwise_equality_names_the_first_difference():
    x = torch.tensor([[1, torch.nan], [0, 2]])
    testing.assert_bitwise_equal(x.T, x.T.contiguous())
    with pytest.raises(AssertionError, match=r"logits: 2 of 4 elements differ; \[1, 0\] is 0.0 and -0.0"):
        testing.assert_bitwise_equal(x, torch.stack([x[0], -x[1]]), "logits")
    with pytest.raises(AssertionError, match=r"torch.float32 \[2, 2\], and the other torch.float32 \[4\]"):
        testing.assert_bitwise_equal(x, x.flatten())
    with pytest.raises(AssertionError, match=r"\[0\] is 1 and 2"):
        testing.assert_bitwise_equal(*torch.tensor([[1], [2]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2))


def test_a_filter_decides_at_each_call(capsys):
    answers, calls = [False, True], []
    filtered = testing.test_filter(answers.pop)(calls.append)
    filtered("first")
    filtered("second")
    assert calls == ["first"]
    assert "append: skipped" in capsys.readouterr().out


def test_a_hidden_variable_returns_after_a_failure(monkeypatch):
    monkeypatch.setenv("DG_EXAMPLE", "set")
    assert testing.ignore_env("DG_EXAMPLE", lambda: False)(os.environ.get)("DG_EXAMPLE") == "set"
    with pytest.raises(KeyError):
        testing.ignore_env("DG_EXAMPLE", lambda: True)(os.environ.__getitem__)("DG_EXAMPLE")
    assert os.environ["DG_EXAMPLE"] == "set"


def test_a_kernels_time_is_the_mean_over_its_launches():
    kernels = [
        SimpleNamespace(key="small_gemm", count=3, device_time_total=30),
        SimpleNamespace(key="large_gemm", count=1, device_time_total=50),
    ]
    assert [_mean_seconds(kernels, name, True) for name in ("small", "gemm", "other")] == [10e-6, 20e-6, 0]
    with pytest.raises(anygemm.ArgumentError, match="match one kernel at most"):
        _mean_seconds(kernels, "gemm", False)


def test_silence_covers_native_output_and_ends(capfd):
    with _silenced():
        print("from Python")
        os.write(2, b"from C++")
    os.write(2, b"after")
    assert capfd.readouterr() == ("", "after")


def test_the_timers_say_that_they_need_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for call in (testing.get_arch_major, lambda: testing.bench(print), lambda: testing.bench_kineto(print, "gemm")):
        with pytest.raises(anygemm.AnygemmError, match="needs a GPU"):
            call()
    monkeypatch.setenv("DG_USE_NVIDIA_TOOLS", "1")
    assert testing.bench_kineto(print, ("a", "b")) == (1, 1)


@pytest.mark.gpu
def test_the_timers_see_our_kernels(tmp_path):
    a, b = torch.ones(64, 256, dtype=torch.bfloat16, device="cuda"), torch.ones(24, 256, device="cuda")
    outputs, calls = (torch.empty(64, 24, device="cuda"), torch.empty(64, device="cuda")), []

    def call():
        calls.append(compat.tf32_hc_prenorm_gemm(a, b, *outputs))

    assert testing.get_arch_major() == torch.cuda.get_device_capability()[0]
    assert testing.bench(call, 2, 3, high_precision=True) > 0
    assert len(calls) == 5
    if not torch.autograd.kineto_available() or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        pytest.skip("the profiler is absent, or the sanitizer has its place")
    trace = tmp_path / "trace.json"
    ours, other = testing.bench_kineto(call, ("project_and", "no_such_kernel"), 2, True, trace, barrier=lambda: None)
    assert (ours > 0, other) == (True, 0)
    assert "traceEvents" in json.loads(trace.read_text())


RANKS = """
import multiprocessing, pytest, torch
from anygemm import AnygemmError
from anygemm.compat.utils.dist import dist_print, init_dist, uneven_all_gather

def work(local_rank):
    rank, ranks, group = init_dist(local_rank, 3)
    assert (rank, ranks, group.size()) == (local_rank, 3, 3)
    whole = torch.arange(10.0).view(2, 5)
    for dtype in (torch.float32, torch.float8_e4m3fn):
        part = whole.to(dtype).split([3, 0, 2], 1)[rank]
        assert torch.equal(uneven_all_gather(part, -1, group).float(), whole)
    assert uneven_all_gather(torch.arange(rank)).tolist() == [0, 0, 1]
    assert uneven_all_gather(whole[:0]).shape == (0, 5)
    for leaf in (torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))):
        with pytest.raises(AnygemmError, match="uneven_all_gather: the backward pass"):
            (leaf.sum() + uneven_all_gather(leaf).sum()).backward()
    dist_print(f"once from {rank}", once_in_node=True)
    torch.distributed.destroy_process_group()

workers = [multiprocessing.get_context("fork").Process(target=work, args=(n,), daemon=True) for n in range(3)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join(30)
assert [worker.exitcode for worker in workers] == [0, 0, 0]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names Linux's loopback interface")
def test_ranks_gather_uneven_parts():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    local = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    variables = {**os.environ, **local, "WORLD_SIZE": "1", "RANK": "0", "CUDA_VISIBLE_DEVICES": "-1"}
    done = subprocess.run([sys.executable, "-c", RANKS], env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert [line for line in done.stdout.splitlines() if "once from" in line] == ["once from 0"]


def test_a_rank_outside_its_node_is_refused_before_it_connects(monkeypatch):
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: pytest.fail("it connected"))
    with pytest.raises(anygemm.ArgumentError, match="less than num_local_ranks"):
        compat.init_dist(2, 2)
