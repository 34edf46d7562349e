"""What a launch hands to the driver, which is replaced here by a record of it."""

import ctypes
import struct

import pytest
import torch

from anygemm.core.device import TARGETS
from anygemm.core.views import View
from anygemm.runtime import compiler
from anygemm.runtime.kernels import Hinted, KernelCall, Long, Matrices, Pointer

cuda = pytest.importorskip("cuda.bindings.driver")

from anygemm.runtime import driver, driver_launch  # noqa: E402


def test_each_parameter_has_its_type_and_reaches_the_driver_in_order(monkeypatch):
    matrix = View(1, (5, 48), (50, 1), torch.bfloat16, offset=32)
    arguments = {"x": Matrices.vectorised(matrix), "absent": None, "flag": True, "alpha": 0.5, "far": Long(1 << 40)}
    arguments |= {"n": Hinted(48, wide=False), "scales": Pointer(View(0, (5,), (1,), torch.float32), hinted=False)}
    call, launched = KernelCall("module:kernel", arguments, {}, grid=3), []
    by_16 = ("tt.divisibility", 16)
    assert compiler.variant(call, TARGETS["sm90"])[1] == (
        *(("*bf16", by_16, None), ("i64", by_16, None), ("i64", None, None), ("constexpr", None, 1)),
        *(("constexpr", None, None), ("i32", None, None), ("fp32", None, None), ("i64", None, None)),
        *(("i32", by_16, None), ("*fp32", None, None)),
    )

    def launch(config, _function, table, _extra):
        sizes = driver_launch._sizes(call)
        places = (ctypes.c_uint64 * len(sizes)).from_address(table)
        launched.append((config.gridDimX, int(config.hStream), b"".join(map(ctypes.string_at, places, sizes))))
        return (cuda.CUresult.CUDA_SUCCESS,)

    monkeypatch.setattr(driver_launch, "_loaded", {})
    monkeypatch.setattr(driver_launch, "_load", lambda *_: (None, compiler.Binary("kernel", 128, 0, "", b"")))
    monkeypatch.setattr(driver, "primary_context", lambda _: 1)
    monkeypatch.setattr(cuda, "cuCtxGetCurrent", lambda: (cuda.CUresult.CUDA_SUCCESS, 1))
    monkeypatch.setattr(cuda, "cuLaunchKernelEx", launch)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 7, raising=False)
    prepared = driver_launch.DriverLaunch(call, TARGETS["sm90"], torch.device("cuda", 0), dependent=False)
    for scales, x in (1 << 44, 1 << 45), (256, 512):
        prepared.run((), (scales, x))
        assert launched.pop() == (3, 7, struct.pack("<3qifqi3q", x + 32, 0, 50, 1, 0.5, 1 << 40, 48, scales, 0, 0))
