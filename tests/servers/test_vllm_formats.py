"""Layers in each format but block FP8, through the engine's own loader and against float64."""

import functools
import importlib

import pytest
import torch

from anygemm import GeGLU, SwiGLU, Ungated
from anygemm.cli import prediction
from anygemm.engines.vllm import workloads
from anygemm.engines.vllm.formats import FORMATS
from anygemm.models.planning import kernels_of
from anygemm.models.rank import describe_model
from fp4 import UE8M0, fp4_values
from layers import Layer, assert_layer
from oracle import same_bits
from servers import writers
from servers.building import HIDDEN, PREFIX
from servers.layer_checks import (
    TOKENS,
    assert_compiled_ahead,
    assert_experts,
    assert_linear,
    assert_mlp,
    assert_qwen_linears,
    assert_routed,
    experts_of,
    layer_workloads,
    routing,
    share,
    tokens,
)
from servers.ranks import DEVICE, HAS_GPU, IS_HOPPER, MAX_TOKENS, ON_HOPPER, PACKAGE, engine

pytestmark = pytest.mark.usefixtures("deadline")
# Before Hopper the first two go to Humming, and vLLM 0.26 refuses the others.
NOT_ON_MARLIN = ("channel", "compressed static", "modelopt static", "modelopt channel")
GPT_OSS = SwiGLU(clamp=7, alpha=1.702, beta=1)


def forms(*names):
    """Each group is one process, as importing an engine is slow."""

    def case(name):
        group = pytest.mark.xdist_group(f"formats-{writers.FORMS.index(name) % 4}")
        return pytest.param(name, marks=[group, ON_HOPPER] if name in NOT_ON_MARLIN else group)

    return pytest.mark.parametrize("form", list(map(case, names)))


@forms(*writers.FORMS)
@pytest.mark.parametrize(("tp", "rank"), [(1, 0), (8, 5)])
def test_layers(build, form, tp, rank):
    built = build(form=form, tp=tp, rank=rank)
    assert_qwen_linears(built)
    if form != writers.WITHOUT_EXPERTS:
        assert_experts(built)


def test_experts_with_a_scale_for_each_row_beside_the_engines_linear_layers(build):
    built = build(form="channel", linear_backend="cutlass" if IS_HOPPER else "marlin")
    assert_experts(built)
    assert not [each for each in built.workloads if isinstance(each, workloads.Linear)]


@forms("channel", "static", "modelopt nvfp4", "compressed mxfp8")
@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (1, 2)])
def test_expert_and_data_parallelism(build, form, tp, dp):
    assert_experts(build(form=form, tp=tp, dp=dp, rank=1, ep=True))


@forms("static", "modelopt nvfp4")
def test_fp16(build, form):
    built = build(form=form, dtype="float16")
    assert_qwen_linears(built)
    assert_experts(built)


@forms("channel", "modelopt static", "modelopt nvfp4", "compressed nvfp4")
def test_experts_with_no_gate(build, form):
    no_name = "" if engine("version").__version__.startswith("0.26.") else None
    options = {"activation": "relu2_no_mul", "ckpt_names": ("gate_proj", "down_proj", no_name)}
    assert_experts(build("ungated", form, tp=2, rank=1, experts=options), Ungated("relu2"))


@forms("tensor")
@pytest.mark.parametrize(("name", "activation"), [("gelu", GeGLU()), ("gelu_tanh", GeGLU("tanh"))])
def test_gelu(build, form, name, activation):
    assert_experts(build(form=form, experts={"activation": name}), activation)


@forms("modelopt nvfp4")
def test_a_global_scale_that_only_the_gate_was_given_serves_both_parts(build, checkpoints, monkeypatch, form):
    checkpoint = checkpoints("qwen", form)
    for name in [
        name for name in checkpoint.tensors if ".experts." in name and name.endswith("up_proj.weight_scale_2")
    ]:
        monkeypatch.setitem(checkpoint.tensors, name, checkpoint.tensors[name.replace("up_proj", "gate_proj")])
    layer = engine("model_executor.layers.fused_moe.routed_experts").RoutedExperts
    load = layer._load_per_tensor_weight_scale
    monkeypatch.setattr(
        layer, "_load_per_tensor_weight_scale", lambda self, **given: given["shard_id"] == "w3" or load(self, **given)
    )
    assert_experts(build(form=form))


