"""Products with FP4 operands: dense, grouped by rows, and grouped along K."""

import pytest
import torch

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.gemm.backends.hopper.heuristics.candidates import FOLDING_SPEC, kernel_specs
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig, ProblemTraits
from anygemm.gemm.backends.hopper.heuristics.dense import cluster_configs
from anygemm.gemm.backends.hopper.spec.operands import MXFP4_WEIGHTS
from anygemm.gemm.backends.portable.tiling import PortableConfig
from anygemm.runtime.kernels import KernelCall
from fp4 import FP4, SCALE_FORMS, SPREADS, UE8M0, accepted, fp4_values, random_fp4, stored
from groups import KINDS, grouped_operands
from oracle import FP8, Guarded, assert_plain_product, exact_values, random_pair, random_values, restride, same_bits
from planning import empty, pair, plan

TOKENS = (1, 128)
MXFP4_TRAITS = ProblemTraits(MXFP4_WEIGHTS)
KIMI_K3 = [(6144, 3584), (3584, 3072), (768, 3584), (3584, 384)]  # Whole, and split 8 ways.


def check_linear(device, m, n, k, spread="close", form="float32", dtype=torch.uint8, blocks=(TOKENS, (1, 32))):
    x, weight = random_pair((m, k), blocks[0], device, 1), random_fp4((n, k), device, 2, spread, blocks[1])
    out = Guarded((m, n), torch.bfloat16, device)
    anygemm.linear(x, stored(weight, accepted(form, k), dtype), out=out.tensor)
    assert_plain_product(out.tensor, exact_values(x, blocks[0]), fp4_values(weight, blocks[1]))
    out.check()


def check_grouped(device, kind, counts, n, k, spread="close", form="uint8", alignment=128):
    case = grouped_operands(kind, counts, 1, k, device, alignment=alignment, spare=3)
    weight = random_fp4((len(counts), n, k), device, 5, spread)
    out = Guarded((*case.out_shape[:-1], n), torch.bfloat16, device)
    anygemm.grouped_linear(
        case.x, stored(weight, accepted(form, k)), **case.options, expected_rows=counts[0], out=out.tensor
    )
    for expert, first, end, reach in case.runs:
        x, rows = ([part[expert] for part in case.x], out.tensor[expert]) if kind == "counts" else (case.x, out.tensor)
        if first < end:
            tokens = exact_values([part[first:end] for part in x], TOKENS)
            assert_plain_product(rows[first:end], tokens, fp4_values([part[expert] for part in weight]))
            assert (rows[end:reach] == 0).all()
    out.check()


@pytest.fixture(params=[False, True], ids=["by default", "deterministic"])
def either_expansion(request, device):
    """On Hopper, few tokens have the weights expanded in registers, but in shared memory in deterministic mode."""
    if request.param and request.node.callspec.params["device"] != "hopper":
        pytest.skip("only Hopper has two ways")
    with anygemm.override(deterministic=request.param):
        yield


def one_hot(k, device, scale=1.0):
    return torch.eye(k, device=device).to(FP8), torch.full((k, -(-k // 128)), scale, device=device)


@pytest.mark.parametrize("form", SCALE_FORMS)
def test_every_checkpoint_layout(device, form):
    for dtype, k in ((torch.int8, 256), (torch.uint8, 96), (FP4, 160)):
        check_linear(device, 5, 40, k, form=form, dtype=dtype)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 2), (3, 130, 34), (17, 33, 176), (70, 9, 128), (2, 24, 1120)])
def test_ragged_shapes(device, m, n, k):
    check_linear(device, m, n, k, form="words")


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.usefixtures("either_expansion")
def test_any_scales(device, spread):
    check_linear(device, 9, 136, 288, spread)
    if spread != "fractions":
        check_linear(device, 9, 136, 256, spread, "uint8")


