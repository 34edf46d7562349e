"""The BF16 GEMMs, dense and with grouped rows."""

import inspect

import pytest
import torch

import anygemm
from anygemm import compat
from groups import KINDS, grouped_operands
from oracle import Guarded, aligned, assert_plain_product, random_values, restride, same_bits
from planning import empty, plan

ORDERS = ("nt", "nn", "tn", "tt")


def run(device, order, m, n, k, dtype=torch.bfloat16, addend=None, alpha=None, strides=None, layout=aligned):
    """Each operand is contiguous along its last axis, so the order is also that of the memory."""
    a, b = random_values((m, k), device, 1), random_values((n, k), device, 2)
    d, held = Guarded((m, n), dtype, device, strides), random_values((m, n), device, 3, dtype)
    c = d.tensor.copy_(held) if addend == "d" else held.clone() if addend else None
    operands = layout(a.T if order[0] == "t" else a), layout(b.T if order[1] == "n" else b)
    assert getattr(compat, f"bf16_gemm_{order}")(*operands, d.tensor, c, alpha=alpha) is None
    d.check()
    assert_plain_product(d.tensor, a.double() * (1 if alpha is None else alpha), b, held if addend else None)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("m", "n", "k"), [(5, 72, 200), (131, 136, 77), (1, 1, 1)])
def test_each_order_with_ragged_sizes(device, order, m, n, k):
    with anygemm.override(strict=True):
        run(device, order, m, n, k)


@pytest.mark.parametrize(
    ("m", "k", "dtype", "addend", "alpha", "strides"),
    [
        (70, 128, torch.float32, "d", None, None),
        (70, 128, torch.float32, "d", -0.3, None),
        (70, 128, torch.bfloat16, "apart", 2, None),
        (3, 1100, torch.float16, "d", 0.25, (1, 5)),
        (3, 64, torch.bfloat16, None, 0.0, (43, 1)),
        (3, 0, torch.float32, "apart", 3.0, None),
        (0, 64, torch.bfloat16, None, None, None),
    ],
)
def test_addends_alpha_and_outputs(device, m, k, dtype, addend, alpha, strides):
    run(device, "nt", m, 40, k, dtype, addend, alpha, strides)


@pytest.mark.parametrize("layout", ["odd rows", "shifted", "stepped"])
def test_operands_that_must_be_copied(device, layout):
    run(device, "nn", 9, 24, 70, layout=lambda matrix: restride(matrix, layout))


def test_a_copy_is_not_silent():
    a, b = empty(8, 70, dtype=torch.bfloat16), empty(16, 72, dtype=torch.bfloat16)[:, :70]
    (warning,) = plan(compat.bf16_gemm_nt, a, b, empty(8, 16)).slow_paths
    assert warning.startswith("a has no contiguous, 16-byte aligned runs")


@pytest.mark.gpu
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("m", "n", "k", "options"),
    [
        (2500, 4104, 1000, {}),
        (4096, 2048, 512, {"dtype": torch.float32, "addend": "d", "alpha": 0.5}),
        (1001, 1003, 333, {"addend": "apart"}),
        (128, 256, 7168, {"dtype": torch.float32, "alpha": -2.0}),
        (32, 4096, 4100, {"addend": "d"}),
        (7, 2112, 2048, {}),
    ],
)
def test_several_waves_and_split_sums(device, order, m, n, k, options):
    run(device, order, m, n, k, **options)


def test_one_hot_rows_come_out_exactly(device):
    b, d = random_values((72, 40), device), torch.empty(72, 40, dtype=torch.bfloat16, device=device)
    compat.bf16_gemm_nn(torch.eye(72, dtype=torch.bfloat16, device=device), b, d)
    assert same_bits(d, b)


def test_deterministic_rows_do_not_depend_on_the_batch(device):
    n, k, batches = (2048, 2048, (1, 17, 257, 4000)) if device.type == "cuda" else (24, 1088, (1, 17, 130))
    x, weight = random_values((batches[-1], k), device), random_values((n, k), device, 1)
    compat.use_deterministic_algorithms(True)
    first, *others = results = [torch.empty(m, n, device=device) for m in batches]
    for d in results:
        compat.bf16_gemm_nn(x[: len(d)], weight.T, d)
    assert all(same_bits(first[0], d[0]) for d in others)
    assert_plain_product(results[-1], x, weight)