@forms("channel", "modelopt static", "modelopt nvfp4", "compressed nvfp4", "modelopt mxfp8")
def test_a_hidden_size_that_the_all_to_all_pads(build, monkeypatch, form):
    """No loader writes the padding, and the memory that it gets may hold NaNs."""
    padded, empty = HIDDEN + 256, torch.empty
    for module, name in (
        (engine("model_executor.layers.fused_moe.all2all_utils"), "maybe_roundup_layer_hidden_size"),
        (importlib.import_module("anygemm.engines.vllm.releases"), "dispatched_width"),
    ):
        monkeypatch.setattr(module, name, lambda *_: padded)

    def dirty(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        if tensor.dtype in (torch.float8_e4m3fn, torch.uint8):
            tensor.view(torch.uint8).fill_(0xFF)  # A NaN in E4M3 and in UE8M0.
        return tensor

    with monkeypatch.context() as loading:
        loading.setattr(torch, "empty", dirty)
        built = build(form=form)
    assert built.left["MoE"] == set()
    x, (weights, ids) = tokens(70, HIDDEN), routing(70, 8)
    out = experts_of(built).forward_modular(torch.nn.functional.pad(x, (0, padded - HIDDEN)), weights, ids)
    assert_routed(built, out[:, :HIDDEN], x, weights, ids)


@pytest.mark.xdist_group("gpt-oss")
@pytest.mark.parametrize(
    ("tp", "dp", "rank", "ep"), [(1, 1, 0, False), (4, 1, 0, False), (4, 1, 3, False), (2, 1, 1, True), (1, 2, 1, True)]
)
def test_gpt_oss(build, tp, dp, rank, ep):
    """Of its 11 blocks of columns, 4 ranks have 3, 3, 3 and 2."""
    built = build("gpt-oss", "gpt-oss", tp=tp, dp=dp, rank=rank, ep=ep)
    assert built.left == {"linear": set(), "MoE": set()}
    own = slice(4, 8) if ep else slice(8)
    start, end = (0, None) if tp == 1 or ep else (96 * rank, 96 * rank + 96)
    rows = slice(2 * start, end and 2 * end)

    def stored(name):
        return built.checkpoint.tensors[f"model.layers.1.mlp.experts.{name}"][own].to(DEVICE)

    w13, w2 = (
        fp4_values((stored(f"{name}_blocks").flatten(2), stored(f"{name}_scales").view(UE8M0)))
        for name in ("gate_up_proj", "down_proj")
    )
    ones, expert_map = torch.ones(len(w13), 1, 1, device=DEVICE), torch.arange(-4, 4).clamp(min=-1) if ep else None
    biases = {"w13_bias": stored("gate_up_proj_bias")[:, rows], "w2_bias": stored("down_proj_bias") * (ep or not rank)}
    for count in TOKENS:
        x, (weights, ids) = tokens(count, w2.shape[1]), routing(count, 8)
        call = functools.partial(experts_of(built).forward_modular, x, weights, ids)
        layer = Layer(x, (w13[:, rows], ones), (w2[..., start:end], ones), ids, weights, expert_map)
        assert_layer(call(), layer, GPT_OSS, (1 << 20, 1 << 20), weight_only=HAS_GPU, interleaved=True, **biases)
        assert_compiled_ahead(built, call, count)


@forms("modelopt nvfp4", "compressed mxfp4", "modelopt mxfp8")
@pytest.mark.parametrize("dp", [1, 2])
def test_tokens_stay_in_16_bits_where_the_engine_keeps_them_so(build, form, dp):
    built, x = build(form=form, dp=dp, ep=True), tokens(70, HIDDEN)
    dense = functools.partial(built.layers[0].mlp.gate_up_proj, x)
    routed = functools.partial(experts_of(built).forward_modular, x, *routing(70, 8))
    assert experts_of(built).quant_method.moe_quant_config.quant_dtype is None
    assert not [kernel for kernel, _ in kernels_of([dense, routed], built.gpu).values() if "quanti" in kernel.name]


@forms("tensor", "static", "modelopt nvfp4", "compressed nvfp4")
def test_mla_absorbs_the_weight_as_stored(build, form):
    built, name = build("deepseek", form, tp=2, rank=1), "model.layers.1.self_attn"
    assert built.left["linear"] == built.left["MoE"] == set()
    attention, exact = built.layers[1].self_attn, built.checkpoint.exact
    fused = torch.cat([exact(f"{name}.q_a_proj"), exact(f"{name}.kv_a_proj_with_mqa")])
    assert_linear(built, attention.fused_qkv_a_proj, fused)
    (absorbed,) = (module.W_UK_T for module in attention.modules() if hasattr(module, "W_UK_T"))
    keys = share(built, exact(f"{name}.kv_b_proj")).view(-1, 256, 512)[:, :128]
    assert ((absorbed.cpu() - keys).abs() <= keys.abs() / 255).all()


@forms("compressed static")
def test_tokens_that_the_layer_before_has_quantised(build, form):
    layer, x = build(form=form).layers[0].self_attn.qkv_proj, tokens(70, HIDDEN)
    key = getattr(layer, "_input_quant_key", None) or layer.input_quant_key
    record = engine("model_executor.layers.fusion.quant_activation").QuantizedActivation
    quantised = record((x / writers.INPUT_SCALE).to(torch.float8_e4m3fn), layer.input_scale, x.dtype, x.shape, key)
    assert same_bits(layer(quantised)[0], layer(x)[0])


@forms("tensor", "static", "compressed nvfp4", "modelopt mxfp8")
def test_a_linear_layer_traces_to_one_graph_for_any_batch(build, form):
    built, graphs = build(form=form, compilation_config={"custom_ops": ["none"]}), []
    layer = built.layers[0].self_attn.qkv_proj
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    with torch.inference_mode():
        for count in (70, 5):
            assert same_bits(compiled(x := tokens(count, HIDDEN))[0], layer(x)[0])
    (graph,) = graphs
    assert [node.target for node in graph.graph.nodes].count(torch.ops.anygemm.engine_linear) == 1
    torch.compiler.reset()


@forms("channel", "tensor", "modelopt nvfp4", "compressed nvfp4", "compressed mxfp4", "modelopt mxfp8")
def test_eplb_can_swap_experts(build, form):
    built = build(form=form)
    experts, (x, (weights, ids)) = experts_of(built), (tokens(70, HIDDEN), routing(70, 8))
    for rows in experts.get_expert_weights():
        assert rows.dtype != torch.uint32  # NCCL could not send it.
        rows.view(torch.uint8).copy_(rows.view(torch.uint8).flip(0))
    assert_routed(built, experts.forward_modular(x, weights, 7 - ids), x, weights, ids)


@forms("tensor", "modelopt nvfp4", "compressed nvfp4", "modelopt mxfp8")
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_reloaded_weights_are_used(reload, form, mode):
    built = reload(mode, form)
    assert_mlp(built, built.layers[0].mlp, "model.layers.0.mlp")
    assert_experts(built)


@ON_HOPPER
@forms("channel")
def test_an_update_in_the_layout_of_the_engines_kernel_is_read_as_there(build, form):
    stock, ours = (
        build(form=form, **options).layers[0].self_attn.o_proj for options in ({"linear_backend": "cutlass"}, {})
    )
    assert type(stock.quant_method) is not type(ours.quant_method)
    assert ours.weight.shape == stock.weight.shape
    assert torch.equal(ours.weight.view(torch.uint8), stock.weight.view(torch.uint8))


@forms("modelopt channel", "modelopt nvfp4")
def test_a_format_that_the_table_leaves_keeps_the_engines_method(build, monkeypatch, form):
    for name, stored in FORMATS.items():
        monkeypatch.setitem(FORMATS, name, stored._replace(linear=(), experts=()))
    built = build(form=form)
    assert ["leaves" in reason for reason in built.left["linear"]] == [True]
    for layer in (built.layers[0].self_attn.o_proj, experts_of(built)):
        assert type(layer.quant_method).__module__.startswith(PACKAGE)


@forms("modelopt nvfp4")
def test_a_user_who_has_steered_marlin_keeps_it(build, monkeypatch, form):
    monkeypatch.setenv(variable := f"{PREFIX}_MARLIN_USE_ATOMIC_ADD", "1")
    assert build(form=form).left == {kind: {f"{variable} is set"} for kind in ("linear", "MoE")}


def assert_predicted(built, monkeypatch):
    monkeypatch.setattr(prediction, "MAX_TOKENS", MAX_TOKENS)
    model = describe_model(built.checkpoint.folder, built.tp)
    predicted = {prediction.predict(layer, model, built.gpu).workload for layer in model.layers}
    assert predicted - {None} == layer_workloads(built) != set()


@forms(*writers.FORMS)
def test_doctor_predicts_what_is_taken(build, monkeypatch, form):
    assert_predicted(build(form=form, tp=2), monkeypatch)


@pytest.mark.xdist_group("gpt-oss")
def test_doctor_predicts_gpt_oss(build, monkeypatch):
    assert_predicted(build("gpt-oss", "gpt-oss", tp=4), monkeypatch)
