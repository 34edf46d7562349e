import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._inductor import config as inductor_config
from torch.fx.experimental import _config as shape_config

import anygemm
from anygemm import compat
from anygemm.runtime.operation import Operation, record_plans
from calls import CALLS, K, N, call, floats, integers, tensors_of, tokens, weight
from oracle import same_bits

ROW_COUNTS = (11, 256)  # The second is a multiple of every tile and alignment.


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch.compiler.reset()
    with shape_config.patch(use_duck_shape=False):  # Sizes that are equal in the first call are not one size.
        yield


class OpChecker(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if str(target).startswith("anygemm."):
            torch.library.opcheck(target, args, test_utils=["test_schema", "test_faketensor"])
        return super().call_function(target, args, kwargs)


def opcheck_backend(graph, _):
    """Run the graph as it is, and check our ops in the first run."""
    first = [OpChecker(graph).run]
    return lambda *inputs: first.pop()(*inputs) if first else graph(*inputs)


def fix_constant_sizes(first, other):
    """As in a model, and several times faster to trace."""
    for tensor, other_tensor in zip(tensors_of(first), tensors_of(other), strict=True):
        for axis in range(tensor.ndim):
            if tensor.shape[axis] == other_tensor.shape[axis]:
                torch._dynamo.mark_static(tensor, axis)


def assert_compiles_once(make, backend, row_counts=ROW_COUNTS):
    """The results and every argument must end up as in an eager call, at each row count, from the first one's graph."""
    calls = [make(rows) for rows in row_counts]
    fix_constant_sizes(calls[0], calls[1])
    compiled = torch.compile(calls[0].function, backend=backend, fullgraph=True, dynamic=True)
    for rows, (function, our_args, our_kwargs) in zip(row_counts, calls, strict=True):
        _, args, kwargs = make(rows)
        expected = function(*args, **kwargs)
        with torch.compiler.set_stance("default" if rows == row_counts[0] else "fail_on_recompile"):
            actual = compiled(*our_args, **our_kwargs)
        for given in (kwargs, our_kwargs):
            given.pop("workspace", None)
        assert type(actual) is type(expected)
        pairs = zip(tensors_of(actual, our_args, our_kwargs), tensors_of(expected, args, kwargs), strict=True)
        for ours, theirs in pairs:
            assert same_bits(ours, theirs)
            assert ours.stride() == theirs.stride()


def test_the_table_calls_every_operation():
    with record_plans() as plans:
        for function, args, kwargs in (make(ROW_COUNTS[0]) for make in CALLS.values()):
            function(*args, **kwargs)
    defined = {each.name for each in gc.get_objects() if type(each) is Operation} - {"probe"}
    defined -= {"dispatch", "combine"}  # They break the graph, which tests/parallel checks.
    assert defined - {plan.operation for plan in plans} == set()


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_row_count(name):
    assert_compiles_once(CALLS[name], opcheck_backend)


def mlp(x, w13, w2):
    gate_up = anygemm.linear(anygemm.quantize(x), w13)
    return anygemm.linear(anygemm.activate(gate_up, activation=anygemm.SwiGLU(clamp=7.0)), w2)


def as_transformers_does(x, b):
    d = x.new_empty(x.shape[0], N)
    compat.fp8_fp4_gemm_nt(compat.per_token_cast_to_fp8(x, use_ue8m0=False), b, d)
    return d


CHAINS = {
    "mlp": lambda m: call(mlp, floats(m, K), *(anygemm.quantize(floats(*n), (128, 128)) for n in [(256, K), (N, 128)])),
    "transformers": lambda m: call(as_transformers_does, floats(m, K), weight()),
}


@pytest.mark.compiler
@pytest.mark.parametrize("name", [*CHAINS, "linear, out", "fp8_gemm_nt", "moe, workspace"])
def test_under_inductor(name):
    with inductor_config.patch(compile_threads=1):
        assert_compiles_once((CHAINS | CALLS)[name], "inductor")


def test_fp8_is_written_through_its_bytes():
    assert_compiles_once(CALLS["gather_keys, out"], "aot_eager")


def test_c_may_overlap_d():
    def shifted(a, b, rows):
        compat.fp8_gemm_nt(a, b, rows[1:], rows[:-1])

    assert_compiles_once(lambda m: call(shifted, tokens(m), weight(), floats(m + 1, N)), "aot_eager")


def test_the_alignment_is_read_where_the_call_stands():
    def with_alignment(a, b, d, ends):
        compat.set_mk_alignment_for_contiguous_layout(1)
        compat.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ends, use_psum_layout=True)
        compat.set_mk_alignment_for_contiguous_layout(128)

    assert_compiles_once(lambda m: call(with_alignment, tokens(m), weight(2), floats(m, N), integers([5, m])), "eager")


def test_rows_may_depend_on_the_data():
    def positive_rows(x, b):
        return anygemm.linear(anygemm.quantize(x[x[:, 0] > 0]), b)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_compiles_once(lambda m: call(positive_rows, floats(m, K), weight()), "aot_eager")


def test_settings_are_read_when_the_graph_runs():
    compiled = torch.compile(anygemm.linear, backend="eager", fullgraph=True)
    arguments = tokens(5), weight()
    compiled(*arguments)
    with anygemm.override(backend="reference", num_sms=3), record_plans() as plans:
        compiled(*arguments)
    assert [(plan.backend, plan.settings.num_sms) for plan in plans] == [("reference", 3)]


def test_a_numpy_option_breaks_the_graph_and_works():
    logits = floats(5, 50)
    indices = torch.compile(anygemm.select_topk, backend="eager")(logits, np.int64(3))
    assert torch.equal(indices, anygemm.select_topk(logits, 3))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: call(anygemm.linear, floats(5, 128), weight()), anygemm.ArgumentError, "expected x to have 384"),
        (lambda: call(anygemm.linear, floats(5, K), (weight()[0], 1)), RuntimeError, "scales of weight to be a tensor"),
        (lambda: call(anygemm.select_topk, floats(5, 50), -1), RuntimeError, "expected k to be an integer"),
    ],
)
def test_errors_name_the_argument(make, error, message):
    function, args, _ = make()
    with pytest.raises(error, match=message):
        torch.compile(function, backend="eager", fullgraph=True)(*args)


def test_a_graph_means_the_same_in_another_process():
    graphs, gate_up, activation = [], floats(5, 256).cpu(), anygemm.SiTU(alpha=0.8)
    with anygemm.override(backend="reference"):
        compiled = torch.compile(anygemm.activate, backend=lambda graph, _: graphs.append(graph) or graph)
        data, _ = compiled(gate_up, activation=activation)
    script = f"""import torch, anygemm\n{graphs[0].code}
print(forward(None, torch.tensor({gate_up.tolist()}).bfloat16())[0].tolist())"""
    environment = os.environ | {"ANYGEMM_BACKEND": "reference"}
    printed = subprocess.run(
        [sys.executable], input=script, env=environment, capture_output=True, text=True, check=True
    )
    assert printed.stdout.strip() == str(data.tolist())
