"""`moe` on the Ampere back end, which quantises neither tokens nor activation. With no GPU, its kernel is emulated."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.gemm.backends.ampere.heuristics import GROUPED_TILES
from anygemm.models.sample_calls import bf16, mxfp4, routing
from fp4 import random_fp4, random_nvfp4, stored, unscaled
from layers import ACTIVATIONS, assert_layer, random_layer, run_guarded, showing_the_activation, with_counts
from oracle import FP8, same_bits
from planning import empty, pair, plan

on_gpu = pytest.mark.gpu


def check(layer, *arguments, **options):
    assert anygemm.explain(anygemm.moe, *layer).backend == "ampere"
    return run_guarded(layer, *arguments, weight_only=True, dtype=torch.float32, **options)


def check_mxfp4(layer, form="uint8"):
    shapes = (w[0].shape for w in (layer.w13, layer.w2))
    weights = [random_fp4(shape, layer.x.device, seed) for seed, shape in enumerate(shapes)]
    weights = [(data, scales * 2.0 ** -(data.shape[-1].bit_length() // 2)) for data, scales in weights]
    out = anygemm.moe(layer.x, *(stored(weight, form) for weight in weights), *layer[3:])
    w13, w2 = ((unscaled(data), scales) for data, scales in weights)
    assert_layer(out, layer._replace(w13=w13, w2=w2), block=(1, 32), weight_only=True)


@on_gpu
@pytest.mark.parametrize("is_mxfp4", [False, True])
@pytest.mark.parametrize("tile", GROUPED_TILES.values(), ids=GROUPED_TILES)
def test_each_tile_at_each_height(ampere, tile, is_mxfp4):
    counts = [0, 1, 8, 9, 16, 17, 0, 32, 33, 64, 65, 128, 129, 1100]
    layer = with_counts(random_layer(ampere, sum(counts), 1, len(counts), 1152, 384), counts)
    with settings.scoped(tiling=tile):
        (check_mxfp4 if is_mxfp4 else check)(layer)


def test_heights_and_a_second_tile(ampere):
    layer = with_counts(random_layer(ampere, 50, 1, 3, 32, 32), [17, 0, 33])
    with settings.scoped(tiling=GROUPED_TILES["32 narrow"]):
        check(layer)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_each_activation(ampere, activation):
    check(showing_the_activation(random_layer(ampere, 3, 1, 1, 16, 16)), activation)


@pytest.mark.parametrize(("hidden", "intermediate", "block"), [(40, 7, (128, 128)), (64, 96, (32, 32))])
def test_odd_widths_and_fine_blocks(ampere, hidden, intermediate, block):
    check(random_layer(ampere, 3, 1, 1, hidden, intermediate, block), block=block)


@pytest.mark.parametrize(("intermediate", "form"), [(160, "words"), (40, "e8m0")])
def test_mxfp4(ampere, intermediate, form):
    check_mxfp4(random_layer(ampere, 3, 1, 1, 160, intermediate), form)


@pytest.mark.parametrize("tokens", [3, pytest.param(60, marks=on_gpu), pytest.param(900, marks=on_gpu)])
def test_mxfp8_in_words(ampere, tokens):
    layer = random_layer(ampere, tokens, 1, 2, 160, 160, block=(1, 32))
    w13, w2 = ((data, scales.log2().round().exp2()) for data, scales in layer[1:3])
    out = anygemm.moe(layer.x, *(stored(weight, "words", FP8) for weight in (w13, w2)), *layer[3:])
    assert_layer(out, layer._replace(w13=w13, w2=w2), block=(1, 32), weight_only=True)


def test_nvfp4_and_channel_scales(ampere):
    layer = random_layer(ampere, 3, 1, 2, 48, 144, block=(1, 4096))
    w13, values = random_nvfp4(layer.w13[0].shape, ampere)
    out = anygemm.moe(layer.x, w13, *layer[2:])
    assert_layer(out, layer._replace(w13=(values, torch.ones_like(values[..., :1]))), block=(1, 4096), weight_only=True)


def test_fp16_tokens_whose_activation_passes_fp16(ampere):
    layer = random_layer(ampere, 3, 1, 1, 32, 16)
    out = check(layer._replace(x=layer.x.half() * 512))
    assert out.abs().max() > torch.finfo(torch.float16).max


def test_experts_past_one_span_with_dead_ids_and_few_ctas(ampere):
    layer = random_layer(ampere, 4, 2, 600, 16, 16)
    ids = torch.tensor([[599, -1], [255, 256], [2**32 + 1, 600], [31, 31]], device=ampere)
    layer.x[2] = torch.nan
    with anygemm.override(num_sms=2):
        assert (check(layer._replace(topk_ids=ids))[2] == 0).all()


@on_gpu
@pytest.mark.parametrize("shape", [(128, 2048, 768), (256, 1024, 256), (32, 2880, 192)])
@pytest.mark.parametrize("tokens", [1, 2, 24, 300, 3000])
def test_model_shapes(ampere, tokens, shape):
    layer = random_layer(ampere, tokens, 8, *shape)
    run_guarded(layer, weight_only=True)  # A few tokens take the matrix-vector kernels.
    if tokens > 1:
        run_guarded(layer, chunk=tokens // 2, weight_only=True)


@on_gpu
def test_deterministic_bits_do_not_depend_on_chunks_or_batch(ampere):
    layer = random_layer(ampere, 300, 4, 8, 384, 256)
    with anygemm.override(deterministic=True):
        whole = check(layer)
        assert same_bits(check(layer, chunk=7), whole)
        one = layer._replace(x=layer.x[5:6], topk_ids=layer.topk_ids[5:6], topk_weights=layer.topk_weights[5:6])
        assert same_bits(check(one), whole[5:6])


@on_gpu
def test_a_graph_follows_new_routing(ampere):
    layer, graph = random_layer(ampere, 64, 4, 16, 384, 256), torch.cuda.CUDAGraph()
    anygemm.moe(*layer)
    with torch.cuda.graph(graph):
        out = anygemm.moe(*layer)
    for ids in (layer.topk_ids % 2, torch.full_like(layer.topk_ids, -1), layer.topk_ids.flip(0)):
        layer.topk_ids.copy_(ids)
        graph.replay()
        assert_layer(out, layer, weight_only=True)


@hypothesis.settings(max_examples=100)
@hypothesis.given(
    tokens=st.integers(9, 400) | st.integers(9, 9000),
    sizes=st.tuples(st.integers(1, 300), st.integers(5, 200), st.integers(5, 100)),
    block=st.sampled_from([None, (128, 128), (32, 32), (1, 32)]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    target=st.sampled_from(["sm80", "sm86"]),
)
def test_every_choice_fits_its_card_and_the_workspace(tokens, sizes, block, dtype, target):
    experts, hidden, intermediate = sizes[0], 128 * sizes[1], 32 * sizes[2]
    shapes = (2 * intermediate, hidden), (hidden, intermediate)
    weights = [
        pair(*shape, block, experts) if block else mxfp4(experts, *shape, scales=torch.uint8) for shape in shapes
    ]
    size = anygemm.moe_workspace_size(tokens, 8, experts, hidden, intermediate)
    arguments = empty(tokens, hidden, dtype=dtype), *weights, *routing(tokens, 8)
    steps = plan(
        anygemm.moe, *arguments, workspace=empty(size, dtype=torch.uint8), target=target, changes={"num_sms": 64}
    ).steps
    gemms = [step for step in steps if step.name == "ampere_grouped_gemm"]
    assert len(gemms) == 2 or size == 2**31
    assert all(call.constants["SPEC"].is_legal for call in gemms)
    assert max(call.shared_memory for call in gemms) <= TARGETS[target].shared_memory


def test_sm89_quantises_only_for_busy_experts():
    weights = pair(1536, 2048, (128, 128), 128), pair(2048, 768, (128, 128), 128)
    backends = [plan(anygemm.moe, bf16(t, 2048), *weights, *routing(t, 8), target="sm89").backend for t in (64, 8192)]
    assert backends == ["ampere", "portable"]
