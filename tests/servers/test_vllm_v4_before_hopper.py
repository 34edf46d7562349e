"""DeepSeek-V4's whole attention layer before Hopper, through prefill and decode, with no FlashMLA and no CuTe DSL."""

import contextlib
import functools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

import anygemm
import latents
from anygemm.engines.vllm import warmup
from anygemm.models.planning import kernels_of
from benchmarks.race.audit import dequantise
from benchmarks.race.models import seed_weights
from oracle import FP8, assert_within
from servers import ranks, steps
from servers.building import PREFIX
from servers.ranks import DEVICE, HAS_GPU, IS_HOPPER, engine
from servers.steps import Runner, Span
from servers.test_vllm_sparse import of_tokens, random
from servers.test_vllm_v4 import COMPRESSIONS, MODEL

pytestmark = [pytest.mark.skipif(IS_HOPPER, reason="needs ANYGEMM_ARCH"), pytest.mark.usefixtures("deadline")]
SMALL = MODEL | {"o_lora_rank": 128, "q_lora_rank": 128, "index_topk": 32}
HIDDEN, HEADS, WINDOW, LENGTH, ROTATED = 512, 16, 128, 512, 64
# The first prompt passes the window, a key of 128 tokens, and the top-k. Decode then ends a key of 4 tokens.
STEPS = ([Span(0, 0, 139)], [Span(0, 139, 140), Span(1, 0, 6)])


class CacheRunner(Runner):
    """For one of the layer's caches, which differ in their pages."""

    def __init__(self, config, name, spec):
        self.page_size, self.request_pages = spec.block_size, LENGTH // spec.block_size
        super().__init__(config, names=[name], compression=4)

    def _page_shape(self, layer, spec):
        if spec.dtype == torch.float32:  # A compressor's state.
            return spec.block_size, 4 * spec.head_size
        slot_bytes = latents.V4 if spec.head_size == 512 else spec.head_size
        return spec.block_size // getattr(layer, "compress_ratio", 1), slot_bytes


@pytest.fixture
def serve(plug_in, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    monkeypatch.setenv(f"{PREFIX}_USE_BREAKABLE_CUDAGRAPH", "1")  # The engine would set it for good.
    monkeypatch.setattr(plug_in, "compile_soon", (workloads := []).append)
    monkeypatch.setattr(plug_in, "decisions", {"linear": [], "MoE": []})
    plug_in._obstacle.cache_clear()
    options = {"kv_cache_dtype": "fp8", "block_size": 256, "max_model_len": LENGTH, "max_num_batched_tokens": LENGTH}
    config = ranks.configure(SimpleNamespace(folder=tmp_path, config=SMALL), **options)
    if not HAS_GPU:
        replace_native_kernels(monkeypatch)

    def serve(compression):
        attention = engine("models.deepseek_v4.nvidia.flashmla").DeepseekV4FlashMLAAttention
        with DEVICE, engine("utils.torch_utils").set_default_torch_dtype(torch.bfloat16):
            buffer = torch.full((LENGTH, SMALL["index_topk"]), 5, dtype=torch.int32)
            layer = attention(config, f"model.layers.{COMPRESSIONS.index(compression)}.attn", buffer)
        seed_weights(layer)
        layer.attn_sink[:HEADS] = torch.linspace(-2, 4, HEADS)
        for linear in (each for each in layer.modules() if hasattr(each, "quant_method")):
            linear.quant_method.process_weights_after_loading(linear)
        context = config.compilation_config.static_forward_context
        specs = {name: steps.cache_spec(each, config) for name, each in context.items()}
        runners = {name: CacheRunner(config, name, spec) for name, spec in specs.items() if spec}
        return SimpleNamespace(layer=layer, runners=runners, config=config, workloads=workloads)

    with ranks.as_rank(config, 0), torch.no_grad():
        yield serve


def replace_native_kernels(patch):
    def insert(q, kv, cache, slots, positions, cos_sin, heads, epsilon, page_size):
        anygemm.store_latent(rotate(kv, positions, cos_sin).float(), cache.unflatten(1, (page_size, -1)), slots)
        q = rotate(normalise(q, epsilon), positions[:, None], cos_sin).bfloat16()
        return torch.nn.functional.pad(q, (0, 0, 0, heads - q.shape[1]))

    def convert(values, source, target, rounding):
        """Triton's interpreter drops the carry when it rounds up to a power of two."""
        types = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": FP8}
        stored = torch.from_numpy(np.array(values)).view(types[source.name])
        return stored.to(types[target.name]).view(getattr(torch, f"uint{target.primitive_bitwidth}")).numpy()

    steps.replace_cache_kernels(patch)
    patch.setattr(interpreter, "_convert_float", convert)
    patch.setattr(torch.cuda, "Event", object)
    patch.setattr(torch, "mm", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype))
    patch.setattr(torch.ops._C, "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert", insert)


def normalise(values, epsilon):
    return values.double() * (values.double().square().mean(-1, keepdim=True) + epsilon).rsqrt()


