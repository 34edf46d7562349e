"""Before Hopper: the layers that the plug-in takes from Marlin, on tokens that are never quantised."""

import pytest
import torch

import anygemm
from anygemm.cli import prediction
from anygemm.engines.vllm.formats import FORMATS
from anygemm.models.rank import describe_model
from benchmarks.race import audit
from oracle import random_values
from servers import steps
from servers.building import HIDDEN, PREFIX
from servers.layer_checks import experts_of, routing, share
from servers.ranks import ARCH, DEVICE, HAS_GPU, IS_HOPPER, engine
from servers.steps import Runner, Span
from servers.test_vllm_sparse import PYTORCH_OPS, run_model

pytestmark = [pytest.mark.skipif(IS_HOPPER, reason="needs ANYGEMM_ARCH"), pytest.mark.usefixtures("deadline")]
BEFORE_ADA = pytest.mark.skipif(ARCH == 89, reason="the engine runs FP8 on Ada's own tensor cores")


@pytest.fixture
def weight_only(plug_in, monkeypatch):
    """Our reference back end quantises tokens, so with no GPU plain FP32 products stand in for it."""
    from anygemm.engines.vllm import linear_op, modular_experts

    def linear(x, weight, bias):
        return torch.nn.functional.linear(x.float(), anygemm.dequantize(weight)).to(x.dtype)

    def moe(x, w13, w2, ids, weights, expert_map, out, **_):
        ids = ids if expert_map is None else expert_map[ids]
        result = torch.zeros(x.shape)
        for expert, (first, second) in enumerate(zip(anygemm.dequantize(w13), anygemm.dequantize(w2), strict=True)):
            gate, up = (x.float() @ first.T).to(x.dtype).chunk(2, 1)
            y = ((torch.nn.functional.silu(gate) * up).float() @ second.T).to(x.dtype)
            result += y * (weights * (ids == expert)).sum(1, keepdim=True)
        return result.to(x.dtype) if out is None else out.copy_(result)

    if not HAS_GPU:
        monkeypatch.setattr(linear_op, "linear", linear)
        monkeypatch.setattr(modular_experts, "moe", moe)


@BEFORE_ADA
@pytest.mark.parametrize(("tp", "dtype"), [(1, "bfloat16"), (8, "bfloat16"), (1, "float16")])
def test_linear_layers(build, weight_only, tp, dtype):
    built = build(tp=tp, rank=tp - 1, dtype=dtype)
    weight = share(built, built.checkpoint.exact("model.layers.0.mlp.down_proj"), 1).to(DEVICE)
    for count in (1, 70):
        x = random_values((count, weight.shape[1]), DEVICE, count, built.dtype)
        assert audit.linear_error(built.layers[0].mlp.down_proj(x)[0], x, weight) <= 1


