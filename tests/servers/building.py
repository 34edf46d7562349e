"""Fixtures that attach the plug-in, and build one rank of a model under it."""

import contextlib
import faulthandler
import functools
from types import SimpleNamespace

import pytest
import torch

from anygemm.core import settings
from anygemm.engines.ownership import SHIM_FOLDER
from anygemm.engines.vllm import PLUG_IN
from servers import no_gpu, ranks
from servers.checkpoints import DEEPSEEK, GPT_OSS, QWEN, Checkpoint
from servers.ranks import DEVICE, HAS_GPU, PACKAGE, engine

TEST_SECONDS = 240 if HAS_GPU else 900
HIDDEN = 512
# At 8 ranks, each has 64 keys, 576 of the dense layer's columns and 96 of an expert's.
MODELS = {
    "qwen": QWEN | {"hidden_size": HIDDEN, "num_attention_heads": 16, "head_dim": 64, "attention_bias": True}
    | {"mlp_only_layers": [0], "intermediate_size": 4608, "num_experts": 8},
    "deepseek": DEEPSEEK | {"hidden_size": HIDDEN},
    "gpt-oss": GPT_OSS | {"hidden_size": 576, "intermediate_size": 352},  # As with 2880, 128 divides neither.
}  # fmt: skip
MODELS["ungated"] = MODELS["qwen"] | {"has_ungated_experts": True}
PREFIX = PACKAGE.upper()


@pytest.fixture
def deadline():
    faulthandler.dump_traceback_later(TEST_SECONDS, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(scope="module")
def plug_in(tmp_path_factory):
    """Attach it by its entry point, in a process that is a world of one rank."""
    scratch = tmp_path_factory.mktemp("engine")
    variables = {PLUG_IN.switch.name: "1", "ANYGEMM_REPLACE": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (variables | {f"{PREFIX}_HOST_IP": "127.0.0.1", f"{PREFIX}_CACHE_ROOT": scratch}).items():
            patch.setenv(name, str(value))
        for folder in (SHIM_FOLDER, PLUG_IN.folder):
            patch.syspath_prepend(folder)
        if not HAS_GPU:
            no_gpu.pretend(patch)
        engine("plugins").load_general_plugins()
        engine("utils.torch_utils").current_stream()  # Its first call moves to a new stream, so not inside a test.
        engine("v1.worker.workspace").init_workspace_manager(DEVICE)
        engine("distributed").init_distributed_environment(1, 0, (scratch / "store").as_uri(), 0, backend="gloo")
        from anygemm.engines.vllm import handlers

        if not HAS_GPU:
            no_gpu.replace_kernels(patch)
        yield handlers.startup
        engine("distributed").destroy_model_parallel()
        engine("distributed").destroy_distributed_environment()
        settings.assign(pdl=False)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    @functools.cache
    def write(model="qwen", form="block", seed=0):
        return Checkpoint(tmp_path_factory.mktemp(model), MODELS[model], form, seed)

    return write


@pytest.fixture
def build(plug_in, checkpoints, monkeypatch):
    """Gives a rank, which lasts until the next one is built. Its workloads are noted, and not compiled ahead."""
    workloads = []
    noting = SimpleNamespace(is_open=True, add=lambda each, _: workloads.append(each), close=tuple, wait=dict)
    monkeypatch.setattr(plug_in, "BackgroundCompiler", lambda _: noting)
    monkeypatch.setattr(plug_in, "_failures", set())

    def build(model="qwen", form="block", rank=0, tp=1, dp=1, ep=False, experts=None, **arguments):
        contexts.close()
        plug_in._obstacle.cache_clear()
        for each in (workloads, plug_in._requested, plug_in.compilers):
            each.clear()
        monkeypatch.setattr(plug_in, "decisions", {"linear": [], "MoE": []})
        checkpoint = checkpoints(model, form)
        config = ranks.configure(
            checkpoint, **arguments | ({"quantization": "deepseek_v4_fp8"} if form == "v4" else {})
        )
        contexts.enter_context(ranks.as_rank(config, rank, tp, dp, ep))
        if experts:  # Options that this model does not pass to its MoE layers.
            module = engine("model_executor.models.qwen3_moe")
            name = "FusedMoEFactory" if hasattr(module, "FusedMoEFactory") else "FusedMoE"
            factory = getattr(module, name)
            monkeypatch.setattr(module, name, lambda **given: factory(**given | experts))
        whole = ranks.load(config)
        return SimpleNamespace(
            whole=whole,
            layers=whole.model.layers,
            checkpoint=checkpoint,
            config=config,
            dtype=config.model_config.dtype,
            workloads=workloads,
            gpu=plug_in.describe_deployment().gpu,
            left={kind: {why for _, why in layers if why} for kind, layers in plug_in.decisions.items()},
            rank=rank,
            tp=tp,
            size=tp * dp,
            ep=ep,
        )

    with contextlib.ExitStack() as contexts, torch.no_grad():
        yield build


@pytest.fixture
def reload(build, checkpoints, monkeypatch):
    """Builds a rank, and loads other weights into it."""

    def reload(mode, form, **options):
        if mode == "direct" and f"{PREFIX}_RELOAD_MODE" not in engine("envs").environment_variables:
            pytest.skip("this release reloads only layer by layer")
        monkeypatch.setenv(f"{PREFIX}_RELOAD_MODE", mode)
        built, steps = build(form=form, **options), engine("model_executor.model_loader.reload")
        built.checkpoint, places = checkpoints("qwen", form, 7), [each.data_ptr() for each in built.whole.parameters()]
        with DEVICE:
            (steps.start_reload if mode == "direct" else steps.initialize_layerwise_reload)(built.whole)
            built.whole.load_weights(built.checkpoint.tensors.items())
            if mode == "direct":
                steps.finish_reload(built.whole, built.config.model_config, DEVICE)
            else:
                steps.finalize_layerwise_reload(built.whole, built.config.model_config)
        assert [each.data_ptr() for each in built.whole.parameters()] == places  # CUDA graphs hold these.
        return built

    return reload
