"""Every tile of the Hopper kernel for float tokens and FP4 or MXFP8 weights, whichever the cost model would choose."""

import math

import pytest
import torch

import anygemm
from anygemm.core import settings
from anygemm.core.dtypes import FP4, FP8
from anygemm.gemm.backends.hopper.heuristics.candidates import kernel_specs
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig, ProblemTraits
from anygemm.gemm.backends.hopper.heuristics.dense import cluster_configs
from anygemm.gemm.backends.hopper.spec.operands import NVFP4_WEIGHTS, WEIGHT_ONLY_KINDS
from fp4 import UE8M0, fp4_values, random_fp4, random_nvfp4, stored
from layers import ACTIVATIONS, GEGLUS, UNGATED, assert_layer, random_biases, random_layer, run_guarded, with_counts
from oracle import Guarded, assert_exact_product, exact_values, random_values, same_bits

pytestmark = pytest.mark.gpu
TRAITS = ProblemTraits(NVFP4_WEIGHTS, weight_scale_rows=1, tma_store_itemsize=0)
SPECS = [spec for kind in WEIGHT_ONLY_KINDS.values() for spec in kernel_specs(TRAITS._replace(weights=kind))]
GATING_SPECS = [spec for spec in SPECS if spec.tile.stacked]


def each(specs):
    names = [f"{format_of(spec)} {spec.name.partition(' ')[2]}" for spec in specs]
    return pytest.mark.parametrize("spec", specs, ids=names)


def format_of(spec):
    weights = spec.operands.weights
    return "nvfp4" if weights == NVFP4_WEIGHTS else "mxfp8" if weights.stored_bytes == 1 else "mxfp4"


def specs_of(name):
    return [spec for spec in SPECS if format_of(spec) == name]


@pytest.fixture(autouse=True)
def weight_only():
    with anygemm.override(weight_only=True):
        yield


