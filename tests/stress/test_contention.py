"""The same bits in thousands of calls beside a contending stream. A missing barrier or fence shows as a rare change."""

import itertools
from functools import partial

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.attention.backends.hopper.backend import TileConfig
from anygemm.core import settings
from anygemm.experts.backward.functions import gather_columns, gating_gradients
from anygemm.experts.formulas import activated
from anygemm.gemm.backends.hopper.heuristics.candidates import FOLDING_SPEC, kernel_specs
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig, ProblemTraits
from anygemm.gemm.backends.hopper.spec.operands import MXFP4_WEIGHTS
from anygemm.indexer.selection.backends.hopper.launch import HistogramConfig
from attention.test_hopper import distinct_indices
from experts.test_backward import assert_blocks
from fp4 import fp4_values, random_fp4, stored
from gemm import test_ampere, test_hopper_weight_only
from gemm.test_channel_scales import BLOCKS, ROW, WHOLE
from indexing import assert_paged_topk, random_paged, sorted_topk
from latents import SCALE, V32, assert_attention, joined, list_arguments, random_list
from layers import assert_layer, random_layer
from oracle import assert_exact_product, assert_plain_product, assert_product, exact_values, random_pair, random_values
from stress.contention import CALLS_A_REPLAY, Case, differing_calls

AMPERE, WEIGHT_ONLY = {"backend": "ampere", "arch": 80}, {"backend": "hopper", "weight_only": True}
HOPPER, PORTABLE = {"backend": "hopper"}, {"backend": "portable"}
SQUARE, N, K = (128, 128), 4096, 2048


def packed_weight(form, _):
    return test_hopper_weight_only.random_weight((N, K), form)


def weight_only_linear(make_weight, m, device, seed):
    weight, values = make_weight(device)
    return Case(
        random_values((m, K), device, seed),
        lambda x: anygemm.linear(x, weight),
        lambda x, y: assert_exact_product(y, x, values),
    )


def fp8_linear(x_block, block, m, device, seed):
    """Tokens with a scale for each row come as a pair, and others are quantised on the way."""
    weight, row_scales = random_pair((N, K), block, device), random_pair((m, K), ROW, device, seed)[1]

    def pair(x):
        return (anygemm.quantize(x).data, row_scales) if x_block == ROW else anygemm.quantize(x)

    return Case(
        random_values((m, K), device, seed),
        lambda x: anygemm.linear(pair(x) if x_block == ROW else x, weight),
        lambda x, y: assert_product(y, pair(x), weight, x_block, block),
    )


def experts(form, weight_only, tokens, device, seed):
    layer = exact = random_layer(device, tokens, 4, 64, 1024, 384, ROW if form == "channel" else SQUARE, seed)
    if "fp" in form:
        layer, exact = test_hopper_weight_only.quantised_layer(layer, name=form)
    block = {"block": SQUARE, "channel": ROW}.get(form, (WHOLE, WHOLE))
    return Case(
        layer.x,
        lambda x: anygemm.moe(x, *layer[1:]),
        lambda x, y: assert_layer(y, exact._replace(x=x), block=block, weight_only=weight_only),
    )


def local_experts(tokens, device, seed):
    """One rank of four, whose copies and sums skip the other ranks' slots."""
    layer, ids = random_layer(device, tokens, 4, 16, 256, 768, SQUARE, seed), torch.arange(64, device=device)
    ranks = torch.randint(4, layer.topk_ids.shape, generator=torch.Generator(device).manual_seed(seed), device=device)
    layer = layer._replace(topk_ids=layer.topk_ids + 16 * ranks, expert_map=ids.where(ids < 16, -1))
    return Case(layer.x, lambda x: anygemm.moe(x, *layer[1:]), lambda x, y: assert_layer(y, layer._replace(x=x)))


def few_token_experts(spread, device, seed):
    """With "mixed" scales, some stages are folded and some not. With "huge" ones, some warps do a stage again."""
    counts = torch.tensor([1, 32, 0, 17, 9, 40] * 4, dtype=torch.int32, device=device)
    weight = random_fp4((len(counts), N, K), device, 2, "close" if spread == "huge" else spread)
    if spread == "huge":
        weight[1][:, ::53, 3::13] = 2.0**70
    prepared, is_live = anygemm.prepare(stored(weight, "e8m0")), torch.arange(40, device=device) < counts[:, None]

    def check(x, y):
        tokens = exact_values(anygemm.quantize(x), BLOCKS)
        for expert, count in enumerate(counts.tolist()):
            assert_plain_product(
                y[expert, :count], tokens[expert, :count], fp4_values([part[expert] for part in weight])
            )

    return Case(
        random_values((len(counts), 40, K), device, seed),
        lambda x: anygemm.grouped_linear(anygemm.quantize(x), prepared, counts=counts).where(is_live[..., None], 0),
        check,
    )


