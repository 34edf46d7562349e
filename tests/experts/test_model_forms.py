"""Experts as published models have them: biases, interleaved gates, GELU, no gate, MXFP4 in blocks, and BF16."""

import pytest
import torch

import anygemm
from anygemm.experts.workspace import quantised_workspace_size
from anygemm.models.sample_calls import bf16, routing
from anygemm.runtime.kernels import KernelCall
from fp4 import random_fp4, stored, unscaled
from layers import (
    GEGLUS,
    UNGATED,
    assert_layer,
    never_gathering,
    random_biases,
    random_layer,
    run_guarded,
    showing_the_activation,
    without_gate,
    workspace_size,
)
from oracle import assert_within, restride, same_bits
from planning import empty, pair, plan

on_gpu = pytest.mark.gpu
GPT_OSS = anygemm.SwiGLU(clamp=1.5, alpha=1.702, beta=1.0)  # With a clamp that gates near 1 reach.
SIZES = [(40, 2, 4, 160, 96), (700, 4, 8, 400, 256), (3, 9, 64, 1040, 200)]  # As `random_layer` takes them.


def with_all(layer):
    return {"interleaved": True, **random_biases(layer)}


def check_gpt_oss(device, sizes, form, weight_only=False):
    """Its MXFP4 blocks and bytes of scale, as they are or prepared."""
    layer = random_layer(device, *sizes[:3], 32, 32)
    tokens, _, experts, hidden, intermediate = sizes
    x = torch.randn(tokens, hidden, generator=torch.Generator(device).manual_seed(0), device=device).bfloat16()
    shapes = (experts, 2 * intermediate, hidden), (experts, hidden, intermediate)
    weights = [random_fp4(shape, device, seed) for seed, shape in enumerate(shapes)]
    weights = [(data, scales * 2.0 ** -(data.shape[-1].bit_length() // 2)) for data, scales in weights]
    held = [form((data.unflatten(2, (-1, 16)), scales)) for data, scales in (stored(w, "uint8") for w in weights)]
    w13, w2 = ((unscaled(data), scales) for data, scales in weights)
    layer = layer._replace(x=x, w13=w13, w2=w2)
    out = anygemm.moe(x, *held, *layer[3:], activation=GPT_OSS, **with_all(layer))
    assert_layer(out, layer, GPT_OSS, (1, 32), weight_only=weight_only, **with_all(layer))


def test_biases_with_a_map_dead_slots_and_chunks(device):
    expert_map = torch.tensor([-1, 1, 0, 2**31 - 1], dtype=torch.int32, device=device)
    ids = torch.tensor([[1, 2, 0, 3, 1], [-1, 0, 3, 4, 2**32 + 1], [0, 0, 0, 0, 2]], device=device)
    layer = random_layer(device, 3, 5, 2, 32, 16)._replace(topk_ids=ids, expert_map=expert_map)
    layer.topk_weights[1] = torch.nan
    assert (run_guarded(layer, chunk=2, extras=random_biases(layer))[1] == 0).all()


@pytest.mark.parametrize("left_out", ["interleaved", "w13_bias", "w2_bias"])
def test_the_oracle_notices_each_option(left_out):
    layer = random_layer("cpu")
    given = {name: value for name, value in with_all(layer).items() if name != left_out}
    out = run_guarded(layer, extras=given)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_layer(out, layer, **with_all(layer))


def test_no_gate_at_an_odd_width(device):
    layer = without_gate(random_layer(device, 2, 1, 1, 32, 7))
    run_guarded(layer, UNGATED[0], extras=random_biases(layer, torch.float32))


def test_gpt_oss_as_its_checkpoint_holds_it(device):
    check_gpt_oss(device, (2, 1, 1, 64, 32), tuple)


@pytest.mark.parametrize("case", ["gpt-oss", "no gate", "GELU"])
def test_weight_only(ampere, case):
    layer, options = random_layer(ampere, 2, 1, 1, 16, 7), {"weight_only": True, "dtype": torch.float32}
    if case == "gpt-oss":
        check_gpt_oss(ampere, (2, 1, 1, 64, 32), anygemm.prepare, weight_only=True)
    elif case == "no gate":
        run_guarded(without_gate(layer), UNGATED[0], **options)
    else:
        run_guarded(showing_the_activation(layer), GEGLUS[0], **options)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(2, 1, 1, 32, 16), *(pytest.param(each, marks=on_gpu) for each in SIZES)], ids=str)
def test_bf16_weights(device, sizes, transposed):
    layer = random_layer(device, *sizes)
    extras, size = with_all(layer), workspace_size(layer)
    w13, w2 = (anygemm.dequantize(weight, torch.bfloat16) for weight in layer[1:3])
    if transposed:  # As transformers holds gpt-oss's.
        w13, w2 = w13.mT.contiguous().mT, w2.mT.contiguous().mT
    layer, workspace = layer._replace(w13=w13, w2=w2), torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
    with anygemm.override(strict=True):
        out = anygemm.moe(*layer, activation=GPT_OSS, workspace=workspace, **extras)
    assert_layer(out, layer, GPT_OSS, weight_only=True, **extras)


def test_with_no_intermediate_an_expert_gives_its_bias(device):
    layer = random_layer(device, 2, 2, 2, 16, 0)
    biases = random_biases(layer)
    terms = biases["w2_bias"][layer.topk_ids].double() * layer.topk_weights[..., None]
    assert_within(anygemm.moe(*layer, **biases), terms.sum(1), terms.abs().sum(1) / 128)


def test_blocks_that_lie_apart():
    layer = random_layer("cpu", hidden=128)
    weights = [stored(random_fp4(weight[0].shape, "cpu"), "uint8") for weight in layer[1:3]]
    apart = [(data.unflatten(2, (-1, 16)).repeat(1, 1, 1, 2)[..., :16], scales) for data, scales in weights]
    assert same_bits(anygemm.moe(layer.x, *apart, *layer[3:]), anygemm.moe(layer.x, *weights, *layer[3:]))


def gpt_oss_plan(tokens, target, form, hidden=2880):
    blocks = [empty(32, n, hidden // 32, 16, dtype=torch.uint8) for n in (2 * hidden, hidden)]
    with anygemm.override(backend="reference", arch=None):  # `prepare` needs a back end that takes meta tensors.
        weights = [form((data, empty(*data.shape[:3], dtype=torch.uint8))) for data in blocks]
    options = {
        "activation": GPT_OSS,
        "interleaved": True,
        "w13_bias": bf16(32, 2 * hidden),
        "w2_bias": bf16(32, hidden),
    }
    return plan(anygemm.moe, bf16(tokens, hidden), *weights, *routing(tokens, 4), **options, target=target)


@pytest.mark.parametrize("target", ["sm90", "sm80", "sm100"])
@pytest.mark.parametrize("tokens", [1, 4096])
def test_no_call_copies_gpt_oss(tokens, target):
    for planned in (gpt_oss_plan(tokens, target, anygemm.prepare), gpt_oss_plan(tokens, target, tuple, 2048)):
        assert not planned.slow_paths
        assert all(isinstance(step, KernelCall) for step in planned.steps)
        assert len(planned.buffers) == 2  # The result and the workspace.
    unprepared = gpt_oss_plan(tokens, target, tuple)
    assert [view.shape for view in unprepared.buffers[:-2]] == [(32, 5760, 92), (32, 2880, 92)]
    assert ["anygemm.prepare" in warning for warning in unprepared.slow_paths] == [True, True]


def test_prepare_shares_the_blocks():
    data, scales = stored(random_fp4((2, 4, 192), "cpu"), "uint8")
    prepared = anygemm.prepare((data.unflatten(2, (-1, 16)), scales))
    assert prepared.data.data_ptr() == data.data_ptr()
    assert same_bits(anygemm.dequantize(prepared), anygemm.dequantize((data, scales)))


@pytest.mark.parametrize("target", ["sm90", "sm80"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(4096, 128), (128, 4096)])
def test_the_workspace_holds_every_case_in_one_chunk(hidden, intermediate, target):
    sizes, shapes = (500, 4, 8, hidden, intermediate), ((2 * intermediate, hidden), (hidden, intermediate))
    size = anygemm.moe_workspace_size(*sizes)
    assert size >= quantised_workspace_size(*sizes)
    for weights in ([pair(*shape, (128, 128), 8) for shape in shapes], [bf16(8, *shape) for shape in shapes]):
        options = {"interleaved": True, "workspace": empty(size, dtype=torch.uint8), "target": target}
        steps = plan(anygemm.moe, bf16(500, hidden), *weights, *routing(500, 4), **options).steps
        assert [step.name for step in steps].count("sum_slots") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: {"w13_bias": torch.ones(4, 128)}, r"w13_bias to have shape \[4, 256\]"),
        (lambda layer: {"w2_bias": torch.ones(160)}, r"w2_bias to have shape \[4, 160\]"),
        (lambda layer: {"w2_bias": torch.ones(4, 160).int()}, "w2_bias to have dtype"),
        (lambda layer: {"w2_bias": 1.0}, "w2_bias to be a tensor"),
        (lambda layer: {"interleaved": None}, "interleaved to be True or False"),
        (lambda layer: {"activation": UNGATED[0]}, r"w2 to have shape \[4, 160, 256\] .* no gate"),
        (lambda layer: {"activation": anygemm.Ungated("relu")}, "function to be one of relu2"),
        (lambda layer: {"activation": anygemm.GeGLU(True)}, "approximate to be"),
        (lambda layer: {"w2": layer.w2[0].bfloat16()}, "w2 to be a pair .* unless both weights are BF16"),
        (lambda layer: {"w13": layer.w13[0].half(), "w2": layer.w2[0].half()}, "w13 to be a pair .* got torch.float16"),
        (
            lambda layer: {"x": layer.x.half(), "w13": layer.w13[0].bfloat16(), "w2": layer.w2[0].bfloat16()},
            "x, with BF16 weights, to have dtype",
        ),
        (lambda layer: {"w13": (layer.w13[0].unflatten(2, (-1, 16)), layer.w13[1])}, "or MXFP4 blocks"),
    ],
)
def test_refusals(change, message):
    layer = random_layer("cpu")
    with pytest.raises(anygemm.ArgumentError, match=message):
        anygemm.moe(**layer._asdict() | change(layer))


