"""Grouped weights whose rows and scales are stored out of order, on every back end."""

import pytest
import torch

import anygemm
from anygemm.formats.operands import describe_operand
from anygemm.gemm.grouped import plan_grouped
from anygemm.gemm.problem import Groups, RowOrder, Unscaled
from anygemm.runtime.operation import Operation
from fp4 import fp4_values, random_fp4
from oracle import FP8, Guarded, assert_plain_product, exact_values, random_pair, random_values
from orders import in_columns, interleaved, shuffled, words
from planning import empty, plan

CASES = {
    "FP8, only the data": ("blocks", RowOrder(8)),
    "FP8, alternating blocks": ("blocks", RowOrder(8, 128)),
    "MXFP8, gates and ups": ("mxfp8", RowOrder(8, 8, True)),
    "MXFP8, only shuffled": ("mxfp8", RowOrder(0, 0, True)),
    "MXFP4, gates and ups": ("mxfp4", RowOrder(8, 8, True)),
    "MXFP4, only shuffled": ("mxfp4", RowOrder(0, 0, True)),
    "MXFP4 that cannot be folded": ("wide mxfp4", RowOrder(8, 8, True)),
    "BF16": ("bf16", RowOrder(8)),
}
ALIGNMENT = 16


def _plan(plan, x, x_scales, data, scales, ends, out, order, hint):
    a, b = (
        Unscaled(values) if factors is None else describe_operand("probe", "operand", values, factors)
        for values, factors in ((x, x_scales), (data, scales))
    )
    plan_grouped(plan, ("x", "weight"), a, b, out, Groups("ends", ends, ALIGNMENT, hint), order=order)
    return ()


multiply = Operation("probe", ("x", "x_scales", "data", "scales", "ends", "out"), _plan, ("x_scales", "scales"))


def stored_weight(form, order, shape, device):
    """The data and the scales as they are stored, and the values in checkpoint order."""
    if form == "bf16":
        values = random_values(shape, device, seed=1)
        return interleaved(values), None, values
    if "fp4" in form:
        data, scales = random_fp4(shape, device, spread="wide" if "wide" in form else "close")
        values = fp4_values((data, scales))
    else:
        block = (128, 128) if form == "blocks" else (1, 32)
        data, scales = random_pair(shape, block, device, seed=1, power_of_two=form != "blocks")
        values = exact_values((data, scales), block)
    if order.scale_run:
        scales = in_columns(interleaved(scales, 1 if form == "blocks" else 8))
    if order.shuffles_scales:
        scales = in_columns(shuffled(words(scales.contiguous())))
    return interleaved(data) if order.data_run else data, scales, values


def assert_reads_in_order(device, case, counts, n, k, hint, spaced=False):
    form, order = CASES[case]
    data, scales, values = stored_weight(form, order, (len(counts), n, k), device)
    if spaced:
        data = torch.cat([data.view(torch.uint8)] * 2, 1).view(data.dtype)[:, :n]
    starts = [sum(-(-count // ALIGNMENT) * ALIGNMENT for count in counts[:expert]) for expert in range(len(counts))]
    ends = [start + count for start, count in zip(starts, counts, strict=True)]
    x = (random_values((ends[-1], k), device), None) if form == "bf16" else random_pair((ends[-1], k), (1, 128), device)
    out = Guarded((ends[-1], n), torch.bfloat16, device)
    multiply((*x, data, scales, torch.tensor(ends, dtype=torch.int32, device=device), out.tensor), order, hint)
    out.check()
    tokens = x[0] if form == "bf16" else exact_values(x, (1, 128))
    for start, end, weight in zip(starts, ends, values, strict=True):
        assert_plain_product(out.tensor[start:end], tokens[start:end], weight)


@pytest.mark.parametrize("case", CASES)
def test_the_product_is_in_checkpoint_order(device, case):
    assert_reads_in_order(device, case, [0, 5], 512, 256, hint=5)


@pytest.mark.parametrize("case", ["FP8, alternating blocks", "MXFP4, gates and ups", "BF16"])
def test_tall_tiles_and_an_odd_number_of_blocks(device, case):
    assert_reads_in_order(device, case, [40], 768, 256, hint=1024)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("rows", [20, 100, 1000])
def test_many_tiles(device, case, rows):
    assert_reads_in_order(device, case, [rows, 0, 1, 2 * rows + 3] * 4, 1536, 1152, hint=rows)


def test_experts_may_lie_apart(device):
    assert_reads_in_order(device, "FP8, only the data", [2, 3], 256, 128, hint=2, spaced=True)


def planned(data, scales, order):
    (experts, n, k) = data.shape
    x = empty(64, k, dtype=FP8), empty(64, k // 128)
    tensors = *x, data, scales, empty(experts, dtype=torch.int32), empty(64, n, dtype=torch.bfloat16)
    return plan(multiply, tensors, order, 8)


def test_hopper_copies_only_experts_that_lie_apart():
    data, scales = empty(8, 1024, 256, dtype=FP8), empty(8, 8, 2)
    in_place = planned(data, scales, RowOrder(8, 128))
    assert (in_place.backend, in_place.buffers, in_place.slow_paths) == ("hopper", [], [])
    assert "lie apart" in planned(data[:, :512], scales[:, :4], RowOrder(8, 128)).slow_paths[0]


@pytest.mark.parametrize(("n", "order"), [(384, RowOrder(8)), (192, RowOrder(0, 0, True))])
def test_rows_must_fill_whole_runs(n, order):
    with pytest.raises(anygemm.ArgumentError, match="rows, as they are stored out of order"):
        planned(empty(2, n, 128, dtype=FP8), empty(2, n, 1), order)