def routed_experts(tokens, device, seed):
    """A gate's product, the router and the layer, each of which starts before the last has ended."""
    layer = random_layer(device, tokens, 8, 128, 1024, 128, SQUARE, seed)
    gate = random_values((128, 1024), device, seed) / 32

    def call(x):
        compat.bf16_gemm_nt(x, gate, logits := x.new_empty(tokens, 128))
        routing = anygemm.route(logits, 8, renormalize=True)
        return logits, *routing, anygemm.moe(x, layer.w13, layer.w2, *routing)

    def check(x, results):
        logits, ids, weights, y = results
        assert torch.equal(logits.gather(1, ids.long()), logits.topk(8).values)
        assert_layer(y, layer._replace(x=x, topk_ids=ids, topk_weights=weights))

    return Case(layer.x, call, check)


def top_k(rows, columns, device, seed):
    """Its logits have passed through FP8, so some tie."""

    def check(logits, indices):
        assert torch.equal(indices, sorted_topk(logits, 2048, [(0, columns)] * rows))

    return Case(
        random_values((rows, columns), device, seed, torch.float32), lambda x: anygemm.select_topk(x, 2048), check
    )


def paged_top_k(device, seed):
    paged = random_paged([[length, length + 1] for length in (100, 2500, 9000, 20000)], device, seed=seed)
    return Case(
        paged.weights,
        lambda weights: anygemm.paged_indexer_topk(*paged._replace(weights=weights), 2048),
        lambda weights, indices: assert_paged_topk(indices, paged._replace(weights=weights), 2048),
    )


def attention(kind, tokens, heads, device, seed):
    keys = random_list(kind, tokens, 1024, device, pages=400, seed=seed)
    return Case(
        random_values((tokens, heads, 576), device, seed),
        lambda q: anygemm.sparse_attention(q, **list_arguments(keys), scale=SCALE),
        lambda q, result: assert_attention(result, q, *joined(keys)),
    )


def attention_to_unions(heads, device, seed):
    """The first case's tokens share most of their keys, and the second's few."""
    tokens, slots = 600, (600, 20000)[seed]
    latent, indices = random_values((20000, 576), device, 2), distinct_indices(tokens, 512, slots)
    return Case(
        random_values((tokens, heads, 576), device, seed),
        lambda q: anygemm.sparse_attention(q, latent, indices, SCALE),
        lambda q, result: assert_attention(result, q, latent, indices),
    )


def gathered_columns(device, seed):
    rows = torch.randperm(4096, generator=torch.Generator().manual_seed(seed)).to(device).int() % 1000
    return Case(
        random_values((1000, 1024), device, seed),
        lambda x: gather_columns(x, rows),
        lambda x, pair: assert_blocks(*(each.double() for each in (*pair, x[rows].T))),
    )


def gating(device, seed):
    rows, activation = torch.arange(2048, dtype=torch.int32, device=device), anygemm.SwiGLU()
    weights = random_values((len(rows), 1), device, seed + 2, torch.float32)
    pairs = [random_pair((len(rows), width), BLOCKS, device, seed + width) for width in (1536, 768)]

    def check(grad, result):
        gate_up, h = (exact_values(pair, BLOCKS) for pair in pairs)
        activated(gate_up.requires_grad_(), activation).backward(grad.double())
        assert ((result.dots.sum(0) - (h * grad).sum(1)).abs() <= 1e-5 * (h * grad).abs().sum(1)).all()
        for pair, exact in zip(result[1:], (gate_up.grad, (gate_up.grad * weights).T, (h * weights).T), strict=True):
            assert_blocks(*(each.double() for each in (*pair, exact)))

    return Case(
        random_values((len(rows), 768), device, seed),
        lambda grad: gating_gradients(grad, *pairs, rows, weights[:, 0], activation, True),
        check,
    )