def random_weight(shape, name="nvfp4", seed=0):
    """The pair and its values. MX exponents past the end of K are NaN."""
    if name == "nvfp4":
        return random_nvfp4(shape, "cuda", seed)
    data, scales = random_fp4(shape, "cuda", seed)
    scales = scales * 2.0 ** -(shape[-1].bit_length() // 2)
    weight, values = anygemm.prepare(stored((data, scales), "e8m0")), fp4_values((data, scales))
    if scales.shape[-1] % 4:
        weight.scales[..., -1] |= -1 << 8 * (scales.shape[-1] % 4)
    if name == "mxfp8":
        data = (3 * random_values(shape, "cuda", seed)).to(FP8)
        weight, values = (data, weight.scales), exact_values((data, scales), (1, 32))
    return weight, values


def check_linear(x, weight, values, bias=None, dtype=torch.bfloat16):
    out = Guarded((len(x), len(values)), dtype, "cuda", (len(values) + 8 - len(values) % 8, 1))
    assert "hopper_dense_gemm" in str(anygemm.explain(anygemm.linear, x, weight, bias, out=out.tensor))
    anygemm.linear(x, weight, bias, out=out.tensor)
    out.check()
    assert_exact_product(out.tensor, x, values, 0 if bias is None else bias.double())
    return out.tensor


def quantised_layer(layer, projections=2, name="nvfp4"):
    """The layer with weights in this format, and the same for `assert_layer`."""
    experts, hidden, intermediate = layer.w2[0].shape
    w13, up = random_weight((experts, projections * intermediate, hidden), name, 1)
    w2, down = random_weight((experts, hidden, intermediate), name, 2)
    ones = torch.ones(experts, 1, 1, device="cuda")
    return layer._replace(w13=w13, w2=w2), layer._replace(w13=(up, ones), w2=(down, ones))


def check_layer(layer, activation=ACTIVATIONS["silu"], projections=2, name="nvfp4", **options):
    quantised, exact = quantised_layer(layer, projections, name)
    explained = anygemm.explain(anygemm.moe, *quantised, activation=activation, **options)
    assert str(explained).count("hopper_grouped_gemm") == 2
    out = anygemm.moe(*quantised, activation=activation, **options)
    assert_layer(out, exact, activation, block=(1 << 14, 1 << 14), weight_only=True, **options)


@each(SPECS)
@pytest.mark.parametrize(("n", "k"), [(4, 144), (332, 2192), (1540, 336)])
def test_each_width_and_cluster(card, spec, n, k):
    weight, values = random_weight((n, k), format_of(spec))
    for m in (1, *range(16, spec.tile.tokens + 18, 15), 700):
        x, unsplit = random_values((m, k), "cuda", m), []
        for sms in (card.sms, 3):
            for config in cluster_configs(spec, m, n, k, TRAITS, card, sms):
                with settings.scoped(tiling=config, num_sms=sms):
                    unsplit += [check_linear(x, weight, values)] * (config.split_k == 1)
        assert same_bits(*unsplit)


@each([SPECS[0], specs_of("mxfp4")[-2], SPECS[-1]])
def test_bias_and_fp16(card, spec):
    (weight, values), bias = (
        random_weight((300, 1024), format_of(spec)),
        random_values((600,), "cuda", 3, torch.float16)[::2],
    )
    for config in cluster_configs(spec, 30, 300, 1024, TRAITS, card, card.sms):
        with settings.scoped(tiling=config):
            check_linear(random_values((30, 1024), "cuda"), weight, values, bias, torch.float16)


@each(specs_of("nvfp4"))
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


@each(specs_of("mxfp4"))
def test_every_code_with_every_exponent_in_each_place(card, spec):
    codes = torch.arange(256, device="cuda")
    exponents = ((codes[:, None] + 37 * codes[:16]) % 253).to(torch.uint8)  # Larger ones overflow with a code of 6.
    exponents[5, 3] = 255
    data = ((codes[:, None] + 35 * codes) % 256).to(torch.uint8)
    exact = fp4_values((data, exponents.view(UE8M0).double()))
    exact[5] = math.nan
    with settings.scoped(tiling=HopperConfig(spec)):
        y = anygemm.linear(torch.eye(512, dtype=torch.bfloat16, device="cuda"), (data, exponents.view(UE8M0)))
    torch.testing.assert_close(y.double(), exact.T, rtol=0, atol=0, equal_nan=True)


@each(specs_of("mxfp8"))
def test_every_fp8_code_in_each_place(card, spec):
    codes = torch.arange(256, device="cuda")
    exponents = (20 + (codes[:, None] + 37 * codes[:16]) % 220).to(torch.uint8)  # BF16 holds these times any code.
    data = ((codes[:, None] + 35 * torch.arange(512, device="cuda")) % 256).to(torch.uint8)
    data[data & 127 == 127] -= 1
    data[range(32), range(100, 132)], data[40, 7], exponents[50, 3] = 127, 255, 255
    exact = exact_values((data.view(FP8), exponents.view(UE8M0).double()), (1, 32))
    exact[exact.isnan().any(1)] = math.nan
    weight = data.view(FP8), exponents.view(torch.int32)
    with settings.scoped(tiling=HopperConfig(spec)):
        y = anygemm.linear(torch.eye(512, dtype=torch.bfloat16, device="cuda"), weight)
    torch.testing.assert_close(y.double(), exact.T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block", [(128, 128), (1, 32), (1, 4096)])
@pytest.mark.parametrize("tokens", [1, 300])
def test_fp8_weights_keep_the_tokens_too(card, block, tokens):
    layer = random_layer("cuda", tokens, 2, 4, 384, 256, block)
    run_guarded(layer, block=block, weight_only=True)
    weight = layer.w13[0][0], layer.w13[1][0]
    assert_exact_product(anygemm.linear(layer.x, weight), layer.x, exact_values(weight, block))


def test_a_nan_token_stays_in_its_row(card):
    (weight, values), x = random_nvfp4((512, 272), "cuda"), random_values((601, 272), "cuda", 1)
    x[1::2, -1] = math.nan
    with anygemm.override(num_sms=2):
        y = anygemm.linear(x, weight)
    assert y[1::2].isnan().all()
    assert_exact_product(y[::2], x[::2], values)


@each(GATING_SPECS)
@pytest.mark.parametrize(("hidden", "intermediate"), [(1152, 384), (144, 144), (400, 144)])
def test_experts_of_each_height(card, spec, hidden, intermediate):
    counts = [0, 1, 15, 16, 17, 0, 33, 48, 64, 65, 90, 100, 128, 129, 1100]
    layer = with_counts(random_layer("cuda", sum(counts), 1, len(counts), hidden, intermediate), counts)
    for sms in (card.sms, 3):
        with settings.scoped(tiling=HopperConfig(spec), num_sms=sms):
            check_layer(layer, name=format_of(spec))


@each(SPECS)
def test_experts_with_biases_and_no_gate(card, spec):
    intermediate = 272 if spec.tile.tokens <= 128 else 1552  # The tokens of such wide experts are not gathered.
    counts = [0, 1, 40, 130, 200, 256, 257, 900]
    layer = with_counts(random_layer("cuda", sum(counts), 1, len(counts), 416, intermediate), counts)
    biases = random_biases(layer)
    with settings.scoped(tiling=HopperConfig(spec)):
        check_layer(
            layer, UNGATED[0], 1, format_of(spec), **biases | {"w13_bias": biases["w13_bias"][:, :intermediate]}
        )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("chunk", [None, 500])
def test_long_prompts_are_sorted_and_not_gathered(card, interleaved, chunk):
    layer = random_layer("cuda", 1400, 4, 16, 352, 1056)
    size = anygemm.moe_workspace_size(chunk or 1400, 4, 16, 352, 1056)
    quantised, exact = quantised_layer(layer, name="mxfp4" if interleaved else "nvfp4")
    options = {"interleaved": interleaved, "workspace": torch.full((size,), 255, dtype=torch.uint8, device="cuda")}
    assert "gathered" not in str(anygemm.explain(anygemm.moe, *quantised, **options))
    out = anygemm.moe(*quantised, **options)
    assert_layer(out, exact, block=(1 << 14, 1 << 14), weight_only=True, interleaved=interleaved)


@pytest.mark.parametrize("activation", [ACTIVATIONS["alpha and beta"], ACTIVATIONS["situ"], GEGLUS[0]])
def test_fused_activations(card, activation):
    check_layer(random_layer("cuda", 2400, 4, 40, 256, 128), activation)


@pytest.mark.parametrize("pdl", [None, True])
def test_a_graph_follows_new_routing(card, pdl):
    (quantised, exact), graph = quantised_layer(random_layer("cuda", 300, 4, 64, 384, 256)), torch.cuda.CUDAGraph()
    with anygemm.override(pdl=pdl):
        anygemm.moe(*quantised)
        with torch.cuda.graph(graph):
            out = anygemm.moe(*quantised)
    for ids in (quantised.topk_ids % 2, torch.full_like(quantised.topk_ids, -1), quantised.topk_ids.flip(0)):
        quantised.topk_ids.copy_(ids)
        graph.replay()
        assert_layer(out, exact, block=(1 << 14, 1 << 14), weight_only=True)
