"""Random products. Sizes and layouts vary freely; whatever costs a kernel comes from a short list."""

import torch

import anygemm
from anygemm import compat
from calls import ORDERS, transposed
from depths import Runs, assert_products_of_runs, pair_by_group, pair_in_runs, values_in_runs
from fp4 import SPREADS, fp4_values, random_fp4, stored
from gemm.test_prenorm import assert_right
from groups import assert_grouped_product, grouped_operands
from indexing import INT32_MAX, INT32_MIN
from oracle import aligned, assert_plain_product, assert_product, exact_values, random_pair, random_values, restride

TOKENS, WEIGHTS = (1, 128), (128, 128)
_SCALE_LAYOUTS = ("rows", "columns", "padded columns", "odd rows", "shifted", "stepped")


def linear(draw):
    """With any scale layout, and at times with operands that have to be copied."""
    m, n, k = draw.size(700), draw.size(1280, 16), draw.size(2048, 16)
    x, weight = random_pair((m, k), TOKENS, "cpu", draw.data_seed()), random_pair((n, k), WEIGHTS, "cpu", 1)
    layouts = draw.choices(("rows", "padded rows", "columns", "shifted"), (6, 2, 1, 1), k=2)
    operands = [
        (restride(data, layout), restride(scales, draw.choice(_SCALE_LAYOUTS)))
        for (data, scales), layout in zip((x, weight), layouts, strict=True)
    ]
    out = draw.output((m, n))
    if order := draw.choice((None, None, None, *ORDERS)):
        a, b = transposed(operands[0], order[0] == "t"), transposed(operands[1], order[1] == "n")
        draw.run(getattr(compat, f"fp8_gemm_{order}"), a, b, out, recipe=(1, 128, 128))
    else:
        draw.run(anygemm.linear, *operands, out=out)
    assert_product(out, x, weight, TOKENS, WEIGHTS)


def ragged_linear(draw):
    """Adds to an output that TMA cannot address, with a scale for each row of the weight."""
    m, n, k = draw.size(300), draw.size(150) * 2 + 1, draw.size(350) * 2 + 1
    x, weight = (random_pair((rows, k), TOKENS, "cpu", draw.data_seed()) for rows in (m, n))
    bias, held = random_values((n,), "cpu", 1, torch.float32), random_values((m, n), "cpu", 2, torch.float32)
    out = draw.output((m, n), torch.float32).copy_(held)
    draw.run(anygemm.linear, x, weight, bias, out=out, accumulate=True)
    assert_product(out, x, weight, TOKENS, TOKENS, held.double() + bias)


def fp4_linear(draw):
    m, n, k = draw.size(300), draw.size(384, 16), draw.size(1024, 128)
    x, weight = random_pair((m, k), TOKENS, "cpu", draw.data_seed()), _fp4_weight(draw, n, k)
    out = draw.output((m, n))
    draw.run(anygemm.linear, x, stored(weight, "uint8"), out=out)
    assert_plain_product(out, exact_values(x, TOKENS), fp4_values(weight))


def grouped_linear(kind, draw):
    case = _grouped_case(draw, kind, draw.size(384, 16), draw.size(640, 16))
    if draw.chance(0.5):
        case = case._replace(x=(case.x[0], aligned(case.x[1], transposed=True)))
    hint, out = draw.choice((None, draw.size(2000))), draw.output(case.out_shape)
    if hint and kind == "counts":
        draw.run(compat.m_grouped_fp8_gemm_nt_masked, case.x, case.weight, out, case.layout, hint)
    elif hint and case.alignment == compat.get_mk_alignment_for_contiguous_layout():
        gemm = compat.m_grouped_fp8_gemm_nt_contiguous
        draw.run(gemm, case.x, case.weight, out, case.layout, use_psum_layout=kind == "ends")
    else:
        draw.run(anygemm.grouped_linear, case.x, case.weight, **case.options, expected_rows=hint, out=out)
    assert_grouped_product(out, case)
    spoiled = case._replace(layout=draw.spoiled(case.layout, max(case.out_shape[-2], 1)))
    draw.run(anygemm.grouped_linear, case.x, case.weight, **spoiled.options, expected_rows=hint, out=out)