def scenarios():
    """A name, the kernel that it must reach, the settings, and what makes its cases."""
    for kind, m in itertools.product(("block FP8", "MXFP4", "NVFP4", "channel scales"), (5, 600)):
        make = partial(weight_only_linear, partial(test_ampere.random_weight, kind, N, K), m)
        yield f"{kind}, {m}", "ampere_dense_gemm", AMPERE, make
    for form, tokens in itertools.product(("block", "mxfp4"), (16, 1000)):
        yield f"{form}, {tokens}", "ampere_grouped_gemm", AMPERE, partial(experts, form, True, tokens)
    for form, m in itertools.product(("nvfp4", "mxfp4", "mxfp8"), (16, 400, 1500)):
        family = "ampere" if m == 16 else "hopper"  # Only as SM90 code does the Ampere kernel start early.
        make = partial(weight_only_linear, partial(packed_weight, form), m)
        yield f"SM90, {form}, {m}", f"{family}_dense_gemm", WEIGHT_ONLY, make
        yield f"SM90, {form}, {m}", f"{family}_grouped_gemm", WEIGHT_ONLY, partial(experts, form, True, m)
    for m in (16, 1500):
        yield f"channel scales, {m}", "hopper_dense_gemm", HOPPER, partial(fp8_linear, ROW, ROW, m)
        yield f"channel scales, {m}", "hopper_grouped_gemm", HOPPER, partial(experts, "channel", False, m)
    for spread in ("close", "mixed"):
        changes = HOPPER | {"tiling": HopperConfig(FOLDING_SPEC)}
        yield f"folded, {spread}", "hopper_grouped_gemm", changes, partial(few_token_experts, spread)
    changes = HOPPER | {"tiling": HopperConfig(kernel_specs(ProblemTraits(MXFP4_WEIGHTS))[0])}
    yield "in registers, huge", "hopper_grouped_gemm", changes, partial(few_token_experts, "huge")
    changes = HOPPER | {"tiling": HopperConfig(kernel_specs(ProblemTraits())[-1], multicast=2)}
    yield "uneven clusters", "hopper_grouped_gemm", changes, partial(experts, "block", False, 2200)
    yield "a quarter of the experts", "spread_tokens", HOPPER, partial(local_experts, 2048)
    for m in (1, 8):
        yield f"{m}", "hopper_streaming_gemm", HOPPER, partial(fp8_linear, BLOCKS, SQUARE, m)
    yield "2", "down_gemv", HOPPER, partial(experts, "block", False, 2)
    for tokens in (1, 32):
        yield f"{tokens}", "choose_experts", HOPPER, partial(routed_experts, tokens)
    for rows, cluster in ((300, 1), (9, 4)):
        changes = HOPPER | {"tiling": HistogramConfig(16, cluster)}
        yield f"clusters of {cluster}", "hopper_topk", changes, partial(top_k, rows, 10240 * cluster)
    yield "paged", "hopper_topk", HOPPER, paged_top_k
    yield "4", "select_in_slices", PORTABLE, partial(top_k, 4, 1 << 17)
    for changes, kernel in ((HOPPER, "hopper_attention"), (PORTABLE | {"arch": 80}, "attend_to_slots")):
        yield "BF16, 200", kernel, changes, partial(attention, 576, 200, 64)
        yield f"{changes['backend']}, FP8, 3", "combine_splits", changes, partial(attention, V32, 3, 16)
    for group in (4, 8):
        changes = HOPPER | {"tiling": TileConfig(group=group)}
        yield f"groups of {group}", "hopper_key_union", changes, partial(attention_to_unions, 64 // group)
    yield "4096", "gather_columns", PORTABLE, gathered_columns
    yield "2048", "gating_gradients", PORTABLE, gating


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "changes", "make"), [pytest.param(*rest, id=f"{rest[0]}, {name}") for name, *rest in scenarios()]
)
def test_every_call_has_the_bits_of_the_first(kernel, changes, make, is_full, request):
    if not is_full:
        pytest.skip("needs --stress")
    request.getfixturevalue("card" if changes["backend"] == "hopper" else "ampere")
    cases = [make(torch.device("cuda", 0), seed) for seed in range(2)]
    with settings.scoped(**{"arch": None} | changes):
        assert f"{kernel}:" in str(anygemm.explain(cases[0].function, cases[0].x))
        assert differing_calls(cases, 4000 // CALLS_A_REPLAY) == 0


@pytest.mark.parametrize("faults", [0, 1])
def test_one_wrong_call_is_noticed(faults):
    count = itertools.count()
    case = Case(torch.ones(2, 128), lambda x: x + faults * (next(count) == 20), torch.testing.assert_close)
    assert differing_calls([case], 3) == faults
