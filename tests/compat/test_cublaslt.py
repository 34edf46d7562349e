import pytest
import torch

import anygemm
import oracle
import planning
from anygemm import compat
from anygemm.core import settings
from anygemm.core.device import TARGETS
from calls import DEVICE, floats
from fp4 import fp4_values, random_fp4
from oracle import FP8

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def assert_product(out, left, right, addend=0):
    """PyTorch may round the product before it adds."""
    left, right = left.double(), right.double()
    product = left @ right
    allowed = (product.abs() + (product + addend).abs()) / 256 + 0.005 * (left.square() @ right.square()).sqrt()
    oracle.assert_within(out, product + addend, allowed)


@pytest.mark.parametrize("order", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(BF16, BF16), (BF16, FP32), (FP16, BF16), (FP32, FP32), (FP8, BF16), (FP8, FP32)]
)
@pytest.mark.parametrize("addend", ["none", "other", "d"])
def test_every_order_and_dtype(order, dtype, out_dtype, addend):
    left, right = floats(5, 64, dtype=dtype), floats(64, 48, dtype=dtype)
    a, b = left.T.contiguous() if order[0] == "t" else left, right.T.contiguous() if order[1] == "t" else right
    d = oracle.Guarded((5, 48), out_dtype, DEVICE, (56, 1) if addend == "other" else None)
    before = floats(5, 48, dtype=out_dtype)
    c = {"none": None, "other": before.clone(), "d": d.tensor}[addend]
    if addend == "d":
        c.copy_(before)
    getattr(compat, f"cublaslt_gemm_{order}")(a, b, d.tensor, c)
    assert_product(d.tensor, left, right, 0 if c is None else before.double())
    d.check()


