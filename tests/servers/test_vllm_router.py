"""The routers of taken experts against the engine's own. With no GPU, its PyTorch router stands in for its kernels."""

import functools
from types import SimpleNamespace

import pytest
import torch

import anygemm
from anygemm.runtime.operation import record_plans
from oracle import assert_plain_product, assert_within, random_values
from servers.building import HIDDEN, PREFIX
from servers.layer_checks import TOP_K, assert_compiled_ahead, assert_routed, tokens
from servers.ranks import DEVICE, HAS_GPU, ON_HOPPER, engine

pytestmark = [pytest.mark.usefixtures("deadline"), pytest.mark.xdist_group("router"), ON_HOPPER]
ROUTERS = "model_executor.layers.fused_moe.router"
BIASED = {"e_score_correction_bias": torch.nn.Parameter(torch.linspace(-0.2, 0.2, 8, device=DEVICE), False)}
SCALED_SIGMOID = {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5}


def grouped(groups, top_groups):
    return {"use_grouped_topk": True, "num_expert_group": groups, "topk_group": top_groups}


@pytest.fixture
def engines_choice(plug_in, monkeypatch):
    """Gives the weights and ids of a router's class, whose method the plug-in has not touched."""

    def in_pytorch(scoring, weights, ids, _, logits, renormalize, bias=None, scale=1.0, is_padding=None):
        options, marks = (TOP_K, renormalize, 1, 1, scoring, scale, bias), [is_padding] * (is_padding is not None)
        found = engine(f"{ROUTERS}.grouped_topk_router").grouped_topk(logits, logits, *options, *marks)
        weights[:], ids[:] = found

    def choose(router, logits):
        with monkeypatch.context() as patch, torch.compiler.set_stance("force_eager"):
            if not HAS_GPU:
                patch.setenv(f"{PREFIX}_USE_FUSED_MOE_GROUPED_TOPK", "0")
                for scoring in ("softmax", "sigmoid"):
                    patch.setattr(engine("_custom_ops"), f"topk_{scoring}", functools.partial(in_pytorch, scoring))
            return type(router)._compute_routing(router, logits, logits, None)

    return choose


def runner_of(built):
    return built.layers[1].mlp.experts


def is_ours(router):
    return "_compute_routing" in vars(router)


def distinct_logits(count, experts):
    """BF16 holds them exactly, and no two of a token's tie."""
    return random_values((count, 128), "cpu", 0, torch.float32).argsort(stable=True)[:, :experts].to(DEVICE) / 32 - 2


def assert_same_choice(found, expected):
    """In any order of a token's experts."""
    (ids, order), (expected_ids, expected_order) = (pair[1].sort() for pair in (found, expected))
    assert ids.tolist() == expected_ids.tolist()
    weights = expected[0].gather(1, expected_order).where(ids >= 0, 0)
    assert_within(found[0].gather(1, order), weights, 1e-4 * weights)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param("qwen", None, id="Qwen3"),
        pytest.param("deepseek", None, id="DeepSeek-V3.2"),
        pytest.param("qwen", {"renormalize": False}, id="softmax"),
        pytest.param("qwen", SCALED_SIGMOID, id="sigmoid"),
        pytest.param("qwen", BIASED | {"routed_scaling_factor": 1.5}, id="softmax with a bias"),
        pytest.param("qwen", BIASED | SCALED_SIGMOID, id="sigmoid with a bias"),
        pytest.param("qwen", BIASED | SCALED_SIGMOID | {"renormalize": False}, id="scaled, and not renormalised"),
        pytest.param("qwen", BIASED | SCALED_SIGMOID | grouped(1, 1), id="one group"),
        pytest.param("qwen", grouped(4, 3) | {"routed_scaling_factor": 16.0, "renormalize": False}, id="groups"),
    ],
)
def test_routers_choose_as_the_engines_do(build, engines_choice, model, options):
    built = build(model, experts=options)
    runner = runner_of(built)
    assert is_ours(runner.router)
    for count, dtype in ((1, built.dtype), (70, built.dtype), (70, torch.float32)):
        logits = distinct_logits(count, runner.moe_config.num_logical_experts).to(dtype)
        select = functools.partial(runner.router.select_experts, logits, logits)
        assert_same_choice(select(), engines_choice(runner.router, logits.float()))
        assert_compiled_ahead(built, select, count)


