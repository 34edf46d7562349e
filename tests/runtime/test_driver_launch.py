"""What a launch hands to the driver, which is replaced here by a record of it."""

import ctypes
import struct

import pytest
import torch

from anygemm.core.device import TARGETS
from anygemm.core.errors import KernelError
from anygemm.core.views import View
from anygemm.primitives import releases
from anygemm.runtime import compiler
from anygemm.runtime.kernels import Hinted, KernelCall, Long, Matrices, Pointer, TensorMap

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
    prepared = driver_launch.DriverLaunch(call, TARGETS["sm90"], torch.device("cuda", 0))
    for scales, x in (1 << 44, 1 << 45), (256, 512):
        prepared.run((), (scales, x))
        assert launched.pop() == (3, 7, struct.pack("<3qifqi3q", x + 32, 0, 50, 1, 0.5, 1 << 40, 48, scales, 0, 0))


def test_tensor_maps_are_aligned_wherever_the_driver_sees_them(monkeypatch):
    maps = {name: TensorMap(name, View(0, (64, 256), (256, 1), torch.uint8), (64, 128)) for name in "abc"}
    parameters, encoded = driver_launch._Parameters.of(list(maps.values())), []
    monkeypatch.setattr(driver, "tensor_map_encoder", lambda: lambda place, *_: encoded.append(place))
    for arguments in [driver_launch._Arguments(parameters, None, [4096]) for _ in range(20)]:
        assert [tensor_map.getPtr() for tensor_map, *_ in arguments.maps] == arguments.table[-3:] == encoded[:3]
        assert [encoded.pop(0) % 64 for _ in maps] == [0, 0, 0]


ENTRY = """.version 8.7
.visible .entry kernel(
\t.param .u64 .ptr .global .align 1 kernel_param_0,
\t.param .u32 kernel_param_1,
\t.param .f32 kernel_param_2,
\t.param .align 64 .b8 left_map[128]
)
{ ld.param.b64 %rd1, [kernel_param_0];
  @chosen tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%r1], 0, %rd1; }
"""


def test_a_kernel_loads_on_a_driver_that_cannot_describe_parameters(monkeypatch):
    view, loaded = View(0, (64, 256), (256, 1), torch.uint8), object()
    arguments = {"x": Pointer(view), "n": 1, "alpha": 0.5, "map": TensorMap("left_map", view, (64, 128))}
    call, device = KernelCall("module:kernel", arguments, {}, grid=1), TARGETS["sm90"]
    monkeypatch.delattr(cuda, "cuFuncGetParamInfo")
    monkeypatch.setattr(compiler, "compile_call", lambda *_: compiler.Binary("kernel", 128, 0, ENTRY, b""))
    monkeypatch.setattr(driver_launch, "describe_device", lambda _: device)
    monkeypatch.setattr(driver, "load_function", lambda *_: loaded)
    with pytest.raises(KernelError, match=r"parameters of \[8, 4, 4, 128\] bytes"):
        driver_launch._load(call, device, torch.device("cuda", 0))
    monkeypatch.setattr(releases, "HIDDEN_POINTERS", 0)
    assert driver_launch._load(call, device, torch.device("cuda", 0)).function is loaded


@pytest.mark.parametrize(("version", "is_divided"), [("8.4", True), ("8.5", True), ("8.6", False), ("9.0", False)])
def test_an_old_assembler_gets_strides_in_its_own_units(version, is_divided):
    ptx = ENTRY.replace("8.7", version)
    replace = "@chosen tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%r1], 0,"
    divided = ptx.replace(f"{replace} %rd1;", f"{{ .reg .b64 units; shr.u64 units, %rd1, 4; {replace} units; }}")
    assert releases._fix_tensor_map_strides(ptx) == (divided if is_divided else ptx)
