import logging

import pytest
import torch

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS, Device
from anygemm.runtime import backends, operation
from oracle import random_pair, restride
from planning import empty, pair, plan, plan_linear

FINE = random_pair((4, 64), (1, 8), "cpu")


@pytest.mark.parametrize("target", TARGETS)
def test_only_sm90_gets_the_hopper_back_end(target):
    planned = plan_linear(64, 64, 128, target=target)
    assert (planned.backend, planned.slow_paths) == ("hopper" if target == "sm90" else "portable", [])


def test_an_unknown_gpu_gets_the_portable_back_end():
    assert plan_linear(64, 64, 128, target=Device("nvidia", "Future", 150, 48, 101376)).backend == "portable"


def test_the_arch_setting_plans_for_an_older_gpu():
    planned = plan_linear(64, 64, 128, arch=80)
    assert (planned.backend, planned.device.arch, planned.device.sms) == ("portable", 80, 132)
    with pytest.raises(anygemm.ArgumentError, match="arch setting to be at most A100's 80, got 89"):
        plan_linear(64, 64, 128, target="sm80", arch=89)


def test_a_gpu_with_no_kernels_is_never_given_the_reference_unasked():
    turing = Device("nvidia", "T4", 75, 40)
    with pytest.raises(anygemm.AnygemmError, match=r"T4 is SM75.*ANYGEMM_BACKEND=reference"):
        plan_linear(64, 64, 128, target=turing)
    assert plan_linear(64, 64, 128, target=turing, backend="reference").backend == "reference"


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backends, "is_installed", lambda module: module != "triton")
    with pytest.raises(anygemm.AnygemmError, match="Triton is not installed"):
        backends.eligible_backends("linear", TARGETS["sm90"], settings.Settings())


@pytest.mark.parametrize(("backend", "message"), [("hopper", "needs an SM90 GPU"), ("portable", "TRITON_INTERPRET=1")])
def test_a_forced_back_end_that_cannot_run_says_why(monkeypatch, backend, message):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("ANYGEMM_BACKEND", backend)
    with pytest.raises(anygemm.ArgumentError, match=message):
        anygemm.quantize(torch.ones(3, 3))


@pytest.mark.parametrize("layout", ["rows", "columns", "padded columns", "stepped"])
def test_scales_in_any_layout_stay_on_the_tuned_path_with_one_launch(layout):
    data, scales = pair(300, 512, (1, 128))
    scales = scales.new_empty_strided(scales.shape, restride(torch.ones(scales.shape), layout).stride())
    planned = plan(anygemm.linear, (data, scales), pair(256, 512, (128, 128)))
    assert (planned.backend, planned.slow_paths, len(planned.steps)) == ("hopper", [], 1)


def test_leading_axes_that_need_a_copy_are_a_slow_path():
    x, out = empty(2, 3, 4, 128).transpose(0, 1), empty(2, 3, 4, 128).transpose(0, 1)
    planned = plan(anygemm.linear, x, pair(128, 128, (128, 128)), out=out)
    assert [warning.partition(" do not merge")[0][-3:] for warning in planned.slow_paths] == ["f x", "out"]
    assert plan(anygemm.quantize, empty(3, 4, 128).transpose(0, 1)).slow_paths == []


def test_explain_names_the_kernel_and_the_slow_path():
    data, scales = pair(100, 256, (128, 128))
    with settings.scoped(target=TARGETS["sm90"], backend=None, arch=None):
        told = anygemm.explain(anygemm.linear, empty(8, 100), (data.T, scales.T))
    assert (told.operation, told.device, told.backend) == ("linear", "H100", "hopper")
    assert [step.partition(":")[0] for step in told.steps] == [
        "quantize_blocks",
        "copy_matrix",
        "hopper_dense_gemm",
    ]
    assert "weight is not contiguous along K" in told.warnings[-1]
    assert all(line in str(told) for line in (told.reason, *told.steps, *told.warnings))


def test_explain_writes_nothing_and_wants_an_operation():
    out = torch.zeros(4, 4)
    assert anygemm.explain(anygemm.linear, FINE, FINE, out=out).operation == "linear"
    assert not out.any()
    for function in (out, print):
        with pytest.raises(anygemm.ArgumentError, match="be an anygemm operation"):
            anygemm.explain(function)


def test_a_slow_path_warns_once_and_strict_mode_refuses_it(caplog, monkeypatch):
    data, scales = (part.to("cuda" if torch.cuda.is_available() else "cpu") for part in FINE)
    operation.warn_once.cache_clear()
    operation._programs.clear()
    with anygemm.override(backend="portable"), caplog.at_level(logging.WARNING, "anygemm"):
        for rows in (4, 4, 3):
            anygemm.linear((data[:rows], scales[:rows]), (data, scales))
        (message,) = caplog.messages
        assert "too fine" in message
        assert "blocks of 32, 64 or 128" in message
        monkeypatch.setenv("ANYGEMM_STRICT", "1")
        with pytest.raises(anygemm.SlowPathError, match="too fine") as caught:
            anygemm.linear((data, scales), (data, scales))
    assert not isinstance(caught.value, ValueError)  # transformers would swallow that.
