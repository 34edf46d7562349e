"""The engines' calls on meta tensors, with the compiler and the driver replaced by a record of what they are asked."""

import sys
import types

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.engines import compile_ahead
from anygemm.engines.compile_ahead import WARM_UP_CALLS
from anygemm.models import calls
from anygemm.models.layers import Indexer
from anygemm.models.layouts import Logits
from anygemm.models.tensors import Tensors
from anygemm.runtime import compile_mode, compiler, operation, program
from anygemm.runtime.program_cache import ProgramCache
from benchmarks.replay_engines import ENGINES, traffic
from benchmarks.replay_layer import Rank
from planning import empty, pair


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that were compiled at their use, and those that were compiled ahead."""
    at_use, ahead = set(), set()

    def prepare(step, plan, *_):
        at_use.update({compiler.variant(step, plan.device)} - ahead)
        return lambda *_: None

    def note_ahead(kernels, device):
        ahead.update({compiler.variant(call, device) for call in kernels} - at_use)

    monkeypatch.setattr(program, "_prepare", prepare)
    monkeypatch.setattr(compiler, "compile_ahead", note_ahead)
    monkeypatch.setattr(operation, "_programs", ProgramCache())
    monkeypatch.setattr(compile_mode, "_seen", set())
    monkeypatch.setattr(compile_ahead, "_calls_by_weight", {})
    with settings.scoped(target=TARGETS["sm90"], backend=None, arch=None, strict=True, compile_ahead=True):
        yield at_use, ahead


@pytest.mark.parametrize("name", ENGINES)
def test_serving_compiles_nothing_after_the_warm_up(compiled, name):
    engine = ENGINES[name](Rank(torch.device("meta")))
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
        dense_calls(n, [*range(1, WARM_UP_CALLS)] * 2)
    assert not compiled[1]


def test_one_shape_under_many_sm_budgets_is_no_sweep(compiled):
    for sms in range(1, 2 * WARM_UP_CALLS):
        with anygemm.override(num_sms=sms):
            dense_calls(4096, [64])
    assert len(compiled[0]) == 1
    assert not compiled[1]


def test_a_sweep_waits_for_no_other_kernel_when_that_is_turned_off(compiled):
    with anygemm.override(compile_ahead=False):
        dense_calls(4096, range(1, 2 * WARM_UP_CALLS))
    assert compiled[0]
    assert not compiled[1]


@pytest.mark.parametrize("engine", [None, "vllm", "aphrodite", "sglang"])
def test_by_default_only_an_engine_waits_for_other_kernels(compiled, monkeypatch, engine):
    for name in ("vllm", "aphrodite", "sglang"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name) if name == engine else None)
    with anygemm.override(compile_ahead=None):
        dense_calls(4096, range(1, 2 * WARM_UP_CALLS))
    assert bool(compiled[1]) == bool(engine)


def test_the_start_of_a_sweep_brings_the_kernels_of_the_rest(compiled):
    dense_calls(4096, range(1, WARM_UP_CALLS + 1))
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
def test_prefix_sums_are_predicted_with_a_hint_and_without(compiled, weight, swept):
    for blocks in range(1, WARM_UP_CALLS + 1):
        contiguous_call(*weight, 128 * blocks, *swept)
    at_use = set(compiled[0])
    for rows in (256, 512, 1024):
        for hint in (None, 2, 112):
            contiguous_call(*weight, rows, True, hint)
    assert compiled[0] == at_use


@pytest.mark.parametrize(("fp8_fp4_names", "compressed"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("arch", [None, 80])
def test_decoding_brings_the_kernels_of_prefill(compiled, fp8_fp4_names, compressed, arch):
    layer, logits = Indexer("indexer", 64, 128, 2048), Logits(fp8_fp4_names, compressed)
    with anygemm.override(arch=arch):
        for requests in range(1, WARM_UP_CALLS + 1):
            calls.paged_mqa_logits(Tensors(), layer, calls.Batch(requests, context=4096), logits)()
        at_use = set(compiled[0])
        calls.mqa_logits(Tensors(), layer, calls.Batch(0, 3000, 9000), logits)()
    assert compiled[0] == at_use


def test_a_predicted_call_that_is_slow_or_fails_troubles_nobody(compiled, caplog, monkeypatch):
    """The fixture has strict mode on."""

    def planner(plan, x, *_):
        if x.shape[0] > WARM_UP_CALLS:
            plan.miss_tuned_path("it is long", "Shorten it")
            predicted.append(x.shape[0])
            assert x.shape[0] == 100, "a planner's own fault"
        return ()

    def predict(call):
        x, *rest = call.views
        return [compile_ahead._same_operation(call, [x._replace(shape=(rows,)), *rest], ()) for rows in (99, 100)]

    predicted = []
    monkeypatch.setitem(compile_ahead._PREDICTORS, "swept", predict)
    swept = operation.Operation("swept", ("x", "scales", "weight"), planner)
    for rows in range(1, WARM_UP_CALLS + 1):
        swept((empty(rows), empty(1), empty(4)))
    assert (predicted, caplog.text) == ([99, 100], "")