@on_gpu
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_biases_and_interleaved_gates(device, sizes):
    layer = random_layer(device, *sizes)
    with anygemm.override(deterministic=True):
        whole = run_guarded(layer, GPT_OSS, extras=with_all(layer))
        assert same_bits(run_guarded(layer, GPT_OSS, chunk=sizes[0] // 2, extras=with_all(layer)), whole)
        run_guarded(layer, extras={"w2_bias": restride(with_all(layer)["w2_bias"], "columns")})
    with never_gathering():
        run_guarded(layer, extras=random_biases(layer, torch.float32))


@on_gpu
@pytest.mark.parametrize("activation", [*GEGLUS, *UNGATED], ids=repr)
@pytest.mark.parametrize("tokens", [1, 600])
def test_each_function(device, tokens, activation):
    """One token takes the matrix-vector kernels if there is a gate. Hopper fuses the gate in deterministic mode."""
    layer = showing_the_activation(random_layer(device, tokens, 2, 8, 400, 256))
    with anygemm.override(deterministic=tokens > 1):
        run_guarded(without_gate(layer) if activation in UNGATED else layer, activation)


@on_gpu
@pytest.mark.parametrize("form", [tuple, anygemm.prepare], ids=["as stored", "prepared"])
@pytest.mark.parametrize("tokens", [1, 600])
def test_gpt_oss_at_its_width(device, tokens, form):
    check_gpt_oss(device, (tokens, 4, 4, 2880, 2880), form)


@on_gpu
@pytest.mark.parametrize("tokens", [1, 600])
def test_weight_only_at_model_widths(ampere, tokens):
    check_gpt_oss(ampere, (tokens, 4, 4, 2880, 2880), anygemm.prepare, weight_only=True)
    layer = random_layer(ampere, tokens, 2, 8, 1152, 384)
    run_guarded(layer, GEGLUS[1], weight_only=True)
    run_guarded(without_gate(layer), UNGATED[0], weight_only=True, extras=random_biases(without_gate(layer)))


@on_gpu
def test_a_graph_takes_the_biases_of_new_routing(kernel_device):
    layer, graph = random_layer(kernel_device, 64, 4, 16, 384, 256), torch.cuda.CUDAGraph()
    extras = with_all(layer)
    anygemm.moe(*layer, **extras)
    with torch.cuda.graph(graph):
        out = anygemm.moe(*layer, **extras)
    layer.topk_ids.copy_(layer.topk_ids.flip(0) - 1)
    graph.replay()
    assert_layer(out, layer, **extras)
