import inspect

import pytest
import torch

import anygemm
import oracle
from anygemm import compat

TOKEN, TILE = (1, 128), (128, 128)


def operands(m, n, k, device, a_block=TOKEN, b_block=TILE, power_of_two=False):
    a = oracle.random_pair((m, k), a_block, device, seed=1, power_of_two=power_of_two)
    return a, oracle.random_pair((n, k), b_block, device, seed=2, power_of_two=power_of_two)


def multiply(a, b, shape, dtype=torch.bfloat16, gemm=compat.fp8_gemm_nt, **options):
    d = oracle.Guarded(shape, dtype, a[0].device)
    assert gemm(a, b, d.tensor, **options) is None
    d.check()
    return d.tensor


def transposed(pair, layout):
    return tuple(oracle.restride(tensor.T, layout) for tensor in pair)


def packed(pair):
    return pair[0], oracle.pack_scales(pair[1])


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("order", ["nt", "nn", "tn", "tt"])
def test_each_order_gives_the_same_product(device, order, layout):
    a, b = operands(19, 136, 272, device)
    given_a = transposed(a, layout) if order[0] == "t" else a
    given_b = transposed(b, layout) if order[1] == "n" else b
    d = multiply(given_a, given_b, (19, 136), gemm=getattr(compat, f"fp8_gemm_{order}"))
    oracle.assert_product(d, a, b, TOKEN, TILE)


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (70, 40, 128, torch.bfloat16),
        (3, 40, 1024, torch.float32),
        pytest.param(2000, 4096, 2048, torch.float32, marks=pytest.mark.gpu),
    ],
)
def test_alpha_scales_the_product_but_not_c(device, m, n, k, dtype):
    (a, b), c = operands(m, n, k, device), oracle.random_values((m, n), device, dtype=dtype)
    d = c.clone()
    compat.fp8_gemm_nt(a, b, d, d, alpha=-0.3)
    oracle.assert_product(d, (a[0], a[1] * -0.3), b, TOKEN, TILE, c)


def test_packed_scales_are_transposed_with_their_data(device):
    a, b = operands(6, 10, 160, device, (1, 32), (1, 32), power_of_two=True)
    given = [transposed(packed(pair), "columns") for pair in (a, b)]
    d = multiply(*given, (6, 10), gemm=compat.fp8_gemm_tn, recipe=(1, 1, 32))
    oracle.assert_product(d, a, b, (1, 32), (1, 32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_output_dtypes_with_a_row_stride(device, dtype):
    a, b = operands(5, 40, 128, device)
    d = oracle.Guarded((5, 40), dtype, device, strides=(56, 1))
    compat.fp8_gemm_nt(list(a), list(b), d.tensor)
    d.check()
    oracle.assert_product(d.tensor, a, b, TOKEN, TILE)


@pytest.mark.parametrize(
    ("a_block", "b_block", "options"),
    [
        (TOKEN, TILE, {"recipe": (1, 128, 128)}),
        (TOKEN, TOKEN, {"recipe": [1, 1, 128]}),
        (TOKEN, TOKEN, {}),
        ((1, 32), (32, 32), {"recipe": (1, 32, 32)}),
        ((1, 64), (64, 64), {}),
        (TOKEN, (1, 32), {"recipe_a": [1, 128], "recipe_b": [1, 32]}),
        (TILE, TOKEN, {"recipe_a": (128, 128), "recipe_b": (1, 128)}),
    ],
)
def test_recipes_given_and_inferred(device, a_block, b_block, options):
    a, b = operands(7, 136, 224, device, a_block, b_block)
    oracle.assert_product(multiply(a, b, (7, 136), **options), a, b, a_block, b_block)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 128, 64), (1, 128, 192), (1, 128, 576), (16, 64, 1152), (3, 2112, 128), (2, 8, 144)]
)
def test_shards_that_end_inside_a_block(device, m, n, k):
    a, b = operands(m, n, k, device)
    oracle.assert_product(multiply(a, b, (m, n), recipe=(1, 128, 128)), a, b, TOKEN, TILE)


@pytest.mark.parametrize("layout", ["rows", "columns", "padded columns", "stepped"])
def test_scales_in_any_layout(device, layout):
    a, b = operands(5, 130, 384, device)
    given = [(data, oracle.restride(scales, layout)) for data, scales in (a, b)]
    oracle.assert_product(multiply(*given, (5, 130)), a, b, TOKEN, TILE)


