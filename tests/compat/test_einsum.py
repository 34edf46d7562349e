import pytest
import torch

import anygemm
from anygemm import compat
from oracle import Guarded, aligned, assert_within, exact_values, random_pair, random_values
from planning import empty, plan

PER_HEAD = ("bhr,hdr->bhd", "bhd,hdr->bhr", "bhd,bhr->hdr")
SUMMED = "bmk,bnk->mn"
# The blocks of a and of b, along their own axes, and the recipe that names them.
FP8_BLOCKS = {
    PER_HEAD[0]: ((1, 1, 128), (1, 128, 128), (1, 128, 128)),
    PER_HEAD[1]: ((1, 1, 128), (1, 128, 128), (1, 128, 128)),
    PER_HEAD[2]: ((128, 1, 1), (128, 1, 1), (1, 1, 128)),
}


def shapes(expr, sizes):
    return [[sizes[axis] for axis in axes] for axes in expr.replace("->", ",").split(",")]


def run(einsum, expr, operands, values, dtype=torch.bfloat16, addend=None, **options):
    left, right = (each.double() for each in values)
    exact = torch.einsum(expr, left, right)
    d, held = Guarded(exact.shape, dtype, left.device), random_values(exact.shape, left.device, 3, dtype)
    c = d.tensor.copy_(held) if addend == "d" else held.clone() if addend else None
    assert einsum(expr, *operands, d.tensor, c, **options) is None
    d.check()
    exact = exact + held if addend else exact
    assert_within(d.tensor, exact, exact.abs() / 128 + 0.005 * torch.einsum(expr, left.square(), right.square()).sqrt())


def run_bf16(device, expr, sizes, *result, **options):
    operands = [aligned(random_values(shape, device, seed)) for seed, shape in enumerate(shapes(expr, sizes)[:2])]
    run(compat.einsum, expr, operands, operands, *result, **options)


def run_fp8(device, expr, sizes, *result):
    *blocks, recipe = FP8_BLOCKS[expr]
    operands = [random_pair(shapes(expr, sizes)[i], blocks[i], device, i) for i in range(2)]
    run(compat.fp8_einsum, expr, operands, list(map(exact_values, operands, blocks)), *result, recipe=recipe)


@pytest.mark.parametrize("expr", PER_HEAD)
@pytest.mark.parametrize(("heads", "result"), [(3, ()), (2, (torch.float32, "d")), (1, (torch.bfloat16, "apart"))])
def test_a_product_for_each_head_needs_no_copy(device, expr, heads, result):
    with anygemm.override(strict=True):
        run_bf16(device, expr, {"b": 21, "h": heads, "d": 40, "r": 72}, *result)


@pytest.mark.parametrize(
    ("batches", "k", "result"), [(3, 128, ()), (17, 40, (torch.float32, "d")), (0, 64, (torch.float32, "apart"))]
)
def test_a_sum_of_products(device, batches, k, result):
    with anygemm.override(strict=True):
        run_bf16(device, SUMMED, {"b": batches, "m": 20, "n": 24, "k": k}, *result)


@pytest.mark.parametrize("result", [(), (torch.float32, "d")])
def test_through_cublaslt(device, result):
    run_bf16(device, PER_HEAD[0], {"b": 5, "h": 2, "d": 16, "r": 32}, *result, use_cublaslt=True)


@pytest.mark.parametrize(("deterministic", "step"), [(False, "TorchCall"), (True, "KernelCall")])
def test_deterministic_mode_keeps_our_kernels(deterministic, step):
    tensors = [empty(*shape, dtype=torch.bfloat16) for shape in ((4, 2, 64), (2, 32, 64), (4, 2, 32))]
    planned = plan(compat.einsum, PER_HEAD[0], *tensors, use_cublaslt=True, changes={"deterministic": deterministic})
    assert [type(each).__name__ for each in planned.steps] == [step]


@pytest.mark.parametrize(
    ("expr", "heads", "result"),
    [(PER_HEAD[0], 2, ()), (PER_HEAD[0], 1, ()), (PER_HEAD[1], 2, ()), (PER_HEAD[2], 2, (torch.float32, "d"))],
)
def test_fp8(device, expr, heads, result):
    run_fp8(device, expr, {"b": 133 if expr == PER_HEAD[2] else 5, "h": heads, "d": 136, "r": 144}, *result)


@pytest.mark.parametrize("tokens", [0, 5])
def test_vllms_strides_need_no_copy(device, tokens):
    (expr, *_), blocks = PER_HEAD, FP8_BLOCKS[PER_HEAD[0]][:2]
    a, b = random_pair((tokens, 3, 256), blocks[0], device), random_pair((3, 40, 256), blocks[1], device, 1)
    data = a[0].new_empty_strided(a[0].shape, (256, tokens * 256, 1)).copy_(a[0])
    scales = a[1].new_empty_strided(a[1].shape, (1, 16, 8)).copy_(a[1])
    values = exact_values(a, blocks[0]), exact_values(b, blocks[1])
    with anygemm.override(strict=True):
        run(compat.fp8_einsum, expr, ((data, scales), b), values, use_128x4_sfd_layout=False)


@pytest.mark.gpu
@pytest.mark.parametrize("expr", PER_HEAD)
@pytest.mark.parametrize("multiply", [run_bf16, run_fp8])
@pytest.mark.parametrize(
    ("sizes", "result"),
    [
        ({"b": 700, "h": 8, "d": 1024, "r": 528}, ()),
        ({"b": 4, "h": 128, "d": 128, "r": 512}, (torch.float32, "d")),
        ({"b": 130, "h": 40, "d": 136, "r": 272}, (torch.bfloat16, "apart")),
    ],
)
def test_several_waves(device, multiply, expr, sizes, result):
    multiply(device, expr, sizes, *result)


@pytest.mark.gpu
def test_a_long_sum_of_products(device):
    run_bf16(device, SUMMED, {"b": 1029, "m": 128, "n": 384, "k": 128}, torch.float32, "d")


_PAIR = random_pair((4, 2, 128), (1, 1, 128), "cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"expr": SUMMED}, "expr to be one of 'bhr,hdr->bhd'"),
        ({"b": random_pair((3, 8, 128), (128, 128), "cpu")}, r"b to have shape \[h = 2, d, r = 128\], got \[3, 8"),
        ({"a": (_PAIR[0][0], _PAIR[1])}, r"a to have shape \[b, h, r\]"),
        ({"a": (_PAIR[0], _PAIR[1][0])}, "scales of a as hbr to have 3 dimensions"),
        ({"a": (_PAIR[0], _PAIR[1][..., 0].T)}, "scales of a as hbr to have 3 dimensions"),
        ({"d": torch.empty(2, 4, 8)}, r"d to have shape \[4, 2, 8\]"),
        ({"d": _PAIR}, "does not support an FP8 result"),
        ({"use_128x4_sfd_layout": True}, "use_128x4_sfd_layout to be False"),
        ({"epilogue": "identity"}, "epilogue to be None"),
    ],
)
def test_refusals(change, message):
    b = random_pair((2, 8, 128), (128, 128), "cpu")
    with pytest.raises(anygemm.ArgumentError, match=message):
        compat.fp8_einsum(**{"expr": PER_HEAD[0], "a": _PAIR, "b": b, "d": torch.empty(4, 2, 8), **change})
