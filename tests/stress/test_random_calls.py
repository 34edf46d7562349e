"""Random calls of every operation on every back end, each held to its oracle."""

import functools
import math
import shlex

import pytest
import torch

import anygemm
from anygemm.runtime.backends import is_interpreting
from groups import KINDS
from indexing import many_sms
from stress import expert_draws, gemm_draws, indexer_draws
from stress.draws import Draw

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered:RuntimeWarning")

CALLS = 10_000
_BACKENDS = 4  # On Hopper.
# Those with the most kernels to compile come first, so that no worker is left with one at the end.
OPERATIONS = {
    function.__name__: function
    for function in (
        gemm_draws.linear,
        expert_draws.moe,
        gemm_draws.bf16_gemm,
        gemm_draws.ragged_linear,
        gemm_draws.fp4_linear,
        gemm_draws.fp4_grouped_linear,
        expert_draws.fp4_moe,
    )
}
OPERATIONS |= {f"grouped_linear_by_{kind}": functools.partial(gemm_draws.grouped_linear, kind) for kind in KINDS}
OPERATIONS |= {
    function.__name__: function
    for function in (
        gemm_draws.k_grouped_linear,
        gemm_draws.compat_k_grouped_gemm,
        gemm_draws.transposed_bf16_gemm,
        gemm_draws.bf16_masked_gemm,
        gemm_draws.fp8_einsum,
        gemm_draws.prenorm_gemm,
        indexer_draws.indexer_logits,
        indexer_draws.mx_indexer_logits,
        indexer_draws.paged_indexer_logits,
        indexer_draws.select_topk,
        indexer_draws.indexer_topk,
        indexer_draws.paged_indexer_topk,
        indexer_draws.sparse_attention,
        indexer_draws.store_keys,
        indexer_draws.gather_keys,
        expert_draws.permute,
        expert_draws.unpermute,
        expert_draws.activate,
        expert_draws.quantize,
        expert_draws.fp4_quantize,
        expert_draws.dequantize,
    )
}


def run_draw(operation, draw):
    """A small budget of SMs gives small shapes the large tiles and the many waves of large ones."""
    budget = {"num_sms": draw.choice((0, 0, 1, 2, 5, 16)), "pdl": draw.chance(0.5)}
    draw.calls.append(f"with {budget}")
    with anygemm.override(**budget), many_sms(draw.device, 3):
        OPERATIONS[operation](draw)


@pytest.fixture(params=OPERATIONS)
def operation(request):
    """A fixture, so that the tests are ordered by operation before back end."""
    return request.param


def test_random_calls(operation, device, is_full, first_seed, request):
    backend = request.node.callspec.params["device"]
    is_slow = is_interpreting() and backend != "reference"
    default = math.ceil(CALLS / _BACKENDS / len(OPERATIONS)) if is_full else 1 if is_slow else 3
    for seed in range(first_seed, first_seed + (request.config.getoption("--draws") or default)):
        draw = Draw(f"{backend}-{operation} {seed}", device, shrink=4 if is_slow else 1)
        try:
            run_draw(operation, draw)
        except Exception as error:
            command = f"pytest {shlex.quote(request.node.nodeid)} --first-seed {seed} --draws 1"
            raise AssertionError("\n".join([f"{error}", *draw.calls, f"To repeat it: {command}"])) from error


def overrun(x, out):
    out.as_strided((1,), (1,), out.storage_offset() + 2 * out.stride(0)).zero_()


def overrun_a_result(x, out):
    result = torch.empty_strided((3,), (1,), dtype=torch.int32, device=x.device)
    result.as_strided((4,), (1,)).fill_(-1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(overrun, "outside the output"), (overrun_a_result, "after a buffer"), (lambda x, out: x.neg_(), "an input")],
)
def test_a_stray_write_is_noticed(device, fault, message):
    draw = Draw(0, device)
    with pytest.raises(AssertionError, match=message):
        draw.run(fault, torch.ones(4), draw.output((2, 8)))
