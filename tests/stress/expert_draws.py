"""Random calls of the MoE layer, of its steps, and of the quantiser."""

import torch

import anygemm
from anygemm.experts.workspace import quantised_workspace_size
from experts.test_activation import assert_activated
from experts.test_fp4 import MX, for_oracle, weights_of
from experts.test_permutation import assert_permuted, assert_summed
from formats.test_quantize import assert_pair, by_hand
from fp4 import FP4, fp4_values, random_fp4, stored
from groups import KINDS, grouped_operands
from layers import assert_layer, random_layer
from oracle import exact_values, random_pair, random_values, same_bits


def moe(draw):
    """At times in chunks, through a workspace that is too small for all the tokens."""
    layer = _routed_layer(draw, tokens=200, hidden=draw.size(384, 128), intermediate=draw.size(256, 128))
    (tokens, top_k), out = layer.topk_ids.shape, draw.output(layer.x.shape)
    workspace = None
    if draw.chance(0.3):
        size = quantised_workspace_size(draw.randint(tokens // 3 + 1, tokens), top_k, *layer.w2[0].shape)
        workspace = draw.writable(torch.full((size,), 0xFF, dtype=torch.uint8))
    draw.run(anygemm.moe, *layer, workspace=workspace, out=out)
    assert_layer(out, layer)


def fp4_moe(draw):
    layer = _routed_layer(draw, tokens=40, hidden=draw.size(256, 128), intermediate=128)
    w13, w2 = weights_of(*layer.w2[0].shape, "cpu")
    out = draw.run(anygemm.moe, layer.x, stored(w13, "uint8"), stored(w2, "uint8"), *layer[3:])
    assert_layer(out, for_oracle(layer, w13, w2), block=MX)


def permute(draw):
    tokens, top_k, experts = draw.size(700), draw.size(8), draw.choice((draw.size(32), 1100))
    x = random_pair((tokens, draw.size(512, 16)), (1, 128), "cpu", draw.data_seed())
    ids, alignment = draw.spoiled(draw.integers((tokens, top_k), experts), experts), draw.choice((1, 3, 16))
    permuted = draw.run(anygemm.permute, x, ids, experts, alignment=alignment)
    assert_permuted(permuted, x, ids, experts, alignment=alignment)


def unpermute(draw):
    rows, hidden, shape = draw.size(500), draw.size(2048, 16), (draw.size(100), draw.choice((2, 8, 11)))
    y, weights = random_values((rows, hidden), "cpu", draw.data_seed()), random_values(shape, "cpu", 1, torch.float32)
    slot_rows, scale = draw.spoiled(draw.integers(shape, rows), rows), draw.uniform(-3, 3)
    out = draw.output((shape[0], hidden))
    draw.run(anygemm.unpermute, y, slot_rows, weights, scale=scale, out=out)
    assert_summed(out, y, slot_rows, weights, scale)


def activate(draw):
    counts, alignment = [*draw.counts(8, 150), draw.size(50)], draw.choice((3, 16, 128))
    case = grouped_operands(draw.choice(KINDS), counts, 1, 1, "cpu", alignment=alignment, spare=draw.size(40))
    is_live = ~case.x[1][..., 0].isnan()
    gate_up = random_values((*is_live.shape, 2 * draw.choice((128, 272))), "cpu", draw.data_seed())
    data, scales = draw.run(anygemm.activate, gate_up, **case.options)
    assert_activated((data[is_live], scales[is_live]), gate_up[is_live])
    draw.run(anygemm.activate, gate_up, **case._replace(layout=draw.spoiled(case.layout, is_live.shape[-1])).options)


def quantize(draw):
    block, rows = draw.choice([((1, 128), 40), ((128, 128), 400)])
    x = random_values((1 + draw.size(rows), draw.size(1024, 16)), "cpu", draw.data_seed()) * 2 ** draw.uniform(-30, 30)
    assert_pair(draw.run(anygemm.quantize, x, block), by_hand(x, block))


def fp4_quantize(draw):
    x = random_values((1 + draw.size(200), draw.size(1024, 32)), "cpu", draw.data_seed()) * 2 ** draw.uniform(-30, 30)
    pair = draw.run(anygemm.quantize, x, dtype=FP4)
    with anygemm.override(backend="reference"):
        expected = anygemm.quantize(x, dtype=FP4)
    assert all(same_bits(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(pair, expected, strict=True))


def dequantize(draw):
    shape = 1 + draw.size(300), draw.size(1024, 32)
    if draw.chance(0.5):
        pair = random_pair(shape, (1, 128), "cpu", draw.data_seed())
        exact = exact_values(pair, (1, 128))
    else:
        pair = stored(random_fp4(shape, "cpu", draw.data_seed(), "wide"), "e8m0", FP4)
        exact = fp4_values(pair)
    assert torch.equal(draw.run(anygemm.dequantize, pair), exact.float())


def _routed_layer(draw, tokens, hidden, intermediate):
    """Ids and the expert map both hold garbage."""
    experts, top_k = 1 + draw.size(7), draw.choice((2, 8))
    layer = random_layer("cpu", draw.size(tokens), top_k, experts, hidden, intermediate, seed=draw.data_seed())
    expert_map = draw.spoiled(draw.integers((2 * experts,), experts), experts)
    ids = draw.spoiled(draw.integers(layer.topk_ids.shape, len(expert_map)), len(expert_map))
    return layer._replace(topk_ids=ids, expert_map=expert_map)
