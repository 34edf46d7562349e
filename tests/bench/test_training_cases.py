"""The cases in BF16, and those of weight gradients."""

import sys
import types

import pytest

from anygemm import compat
from anygemm.bench.bf16 import DenseBf16, GroupedBf16
from anygemm.bench.families import FAMILIES
from anygemm.bench.libraries import Library
from anygemm.bench.report import Limits
from anygemm.bench.timing import default_device
from anygemm.bench.weight_gradients import KGrouped, WeightGradient

OURS, PEER, TORCH = Library("anygemm"), Library("deepgemm"), Library("bf16")
ACCUMULATING = [WeightGradient(32, 64, 256), KGrouped(3, 32, 64, 200), KGrouped(3, 32, 64, 200, is_bf16=True)]
GROUPED = [GroupedBf16(kind, 3, 10, 64, 128) for kind in ("row_experts", "counts")]


@pytest.fixture(autouse=True)
def peer(monkeypatch):
    """A stand-in for DeepGEMM that computes correctly."""
    module = types.ModuleType("deep_gemm")
    vars(module).update({name: value for name, value in vars(compat).items() if "gemm" in name})
    module.set_pdl = lambda enabled: None
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    monkeypatch.setattr("anygemm.bench.timing.MAX_SETS", 2)
    monkeypatch.setattr("anygemm.bench.case._OUTPUT_BYTES", 20_000)  # Calls then share outputs, as large ones do.
    return module


@pytest.mark.parametrize("case", [DenseBf16(8, 64, 128), *GROUPED, *ACCUMULATING], ids=repr)
def test_a_case_warms_up_and_gives_each_library_a_checked_time(case):
    libraries = [library for library in (OURS, PEER, TORCH) if case.admits(library)]
    for library in libraries:
        case.call_once(library, default_device())
    results = case.measure(libraries, default_device())
    assert [results[library].problem for library in libraries] == [None] * len(libraries)
    assert all(result.time > 0 for result in results.values())


def test_a_library_that_overwrites_the_gradient_is_caught(peer):
    peer.fp8_gemm_nt = lambda a, b, d, c, **options: compat.fp8_gemm_nt(a, b, d, **options)
    assert "wrong result" in ACCUMULATING[0].measure([PEER], default_device())[PEER].problem


def test_bf16_cases_are_held_to_the_bf16_rate():
    limits = Limits("FP8", 1500e12, 4.28e12, 800e12)
    times = [limits.microseconds(*FAMILIES[name][0].work) for name in ("bf16", "wgrad")]
    assert times == pytest.approx([300.6, 160.3], rel=0.001)
