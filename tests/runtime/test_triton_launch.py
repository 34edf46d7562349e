import json

import pytest
import torch

from anygemm.runtime.kernels import KernelCall

triton = pytest.importorskip("triton")

from anygemm.runtime import triton_launch  # noqa: E402


@pytest.mark.parametrize("fault", [PermissionError(), json.JSONDecodeError("Expecting value", "", 0)])
def test_a_fault_of_tritons_cache_is_met_with_another_folder(monkeypatch, fault):
    usual, folders = triton.knobs.cache.dir, []

    def launch(**_):
        folders.append(triton.knobs.cache.dir)
        if folders[-1] == usual:
            raise fault

    monkeypatch.setattr(triton_launch.pkgutil, "resolve_name", lambda _: {(1,): launch})
    triton_launch.TritonLaunch(KernelCall("module:kernel", {}, {}, grid=1), torch.device("cpu")).run((), ())
    assert [folder == usual for folder in folders] == [True, False]
    assert triton.knobs.cache.dir == usual