def run_grouped(device, kind, counts, n, k, order="nt", alignment=128):
    case = grouped_operands(kind, counts, n, k, device, alignment=alignment, spare=3)
    a, b = (case.x[0].float() / 64).bfloat16(), random_values(case.weight[0].shape, device)  # Dead rows stay NaN.
    a = a.masked_fill(case.x[1][..., :1].isnan(), torch.nan)
    d, operands = (
        Guarded(case.out_shape, torch.bfloat16, device),
        (aligned(a, order[0] == "t"), aligned(b, order[1] == "n")),
    )
    compat.set_mk_alignment_for_contiguous_layout(alignment)
    if kind == "counts":
        compat.m_grouped_bf16_gemm_nt_masked(*operands, d.tensor, case.layout, sum(counts) // len(counts))
    elif order[1] == "n":
        gemm = compat.m_grouped_bf16_gemm_nn_contiguous
        gemm(operands[0], operands[1].mT, d.tensor, case.layout, use_psum_layout=kind == "ends")
    else:
        compat.m_grouped_bf16_gemm_nt_contiguous(*operands, d.tensor, case.layout, use_psum_layout=kind == "ends")
    d.check()
    for expert, first, end, reach in case.runs:
        x, rows = (a[expert], d.tensor[expert]) if kind == "counts" else (a, d.tensor)
        assert_plain_product(rows[first:end], x[first:end], b[expert])
        assert (rows[end:reach] == 0).all()


@pytest.mark.parametrize(
    ("kind", "order"), [*((kind, order) for kind in KINDS for order in ORDERS[:2]), ("counts", "tn"), ("ends", "tt")]
)
def test_grouped_rows(device, kind, order):
    run_grouped(device, kind, [70, 0, 3], 40, 72, order, alignment=32)


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["nt", "nn", "tt"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("counts", "n", "k"), [([900, 0, 1500, 129], 2056, 520), ([g * 7 % 30 * (g % 3) for g in range(70)], 392, 1024)]
)
def test_grouped_rows_in_several_waves(device, kind, order, counts, n, k):
    run_grouped(device, kind, counts, n, k, order)


def test_signatures_and_aliases():
    def names(function):
        return " ".join(inspect.signature(function).parameters)

    contiguous = "a b d grouped_layout compiled_dims use_psum_layout ensure_zero_padding"
    assert {names(getattr(compat, f"bf16_gemm_{order}")) for order in ORDERS} == {
        "a b d c compiled_dims alpha epilogue"
    }
    assert names(compat.m_grouped_bf16_gemm_nt_contiguous) == f"{contiguous} expected_m_for_psum_layout epilogue"
    assert names(compat.m_grouped_bf16_gemm_nn_contiguous) == f"{contiguous} epilogue"
    assert names(compat.m_grouped_bf16_gemm_nt_masked) == "a b d masked_m expected_m compiled_dims epilogue"
    assert compat.bf16_m_grouped_gemm_nt_masked is compat.m_grouped_bf16_gemm_nt_masked


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.zeros(4, 16)}, "a to have dtype torch.bfloat16, got torch.float32"),
        ({"b": (torch.zeros(8, 16), None)}, "b to be a tensor, got tuple"),
        ({"b": torch.zeros(8, 32).bfloat16()}, "b to have K = 16"),
        ({"a": torch.zeros(16).bfloat16()}, "a to have 2 dimensions"),
        ({"alpha": torch.ones(())}, "alpha to be a number"),
        ({"epilogue": "identity"}, "epilogue to be None"),
    ],
)
def test_refusals(change, message):
    operands = {"a": torch.zeros(4, 16).bfloat16(), "b": torch.zeros(8, 16).bfloat16(), "d": torch.empty(4, 8)}
    with pytest.raises(anygemm.ArgumentError, match=message):
        compat.bf16_gemm_nt(**operands | change)


def test_a_lazily_negated_c_at_ds_address_keeps_its_sign(device):
    a, b = (torch.ones(rows, 16, dtype=torch.bfloat16, device=device) for rows in (4, 8))
    d = torch.full((4, 8), 3.0, device=device)
    compat.bf16_gemm_nt(a, b, d, torch._neg_view(d))
    assert (d == 13).all()