@pytest.mark.parametrize(
    "blocks",
    [
        ((1, 32), (1, 32)),
        ((1, 64), (1, 32)),
        (TOKENS, TOKENS),
        ((128, 128), (32, 64)),
        (TOKENS, (1, 16)),
        ((1, 8), (1, 32)),
    ],
)
@pytest.mark.usefixtures("either_expansion")
def test_other_blocks(device, blocks):
    check_linear(device, 6, 70, 288, "fractions", blocks=blocks)
    if blocks[1][0] == 1:
        check_linear(device, 6, 70, 288, form="e8m0" if blocks[1][1] == 16 else "words", blocks=blocks)


@pytest.mark.parametrize(
    ("spread", "form"), [*((spread, "float32") for spread in SPREADS), ("close", "e8m0"), ("mixed", "words")]
)
@pytest.mark.usefixtures("either_expansion")
def test_one_hot_tokens_give_the_weights_exactly(device, spread, form):
    weight = random_fp4((72, 256), device, spread=spread)
    out = anygemm.linear(one_hot(256, device), stored(weight, form), out_dtype=torch.float32)
    assert torch.equal(out, fp4_values(weight).T.float())


@pytest.mark.parametrize("form", ["float32", "e8m0"])
@pytest.mark.parametrize(
    ("exponents", "token_scale"),
    [
        ((0, 0, 1, 2), 2.0**60),
        ((254, 254, 253, 250), 2.0**-60),
        ((130, 133, 132, 131), 1.0),
        ((130, 133, 134, 131), 1.0),
        ((3, 250, 127, 120), 1.0),
    ],
)
@pytest.mark.usefixtures("either_expansion")
def test_the_ends_of_the_exponents(device, form, exponents, token_scale):
    data = random_fp4((40, 128), device)[0]
    scales = torch.tensor(exponents, dtype=torch.uint8, device=device).repeat(40, 1).view(UE8M0)
    weight = data, scales.float() if form == "float32" else scales
    out = anygemm.linear(one_hot(128, device, token_scale), weight, out_dtype=torch.float32)
    assert torch.equal(out, (fp4_values(weight).T * token_scale).float())


@pytest.mark.parametrize("form", ["float32", "e8m0"])
@pytest.mark.parametrize("exponent", [-118, 118])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_huge_tokens_times_tiny_weights_and_the_reverse(device, form, exponent, is_grouped):
    x = torch.full((8, 256), 448.0, device=device).to(FP8), torch.full((8, 2), 2.0**-exponent, device=device)
    ones = torch.full((40, 128), 0x22, dtype=torch.uint8, device=device)
    weight = stored((ones, torch.full((40, 8), 2.0**exponent, device=device)), form)
    if is_grouped:
        counts = torch.tensor([8], dtype=torch.int32, device=device)
        operands = [[part[None] for part in pair] for pair in (x, weight)]
        out = anygemm.grouped_linear(*operands, counts=counts, expected_rows=8, out_dtype=torch.float32)
    else:
        out = anygemm.linear(x, weight, out_dtype=torch.float32)
    assert torch.equal(out, torch.full_like(out, 448 * 256))


@pytest.mark.parametrize("tokens", [8, 200])
@pytest.mark.parametrize("exponent", [-118, 108])
def test_extreme_scales_that_are_too_far_apart_to_fold(device, tokens, exponent):
    x = torch.full((tokens, 256), 448.0, device=device).to(FP8), torch.full((tokens, 2), 2.0**-exponent, device=device)
    ones = torch.full((40, 128), 0x22, dtype=torch.uint8, device=device)
    scales = torch.tensor([2.0**exponent, 2.0 ** (exponent + 14)], device=device).repeat(40, 4)
    out = anygemm.linear(x, stored((ones, scales), "e8m0"), out_dtype=torch.float32)
    assert torch.equal(out, torch.full_like(out, 448 * 128 * (1 + 2**14)))


