import pytest
import torch

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.runtime import fallback, operation, program, program_cache
from anygemm.runtime.program_cache import ProgramCache
from oracle import assert_product, random_pair
from planning import empty, pair


@pytest.fixture
def planned(monkeypatch):
    """An operation that does nothing, and the devices that it has been planned for."""
    monkeypatch.setattr(operation, "_programs", ProgramCache())
    devices = []
    with anygemm.override(backend="reference"):
        yield operation.Operation("probe", ("x",), lambda plan, x: devices.append(plan.device.kind) or ()), devices


def test_new_addresses_cost_no_new_plan(planned):
    probe, devices = planned
    for tensor in [torch.empty(4, 4) for _ in range(3)]:
        probe((tensor,))
    assert devices == ["cpu"]


def test_shape_strides_dtype_alignment_device_and_settings_each_get_a_plan(planned):
    probe, devices = planned
    x = torch.empty(4, 4)
    for tensor in (x, x[:3], x.T, x.half(), torch.empty(17)[1:].view(4, 4), x.to("meta")):
        probe((tensor,))
    with anygemm.override(num_sms=3):
        probe((x,))
    assert devices == ["cpu"] * 5 + ["meta", "cpu"]


def test_the_plan_cache_is_bounded(planned, monkeypatch):
    monkeypatch.setattr(program_cache, "MAX_PROGRAMS", 5)
    for rows in range(40):
        planned[0]((torch.empty(rows // 2),))
    assert len(operation._programs) == len(operation._programs._shortcuts) == 5


@pytest.fixture
def failing_triton(monkeypatch):
    """An untested Triton that fails on our launcher while `errors` last, and the way of each program built."""
    from anygemm.primitives import releases

    errors, built = [], []

    def prepare(step, plan, device, through_driver):
        built.append((plan.backend, through_driver))
        if through_driver and errors:
            raise errors.pop()
        return lambda *_: None

    monkeypatch.setattr(program, "_prepare", prepare)
    monkeypatch.setattr(operation, "_programs", ProgramCache())
    monkeypatch.setattr(fallback, "_failures", {})
    monkeypatch.setattr(releases, "IS_TESTED", False)
    with settings.scoped(target=TARGETS["sm90"], backend=None, arch=None):
        yield errors, built


def test_a_failure_that_passes_moves_one_call_off_the_tuned_path(failing_triton):
    errors, built = failing_triton
    operands = pair(64, 256, (1, 128)), pair(128, 256, (128, 128))
    errors.append(anygemm.KernelError("the assembler was killed"))
    anygemm.linear(*operands)
    assert built[-1] == ("portable", False)
    assert "the assembler was killed" in anygemm.explain(anygemm.linear, *operands).reason
    anygemm.quantize(empty(4, 128))
    assert built[-1] == ("portable", True)
    built.clear()
    for _ in range(2):
        anygemm.linear(*operands)
    assert built == [("hopper", True)]
    assert anygemm.explain(anygemm.linear, *operands).backend == "hopper"


def test_a_failure_that_lasts_is_seldom_tried_again(failing_triton):
    errors, built = failing_triton
    errors += [anygemm.KernelError("no such interface")] * 100
    for rows in range(100):
        anygemm.quantize(empty(17 + 2 * (rows % 3), 128))
    assert (built.count(("portable", True)), built.count(("portable", False))) == (8, 100)


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("tested", [pytest.param(False, marks=pytest.mark.compiler), True])
def test_a_triton_whose_parameters_differ_is_caught(monkeypatch, caplog, tested):
    from anygemm.primitives import releases
    from anygemm.runtime import driver_launch

    monkeypatch.setattr(operation, "_programs", ProgramCache())
    monkeypatch.setattr(fallback, "_failures", {})
    monkeypatch.setattr(driver_launch, "_loaded", {})
    monkeypatch.setattr(releases, "HIDDEN_POINTERS", 3)
    monkeypatch.setattr(releases, "IS_TESTED", tested)
    a, b = random_pair((70, 256), (1, 128), "cuda"), random_pair((96, 256), (128, 128), "cuda")
    if tested:
        with pytest.raises(anygemm.KernelError, match="compiled with parameters"):
            anygemm.linear(a, b)
    else:
        assert_product(anygemm.linear(a, b), a, b, (1, 128), (128, 128))
        assert "is untested and failed" in caplog.text
        assert anygemm.explain(anygemm.linear, a, b).backend == "portable"
