"""The engine's own models under the plug-in, loaded by its loader. Each rank's layers are compared with float64.

With no GPU, they run on our reference back end, and their calls are planned for an H100. With ANYGEMM_ARCH=80
that is an A100, and on a GPU tests/as_sm80 sets it.
"""

import functools
import inspect
from types import SimpleNamespace

import pytest
import torch

import anygemm
from anygemm import SiTU, SwiGLU
from anygemm.cli import prediction
from anygemm.core import settings
from anygemm.engines.vllm import PLUG_IN, sparse, warmup, workloads
from anygemm.models.planning import kernels_of
from anygemm.models.rank import describe_model
from anygemm.models.sample_calls import paged_tensors, prefill_tensors
from oracle import assert_plain_product, same_bits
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
# Each group is one process, as importing an engine is slow.
LINEAR, EXPERTS, FORMATS, PARALLEL, SERVING, MLA = map(pytest.mark.xdist_group, "123456")


RANKS = pytest.mark.parametrize(("tp", "rank"), [(1, 0), (2, 1), (8, 0), (8, 3), (8, 7)])


@LINEAR
@RANKS
def test_linear_layers(build, tp, rank):
    assert_qwen_linears(build(tp=tp, rank=rank))
    assert settings.current().pdl


@EXPERTS
@RANKS
def test_experts(build, tp, rank):
    assert_experts(build(tp=tp, rank=rank))


@LINEAR
@ON_HOPPER
@pytest.mark.parametrize(("tp", "rank"), [(1, 0), (8, 5)])
def test_compressed_tensors_linear_layers(build, tp, rank):
    assert_qwen_linears(build(form="compressed", tp=tp, rank=rank))


@EXPERTS
@pytest.mark.parametrize(("tp", "rank"), [(1, 0), pytest.param(8, 5, marks=ON_HOPPER)])
def test_compressed_tensors_experts(build, tp, rank):
    assert_experts(build(form="compressed", tp=tp, rank=rank, linear_backend="auto" if IS_HOPPER else "marlin"))


@FORMATS
@pytest.mark.parametrize(("tp", "rank", "ep"), [(1, 0, False), (2, 1, True), (8, 5, False)])
def test_mxfp4_experts(build, tp, rank, ep):
    assert_experts(build(form="mxfp4", tp=tp, rank=rank, ep=ep))


@FORMATS
@pytest.mark.parametrize(("form", "tp"), [("bf16 scales", 8), ("v4", 1), ("v4", 8)])
def test_scales_as_published_checkpoints_store_them(build, form, tp):
    built = build(form=form, tp=tp, rank=tp - 1)
    assert_qwen_linears(built)
    assert_experts(built)


@LINEAR
def test_a_mamba_projection_whose_scales_would_be_cut_unlike_its_rows_is_left(build, plug_in):
    built, mixer = build(tp=2, rank=1), engine("model_executor.layers.mamba.mamba_mixer2").MambaMixer2
    options = {"n_groups": 1, "num_heads": 16, "quant_config": built.config.quant_config, "prefix": "layers.0.mixer"}
    in_bf16 = engine("utils.torch_utils").set_default_torch_dtype(torch.bfloat16)
    with pytest.raises(ValueError, match="not divisible by weight quantization block_n"), DEVICE, in_bf16:
        mixer(HIDDEN, 128, 4, 1024, True, False, **options)
    assert "Mamba" in dict(plug_in.decisions["linear"])["layers.0.mixer.in_proj"]