def test_the_least_code_with_a_subnormal_scale_times_huge_weights(device):
    x = torch.full((2, 256), 2.0**-9, device=device).to(FP8), torch.full((2, 2), 2.0**-140, device=device)
    halves = torch.zeros(40, 128, dtype=torch.uint8, device=device)
    halves[:, 0] = 1
    weight = stored((halves, torch.full((40, 8), 2.0**120, device=device)), "e8m0")
    out = anygemm.linear(x, weight, out_dtype=torch.float32)
    assert torch.equal(out, torch.full_like(out, 2.0**-30))


@pytest.mark.parametrize("form", ["float32", "e8m0"])
@pytest.mark.parametrize(
    ("tokens", "token_block", "row", "block"), [(1, 128, 0, 0), (8, 32, 31, 5), (20, 128, 64, 12), (48, 64, 135, 23)]
)
def test_one_huge_scale_among_ordinary_ones(device, form, tokens, token_block, row, block):
    x, (data, scales) = random_pair((tokens, 768), (1, token_block), device), random_fp4((136, 768), device)
    x[1].mul_(2.0**-40)
    scales[row, block] = 2.0**124
    out = anygemm.linear(x, stored((data, scales), form), out_dtype=torch.float32)
    assert_plain_product(out, exact_values(x, (1, token_block)), fp4_values((data, scales)))


@pytest.mark.parametrize("form", ["float32", "e8m0"])
@pytest.mark.usefixtures("either_expansion")
def test_a_nan_scale_spoils_only_its_row_or_column(device, form):
    x, weight = random_pair((5, 256), TOKENS, device), random_fp4((40, 256), device)
    tokens, weights = exact_values(x, TOKENS), fp4_values(weight)
    scales = stored(weight, "uint8")[1]
    scales[7, 5], x[1][0, 1] = 255, torch.nan
    out = anygemm.linear(x, (weight[0], scales.view(UE8M0).float() if form == "float32" else scales))
    assert out[:, 7].isnan().all()
    assert out[0].isnan().all()
    others = torch.arange(40, device=device) != 7
    assert_plain_product(out[1:, others], tokens[1:], weights[others])


@pytest.mark.usefixtures("either_expansion")
def test_negative_and_zero_scales(device):
    x, (data, scales) = random_pair((5, 256), TOKENS, device), random_fp4((40, 256), device)
    scales[3], scales[4, ::2] = 0, -scales[4, ::2]
    assert_plain_product(anygemm.linear(x, (data, scales)), exact_values(x, TOKENS), fp4_values((data, scales)))


@pytest.mark.parametrize("layout", ["columns", "padded rows", "odd rows", "shifted"])
def test_strided_data_and_exponents(device, layout):
    x, weight = random_pair((4, 256), TOKENS, device), random_fp4((24, 256), device)
    out = anygemm.linear(x, [restride(part, layout) for part in stored(weight, "uint8")])
    assert_plain_product(out, exact_values(x, TOKENS), fp4_values(weight))


def test_float_tokens_are_quantised_in_blocks_of_128(device):
    x, weight, bias = random_values((2, 3, 256), device), random_fp4((24, 256), device), random_values((24,), device)
    out = random_values((2, 3, 24), device, 3, torch.float32)
    addend = out + bias
    anygemm.linear(x, stored(weight, "uint8"), bias, out=out, accumulate=True)
    assert_plain_product(out, exact_values(anygemm.quantize(x), TOKENS), fp4_values(weight), addend)


@pytest.mark.parametrize(("k", "form"), [(256, "uint8"), (72, "float32"), (160, "words")])
def test_fp4_tokens(device, k, form):
    x, fp4, fp8 = (
        random_fp4((7, k), device, 1),
        random_fp4((20, k), device, 2),
        random_pair((20, k), (128, 128), device),
    )
    for weight, values in ((stored(fp4, form), fp4_values(fp4)), (fp8, exact_values(fp8, (128, 128)))):
        assert_plain_product(anygemm.linear(stored(x, form, FP4), weight), fp4_values(x), values)


