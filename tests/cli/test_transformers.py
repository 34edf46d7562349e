"""transformers' own FP8 code on anygemm, in the environment that `anygemm run` makes.

Without a Hopper GPU only its checks of the device are faked, and the tensors stay where they are.
"""

import collections
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import anygemm
from anygemm.runtime.operation import Operation
from layers import Layer, assert_layer
from oracle import assert_product, random_values

transformers = pytest.importorskip("transformers", minversion="5.27")
pytest.importorskip("kernels")
pytest.importorskip("accelerate")

from transformers.integrations import deepgemm, finegrained_fp8  # noqa: E402
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_HOPPER = DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0)
LAYERS = 2
# For Blackwell, transformers needs each K to be a multiple of 512.
SIZES = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 8, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": 512}
# Of one forward pass: four projections and two expert products a layer, each with its input quantised.
CALLS = {
    "fp8_gemm_nt": 4 * LAYERS,
    "m_grouped_fp8_gemm_nt_contiguous": 2 * LAYERS,
    "per_token_cast_to_fp8": 6 * LAYERS,
}


class TorchWithGpu:
    """Stands for `torch` in the one module of transformers that asks what the GPU is."""

    def __init__(self, capability):
        self.cuda = self
        self.capability = capability

    def is_available(self):
        return True

    def get_device_capability(self):
        return self.capability

    def __getattr__(self, name):
        return getattr(torch, name)


@pytest.fixture(autouse=True)
def _hide_gpus():
    """Replaces this folder's fixture, as these tests use a GPU where there is one."""


@pytest.fixture(scope="module", autouse=True)
def _under_run(tmp_path_factory):
    """As on a machine with no CUDA toolkit."""
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    command = sys.executable, "-m", "anygemm", "run", "--skip-nvcc-check", "transformers", sys.executable, "-c", show
    no_toolkit = os.environ | {"CUDA_HOME": str(tmp_path_factory.mktemp("empty"))}
    variables = json.loads(subprocess.check_output(command, env=no_toolkit, timeout=120))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items() - os.environ.items():
            patch.setenv(name, value)
        patch.syspath_prepend(variables["PYTHONPATH"].split(os.pathsep)[0])
        if not ON_HOPPER:
            patch.setattr(deepgemm, "torch", TorchWithGpu((9, 0)))
            patch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
        patch.setattr(finegrained_fp8, "load_finegrained_fp8_kernel", lambda: pytest.fail("it fell back to Triton"))
        deepgemm.load_deepgemm_kernel()
        yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "deep_gemm"]:
        del sys.modules[name]


@pytest.fixture
def calls(monkeypatch):
    """Counts the operations that ran to their end. On Hopper each must take its tuned kernel."""
    counts, run = collections.Counter(), Operation.run

    def counting(operation, *arguments):
        results = run(operation, *arguments)
        counts[operation.name] += 1
        return results

    monkeypatch.setattr(Operation, "run", counting)
    with anygemm.override(backend="hopper" if ON_HOPPER else None, strict=True):
        yield counts


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its gates are near 1, where SiLU tells them from the ups."""
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**SIZES, num_hidden_layers=LAYERS, initializer_range=512**-0.5)
    folder = tmp_path_factory.mktemp("qwen3_moe")
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def load(checkpoint, experts="deepgemm", **options):
    """On a GPU, `use_kernels` would fetch the Hub's kernels for other layers, such as the rotary embedding."""
    options |= {"experts_implementation": experts, "use_kernels": False}
    return transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.bfloat16, device_map=DEVICE, **options
    ).requires_grad_(False)


def load_fp8(checkpoint, scales="float"):
    return load(checkpoint, quantization_config=transformers.FineGrainedFP8Config(scale_fmt=scales))