@EXPERTS
@pytest.mark.parametrize("dp", [1, 2])
def test_no_tokens_and_tokens_with_odd_strides(build, dp):
    built, x, (weights, ids) = build(dp=dp, ep=True), tokens(70, HIDDEN), routing(70, 8)
    layer, experts = built.layers[0].mlp.gate_up_proj, experts_of(built).forward_modular
    assert layer(x[:0])[0].shape == (0, 9216)
    if dp == 1 or not HAS_GPU:  # Before an all-to-all, the engine's own quantiser would launch an empty grid.
        assert experts(x[:0], weights[:0], ids[:0]).shape == (0, HIDDEN)
    odd = x.new_empty(70, HIDDEN + 3)[:, 3:].copy_(x)
    weight = torch.cat([built.checkpoint.exact(f"model.layers.0.mlp.{part}_proj") for part in ("gate", "up")])
    assert_plain_product(layer(odd.view(2, 35, -1))[0].flatten(0, 1), x, weight.to(DEVICE))
    if dp == 1:  # The engine's own quantiser, before an all-to-all, may not take them.
        assert_routed(built, experts(odd, weights.T.contiguous().T, ids), x, weights, ids)


@MLA
def test_fp16(build):
    built = build(dtype="float16")
    assert_mlp(built, built.layers[0].mlp, "model.layers.0.mlp")
    assert_experts(built)


@PARALLEL
@pytest.mark.parametrize(
    ("tp", "dp", "rank", "ep"), [(2, 1, 0, True), (2, 1, 1, True), (1, 2, 1, True), (1, 2, 1, False)]
)
def test_expert_and_data_parallelism(build, tp, dp, rank, ep):
    assert_experts(build(tp=tp, dp=dp, rank=rank, ep=ep))


@PARALLEL
@ON_HOPPER
@pytest.mark.parametrize("form", ["block", "mxfp4"])
def test_tokens_that_are_batched_by_expert(build, monkeypatch, form):
    """vLLM's plain all-to-all for that layout stands in for DeepEP's."""
    from anygemm.engines.vllm import releases

    batched = engine("model_executor.layers.fused_moe.prepare_finalize.batched").BatchedPrepareAndFinalize
    monkeypatch.setattr(releases, "make_dispatcher", lambda *_, **__: batched(MAX_TOKENS, 4, 1, rank=1))
    monkeypatch.setattr(releases, "all_to_all", lambda _: "deepep_low_latency")
    built = build(form=form, dp=2, rank=1, ep=True)
    assert built.left["MoE"] == set()
    arguments = tokens(70, HIDDEN), *routing(70, 8)
    assert_routed(built, experts_of(built).forward_modular(*arguments), *arguments)


@PARALLEL
@pytest.mark.parametrize("form", ["block", "mxfp4"])
def test_eplb_can_swap_experts(build, form):
    built = build(form=form)
    experts, (x, (weights, ids)) = experts_of(built), (tokens(70, HIDDEN), routing(70, 8))
    assert experts.quant_method.supports_eplb
    for rows in experts.get_expert_weights():
        rows.view(torch.uint8).copy_(rows.view(torch.uint8).flip(0))
    assert_routed(built, experts.forward_modular(x, weights, 7 - ids), x, weights, ids)


@FORMATS
@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"swiglu_limit": 0.7}, SwiGLU(0.7)),
        ({"activation": "swigluoai_uninterleave", "swiglu_limit": 1.5, "swiglu_alpha": 1.7, "swiglu_beta": 1.0},
         SwiGLU(1.5, 1.7, 1.0)),
        ({"activation": "situ", "activation_situ_beta": 0.8, "activation_situ_linear_beta": 1.2}, SiTU(0.8, 1.2)),
    ],
    ids=["clamp", "alpha", "situ"],
)  # fmt: skip
def test_activations(build, options, activation):
    if isinstance(activation, SiTU) and not hasattr(engine("model_executor.layers.fused_moe").MoEActivation, "SITU"):
        pytest.skip("this release has no SiTU")
    assert_experts(build(experts=options), activation)