@pytest.mark.parametrize("recipe", [None, (1, 128, 128)])
def test_packed_activation_scales_with_fp32_weight_scales(device, recipe):
    a, _ = operands(9, 1, 512, device, power_of_two=True)
    _, b = operands(1, 256, 512, device)
    oracle.assert_product(multiply(packed(a), b, (9, 256), recipe=recipe), a, b, TOKEN, TILE)


@pytest.mark.parametrize("recipe", [None, (1, 1, 128), (1, 128, 128)])
def test_packed_scales_by_row_suit_any_row_granularity(device, recipe):
    a, b = operands(4, 130, 640, device, TOKEN, TOKEN, power_of_two=True)
    oracle.assert_product(multiply(packed(a), packed(b), (4, 130), recipe=recipe), a, b, TOKEN, TOKEN)


@pytest.mark.parametrize(("depth", "recipe"), [(128, None), (32, (1, 1, 32))])
def test_the_recipe_decides_what_one_packed_word_covers(device, depth, recipe):
    block = (1, depth)
    a, b = operands(4, 8, 128, device, block, block, power_of_two=True)
    oracle.assert_product(multiply(packed(a), packed(b), (4, 8), recipe=recipe), a, b, block, block)


@pytest.mark.parametrize("disable_ue8m0_cast", [False, True])
def test_scales_are_never_rounded(device, disable_ue8m0_cast):
    pair = torch.ones(1, 128, device=device).to(oracle.FP8), torch.full((1, 1), 1.5, device=device)
    assert multiply(pair, pair, (1, 1), disable_ue8m0_cast=disable_ue8m0_cast).item() == 288


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_c_is_added_and_left_alone(device, dtype):
    a, b = operands(6, 24, 128, device)
    c = torch.linspace(-40, 40, 6 * 24, device=device).view(24, 6).T.to(dtype)
    before = c.clone()
    oracle.assert_product(multiply(a, b, (6, 24), dtype, c=c), a, b, TOKEN, TILE, addend=before)
    assert torch.equal(c, before)


@pytest.mark.parametrize("alias", ["d", "view", "transposed", "shifted", "first row"])
def test_c_may_share_memory_with_d(device, alias):
    size = 520 if alias == "transposed" else 136  # More than one tile, or reading c would come before any write.
    a, b = operands(size, size, 32, device)
    memory = torch.linspace(-90, 90, (size + 1) * size, device=device).view(size + 1, size)
    d = memory[1:]
    c = {"d": d, "view": d[:], "transposed": d.T, "shifted": memory[:-1], "first row": d[:1].expand_as(d)}[alias]
    before = c.clone()
    steps = anygemm.explain(compat.fp8_gemm_nt, a, b, d, c).steps
    assert any("copy c" in step for step in steps) == (alias not in ("d", "view"))
    compat.fp8_gemm_nt(a, b, d, c)
    oracle.assert_product(d, a, b, TOKEN, TILE, addend=before)


def test_a_plan_for_c_as_d_is_not_reused_for_another_c(device):
    a, b = operands(4, 16, 128, device)
    d, c = torch.zeros(4, 16, device=device), torch.full((4, 16), 50.0, device=device)
    compat.fp8_gemm_nt(a, b, d, d)
    compat.fp8_gemm_nt(a, b, d, c)
    oracle.assert_product(d, a, b, TOKEN, TILE, addend=c)


@pytest.mark.parametrize(("m", "n"), [(0, 16), (4, 0)])
def test_an_empty_output_needs_no_step(device, m, n):
    a, b = operands(m, n, 128, device)
    d = multiply(a, b, (m, n), recipe=(1, 128, 128))
    assert anygemm.explain(compat.fp8_gemm_nt, a, b, d).steps == ()


def test_an_empty_sum_gives_c_or_zeros(device):
    a, b = operands(3, 5, 0, device)
    c = torch.full((3, 5), 2.0, dtype=torch.bfloat16, device=device)
    assert torch.equal(multiply(a, b, (3, 5)), torch.zeros_like(c))
    assert torch.equal(multiply(a, b, (3, 5), c=c), c)