def tokens(requests, length):
    return torch.randint(512, (requests, length), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def typical_error(logits, expected):
    """The median over tokens, as a near tie in a router sends a few of them to other experts."""
    return ((logits - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)).median()


@pytest.mark.parametrize("shape", [(1, 1), (3, 171)])
@pytest.mark.parametrize(("capability", "scales"), [((9, 0), "float"), ((9, 0), "ue8m0"), ((10, 0), "ue8m0")])
def test_every_layer_reaches_us_and_is_right(checkpoint, calls, monkeypatch, capability, scales, shape):
    """For Blackwell it packs the scales and gives the experts' rows as prefix sums."""
    rounds_scales = capability == (10, 0)
    if rounds_scales:
        monkeypatch.setattr(deepgemm, "torch", TorchWithGpu(capability))
    model, seen = load_fp8(checkpoint, scales), []
    for module in model.modules():
        if isinstance(module, finegrained_fp8.FP8Linear | finegrained_fp8.FP8Experts):
            module.register_forward_hook(lambda *call: seen.append(call))
    model(tokens(*shape))
    assert calls == CALLS
    assert len(seen) == 5 * LAYERS

    for module, (given, *routing), out in seen:
        x = anygemm.compat.per_token_cast_to_fp8(given.flatten(0, -2), use_ue8m0=rounds_scales)
        if routing:
            w13 = module.gate_up_proj, module.gate_up_proj_scale_inv.float()
            assert_layer(out, Layer(x, w13, (module.down_proj, module.down_proj_scale_inv.float()), *routing))
        else:
            weight = module.weight, module.weight_scale_inv.float()
            assert_product(out.flatten(0, -2), x, weight, (1, 128), (128, 128))


def test_logits_follow_the_unquantised_models(checkpoint, calls):
    """FP8 moves a random model's logits by about 13%, and unrelated ones are 140% apart."""
    expected = load(checkpoint, "eager")(tokens(3, 171)).logits
    assert not calls
    assert 0.01 < typical_error(load_fp8(checkpoint)(tokens(3, 171)).logits, expected) < 0.2


def test_generation_stays_on_our_kernels(checkpoint, calls):
    load_fp8(checkpoint).generate(tokens(3, 171), min_new_tokens=3, max_new_tokens=3, do_sample=False)
    assert calls == {name: 3 * count for name, count in CALLS.items()}


def test_bf16_experts_reach_us(checkpoint, calls):
    logits = load(checkpoint)(tokens(3, 171)).logits
    assert calls == {"m_grouped_bf16_gemm_nt_contiguous": 2 * LAYERS}
    assert typical_error(logits, load(checkpoint, "eager")(tokens(3, 171)).logits) < 0.02


def test_gradients_may_be_on(checkpoint, calls):
    """As they are by default: transformers' FP8 weights and scales ask for them."""
    model = load_fp8(checkpoint)
    expected = model(tokens(3, 171)).logits
    assert torch.equal(model.requires_grad_(True)(tokens(3, 171)).logits, expected)
    assert calls == {name: 2 * count for name, count in CALLS.items()}


def test_a_layer_compiles_whole(checkpoint, calls):
    layer, x = load_fp8(checkpoint).model.layers[0], random_values((3, 171, 512), DEVICE)

    def forward(x):
        return layer.mlp(layer.self_attn.q_proj(x))

    assert torch.equal(torch.compile(forward, fullgraph=True, backend="aot_eager")(x), forward(x))
    assert calls == {"fp8_gemm_nt": 2, "m_grouped_fp8_gemm_nt_contiguous": 4, "per_token_cast_to_fp8": 6}


def test_the_example_times_our_kernels(calls, monkeypatch, capsys):
    path = Path(__file__).parents[2] / "examples/transformers_fp8.py"
    example = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    example.__loader__.exec_module(example)
    vars(example).update(SIZES=SIZES, PREFILLS=(513,), BATCHES=(3,), CONTEXT=171, STEPS=2, DEVICE=DEVICE)
    monkeypatch.setenv("TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR", "1")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    expected = example.build_model("bf16", LAYERS)(tokens(3, 171)).logits
    model = example.build_model("deepgemm", LAYERS)
    assert typical_error(model(tokens(3, 171)).logits, expected) < 0.2

    calls.clear()
    example.report(model, "deepgemm", repeats=1)
    assert calls == {name: 4 * count for name, count in CALLS.items()}
    assert capsys.readouterr().out.count("tokens/s") == 2
