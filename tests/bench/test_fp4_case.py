import sys
import types

import torch

from anygemm import compat
from anygemm.bench.fp4 import MaskedFp4
from anygemm.bench.libraries import Library
from anygemm.bench.timing import default_device


def test_we_get_mxfp4_and_the_peer_fp8(monkeypatch):
    seen = set()

    def masked(a, b, *rest):
        seen.add(b[0].dtype)
        compat.m_grouped_fp8_fp4_gemm_nt_masked(a, b, *rest)

    peer = types.ModuleType("deep_gemm")
    vars(peer).update(m_grouped_fp8_fp4_gemm_nt_masked=masked, set_pdl=lambda enabled: None)
    monkeypatch.setitem(sys.modules, "deep_gemm", peer)
    monkeypatch.setattr("anygemm.bench.timing.MAX_SETS", 2)
    case, libraries = MaskedFp4("counts", 3, 10, 64, 256), [Library("anygemm"), Library("deepgemm")]
    for library in libraries:
        case.call_once(library, default_device())
    assert [result.problem for result in case.measure(libraries, default_device()).values()] == [None, None]
    assert seen == {torch.float8_e4m3fn}
    data, scales = case.operands_of(libraries[0], default_device())[2:4]
    assert (data.shape, scales.shape, scales.stride(1)) == ((3, 64, 128), (3, 64, 2), 1)