def test_an_odd_sm_budget_gives_the_right_product(device):
    a, b = operands(130, 264, 128, device)
    compat.set_num_sms(3)
    compat.set_pdl(True)
    oracle.assert_product(multiply(a, b, (130, 264)), a, b, TOKEN, TILE)


def test_deterministic_rows_do_not_depend_on_the_batch(device):
    (data, scales), b = operands(257, 32, 512, device)
    compat.use_deterministic_algorithms(True)
    first, *others = (multiply((data[:m], scales[:m]), b, (m, 32), torch.float32)[0] for m in (1, 17, 257))
    assert all(oracle.same_bits(first, row) for row in others)


def test_signatures_and_aliases():
    names = "a b d c recipe recipe_a recipe_b compiled_dims disable_ue8m0_cast alpha epilogue"
    for order, dims in {"nt": "nk", "nn": "nk", "tn": "mn", "tt": "mn"}.items():
        gemm = getattr(compat, f"fp8_gemm_{order}")
        parameters = inspect.signature(gemm).parameters
        assert " ".join(parameters) == names
        assert parameters["compiled_dims"].default == dims
        assert getattr(compat, f"fp8_fp4_gemm_{order}") is gemm
    assert compat.fp4_gemm_nt is compat.fp8_gemm_nt


def _zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


_FP4 = _zeros(8, 256, dtype=torch.int8), _zeros(8, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": "half"}, "alpha to be a number.* got 'half'"),
        ({"alpha": 1e39}, "alpha to be a number that is finite in FP32"),
        ({"epilogue": "identity"}, "epilogue to be None"),
        ({"b": _FP4}, "b to have K = 256 .* FP4 with K = 512"),
        ({"a": _zeros(2, 256)}, r"a to be a pair \(data, scales\), got Tensor"),
        ({"a": (_zeros(4, 256), _zeros(4, 2, dtype=torch.float32))}, "data of a to have dtype"),
        ({"a": (_zeros(4, 256, dtype=oracle.FP8), None)}, "scales of a to be a tensor"),
        ({"a": oracle.random_pair((1, 4, 256), TOKEN, "cpu")}, r"2 dimensions, got shape \[1, 4, 256\]"),
        ({"b": oracle.random_pair((8, 128), TILE, "cpu")}, r"b to have K = 256 .* got shape \[8, 128\]"),
        ({"d": _zeros(8, 4)}, r"d to have shape \[4, 8\], got \[8, 4\]"),
        ({"d": _zeros(4, 8, dtype=torch.float64)}, "d to have dtype"),
        ({"d": _zeros(1, 8).expand(4, 8)}, "d to have its own memory"),
        ({"d": None, "c": _zeros(4, 8)}, "d to be a tensor"),
        ({"c": 0}, "c to be a tensor, got int"),
        ({"c": _zeros(4, 8).to_sparse()}, "c to be a dense tensor"),
        ({"c": _zeros(8)}, r"c to have shape \[4, 8\]"),
        ({"c": _zeros(4, 8, dtype=torch.float32)}, "c, like d, to have dtype torch.bfloat16"),
        ({"c": _zeros(4, 8).to("meta")}, "c to be on cpu"),
        ({"recipe": (1, 1, 128)}, r"scales of b to have shape \[8, 2\].* got shape \[1, 2\]"),
        ({"recipe": (1, 128)}, r"recipe to be \(gran_m, gran_n, gran_k\)"),
        ({"recipe": {1: 128}}, "recipe to be"),
        ({"recipe": (1, 96, 128)}, "gran_n of recipe to be a power of two up to 128, got 96"),
        ({"recipe": (1, 128, 128), "recipe_a": TOKEN}, "to be None when recipe is given"),
        ({"recipe_a": TOKEN}, r"recipe_b to be \(gran_mn, gran_k\), got None"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(change, message):
    a, b = operands(4, 8, 256, torch.device("cpu"))
    d = torch.full((4, 8), 3.0, dtype=torch.bfloat16)
    with pytest.raises(anygemm.ArgumentError, match=f"^fp8_gemm_nt: .*{message}"):
        compat.fp8_gemm_nt(**{"a": a, "b": b, "d": d, **change})
    assert (d == 3).all()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_same_call_on_two_gpus():
    for index in (0, 1):
        a, b = operands(128, 128, 128, torch.device("cuda", index))
        oracle.assert_product(multiply(a, b, (128, 128)), a, b, TOKEN, TILE)
