import subprocess
import sys

import pytest

import anygemm


def test_the_package_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "anygemm", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"anygemm {anygemm.__version__}\n"


def test_demo_prints_back_end_error_and_speed(run):
    result = run("demo")
    assert result.exit_code == 0
    product, layer = result.output.split("A MoE layer")
    assert all(words in product for words in ("linear on CPU: reference", "error: ", "speed: "))
    assert all(words in layer for words in ("moe on CPU: reference", "error: ", "speed: "))


def test_doctor_reports_and_passes(run, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path))
    (tmp_path / "a.kernel").write_bytes(bytes(300_000))
    result = run("doctor")
    assert result.exit_code == 0
    assert f"{tmp_path}: 1 kernels, 0.3 MB, writable" in result.output
    assert result.output.count("  reference (the tensors are on the CPU)") == 12


def test_an_unusable_cache_is_reported_and_is_no_failure(run, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    result = run("doctor")
    assert result.exit_code == 0
    assert "not writable" in result.output


@pytest.mark.parametrize(
    ("command", "operation", "words"),
    [
        ("demo", "linear", "the result is wrong"),
        ("demo", "moe", "the result is wrong"),
        ("doctor", "linear", "3 of the checks failed"),
        ("doctor", "grouped_linear", "FAILED  grouped_linear"),
        ("doctor", "moe", "FAILED  moe"),
        ("doctor", "indexer_topk", "FAILED  indexer_topk"),
        ("doctor", "paged_indexer_topk", "FAILED  paged_indexer_topk"),
    ],
)
def test_a_wrong_result_fails(run, monkeypatch, command, operation, words):
    right = getattr(anygemm, operation)
    monkeypatch.setattr(anygemm, operation, lambda *args, **options: right(*args, **options) * 1.05)
    result = run(command)
    assert result.exit_code == 1
    assert words in result.output


@pytest.mark.parametrize("command", ["demo", "doctor", "bench --shape 1x1x1"])
@pytest.mark.parametrize(("backend", "words"), [("fast", "ANYGEMM_BACKEND"), ("hopper", "needs an SM90 GPU")])
def test_an_unusable_setting_is_named(run, monkeypatch, command, backend, words):
    monkeypatch.setenv("ANYGEMM_BACKEND", backend)
    result = run(command)
    assert result.exit_code == 1
    assert words in result.output


@pytest.mark.gpu
@pytest.mark.parametrize("command", ["demo", "doctor"])
def test_on_the_gpu(run, command):
    result = run(command)
    assert result.exit_code == 0, result.output
    assert "hopper (" in result.output or "portable (" in result.output