def tiled_nvfp4(rows, k, seed):
    """A pair whose scales take every positive code and whose padding is NaN, and its values."""
    data, generator = random_fp4((rows, k), DEVICE, seed)[0], torch.Generator(DEVICE).manual_seed(seed)
    codes = torch.randint(127, (rows, -(-k // 16)), generator=generator, device=DEVICE, dtype=torch.uint8)
    tiles = codes.new_full((-(-rows // 128), -(-k // 64), 32, 4, 4), 0x7F)
    row, block = torch.arange(rows, device=DEVICE)[:, None], torch.arange(codes.shape[1], device=DEVICE)
    tiles[row // 128, block // 4, row % 32, row % 128 // 32, block % 4] = codes
    return (data.view(torch.int8), tiles), fp4_values((data, codes.view(FP8)), (1, 16))


@pytest.mark.parametrize("shape", [(130, 300, 160), (1, 7, 24), (0, 7, 64), (3, 7, 0)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_nvfp4_in_tiles(shape, dtype):
    (a, left), (b, right) = tiled_nvfp4(shape[0], shape[2], 1), tiled_nvfp4(shape[1], shape[2], 2)
    d, before = oracle.Guarded(shape[:2], dtype, DEVICE), floats(*shape[:2], dtype=dtype) * 1024
    compat.cublaslt_nvfp4_gemm_nt(a, (b[0], b[1].flatten().view(torch.int8)), d.tensor.copy_(before), d.tensor)
    assert_product(d.tensor, left, right.T, before.double())
    d.check()


def test_nvfp4_is_decoded_without_loss():
    b, values = tiled_nvfp4(200, 128, 1)
    one_hot = compat.per_token_cast_to_fp4(torch.eye(128, device=DEVICE), False)[0]  # Its values are 6.
    d = floats(128, 200, dtype=FP32)
    compat.cublaslt_nvfp4_gemm_nt((one_hot, torch.ones(1024, device=DEVICE).to(FP8)), b, d)
    assert torch.equal(d.double(), 6 * values.T)


def test_bad_nvfp4_is_refused():
    (data, tiles), d = tiled_nvfp4(8, 64, 1)[0], torch.ones(8, 8, device=DEVICE)
    for message, b in {
        "scales of b to have 512 bytes": (data, tiles.flatten()[:32]),
        "scales of b to have dtype": (data, tiles.float()),
        "data of b to have dtype": (data.view(FP8), tiles),
        "b to have K = 64": (data[:, :16], tiles),
    }.items():
        with pytest.raises(anygemm.ArgumentError, match=f"cublaslt_nvfp4_gemm_nt: .*{message}"):
            compat.cublaslt_nvfp4_gemm_nt((data, tiles), b, d)
    assert (d == 1).all()


def test_fp8_goes_to_fp8_cores_where_torch_allows():
    def steps(k, target):
        tensors = planning.empty(5, k, dtype=FP8), planning.empty(32, k, dtype=FP8), planning.empty(5, 32)
        return [step.summary for step in planning.plan(compat.cublaslt_gemm_nt, *tensors, target=target).steps]

    assert steps(64, "sm90") == ["multiply FP8 in PyTorch"]
    assert steps(60, "sm90") == steps(64, "sm80") == ["multiply into FP32 in PyTorch"]
    a, b, d = floats(5, 64, dtype=FP8), floats(32, 64, dtype=FP8), floats(5, 32)
    with settings.scoped(target=TARGETS["sm90"] if DEVICE.type == "cpu" else None):
        compat.cublaslt_gemm_nt(a, b, d)
    assert_product(d, a, b.T)


@pytest.mark.parametrize("out_dtype", [BF16, FP32])
def test_c_may_overlap_d_and_autocast_changes_nothing(out_dtype):
    a, b, memory = floats(6, 32), floats(8, 32), floats(7, 8, dtype=out_dtype)
    before = memory[:6].double()
    with torch.autocast(DEVICE.type, FP16):
        compat.cublaslt_gemm_nt(a, b, memory[1:], memory[:6])
    assert_product(memory[1:], a, b.T, before)


@pytest.mark.parametrize("dtype", [BF16, FP8, FP32])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 16), (3, 0, 16), (3, 16, 0)])
def test_empty_products(m, n, k, dtype):
    d = floats(m, n, dtype=FP32)
    compat.cublaslt_gemm_nt(floats(m, k, dtype=dtype), floats(n, k, dtype=dtype), d)
    assert not d.any()


@pytest.mark.parametrize("batch", [(), (3,)])
def test_symmetric_products(batch):
    x = floats(*batch, 20, 12).mT
    gram, product = (oracle.Guarded((*batch, 12, n), BF16, DEVICE, (*(400 for _ in batch), 24, 1)) for n in (12, 20))
    compat.batched_syrk(x, gram.tensor)
    assert_product(gram.tensor, x, x.mT)
    compat.batched_symm(gram.tensor, x, product.tensor)
    assert_product(product.tensor, gram.tensor, x)
    gram.check()
    product.check()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: compat.cublaslt_gemm_nt(floats(4, 8), floats(4, 9), d), "b to have K = 8"),
        (lambda d: compat.cublaslt_gemm_nn(floats(4, 8), floats(8, 5), d), r"d to have shape \[4, 5\]"),
        (lambda d: compat.cublaslt_gemm_nt(floats(4, 8), floats(4, 8).half(), d), "b, like a, to have dtype"),
        (lambda d: compat.cublaslt_gemm_tt(floats(8), floats(4, 8), d), "a to have 2 dimensions"),
        (lambda d: compat.cublaslt_gemm_nt(floats(4, 8), floats(4, 8), d, floats(4)), "c to have shape"),
        (lambda d: compat.batched_syrk(floats(2, 4, 8), d), r"d to have shape \[2, 4, 4\]"),
        (lambda d: compat.batched_symm(floats(4, 8), floats(4, 4), d), "a to be square"),
        (lambda d: compat.batched_symm(floats(4, 4), floats(5, 4), d), "b to differ from a's shape"),
    ],
)
def test_a_bad_call_writes_nothing(call, message):
    d = torch.zeros(4, 4, dtype=BF16, device=DEVICE)
    with pytest.raises(anygemm.ArgumentError, match=message):
        call(d)
    assert not d.any()
