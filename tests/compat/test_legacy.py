import pytest
import torch

import anygemm
import oracle
from anygemm.compat import legacy
from calls import floats, integers


def assert_product(out, left, right, addend=0):
    left, right = left.double(), right.double()
    exact = left @ right + addend
    oracle.assert_within(out, exact, exact.abs() / 128 + 0.005 * (left.square() @ right.square()).sqrt())


def rows_of(matrix, indices):
    return torch.cat([matrix, torch.zeros_like(matrix[:1])])[indices]


@pytest.mark.parametrize("order", ["nt", "nn"])
@pytest.mark.parametrize("is_fused", [False, True])
def test_rows_of_no_group_are_zero(device, order, is_fused):
    groups = integers([1] * 100 + [-1] * 156 + [0] * 128)
    chosen = integers([row * 7 % 51 - 1 for row in range(384)])
    tokens, weights = floats(50, 64), floats(2, 32, 64)
    a, b = rows_of(tokens, chosen), weights if order == "nt" else weights.mT.contiguous()
    d = oracle.Guarded((384, 32), torch.bfloat16, device)
    if is_fused:
        getattr(legacy, f"a_fused_m_grouped_bf16_gemm_{order}_contiguous_tl")(tokens, b, d.tensor, (groups, chosen))
    else:
        getattr(legacy, f"m_grouped_bf16_gemm_{order}_contiguous_tl")(a, b, d.tensor, groups)
    assert_product(d.tensor[:100], a[:100], weights[1].T)
    assert not d.tensor[100:256].any()
    assert_product(d.tensor[256:], a[256:], weights[0].T)
    d.check()


def test_explaining_clears_no_row():
    d = floats(128, 32).fill_(7)
    operands = floats(128, 64), floats(2, 32, 64)
    anygemm.explain(legacy.m_grouped_bf16_gemm_nt_contiguous_tl, *operands, d, integers([1] * 100 + [-1] * 28))
    assert (d == 7).all()


@pytest.mark.parametrize("indexed", ["a", "b"])
@pytest.mark.parametrize(("acc", "dtype"), [(False, torch.bfloat16), (True, torch.float32)])
def test_runs_along_k_may_lie_anywhere(device, indexed, acc, dtype):
    runs = [(130, 256), (40, 40), (0, 129)]
    chosen = integers([row * 7 % 51 - 1 for row in range(256)])
    tokens, other = floats(50, 32), floats(256, 48)
    other[129] = torch.nan
    step = 1 if indexed == "a" else -1
    before = floats(3, *(32, 48)[::step], dtype=dtype)
    d, handle = before.clone(), (chosen, *map(integers, zip(*runs, strict=True)))
    getattr(legacy, f"{indexed}_fused_k_grouped_bf16_gemm_tn_contiguous_tl")(*(tokens, other)[::step], d, handle, acc)
    left, right = (rows_of(tokens, chosen), other)[::step]
    for group, (first, end) in enumerate(runs):
        assert_product(d[group], left[first:end].T, right[first:end], before[group].double() if acc else 0)


def test_no_rows_give_zeros(device):
    d, handle = floats(2, 32, 48), (integers([]), integers([0, 0]), integers([0, 0]))
    legacy.a_fused_k_grouped_bf16_gemm_tn_contiguous_tl(floats(0, 32), floats(0, 48), d, handle, False)
    assert not d.any()


@pytest.mark.parametrize(
    ("handle", "message"),
    [
        (([0] * 8, [0]), r"handle to be \(k_indices, k_start, k_end\)"),
        (([0] * 7, [0], [7]), "k_indices to have 8 rows"),
        (([0] * 8, [0], [4, 8]), "k_end to be as long as k_start"),
        (([0] * 8, [0, 4], [4, 8]), "G = 2"),
    ],
)
def test_a_bad_handle_writes_nothing(handle, message):
    d = floats(1, 16, 16)
    with pytest.raises(anygemm.ArgumentError, match=message):
        legacy.a_fused_k_grouped_bf16_gemm_tn_contiguous_tl(
            floats(4, 16), floats(8, 16), d, [*map(integers, handle)], 0
        )
    assert torch.equal(d, floats(1, 16, 16))