def test_grouped_fp4_tokens(device):
    x, weight = random_fp4((2, 6, 256), device, 1), random_fp4((2, 20, 256), device, 2)
    counts = torch.tensor([6, 3], dtype=torch.int32, device=device)
    out = anygemm.grouped_linear(stored(x, "uint8"), stored(weight, "words"), counts=counts)
    assert_plain_product(out[:, :3], fp4_values(x)[:, :3], fp4_values(weight))


@pytest.mark.parametrize("kind", KINDS)
def test_grouped_layouts(device, kind):
    check_grouped(device, kind, [5, 0, 19], 40, 256, "mixed")
    check_grouped(device, kind, [20, 1], 136, 160, form="words", alignment=16)


@pytest.mark.parametrize("alignment", [32, 6, 1])
def test_groups_along_k(device, alignment):
    x, weight, sizes = random_fp4((9, 160), device, 1), random_fp4((20, 160), device, 2), [37, 0, 64]
    layout, start = torch.tensor(sizes, dtype=torch.int32, device=device), 0
    out = anygemm.k_grouped_linear(stored(x, "uint8"), weight, sizes=layout, alignment=alignment)
    for group, size in enumerate(sizes):
        assert_plain_product(out[group], *(fp4_values(side)[:, start : start + size] for side in (x, weight)))
        start += -(-size // alignment) * alignment


def test_a_split_k_redoes_only_the_runs_that_need_it(device):
    with settings.scoped(tiling=PortableConfig(128, 16, warps=2, swap_ab=True, splits=3)):
        check_linear(device, 3, 100, 736, "mixed", "words")


def test_deterministic_rows_ignore_their_batch(device):
    x, weight = random_pair((40, 256), TOKENS, device), stored(random_fp4((24, 256), device), "uint8")
    x[1][1] = torch.nan
    with anygemm.override(deterministic=True):
        alone = anygemm.linear([part[:1] for part in x], weight, out_dtype=torch.float32)
        assert same_bits(anygemm.linear(x, weight, out_dtype=torch.float32)[:1], alone)


def test_no_rows_columns_or_depth(device):
    for m, n, k in ((0, 8, 64), (4, 0, 64), (4, 8, 0)):
        out = anygemm.linear(random_values((m, k), device), random_fp4((n, k), device))
        assert torch.equal(out, out.new_zeros(m, n))


@pytest.mark.parametrize("target", ["sm90", "sm80"])
@pytest.mark.parametrize("scales", [(112, torch.uint8), (112, UE8M0), (112, torch.float32), (28, torch.int32)])
def test_checkpoints_are_read_where_they_lie(target, scales):
    weight = empty(8, 768, 1792, dtype=FP4), empty(8, 768, scales[0], dtype=scales[1])
    planned = plan(
        anygemm.grouped_linear, pair(1024, 3584, TOKENS), weight, ends=empty(8, dtype=torch.int32), target=target
    )
    assert [type(step) for step in planned.steps] == [KernelCall]
    assert (planned.buffers, planned.slow_paths) == (list(planned.results), [])


@pytest.mark.parametrize(
    ("name", "rows", "k", "block", "changes", "folds"),
    [
        ("NVIDIA H200", 8, 3584, 128, {}, True),
        ("NVIDIA H200", 8, 2880, 128, {}, True),
        ("NVIDIA H200", 200, 3584, 128, {}, False),
        ("NVIDIA H200", 8, 3584, 32, {}, False),
        ("NVIDIA H200", 8, 3584, 128, {"deterministic": True}, False),
        ("NVIDIA H100 80GB HBM3", 8, 3584, 128, {}, False),
    ],
)
def test_an_h200_folds_the_scales_of_experts_with_few_rows(name, rows, k, block, changes, folds):
    x = empty(32, 512, k, dtype=FP8), empty(32, 512, -(-k // block))
    weight = empty(32, 4096, k // 2, dtype=FP4), empty(32, 4096, -(-k // 128), dtype=torch.int32)
    options = {"counts": empty(32, dtype=torch.int32), "expected_rows": rows, "changes": changes}
    (call,) = plan(anygemm.grouped_linear, x, weight, target=TARGETS["sm90"]._replace(name=name), **options).steps
    assert call.constants["SPEC"].mainloop.folds_scales == folds
    assert (call.grid, call.shared_memory < 100 << 10) == (2 * 132 if folds else 132, folds)


def test_fp4_tokens_miss_the_hopper_kernel():
    operand = empty(64, 128, dtype=FP4), empty(64, 8, dtype=UE8M0)
    planned = plan(anygemm.linear, operand, operand)
    assert planned.backend == "portable"
    assert "x is FP4" in planned.slow_paths[0]


@pytest.mark.parametrize(
    ("columns", "scales", "message"),
    [
        (64, torch.ones(8, 4), r"x to have 128 columns like FP4 weight \[8, 128\]"),
        (128, torch.ones(8, 3), r"scales of weight to split its shape \[8, 128\]"),
        (128, torch.ones(8, 4).to(FP8), "scales of weight to come from anygemm.prepare"),
    ],
)
def test_refusals(columns, scales, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        anygemm.linear(torch.ones(2, columns), (torch.zeros(8, 64, dtype=torch.int8), scales))


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "spread"), [(1, "close"), (20, "mixed"), (64, "wide"), (200, "close"), (1100, "mixed")])
@pytest.mark.parametrize(("n", "k"), [*KIMI_K3, (2890, 2880)])
def test_model_shapes(device, m, n, k, spread):
    check_linear(device, m, n, k, spread, "uint8" if m < 100 else "words")


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "form"), [*zip(KINDS, ("uint8", "float32", "words"), strict=True)])
@pytest.mark.parametrize(("rows", "spread"), [(3, "close"), (20, "mixed"), (50, "close"), (300, "mixed")])
def test_several_waves_of_experts(device, kind, form, rows, spread):
    check_grouped(device, kind, [rows, 0, 1, 2 * rows, rows + 1, rows - 1] * 3, 3592, 608, spread, form)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spec", [FOLDING_SPEC, *kernel_specs(MXFP4_TRAITS)], ids=lambda spec: spec.name)
def test_every_hopper_tile_with_every_count_of_tokens(card, spec, kind):
    for k, sms, alignment in ((128, 0, 128), (896, 3, 16)):
        counts = [8, 0, 1, 9, 17, 25, 33, 41, 48, 49, 129, 193, 256, 257, 700]
        with settings.scoped(tiling=HopperConfig(spec), num_sms=sms):
            check_grouped("cuda", kind, counts, 328, k, "mixed", "words", alignment)


@pytest.mark.gpu
@pytest.mark.parametrize("spec", kernel_specs(MXFP4_TRAITS), ids=lambda spec: spec.name)
def test_every_dense_hopper_tiling(card, spec):
    for m in (1, 20, 48) if spec.tile.swap_ab else (150, 600):
        for tiling in cluster_configs(spec, m, 328, 2432, MXFP4_TRAITS, card, card.sms):
            with settings.scoped(tiling=tiling):
                check_linear("cuda", m, 328, 2432, "mixed", "words")


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["float32", "words"])
@pytest.mark.parametrize("rows", [8, 32, 1024])
@pytest.mark.usefixtures("either_expansion")
def test_every_finite_token_code_meets_every_weight_code(device, form, rows):
    codes = torch.arange(1024, device=device) // 4
    codes = codes.where(codes % 128 != 127, 0).to(torch.uint8)
    data, scales = random_fp4((256, 1024), device)
    tokens = torch.diag(codes).view(FP8)
    for first in range(0, 1024, rows):
        x = tokens[first : first + rows], torch.ones(rows, 8, device=device)
        out = anygemm.linear(x, stored((data, scales), form), out_dtype=torch.float32)
        assert torch.equal(out, (x[0].double() @ fp4_values((data, scales)).T).float())
