import pytest
import torch

import anygemm
from anygemm import compat
from oracle import Guarded, assert_product, random_pair
from planning import empty, pair, plan

TOKEN, TILE = (1, 128), (128, 128)
ON_GPU = pytest.mark.gpu


@pytest.mark.parametrize(
    ("m", "heads", "splits", "k", "dtype"),
    [
        (70, 2, (64, 8, 64), 128, torch.bfloat16),
        (3, 2, (64, 64, 128), 1024, torch.bfloat16),
        (3, 3, (5, 1, 3), 100, torch.float32),
        (3, 2, (0, 8, 64), 128, torch.bfloat16),
        (3, 2, (64, 8, 0), 128, torch.float16),
        (3, 2, (8, 0, 8), 128, torch.bfloat16),
        (3, 2, (8, 2, 4), 0, torch.bfloat16),
        pytest.param(2000, 32, (128, 64, 128), 512, torch.bfloat16, marks=ON_GPU),
        pytest.param(130, 5, (192, 8, 64), 4096, torch.float32, marks=ON_GPU),
    ],
)
def test_the_middle_of_each_head_is_untouched(device, m, heads, splits, k, dtype):
    left, middle, right = splits
    a, b = random_pair((m, k), TOKEN, device), random_pair((heads * (left + right), k), TILE, device, 1)
    d = Guarded((m, heads * sum(splits)), dtype, device)
    compat.fp8_gemm_nt_skip_head_mid(a, b, d.tensor, list(splits))
    d.check()
    lefts, middles, rights = d.tensor.view(m, heads, -1).split([left, middle, right], 2)
    assert middles.isnan().all()
    assert_product(torch.cat([lefts, rights], 2).flatten(1), a, b, TOKEN, TILE)


@pytest.mark.parametrize(("splits", "backend"), [((128, 64, 128), "hopper"), ((96, 64, 160), "portable")])
def test_hopper_says_when_it_cannot_store_the_heads(splits, backend):
    operands = pair(64, 512, TOKEN), pair(512, 512, TILE), empty(64, 640, dtype=torch.bfloat16)
    planned = plan(compat.fp8_gemm_nt_skip_head_mid, *operands, splits)
    assert (planned.backend, len(planned.slow_paths)) == (backend, backend == "portable")


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ((8, 8), r"head_splits to be \(left, middle, right\)"),
        ((8, -1, 8), "each of head_splits"),
        ((0, 8, 0), "sum divides N = 32"),
        ((8, 8, 4), "sum divides N = 32"),
        ((8, 4, 8), r"d to have shape \[4, 40\]"),
    ],
)
def test_refusals(splits, message):
    a, b = random_pair((4, 128), TOKEN, "cpu"), random_pair((32, 128), TILE, "cpu")
    with pytest.raises(anygemm.ArgumentError, match=message):
        compat.fp8_gemm_nt_skip_head_mid(a, b, torch.empty(4, 48), splits)