@PARALLEL
@pytest.mark.parametrize("dp", [1, 2])
@pytest.mark.parametrize("count", [70, MAX_TOKENS + 1])  # Shared experts have a stream of their own for few tokens.
def test_shared_experts_are_added_once(build, dp, count):
    built = build(dp=dp, ep=True, experts={"shared_experts": torch.nn.Tanh()})
    runner, x, routed = built.layers[1].mlp.experts, tokens(count, HIDDEN), routing(count, 8)
    runner.router.select_experts = lambda **_: routed
    alone = experts_of(built).forward_modular(x, *routed)
    assert built.left["MoE"] == set()
    assert_routed(built, alone, x, *routed)
    assert same_bits(runner(x, x), x.tanh() + alone)


@EXPERTS
def test_padding_is_skipped_whoever_marks_it(build, monkeypatch):
    from anygemm.engines.vllm import releases

    monkeypatch.setenv(f"{PREFIX}_MOE_SKIP_PADDING", "1")
    built, x, (weights, ids) = build(), tokens(70, HIDDEN), routing(70, 8)
    marked = ids.long().index_fill(0, torch.arange(60, 70, device=DEVICE), -1)
    engine("forward_context").get_forward_context().is_padding = marked[:, 0] < 0
    out = experts_of(built).forward_modular(x, weights, ids if releases.must_mark_padding() else marked)
    assert_routed(built, out, x, weights, marked)


def indexer_calls():
    """Through the engine's own wrappers, whose last argument differs between releases."""
    wrappers, prefill, paged = engine("utils.deep_gemm"), prefill_tensors(70, 64), paged_tensors(1, 64)
    schedule = wrappers.get_paged_mqa_logits_metadata(paged[3], 64, 132)
    is_old = "clean_logits" in inspect.signature(wrappers.fp8_fp4_mqa_logits).parameters
    yield functools.partial(wrappers.fp8_fp4_mqa_logits, (prefill[0], None), *prefill[1:], False if is_old else 3001)
    last = {"clean_logits": False} if is_old else {}
    yield functools.partial(wrappers.fp8_fp4_paged_mqa_logits, (paged[0], None), *paged[1:], schedule, 4096, **last)


@MLA
@pytest.mark.parametrize(("tp", "rank"), [(1, 0), (2, 1)])
def test_deepseek(build, tp, rank):
    built, name = build("deepseek", tp=tp, rank=rank), "model.layers.1.self_attn"
    assert built.left == {kind: set() for kind in ("linear", "MoE", "indexer", "attention")}
    attention, exact = built.layers[1].self_attn, built.checkpoint.exact
    fused = torch.cat([exact(f"{name}.q_a_proj"), exact(f"{name}.kv_a_proj_with_mqa")])
    assert_linear(built, attention.fused_qkv_a_proj, fused)
    assert_linear(built, attention.indexer.wq_b, exact(f"{name}.indexer.wq_b"))
    assert_mlp(built, built.layers[1].mlp.shared_experts, "model.layers.1.mlp.shared_experts")
    assert_experts(built)
    (absorbed,) = (module.W_UK_T for module in attention.modules() if hasattr(module, "W_UK_T"))
    keys = share(built, exact(f"{name}.kv_b_proj")).view(-1, 256, 512)[:, :128]
    assert same_bits(absorbed.cpu(), keys.float().bfloat16())
    assert not [each for each in built.workloads if isinstance(each, (workloads.PrefillLogits, workloads.DecodeLogits))]


@MLA
@pytest.mark.parametrize("setting", [("MAX_TOP_K", 0), pytest.param(("ARCHITECTURES", ()), marks=ON_HOPPER)], ids=str)
def test_an_indexer_that_is_left_has_its_logits_compiled_ahead(build, monkeypatch, setting):
    monkeypatch.setattr(sparse, *setting)
    built = build("deepseek")
    assert built.left["indexer"]
    for call in indexer_calls():
        assert_compiled_ahead(built, call, 70)