@pytest.mark.parametrize("form", [pytest.param("block", marks=BEFORE_ADA), "mxfp4"])
@pytest.mark.parametrize(("dp", "dtype"), [(1, "bfloat16"), (2, "bfloat16"), (1, "float16")])
def test_experts(build, weight_only, form, dp, dtype):
    """With two ranks, the tokens pass through an all-to-all, and this rank has the first four experts."""
    built = build(form=form, dp=dp, ep=True, dtype=dtype)
    assert built.left["MoE"] == set()

    def exact(expert, *parts):
        names = (f"model.layers.1.mlp.experts.{expert}.{part}_proj" for part in parts)
        return torch.cat(list(map(built.checkpoint.exact, names))).to(DEVICE)

    own = {expert: (exact(expert, "gate", "up"), exact(expert, "down")) for expert in range(8 // dp)}
    for count in (1, 70):
        x, (weights, ids) = random_values((count, HIDDEN), DEVICE, count, built.dtype), routing(count, 8)
        out = experts_of(built).forward_modular(x, weights, ids)
        for row in range(count):
            slots = zip(weights[row].tolist(), ids[row].tolist(), strict=True)
            assert audit.experts_error(out[row], x[row], [(w, *own[each]) for w, each in slots if each in own]) <= 1


def is_repacked(built):
    weights = built.layers[0].mlp.down_proj.weight, experts_of(built).w2_weight
    return [weight.dtype == torch.int32 for weight in weights]


@pytest.mark.parametrize("form", ["block", "mxfp4"])
def test_exactly_what_marlin_would_run_is_taken_and_doctor_knows(build, monkeypatch, form):
    built = build(form=form)
    assert is_repacked(built) == [False, False]
    taken, model = [not left for left in built.left.values()], describe_model(built.checkpoint.folder)
    said = [prediction.predict(layer, model, built.gpu).kernel for layer in model.layers]
    is_oldest = engine("version").__version__.startswith("0.26.")
    kernels = [each.partition(" (")[2] if is_oldest and "(" in each else each for each in said]
    assert ["plug-in" in each for each in kernels] == [taken["experts" in layer.name] for layer in model.layers]
    for name, stored in FORMATS.items():
        monkeypatch.setitem(FORMATS, name, stored._replace(linear=(), experts=()))
    assert is_repacked(build(form=form)) == taken


@BEFORE_ADA
def test_a_user_who_has_steered_marlin_keeps_it(build, monkeypatch):
    monkeypatch.setenv(variable := f"{PREFIX}_MARLIN_USE_ATOMIC_ADD", "1")
    built = build()
    assert built.left == {kind: {f"{variable} is set"} for kind in ("linear", "MoE")}
    assert is_repacked(built) == [True, True]


@BEFORE_ADA
def test_experts_that_only_we_load_fail_as_in_stock_if_they_are_left(build, monkeypatch):
    monkeypatch.setitem(FORMATS, "fp8_block", FORMATS["fp8_block"]._replace(experts=()))
    with pytest.raises((NotImplementedError, ValueError), match=r"No FP8 MoE backend|not divisible"):
        build(tp=8)


def whole_deepseek(build, monkeypatch, cache):
    engine("model_executor.layers.rotary_embedding")._ROPE_DICT.clear()  # Those of other tests call CUDA kernels.
    options = {"hf_overrides": {"index_topk": 128}, "kv_cache_dtype": cache, **({} if HAS_GPU else PYTORCH_OPS)}
    built = build("deepseek", max_model_len=steps.PAGE_SIZE * steps.REQUEST_PAGES, **options)
    for layer in (each for each in built.whole.modules() if hasattr(each, "prefill_backend")):
        layer.prefill_backend = None
    if not HAS_GPU:
        steps.replace_cache_kernels(monkeypatch)
        runner = built.layers[1].mlp.experts
        monkeypatch.setattr(runner.router, "select_experts", lambda hidden_states, **_: routing(len(hidden_states), 16))
    built.runner = Runner(built.config)
    return built


def audit_model(build, monkeypatch, cache):
    built, watcher = whole_deepseek(build, monkeypatch, cache), audit.Audit()
    with watcher.watching():
        run_model(built, [Span(0, 0, 150)])
        run_model(built, [Span(0, 150, 151), Span(1, 0, 5)])
    return watcher.findings()


@BEFORE_ADA
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_the_races_audit_passes_a_whole_model(build, weight_only, monkeypatch, cache):
    findings = audit_model(build, monkeypatch, cache)
    assert {kind: (tokens, worst <= 1) for kind, (tokens, worst) in findings.items()} == dict.fromkeys(
        audit.KINDS, ([6, 150], True)
    ), findings


@BEFORE_ADA
def test_the_races_audit_finds_a_fault_in_each_kind_of_layer(build, monkeypatch):
    from anygemm.engines.vllm import attention_backend, indexer_op, linear_op, modular_experts

    def spoil(module, name, place, change):
        right = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: right(*a[:place], change(a[place]), *a[place + 1 :], **k))

    for module, name in ((linear_op, "linear"), (modular_experts, "moe")):
        spoil(module, name, 0, lambda x: anygemm.dequantize(anygemm.quantize(x)).to(x.dtype))
    spoil(indexer_op, "indexer_topk", 2, lambda weights: weights.roll(1, 1))
    spoil(attention_backend, "sparse_attention", 3, lambda scale: scale * 1.2)
    findings = audit_model(build, monkeypatch, "auto")
    assert {kind: worst > 1 for kind, (_, worst) in findings.items()} == dict.fromkeys(audit.KINDS, True), findings
