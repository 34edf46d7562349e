"""Every tile of the Hopper kernel for NVFP4, whichever the cost model would choose."""

import math

import pytest
import torch

import anygemm
from anygemm.core import settings
from anygemm.core.dtypes import FP4, FP8
from anygemm.gemm.backends.hopper.heuristics.candidates import kernel_specs
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig, ProblemTraits
from anygemm.gemm.backends.hopper.heuristics.dense import cluster_configs
from anygemm.gemm.backends.hopper.heuristics.grouped import grouped_specs
from anygemm.gemm.backends.hopper.spec.operands import NVFP4_WEIGHTS
from fp4 import fp4_values, random_nvfp4
from layers import ACTIVATIONS, GEGLUS, UNGATED, assert_layer, random_biases, random_layer, with_counts
from oracle import Guarded, assert_exact_product, random_values, same_bits

pytestmark = pytest.mark.gpu
TRAITS = ProblemTraits(NVFP4_WEIGHTS, weight_scale_rows=1, tma_store_itemsize=0)
SPECS = kernel_specs(TRAITS)
GATING_SPECS = [spec for spec in SPECS if spec.tile.stacked]
each_tile = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)


def check_linear(x, weight, values, bias=None, dtype=torch.bfloat16):
    out = Guarded((len(x), len(values)), dtype, "cuda", (len(values) + 8 - len(values) % 8, 1))
    assert "hopper_dense_gemm" in str(anygemm.explain(anygemm.linear, x, weight, bias, out=out.tensor))
    anygemm.linear(x, weight, bias, out=out.tensor)
    out.check()
    assert_exact_product(out.tensor, x, values, 0 if bias is None else bias.double())
    return out.tensor


def nvfp4_layer(layer, projections=2):
    """The layer with NVFP4 weights, and the same for `assert_layer`."""
    experts, hidden, intermediate = layer.w2[0].shape
    w13, up = random_nvfp4((experts, projections * intermediate, hidden), "cuda", 1)
    w2, down = random_nvfp4((experts, hidden, intermediate), "cuda", 2)
    ones = torch.ones(experts, 1, 1, device="cuda")
    return layer._replace(w13=w13, w2=w2), layer._replace(w13=(up, ones), w2=(down, ones))


def check_layer(layer, activation=ACTIVATIONS["silu"], projections=2, **options):
    stored, exact = nvfp4_layer(layer, projections)
    explained = anygemm.explain(anygemm.moe, *stored, activation=activation, **options)
    assert str(explained).count("hopper_grouped_gemm") == 2
    out = anygemm.moe(*stored, activation=activation, **options)
    assert_layer(out, exact, activation, block=(1 << 14, 1 << 14), weight_only=True, **options)


@each_tile
@pytest.mark.parametrize(("n", "k"), [(4, 16), (332, 2192), (1540, 336)])
def test_each_width_and_cluster(card, spec, n, k):
    weight, values = random_nvfp4((n, k), "cuda")
    for m in (1, *range(16, spec.tile.tokens + 18, 15), 700):
        x, unsplit = random_values((m, k), "cuda", m), []
        for sms in (card.sms, 3):
            for config in cluster_configs(spec, m, n, k, TRAITS, card, sms):
                with settings.scoped(tiling=config, num_sms=sms):
                    unsplit += [check_linear(x, weight, values)] * (config.split_k == 1)
        assert same_bits(*unsplit)


@pytest.mark.parametrize("spec", [SPECS[0], SPECS[-1]], ids=lambda spec: spec.name)
def test_bias_and_fp16(card, spec):
    (weight, values), bias = random_nvfp4((300, 1024), "cuda"), random_values((600,), "cuda", 3, torch.float16)[::2]
    for config in cluster_configs(spec, 30, 300, 1024, TRAITS, card, card.sms):
        with settings.scoped(tiling=config):
            check_linear(random_values((30, 1024), "cuda"), weight, values, bias, torch.float16)


@each_tile
def test_every_code_with_every_scale_in_each_place(card, spec):
    codes = torch.arange(256, device="cuda")
    scales = ((codes[:, None] + 37 * codes[:32]) % 256).to(torch.uint8)
    scales[:, 1:] -= (scales[:, 1:] & 127 == 127).to(torch.uint8)  # NaN spoils a row, so only two rows keep one.
    data = ((codes[:, None] + 35 * codes) % 256).to(torch.uint8)
    weight = anygemm.prepare((data, scales.view(FP8)), anygemm.Format(FP4, FP8, (1, 16), 0.25))
    exact = fp4_values((data, scales.view(FP8)), (1, 16)) / 4
    exact[exact.isnan().any(1)] = math.nan
    with settings.scoped(tiling=HopperConfig(spec)):
        y = anygemm.linear(torch.eye(512, dtype=torch.bfloat16, device="cuda"), weight)
    torch.testing.assert_close(y.double(), exact.T, rtol=0, atol=0, equal_nan=True)


def test_a_nan_token_stays_in_its_row(card):
    (weight, values), x = random_nvfp4((512, 272), "cuda"), random_values((601, 272), "cuda", 1)
    x[1::2, -1] = math.nan
    with anygemm.override(num_sms=2):
        y = anygemm.linear(x, weight)
    assert y[1::2].isnan().all()
    assert_exact_product(y[::2], x[::2], values)


@pytest.mark.parametrize("spec", GATING_SPECS, ids=lambda spec: spec.name)
@pytest.mark.parametrize(("hidden", "intermediate"), [(1152, 384), (48, 16), (400, 144)])
def test_experts_of_each_height(card, spec, hidden, intermediate):
    counts = [0, 1, 15, 16, 17, 0, 33, 48, 64, 65, 90, 100, 128, 129, 1100]
    layer = with_counts(random_layer("cuda", sum(counts), 1, len(counts), hidden, intermediate), counts)
    for sms in (card.sms, 3):
        with settings.scoped(tiling=HopperConfig(spec), num_sms=sms):
            check_layer(layer)


@pytest.mark.parametrize("spec", grouped_specs(TRAITS), ids=lambda spec: spec.name)
def test_experts_with_biases_and_no_gate(card, spec):
    layer = random_layer("cuda", 200, 2, 5, 400, 272)
    biases = random_biases(layer)
    with settings.scoped(tiling=HopperConfig(spec)):
        check_layer(layer, UNGATED[0], 1, **biases | {"w13_bias": biases["w13_bias"][:, :272]})


@pytest.mark.parametrize("activation", [ACTIVATIONS["alpha and beta"], ACTIVATIONS["situ"], GEGLUS[0]])
def test_fused_activations(card, activation):
    check_layer(random_layer("cuda", 2400, 4, 40, 256, 128), activation)


@pytest.mark.parametrize("pdl", [None, True])
def test_a_graph_follows_new_routing(card, pdl):
    (stored, exact), graph = nvfp4_layer(random_layer("cuda", 300, 4, 64, 384, 256)), torch.cuda.CUDAGraph()
    with anygemm.override(pdl=pdl):
        anygemm.moe(*stored)
        with torch.cuda.graph(graph):
            out = anygemm.moe(*stored)
    for ids in (stored.topk_ids % 2, torch.full_like(stored.topk_ids, -1), stored.topk_ids.flip(0)):
        stored.topk_ids.copy_(ids)
        graph.replay()
        assert_layer(out, exact, block=(1 << 14, 1 << 14), weight_only=True)