def rotate(values, positions, cos_sin, direction=1):
    """The last columns, in pairs of neighbours."""
    cos, sin = cos_sin[positions].double().chunk(2, -1)
    pairs = torch.view_as_complex(values[..., -ROTATED:].double().unflatten(-1, (-1, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.complex(cos, direction * sin)).flatten(-2)
    return torch.cat([values[..., :-ROTATED].double(), turned], -1)


@contextlib.contextmanager
def step(built, spans):
    metadata = {}
    for runner in built.runners.values():
        with runner.step(spans) as positions:
            metadata |= runner.metadata
    with engine("forward_context").set_forward_context(metadata, built.config):
        yield positions


def run_step(built, spans):
    """The layer's result, and the arguments of its attention."""
    layer, seen = built.layer, []
    layer.forward_mqa = lambda *given: seen.append(given) or type(layer).forward_mqa(layer, *given)
    with step(built, spans) as positions:
        result = layer(positions, of_tokens(random, spans, HIDDEN).bfloat16())
    return result, seen[0]


def compressed_rows(built, request, keys):
    cache = built.layer.kv_cache
    return latents.decode_records(cache)[built.runners[built.layer.prefix].slots(request, keys, cache.shape[1])]


def assert_attended(built, spans, q, out):
    """To the last tokens, and to the compressed keys that the indexer chose or else to all of them."""
    layer, window = built.layer, built.layer.swa_cache_layer
    recent, ratio = latents.decode_records(window.kv_cache), layer.compress_ratio
    tokens = [(span.request, position) for span in spans for position in range(span.start, span.end)]
    for token, (request, position) in enumerate(tokens):
        rows = recent[built.runners[window.prefix].slots(request, torch.arange(position + 1)[-WINDOW:])]
        keys = torch.arange((position + 1) // ratio)
        if layer.indexer:
            listed = layer.topk_indices_buffer[token].cpu()
            visible, keys = len(keys), keys[torch.isin(keys, listed)]
            assert len(keys) == (listed >= 0).sum() == min(visible, len(listed))
        if ratio > 1:
            rows = torch.cat([rows, compressed_rows(built, request, keys)])
        own = q[token : token + 1, :HEADS]
        result = out[token : token + 1, :HEADS], (own.double() @ rows.T * layer.scale).logsumexp(2).float()
        every = torch.arange(len(rows), device=DEVICE)[None]
        latents.assert_attention(result, own, rows, every, layer.scale, sinks=layer.attn_sink[:HEADS])


def assert_projected(layer, positions, out, result):
    """The engine quantises attention's output, with a deviation of 2.7%, and with no GPU so does our reference."""
    groups = rotate(out[:, :HEADS], positions[:, None], layer.rotary_emb.cos_sin_cache, -1).view(len(out), 2, -1)
    first = map(dequantise, layer.wo_a.weight, layer.wo_a.weight_scale_inv)
    ranks = torch.cat([groups[:, group] @ weight.T for group, weight in enumerate(first)], 1)
    exact = ranks @ dequantise(layer.wo_b.weight, layer.wo_b.weight_scale_inv).T
    assert ((result - exact).norm(dim=1) / exact.norm(dim=1)).max() < 2 * 0.027 * (1 if HAS_GPU else 2**0.5)


def assert_compressed(built, length):
    """Each key is a softmax-weighted mean of its tokens, and with a ratio of 4 also of the 4 tokens before them."""
    compressor, ratio = built.layer.compressor, built.layer.compress_ratio
    x = of_tokens(random, [Span(0, 0, length // ratio * ratio)], HIDDEN).bfloat16().double()
    values, scores = (x @ compressor.fused_wkv_wgate.weight.double().T).unflatten(0, (-1, ratio)).chunk(2, 2)
    scores = scores + compressor.ape

    def with_overlap(part, absent):
        earlier, own = part.chunk(2, 2)
        return torch.cat([torch.cat([torch.full_like(earlier[:1], absent), earlier[:-1]]), own], 1)

    if compressor.overlap:
        values, scores = with_overlap(values, 0), with_overlap(scores, -torch.inf)
    keys, mean = torch.arange(len(values)), normalise((values * scores.softmax(1)).sum(1), compressor.rms_norm_eps)
    exact = rotate(mean, keys * ratio, built.layer.rotary_emb.cos_sin_cache)
    assert_within(compressed_rows(built, 0, keys), exact, exact.abs() / 15 + 1e-3)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_prefill_and_decode(serve, plug_in, compression):
    built = serve(compression)
    assert {why for kind in ("attention", "indexer") for _, why in plug_in.decisions.get(kind, ())} == {None}
    gpu = plug_in.describe_deployment().gpu
    ours = (each for each in built.workloads if type(each).__name__ == "WindowAttention")
    ahead = {kernel for each in ours for kernel in warmup.kernels_at(each, warmup.covering_counts(each, gpu), gpu)}
    for spans in STEPS:
        result, (q, kv, positions, out) = run_step(built, spans)
        assert_attended(built, spans, q, out)
        assert_projected(built.layer, positions, out, result)
        with step(built, spans):
            needed = kernels_of([functools.partial(built.layer.forward_mqa, q, kv, positions, out)], gpu)
        assert set() < needed.keys() <= ahead
    if compression > 1:
        assert_compressed(built, STEPS[-1][0].end)