@pytest.mark.parametrize("model", ["qwen", "deepseek"])
@pytest.mark.parametrize("skips", ["0", "1"])
def test_padding_is_marked_where_the_engines_router_marks_it(build, engines_choice, monkeypatch, model, skips):
    monkeypatch.setenv(f"{PREFIX}_MOE_SKIP_PADDING", skips)
    built = build(model)
    runner = runner_of(built)
    engine("forward_context").get_forward_context().is_padding = torch.arange(80, device=DEVICE) >= 60
    for count in (70, 90):  # After an all-gather, there are more tokens than marks.
        logits = distinct_logits(count, runner.moe_config.num_logical_experts)
        select = functools.partial(runner.router.select_experts, logits, logits)
        assert_same_choice(select(), engines_choice(runner.router, logits))
        assert_compiled_ahead(built, select, count)


def test_the_engines_steps_after_the_top_k_still_run(build, monkeypatch):
    router, logits, captured = runner_of(build("deepseek")).router, distinct_logits(5, 16), []
    ids = router.select_experts(logits, logits)[1]
    router.set_capture_fn(captured.append)
    monkeypatch.setattr(router, "_apply_eplb_mapping", lambda logical: 15 - logical)
    physical = router.select_experts(logits, logits, torch.int64)[1]
    assert (physical.dtype, physical.tolist()) == (torch.int64, (15 - ids).tolist())
    assert [each.tolist() for each in captured] == [ids.tolist()]


def test_a_whole_layer(build):
    built, x = build(), tokens(20, HIDDEN)
    runner = runner_of(built)
    ids, weights = anygemm.route(runner.gate(x)[0], TOP_K, renormalize=True)
    assert_routed(built, runner(x, x), x, weights, ids)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"enable_lora": True}, id="experts that are left"),
        pytest.param({"experts": {"custom_routing_function": print}}, id="a model's function"),
        pytest.param({"experts": BIASED | {"scoring_func": "sqrtsoftplus"}}, id="another scoring"),
        pytest.param({"experts": BIASED | {"zero_expert_type": "identity"}}, id="zero experts"),
        pytest.param({"experts": grouped(3, 2)}, id="uneven groups"),
    ],
)
def test_other_routers_are_left(build, plug_in, options):
    assert not is_ours(runner_of(build(**options)).router)
    assert not plug_in._failures


def test_a_call_with_no_kernel_compiled_ahead_is_left(build, monkeypatch):
    module, logits = engine(f"{ROUTERS}.fused_topk_router"), distinct_logits(5, 8)
    router, stock = runner_of(build()).router, SimpleNamespace()
    monkeypatch.setattr(module, "fused_topk", lambda **_: (stock, stock, None))
    for each, ids in (
        (logits.half(), None),
        (logits.T.contiguous().T, None),
        (logits[:, :7], None),
        (logits, torch.long),
    ):
        assert router._compute_routing(each, each, ids)[0] is stock


def runs_ours(gate, x):
    with record_plans() as plans:
        gate(x)
    return bool(plans)


@pytest.mark.parametrize(
    ("model", "count", "dtype"),
    [("qwen", 1, None), ("qwen", 32, None), ("deepseek", 256, None), ("deepseek", 17, "float32")],
)
def test_gates_multiply_few_tokens(build, model, count, dtype):
    built, x = build(model, hf_overrides={"moe_router_dtype": dtype}), tokens(count, HIDDEN)
    gate = runner_of(built).gate
    logits, bias = gate(x)
    assert (logits.dtype, bias) == (getattr(torch, dtype or "bfloat16"), None)
    assert_plain_product(logits, x, built.checkpoint.tensors["model.layers.1.mlp.gate.weight"].to(DEVICE))
    assert_compiled_ahead(built, functools.partial(gate, x), count)


def test_a_gate_leaves_many_tokens_odd_ones_and_those_of_the_engines_own_kernel(build):
    gate, x = runner_of(build()).gate, tokens(257, HIDDEN)
    assert runs_ours(gate, x[:16])
    assert not any(runs_ours(gate, each) for each in (x, x[:0], x[:8:2], x[None, :8]))
    graphs = []
    torch.compile(gate, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(x[:16])
    assert "anygemm" not in graphs[0].code
    gate.allow_dsv3_router_gemm = True
    assert [runs_ours(gate, x[:count]) for count in (16, 17)] == [False, True]


def test_gates_are_left_in_deterministic_mode_and_to_a_chosen_kernel(build):
    with anygemm.override(deterministic=True):
        assert not runs_ours(runner_of(build()).gate, tokens(32, HIDDEN))
    assert not runs_ours(runner_of(build(linear_backend="triton")).gate, tokens(32, HIDDEN))
