import math

import pytest
import torch

import anygemm
import oracle
from anygemm import compat


def sample(shape, device, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator) * torch.exp2(torch.randn(shape, generator=generator) * 3)
    return x.to(device, dtype)


def expected_scale(values, use_ue8m0):
    scale = values.float().abs().max().clamp(min=1e-4) / torch.tensor(448.0)
    return torch.tensor(2.0 ** math.ceil(math.log2(scale))) if use_ue8m0 else scale


def assert_cast(pair, x, block, use_ue8m0):
    """One block at a time, by the formula."""
    assert type(pair) is tuple
    assert all(tensor.is_contiguous() for tensor in pair)
    data, scales, x = pair[0].cpu(), pair[1].cpu(), x.cpu()
    assert data.shape == x.shape
    assert scales.shape == (-(-x.shape[0] // block[0]), -(-x.shape[1] // block[1]))
    for i in range(scales.shape[0]):
        for j in range(scales.shape[1]):
            place = slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1])
            scale = expected_scale(x[place], use_ue8m0)
            assert scales[i, j] == scale
            assert oracle.same_bits(data[place], (x[place].float() * (1 / scale)).to(oracle.FP8))


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(
    ("cast", "shape", "gran_k", "block"),
    [
        (compat.per_token_cast_to_fp8, (5, 300), 128, (1, 128)),
        (compat.per_token_cast_to_fp8, (3, 72), 32, (1, 32)),
        (compat.per_block_cast_to_fp8, (130, 200), 128, (128, 128)),
        (compat.per_block_cast_to_fp8, (40, 72), 32, (32, 32)),
        (compat.per_channel_cast_to_fp8, (200, 9), 128, (128, 1)),
    ],
)
def test_casts_follow_the_formula_in_one_step(device, cast, shape, gran_k, block, use_ue8m0):
    x = sample(shape, device)
    x[: block[0], : block[1]] = 0  # Its scale comes from the floor.
    assert_cast(cast(x, use_ue8m0, gran_k), x, block, use_ue8m0)
    assert len(anygemm.explain(cast, x, use_ue8m0, gran_k).steps) == 1


def test_a_transposed_input_gives_row_major_results(device):
    x = sample((130, 6), device, torch.float32).T
    assert_cast(compat.per_token_cast_to_fp8(x, use_ue8m0=False), x, (1, 128), use_ue8m0=False)


@pytest.mark.parametrize(("k", "gran_k"), [(512, 128), (640, 128), (72, 32)])
def test_packed_scales_hold_the_same_exponents(device, k, gran_k):
    x = sample((3, k), device)
    data, scales = compat.per_token_cast_to_fp8(x, True, gran_k)
    packed_data, words = compat.per_token_cast_to_fp8(x, use_ue8m0=True, gran_k=gran_k, use_packed_ue8m0=True)
    assert oracle.same_bits(packed_data, data)
    assert oracle.same_bits(words, compat.pack_ue8m0_to_int(scales))
    exact = oracle.exact_values((data, scales), (1, gran_k)).float()
    assert oracle.same_bits(compat.cast_back_from_fp8(data, scales, gran_k), exact)
    assert oracle.same_bits(compat.cast_back_from_fp8(data, words, gran_k, use_packed_ue8m0=True), exact)


def test_cast_operands_multiply(device):
    a = compat.per_token_cast_to_fp8(sample((5, 192), device), use_ue8m0=False)
    b = compat.per_block_cast_to_fp8(sample((136, 192), device), use_ue8m0=False)
    d = torch.full((5, 136), math.nan, device=device)
    compat.fp8_gemm_nt((a[0], compat.get_mn_major_tma_aligned_tensor(a[1])), b, d)
    oracle.assert_product(d, a, b, (1, 128), (128, 128))


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize("dims", [(0,), (0, 2), (-1,), [1], (), (0, 1, 2)])
def test_custom_dims_keep_one_scale_for_each_position(device, dims, use_ue8m0):
    x = sample((2, 3, 4), device)
    data, scales = (tensor.cpu() for tensor in compat.per_custom_dims_cast_to_fp8(x, dims, use_ue8m0))
    kept = [dim % 3 for dim in dims]
    assert list(scales.shape) == [x.shape[dim] for dim in kept]
    groups, results = (t.movedim(kept, list(range(len(kept)))).reshape(scales.numel(), -1) for t in (x.cpu(), data))
    for values, result, scale in zip(groups, results, scales.flatten(), strict=True):
        assert scale == expected_scale(values, use_ue8m0)
        assert oracle.same_bits(result, (values.float() * (1 / scale)).to(oracle.FP8))


def test_empty_inputs_give_empty_results(device):
    x = torch.empty(0, 256, device=device)
    assert [t.shape for t in compat.per_token_cast_to_fp8(x, True, use_packed_ue8m0=True)] == [(0, 256), (0, 1)]
    assert [t.shape for t in compat.per_block_cast_to_fp8(x, False)] == [(0, 256), (0, 2)]
    assert [t.shape for t in compat.per_custom_dims_cast_to_fp8(x, (0,), False)] == [(0, 256), (0,)]
    assert [t.shape for t in compat.per_custom_dims_cast_to_fp8(x, (1,), False)] == [(0, 256), (256,)]


_X = torch.ones(2, 256)
_DATA = _X.to(oracle.FP8)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (compat.per_token_cast_to_fp8, (_X, False, 128, True), "use_ue8m0 to be True"),
        (compat.per_token_cast_to_fp8, (_X, False, 100), "gran_k to be a power of two up to 128, got 100"),
        (compat.per_token_cast_to_fp8, (_X, 128), "use_ue8m0 to be True or False, got 128"),
        (compat.per_token_cast_to_fp8, (_X.int(), False), "x to have dtype"),
        (compat.per_block_cast_to_fp8, (_X[0], False), "x to have 2 or more dimensions"),
        (compat.per_channel_cast_to_fp8, ([1.0], False), "x to be a tensor, got list"),
        (compat.per_custom_dims_cast_to_fp8, (_X, (2,), False), r"dims .* got \(2,\)"),
        (compat.cast_back_from_fp8, (_DATA, torch.ones(2, 2), 32), r"shape \[2, 8\].* got shape \[2, 2\]"),
        (compat.cast_back_from_fp8, (_DATA, torch.ones(2, 1), 128, True), "to have dtype torch.int32"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(anygemm.ArgumentError, match=f"^{function.__name__}: .*{message}"):
        function(*arguments)
