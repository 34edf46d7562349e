"""vLLM's own MoE layer under the plug-in, loaded by vLLM's loader and compared with float64."""

import contextlib
from pathlib import Path

import pytest
import torch

from anygemm.engines.ownership import SHIM_FOLDER
from anygemm.engines.vllm import PLUG_IN
from anygemm.runtime import compiler
from layers import assert_layer, random_layer
from oracle import random_values, same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("layer")]  # One process, as importing vLLM is slow.

DEVICE = torch.device("cuda", 0)
MAX_TOKENS, TOP_K, EXPERTS, HIDDEN, INTERMEDIATE = 1024, 4, 16, 1024, 256
SCALING = 2.5
SUFFIXES = ("weight", "weight_scale_inv")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {PLUG_IN.switch.name: "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}.items():
            patch.setenv(name, value)
        for folder in (SHIM_FOLDER, PLUG_IN.folder):
            patch.syspath_prepend(folder)
        from vllm import distributed
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.plugins import load_general_plugins
        from vllm.utils.torch_utils import current_stream
        from vllm.v1.worker.workspace import init_workspace_manager

        load_general_plugins()
        current_stream()  # Its first call moves to a new stream, which must not happen in the middle of a test.
        config = VllmConfig()
        config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
        with set_current_vllm_config(config):
            store = Path(tmp_path_factory.mktemp("ranks"), "store").as_uri()
            distributed.init_distributed_environment(1, 0, store, 0, backend="gloo")
            distributed.initialize_model_parallel(1, 1)
            init_workspace_manager(DEVICE)
            yield config
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.fixture
def build(config, request):
    """Gives vLLM's layer, and the weights that it has loaded."""
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe import FusedMoE
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    def build(**options):
        quantization = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
        options |= {"params_dtype": torch.bfloat16, "quant_config": quantization, "prefix": request.node.name}
        with DEVICE:
            runner = FusedMoE(EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, **options)
        weights = load(runner.routed_experts)
        contexts.enter_context(set_forward_context(None, config))
        return runner, weights

    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    config.compilation_config.fast_moe_cold_start = False  # It lets each layer run only once in a forward context.
    with contextlib.ExitStack() as contexts, torch.no_grad():
        yield build


def load(experts):
    """Scales are not powers of two, so a second rounding of them would show."""
    weights = random_layer(DEVICE, 1, TOP_K, EXPERTS, HIDDEN, INTERMEDIATE)
    for part, suffix in enumerate(SUFFIXES):
        gate, up = weights.w13[part].chunk(2, 1)
        for shard, name, stored in (("w1", "w13", gate), ("w3", "w13", up), ("w2", "w2", weights.w2[part])):
            for expert in range(EXPERTS):
                parameter = getattr(experts, f"{name}_{suffix}")
                experts.weight_loader(parameter, stored[expert], f"{name}_{suffix}", shard, expert)
    experts.quant_method.process_weights_after_loading(experts)
    return weights


def batch(tokens, seed=0):
    return random_values((tokens, HIDDEN), DEVICE, seed), random_values((tokens, EXPERTS), DEVICE, seed + 1)


def routed(runner, weights, x, logits):
    topk_weights, topk_ids = runner.router.select_experts(hidden_states=x, router_logits=logits)
    return weights._replace(x=x, topk_ids=topk_ids, topk_weights=topk_weights)


def is_taken(runner):
    return runner.routed_experts.anygemm_workspace is not None


def test_every_batch_is_right_and_only_the_first_compiles(build, monkeypatch):
    runner, weights = build()
    runner(*batch(MAX_TOKENS))
    assert is_taken(runner)
    monkeypatch.setattr(compiler, "compile_call", lambda call, _: pytest.fail(f"{call.name} was not loaded ahead"))
    for tokens in (1, 2, 3, 8, 17, 64, 129, 513, MAX_TOKENS):
        x, logits = batch(tokens)
        assert_layer(runner(x, logits), routed(runner, weights, x, logits))
    for tokens in range(1, MAX_TOKENS):
        runner(*batch(tokens))


def test_reloaded_weights_are_used(build):
    runner, _ = build()
    x, logits = batch(5)
    runner(x, logits)
    weights = random_layer(DEVICE, 1, TOP_K, EXPERTS, HIDDEN, INTERMEDIATE, seed=7)
    for name, pair in (("w13", weights.w13), ("w2", weights.w2)):
        for suffix, tensor in zip(SUFFIXES, pair, strict=True):
            setattr(runner.routed_experts, f"{name}_{suffix}", torch.nn.Parameter(tensor, requires_grad=False))
    assert_layer(runner(x, logits), routed(runner, weights, x, logits))


def test_the_first_call_may_come_from_a_compiled_graph(build):
    runner, weights = build()
    x, logits = batch(5)
    with torch.inference_mode():
        out = torch.compile(runner, fullgraph=True, backend="aot_eager")(x, logits)
    assert is_taken(runner)
    assert_layer(out, routed(runner, weights, x, logits))


def test_a_kernel_that_fails_leaves_the_layer_to_vllm(build, monkeypatch):
    runner, _ = build()
    monkeypatch.setattr("anygemm.engines.vllm.release_0_26.prepare_kernels", lambda *_: 1 / 0)
    assert runner(*batch(5)).isfinite().all()
    assert not is_taken(runner)


def test_ids_of_minus_one_are_skipped_in_any_dtype(build):
    runner, weights = build()
    layer = routed(runner, weights, *batch(9))
    layer = layer._replace(topk_ids=layer.topk_ids.long(), topk_weights=layer.topk_weights.bfloat16())
    layer.topk_ids[6:] = -1
    assert_layer(runner.routed_experts.forward_modular(layer.x, layer.topk_weights, layer.topk_ids), layer)
    assert is_taken(runner)


@pytest.mark.parametrize("tokens", [8, 512])  # Shared experts have a stream of their own for few tokens.
def test_shared_experts_and_the_scaling_factor_are_applied_once(build, tokens):
    shared = torch.nn.Tanh()
    runner, weights = build(shared_experts=shared, routed_scaling_factor=SCALING, apply_routed_scale_to_output=True)
    x, logits = batch(tokens)
    out, layer = runner(x, logits), routed(runner, weights, x, logits)
    alone = runner.routed_experts.forward_modular(x, layer.topk_weights, layer.topk_ids)
    assert is_taken(runner)
    assert_layer(alone, layer)
    assert same_bits(out, shared(x) + alone * SCALING)


@pytest.mark.parametrize("tokens", [4, 32])
def test_a_graph_replays_on_new_tokens_beside_padding_of_nan(build, tokens):
    runner, weights = build()
    x, logits = batch(tokens)
    runner(x, logits)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = runner(x, logits)
    live = tokens // 2 + 1
    for tensor, values in zip((x, logits), batch(tokens, seed=5), strict=True):
        tensor.copy_(values)[live:] = torch.nan
    graph.replay()
    assert is_taken(runner)
    assert_layer(out[:live], routed(runner, weights, x[:live], logits[:live]))


@pytest.mark.parametrize("options", [{"swiglu_limit": 7.0}, {"activation": "gelu"}, {"has_bias": True}], ids=str)
def test_a_layer_that_is_left_runs_on_vllms_kernels(build, options):
    runner, _ = build(**options)
    assert runner(*batch(5)).isfinite().all()
    assert not is_taken(runner)
