"""The engines' calls on meta tensors, with the compiler and the driver replaced by a record of what they are asked."""

import sys
import types

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.runtime import compile_mode, compiler, foresight, operation, program
from anygemm.runtime.program_cache import ProgramCache
from benchmarks.replay_engines import ENGINES, traffic
from benchmarks.replay_layer import Layer
from planning import empty, pair


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that were compiled at their use, and those that were compiled ahead."""
    at_use, ahead = set(), set()

    def prepare(step, plan, *_):
        at_use.update({compiler.variant(step, plan.device)} - ahead)
        return lambda *_: None

    def compile_ahead(calls, device):
        ahead.update({compiler.variant(call, device) for call in calls} - at_use)

    monkeypatch.setattr(program, "_prepare", prepare)
    monkeypatch.setattr(compiler, "compile_ahead", compile_ahead)
    monkeypatch.setattr(operation, "_programs", ProgramCache())
    monkeypatch.setattr(compile_mode, "_seen", set())
    monkeypatch.setattr(foresight, "_calls_by_weight", {})
    with settings.scoped(target=TARGETS["sm90"], backend=None, arch=None, strict=True, compile_ahead=True):
        yield at_use, ahead


@pytest.mark.parametrize("name", ENGINES)
def test_serving_compiles_nothing_after_the_warm_up(compiled, name):
    engine = ENGINES[name](Layer(torch.device("meta")))
    engine.warm_up()
    at_use, ahead = map(set, compiled)
    for batch in traffic(100):
        engine.forward(batch)
    assert compiled == (at_use, ahead)
    assert {"hopper_grouped_gemm", "hopper_logits"} <= {kernel.partition(":")[2] for kernel, *_ in ahead}


def dense_calls(n, row_counts):
    for rows in row_counts:
        compat.fp8_gemm_nt(pair(rows, 7168, (1, 128)), pair(n, 7168, (128, 128)), empty(rows, n, dtype=torch.bfloat16))


def test_a_few_calls_wait_for_no_other_kernel(compiled):
    for n in (512, 4096):
        dense_calls(n, [*range(1, foresight.SWEEP_LENGTH)] * 2)
    assert not compiled[1]


def test_one_shape_under_many_sm_budgets_is_no_sweep(compiled):
    for sms in range(1, 2 * foresight.SWEEP_LENGTH):
        with anygemm.override(num_sms=sms):
            dense_calls(4096, [64])
    assert len(compiled[0]) == 1
    assert not compiled[1]


def test_a_sweep_waits_for_no_other_kernel_when_that_is_turned_off(compiled):
    with anygemm.override(compile_ahead=False):
        dense_calls(4096, range(1, 2 * foresight.SWEEP_LENGTH))
    assert compiled[0]
    assert not compiled[1]


@pytest.mark.parametrize("engine", [None, "vllm", "aphrodite", "sglang"])
def test_by_default_only_an_engine_waits_for_other_kernels(compiled, monkeypatch, engine):
    for name in ("vllm", "aphrodite", "sglang"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name) if name == engine else None)
    with anygemm.override(compile_ahead=None):
        dense_calls(4096, range(1, 2 * foresight.SWEEP_LENGTH))
    assert bool(compiled[1]) == bool(engine)


def test_the_start_of_a_sweep_brings_the_kernels_of_the_rest(compiled):
    dense_calls(4096, range(1, foresight.SWEEP_LENGTH + 1))
    at_use = set(compiled[0])
    dense_calls(4096, range(17, 16385, 48))
    assert compiled[0] == at_use
    assert compiled[1]


def contiguous_call(experts, n, k, rows, is_psum, hint):
    weight = [part.repeat(experts, 1, 1) for part in pair(n, k, (128, 128))]
    out, layout = empty(rows, n, dtype=torch.bfloat16), empty(experts if is_psum else rows, dtype=torch.int32)
    options = {"use_psum_layout": is_psum, "expected_m_for_psum_layout": hint}
    compat.m_grouped_fp8_gemm_nt_contiguous(pair(rows, k, (1, 128)), weight, out, layout, **options)


@pytest.mark.parametrize(("weight", "swept"), [((4, 7168, 2048), (False, None)), ((256, 512, 7168), (True, 8))])
def test_prefix_sums_are_foreseen_with_a_hint_and_without(compiled, weight, swept):
    for blocks in range(1, foresight.SWEEP_LENGTH + 1):
        contiguous_call(*weight, 128 * blocks, *swept)
    at_use = set(compiled[0])
    for rows in (256, 512, 1024):
        for hint in (None, 2, 112):
            contiguous_call(*weight, rows, True, hint)
    assert compiled[0] == at_use


def test_a_foreseen_call_that_is_slow_or_fails_troubles_nobody(compiled, caplog):
    """The fixture has strict mode on."""

    def planner(plan, x, _weight):
        if x.shape[0] > foresight.SWEEP_LENGTH:
            plan.miss_tuned_path("it is long", "Shorten it")
            foreseen.append(x.shape[0])
            assert x.shape[0] == 100, "a planner's own fault"
        return ()

    def sequels(swept, views, options):
        return [foresight.Sequel(swept, [views[1]._replace(shape=(rows,)), views[1]], ()) for rows in (99, 100)]

    foreseen = []
    swept = operation.Operation("swept", ("x", "w"), planner, foresight=foresight.Foresight(1, sequels))
    for rows in range(1, foresight.SWEEP_LENGTH + 1):
        swept((empty(rows), empty(4)))
    assert (foreseen, caplog.text) == ([99, 100], "")
