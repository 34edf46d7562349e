"""A stand-in for DeepGEMM's dense GEMM, for the benchmarks' tests."""

import sys
import types

import anygemm


def install_dense_peer(monkeypatch):
    """It computes correctly and notes how it is called."""
    module = types.ModuleType("deep_gemm")
    module.calls, module.pdl = [], []

    def fp8_gemm_nt(a, b, d, **options):
        module.calls.append((a, b, d, options))
        anygemm.linear(a, b, out=d)

    module.fp8_gemm_nt, module.set_pdl, module.__file__ = fp8_gemm_nt, module.pdl.append, __file__
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    return module