@LINEAR
def test_a_batched_weight_is_shaped_for_deepseek_v4s_einsum(build):
    built = build()
    layer = built.layers[0].self_attn.o_proj
    layer.is_bmm, layer.bmm_batch_size = True, 2
    layer.weight_scale_inv.data = torch.full_like(layer.weight_scale_inv, 2**-10).to(torch.float8_e8m0fnu)
    layer.quant_method.process_weights_after_loading(layer)
    x, out = tokens(10, 1024).view(5, 2, 1024), torch.empty(5, 2, 256, dtype=torch.bfloat16, device=DEVICE)
    operands = anygemm.quantize(x), (layer.weight, layer.weight_scale_inv)
    engine("utils.deep_gemm").fp8_einsum("bhr,hdr->bhd", *operands, out, recipe=(1, 128, 128))
    stored = built.checkpoint.tensors["model.layers.0.self_attn.o_proj.weight"].to(DEVICE).double() / 1024
    assert_plain_product(out.transpose(0, 1), x.transpose(0, 1), stored.view(2, 256, 1024))


@EXPERTS
@pytest.mark.parametrize(("form", "tp"), [("block", 1), ("block", 8), ("mxfp4", 1), ("v4", 2)])
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_reloaded_weights_are_used(reload, form, tp, mode):
    built = reload(mode, form, tp=tp, rank=tp - 1)
    assert_mlp(built, built.layers[0].mlp, "model.layers.0.mlp")
    assert_experts(built)


@LINEAR
@pytest.mark.parametrize("form", ["block", "mxfp4"])
def test_weights_are_held_once(build, form):
    built = build(form=form)
    storages = [each.untyped_storage() for each in built.whole.parameters() if each.ndim]  # Attention adds scalars.
    held = {storage.data_ptr(): storage.nbytes() for storage in storages}
    assert sum(held.values()) <= sum(tensor.nbytes for tensor in built.checkpoint.tensors.values())


@LINEAR
def test_a_linear_layer_traces_to_one_op_for_any_batch(build):
    built, graphs = build(), []
    layer = built.layers[0].self_attn.qkv_proj
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    with torch.inference_mode():
        for count in (70, 5):
            assert same_bits(compiled(x := tokens(count, HIDDEN))[0], layer(x)[0])
    (graph,) = graphs
    assert [node.target for node in graph.graph.nodes if node.op == "call_function"] == [
        torch.ops.anygemm.engine_linear
    ]


@LINEAR
def test_compiled_graphs_are_cached_apart_from_stocks(build, monkeypatch, tmp_path):
    envs = engine("envs")
    monkeypatch.delitem(envs.environment_variables, PLUG_IN.switch.name, raising=False)
    stock = envs.compile_factors()
    built = build(compilation_config={"cache_dir": str(tmp_path)})
    assert envs.compile_factors() != stock
    assert built.config.compilation_config.cache_dir == str(tmp_path / "anygemm")
    usual = envs.compile_factors()
    monkeypatch.setenv("ANYGEMM_WEIGHT_ONLY", "0")  # MXFP8's scales then have another type and shape.
    assert envs.compile_factors() != usual


@LINEAR
def test_no_layer_is_swept_by_deep_gemms_warm_up(build):
    assert engine("model_executor.warmup.deep_gemm_warmup")._count_warmup_iterations(build().whole, MAX_TOKENS) == 0


@SERVING
@pytest.mark.parametrize(
    ("options", "linear", "experts"),
    [
        ({"enable_lora": True}, None, "LoRA"),
        ({"moe_backend": "triton" if IS_HOPPER else "marlin"}, None, "--moe-backend"),
        ({"linear_backend": "triton" if IS_HOPPER else "marlin"}, "--linear-backend", None),
        ({"experts": {"apply_router_weight_on_input": True}}, None, "input"),
    ],
    ids=str,
)
def test_a_layer_that_is_left_keeps_the_engines_kernel(build, options, linear, experts):
    built = build(**options)
    method = built.layers[0].self_attn.o_proj
    kernels = getattr(method, "scheme", method.quant_method).fp8_linear, experts_of(built).quant_method
    for left, words, kernel in zip(built.left.values(), (linear, experts), kernels, strict=True):
        assert [words in reason for reason in left] == [True] * bool(words)
        assert type(kernel).__module__.startswith(PACKAGE if words else "anygemm")


