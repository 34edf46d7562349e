import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.runtime import compile_mode, compiler, operation
from anygemm.runtime.program_cache import ProgramCache
from oracle import assert_product, random_pair
from planning import empty, pair, plan


@pytest.fixture(autouse=True)
def _nothing_seen(monkeypatch):
    monkeypatch.setattr(compile_mode, "_seen", set())


def test_mode_1_writes_nothing_and_mode_0_computes_again(device):
    a, b = random_pair((20, 256), (1, 128), device), random_pair((64, 256), (128, 128), device)
    d = torch.full((20, 64), 7.0, device=device)
    assert compat.get_compile_mode() == 0
    for _ in range(2):  # The second time, the call has run before.
        compat.set_compile_mode(1)
        compat.fp8_gemm_nt(a, b, d.fill_(7))
        assert compat.get_compile_mode() == 1
        assert (d == 7).all()
        compat.set_compile_mode(0)
        compat.fp8_gemm_nt(a, b, d)
        assert_product(d, a, b, (1, 128), (128, 128))


@pytest.mark.parametrize("mode", [0, 1])
def test_a_mode_that_another_thread_sets_during_a_first_call_is_for_later_calls(monkeypatch, mode):
    a, b = random_pair((20, 256), (1, 128), "cpu"), random_pair((64, 256), (128, 128), "cpu")
    d, prepare = torch.empty(20, 64), operation.Program

    def prepare_and_switch(*arguments):
        compat.set_compile_mode(1 - mode)
        return prepare(*arguments)

    monkeypatch.setattr(operation, "_programs", ProgramCache())
    monkeypatch.setattr(operation, "Program", prepare_and_switch)
    for _ in range(2):
        compat.set_compile_mode(mode)
        compat.fp8_gemm_nt(a, b, d.fill_(7))
        if mode:
            assert (d == 7).all()
        else:
            assert_product(d, a, b, (1, 128), (128, 128))


def test_results_keep_their_shapes(device):
    compat.set_compile_mode(1)
    for rows in (17, 18, 18):
        data, scales = compat.per_token_cast_to_fp8(torch.empty(rows, 256, device=device), False)
        assert (data.shape, scales.shape) == ((rows, 256), (rows, 2))


def test_a_bad_call_is_refused_after_a_good_one_like_it():
    compat.set_compile_mode(1)
    a, b = random_pair((18, 256), (1, 128), "cpu"), random_pair((64, 256), (128, 128), "cpu")
    compat.fp8_gemm_nt(a, b, torch.empty(18, 64))
    with pytest.raises(anygemm.ArgumentError, match=r"expected d to have shape \[18, 64\]"):
        compat.fp8_gemm_nt(a, b, torch.empty(19, 64))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a, scales, d: (a[:40], scales[:40], d[:39]), r"d to have shape \[40, 64\]"),
        (lambda a, scales, d: (a[:40], scales[:39], d[:40]), "the scales of a"),
        (lambda a, scales, d: (a[:40], scales[:40], d[:40].view(torch.int32)), "d to have dtype"),
        (lambda a, scales, d: (a[:40], scales[:40], None), "d to be a tensor"),
        (lambda a, scales, d: (a[:40], "scales", d[:40]), "the scales of a to be a tensor"),
    ],
)
def test_a_bad_call_is_refused_in_the_midst_of_a_sweep(spoil, message):
    (a, scales), b = random_pair((48, 256), (1, 128), "cpu"), random_pair((64, 256), (128, 128), "cpu")
    d = torch.full((48, 64), 7.0)
    compat.set_compile_mode(1)
    for rows in range(33, 48):
        compat.fp8_gemm_nt((a[:rows], scales[:rows]), b, d[:rows])
    *bad_a, bad_d = spoil(a, scales, d)
    with pytest.raises(anygemm.ArgumentError, match=message):
        compat.fp8_gemm_nt(bad_a, b, bad_d)
    assert anygemm.explain(compat.fp8_gemm_nt, (a[:40], scales[:40]), b, d[:40]).steps
    assert (d == 7).all()
    compat.set_compile_mode(0)
    compat.fp8_gemm_nt((a[:40], scales[:40]), b, d[:40])
    assert_product(d[:40], (a[:40], scales[:40]), b, (1, 128), (128, 128))


def test_an_operation_that_is_compiled_before_each_call_builds_no_guard_for_a_sweep(monkeypatch):
    monkeypatch.setattr(compile_mode, "RowSweep", lambda *_: pytest.fail("a sweep was begun"))
    probe, x = operation.Operation("probe", ("x",), lambda *_: ()), torch.empty(4, 4)
    with anygemm.override(backend="reference"):
        for _ in range(3):
            probe.compile((x,))
            probe((x,))


@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_a_sweep_meets_every_kernel_in_few_plans(monkeypatch, target):
    prepared = []

    class Program:
        def __init__(self, plan, *_):
            prepared.append(plan)

        def empty_results(self):
            return []

    def variants(plans):
        return {compiler.variant(step, each.device) for each in plans for step in each.steps}

    b = pair(4096, 7168, (128, 128))
    calls = [(pair(m, 7168, (1, 128)), b, empty(m, 4096, dtype=torch.bfloat16)) for m in range(1, 801)]
    needed = variants(plan(compat.fp8_gemm_nt, *call, target=target) for call in calls)
    monkeypatch.setattr(operation, "Program", Program)
    compat.set_compile_mode(1)
    with settings.scoped(target=TARGETS[target], backend=None, arch=None, compile_ahead=False):
        for call in calls:
            compat.fp8_gemm_nt(*call)
    assert variants(prepared) == needed
    assert len(prepared) <= 16 + len(calls) // 8


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="needs an NVIDIA GPU")
def test_mode_1_leaves_nothing_to_compile(monkeypatch):
    from anygemm.runtime import driver_launch

    monkeypatch.setattr(driver_launch, "_loaded", {})
    a, b = random_pair((41, 384), (1, 128), "cuda"), random_pair((72, 384), (128, 128), "cuda")
    d = torch.empty(41, 72, device="cuda")
    compat.set_compile_mode(1)
    compat.fp8_gemm_nt(a, b, d)
    compat.set_compile_mode(0)
    monkeypatch.setattr(compiler, "compile_call", lambda call, _: pytest.fail(f"{call.name} was not compiled"))
    compat.fp8_gemm_nt(a, b, d)
    assert_product(d, a, b, (1, 128), (128, 128))