def fp4_grouped_linear(draw):
    n, k = draw.size(256, 16), draw.size(512, 128)
    case = _grouped_case(draw, "counts", n, k)
    weight, out = _fp4_weight(draw, len(case.runs), n, k), draw.output(case.out_shape)
    draw.run(anygemm.grouped_linear, case.x, stored(weight, "uint8"), **case.options, out=out)
    values = fp4_values(weight).float()
    assert_grouped_product(out, case._replace(weight=(values, torch.ones(len(values), 1, k // 128)), block=(n, 128)))


def k_grouped_linear(draw):
    runs = Runs([draw.size(400), *draw.counts(6, 400)], draw.choice((32, 128, 256)))
    m, n, kind = draw.size(288, 16), draw.size(288, 16), draw.choice(("ends", "sizes"))
    (x, a), (weight, b) = (pair_in_runs(runs, rows, TOKENS, "cpu", draw.data_seed()) for rows in (m, n))
    held = random_values((len(runs.sizes), m, n), "cpu", dtype=torch.float32)
    out, layout = draw.output(held.shape, torch.float32).copy_(held), runs.layout(kind, "cpu")
    options = {"alignment": runs.alignment, "out": out, "accumulate": True}
    draw.run(anygemm.k_grouped_linear, x, weight, **{kind: layout}, **options)
    assert_products_of_runs(out, runs, a, b, held)
    draw.run(anygemm.k_grouped_linear, x, weight, **{kind: draw.spoiled(layout, runs.starts[-1])}, **options)


def compat_k_grouped_gemm(draw):
    """Flat FP8 operands, whose groups have row strides of their own, or BF16 ones with K first."""
    runs, sides = Runs([draw.size(400), *draw.counts(6, 400)]), (draw.size(288, 16), draw.size(288, 16))
    if draw.chance(0.5):
        gemm = compat.k_grouped_fp8_gemm_nt_contiguous
        pairs = [pair_by_group(runs, rows, 128, "cpu", draw.data_seed(), is_flat=True) for rows in sides]
        operands, values = zip(*pairs, strict=True)
    else:
        gemm = compat.k_grouped_bf16_gemm_tn_contiguous
        values = [values_in_runs(runs, rows, "cpu", draw.data_seed()) for rows in sides]
        operands = [aligned(side.T) for side in values]
    held = random_values((len(runs.sizes), *sides), "cpu", dtype=torch.float32)
    d, ends = draw.output(held.shape, torch.float32).copy_(held), runs.layout("ends", "cpu")
    draw.run(gemm, *operands, d, None, ends, d, use_psum_layout=True)
    assert_products_of_runs(d, runs, *values, held)
    draw.run(gemm, *operands, d, None, draw.spoiled(ends, runs.starts[-1]), d, use_psum_layout=True)


def transposed_bf16_gemm(draw):
    m, n, k = 64 + draw.size(320, 16), draw.size(384, 16), draw.size(512, 16)
    a, b = (random_values((k, rows), "cpu", draw.data_seed()) for rows in (m, n))
    d, alpha = draw.output((m, n), torch.float32), draw.uniform(-2, 2)
    draw.run(compat.bf16_gemm_tn, aligned(a), aligned(b), d, alpha=alpha)
    assert_plain_product(d, a.T.double() * alpha, b.T)


def bf16_gemm(draw):
    m, n, k = draw.size(400), draw.size(512, 16), draw.size(2048, 16)
    a, b = (random_values((rows, k), "cpu", draw.data_seed()) for rows in (m, n))
    d = draw.output((m, n))
    draw.run(compat.bf16_gemm_nt, aligned(a), aligned(b), d)
    assert_plain_product(d, a, b)


def bf16_masked_gemm(draw):
    case = _grouped_case(draw, "counts", draw.size(256, 16), draw.size(512, 16))
    a, b = exact_values(case.x, TOKENS).bfloat16(), random_values(case.weight[0].shape, "cpu")
    d = draw.output(case.out_shape)
    draw.run(compat.m_grouped_bf16_gemm_nt_masked, a, b, d, case.layout, draw.size(500))
    for expert, _, count, _ in case.runs:
        assert_plain_product(d[expert, :count], a[expert, :count], b[expert])


def fp8_einsum(draw):
    rows, heads, n, k = draw.size(200), 1 + draw.size(4), draw.size(256, 16), draw.size(512, 128)
    a, b = random_pair((rows, heads, k), TOKENS, "cpu", draw.data_seed()), random_pair((heads, n, k), WEIGHTS, "cpu")
    d = draw.output((rows, heads, n))
    draw.run(compat.fp8_einsum, "bhr,hdr->bhd", a, b, d)
    assert_plain_product(d.transpose(0, 1), exact_values(a, TOKENS).transpose(0, 1), exact_values(b, WEIGHTS))


def prenorm_gemm(draw):
    m, k, splits = draw.size(400), draw.size(4096, 16), draw.size(20)
    a, b = random_values((m, k), "cpu", draw.data_seed()), random_values((24, k), "cpu", 1, torch.float32)
    d, squares = draw.output((splits, m, 24), torch.float32), draw.output((splits, m), torch.float32)
    draw.run(compat.tf32_hc_prenorm_gemm, a, b, d, squares, splits)
    assert_right(a, b, d.double().sum(0), squares.double().sum(0))


def _fp4_weight(draw, *shape):
    spread = draw.choice([spread for spread in SPREADS if spread != "fractions"])
    return random_fp4(shape, "cpu", draw.data_seed(), spread)


def _grouped_case(draw, kind, n, k):
    """Counts that are clamped to an empty or a full matrix may be anything beyond that."""
    counts = [*draw.counts(7, 300), draw.size(100)]
    alignment, spare = draw.choice((16, 64, 128, 128, 256)), draw.choice((0, draw.size(200)))
    case = grouped_operands(kind, counts, n, k, "cpu", alignment=alignment, spare=spare, seed=draw.data_seed())
    if kind == "counts":
        case.layout[case.layout == 0] = draw.choice((0, -1, INT32_MIN))
        case.layout[case.layout == case.out_shape[1]] = draw.choice((case.out_shape[1] + 1, INT32_MAX))
    return case