@SERVING
def test_the_first_call_loads_what_the_background_left_and_one_line_sums_up(build, plug_in, monkeypatch):
    built, said, loaded = build(), [], {}
    monkeypatch.setattr(plug_in, "logger", SimpleNamespace(info_once=said.append))
    monkeypatch.setattr(warmup, "load", loaded.update)
    plug_in.compilers[0].wait = lambda: dict.fromkeys(built.workloads)
    plug_in.finish_loading()
    assert said == ["anygemm takes 6 of 6 linear layers and 1 of 1 MoE layers."]
    layer = built.layers[0].mlp.down_proj
    layer(tokens(1, 4608))
    assert not plug_in.compilers
    assert kernels_of([functools.partial(layer, tokens(70, 4608))], built.gpu).keys() <= loaded.keys()


@SERVING
def test_a_kernel_that_does_not_load_leaves_every_layer(build, plug_in, monkeypatch):
    monkeypatch.setattr(plug_in, "_probed", [])
    monkeypatch.setattr(warmup, "load", lambda *_: 1 / 0)
    built = build()
    assert built.left == {kind: {"preparing them raised ZeroDivisionError"} for kind in ("linear", "MoE")}
    assert type(experts_of(built).quant_method).__name__ == "Fp8MoEMethod"


@SERVING
@pytest.mark.gpu
def test_batch_invariant_mode_gives_the_same_bits(build, monkeypatch):
    built = build()
    monkeypatch.setenv(f"{PREFIX}_BATCH_INVARIANT", "1")
    x, (weights, ids), down = tokens(200, 4608), routing(200, 8), built.layers[0].mlp.down_proj
    narrow, experts = x[:, :HIDDEN].contiguous(), experts_of(built).forward_modular
    assert same_bits(down(x)[0][:1], down(x[:1])[0])
    assert same_bits(experts(narrow, weights, ids)[:1], experts(narrow[:1], weights[:1], ids[:1]))


@SERVING
@pytest.mark.gpu
@pytest.mark.parametrize("count", TOKENS)
def test_a_graph_replays_on_new_tokens_beside_padding_of_nan(build, count):
    built, x, (weights, ids) = build(), tokens(count, HIDDEN), routing(count, 8)
    mlp, experts = built.layers[0].mlp.gate_up_proj, experts_of(built).forward_modular
    mlp(x), experts(x, weights, ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dense, routed = mlp(x)[0], experts(x, weights, ids)
    live = count // 2 + 1
    for tensor, values in zip((x, weights, ids), (tokens(count, HIDDEN, seed=5), *routing(count, 8, 5)), strict=True):
        tensor.copy_(values)
    x[live:] = torch.nan
    graph.replay()
    weight = torch.cat([built.checkpoint.exact(f"model.layers.0.mlp.{part}_proj") for part in ("gate", "up")])
    assert_plain_product(dense[:live], x[:live], weight.to(DEVICE))
    assert_routed(built, routed[:live], x[:live], weights[:live], ids[:live])


@FORMATS
@pytest.mark.parametrize(
    ("form", "tp", "ep"),
    [
        ("block", 8, False),
        ("mxfp4", 1, False),
        pytest.param("compressed", 2, True, marks=ON_HOPPER),
    ],
)
def test_doctor_predicts_what_is_taken(build, monkeypatch, form, tp, ep):
    built = build(form=form, tp=tp, ep=ep)
    monkeypatch.setattr(prediction, "MAX_TOKENS", MAX_TOKENS)
    model = describe_model(built.checkpoint.folder, tp, tp if ep else 1)
    predicted = {prediction.predict(layer, model, built.gpu).workload for layer in model.layers}
    assert predicted - {None} == layer_workloads(built)
