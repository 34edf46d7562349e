"""Sparse attention and its indexer in the engine's own DeepSeek-V3.2, on metadata from the engine's own builders."""

import functools
from types import SimpleNamespace

import pytest
import torch

from anygemm.engines.vllm import warmup
from anygemm.indexer.selection.functions import LOGITS_BYTES
from anygemm.models.planning import kernels_of
from latents import assert_attention, decode_records
from oracle import FP8, same_bits
from servers import steps
from servers.building import PREFIX
from servers.checkpoints import DEEPSEEK, Checkpoint
from servers.ranks import DEVICE, HAS_GPU, engine
from servers.steps import PADDING, Runner, Span

pytestmark = [pytest.mark.xdist_group("sparse"), pytest.mark.usefixtures("deadline")]
TOP_K, HIDDEN, INDEX_HEADS, LENGTH = 128, 512, 64, steps.PAGE_SIZE * steps.REQUEST_PAGES
MODEL = DEEPSEEK | {"hidden_size": HIDDEN, "index_topk": TOP_K, "first_k_dense_replace": 2, "n_routed_experts": 4}
MODELS = {"deepseek": MODEL, "shared": MODEL | {"index_topk_pattern": "FS"}}

PYTORCH_OPS = {
    "compilation_config": {"custom_ops": ["none"]},
    "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
}
CONTEXTS = (200, 131, 64, 3, 300, 0)  # Of each request, before the step that is checked.


def following(*counts):
    return [Span(request, CONTEXTS[request], CONTEXTS[request] + count) for request, count in enumerate(counts)]


def speculating(count):
    ngram = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    return {"speculative_config": ngram | {"num_speculative_tokens": count}}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return functools.cache(lambda model, form: Checkpoint(tmp_path_factory.mktemp(model), MODELS[model], form))


@pytest.fixture
def serve(build, monkeypatch):
    def serve(model="deepseek", **options):
        built = build(model, max_model_len=LENGTH, max_num_batched_tokens=1024, **options)
        layers = [each for each in built.whole.modules() if hasattr(each, "prefill_backend")]
        built.attends_densely = any(each.prefill_backend for each in layers)
        for layer in layers:
            layer.prefill_backend = None  # Else short prompts bypass the back end.
        if not HAS_GPU:
            steps.replace_cache_kernels(monkeypatch)
        built.runner = Runner(built.config)
        built.attention = built.runner.layers["model.layers.0.self_attn.attn"]
        built.indexer = built.layers[0].self_attn.indexer.indexer_op
        return built

    return serve


def random(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def whole_numbers(*shape, seed):
    """Logits of these are exact in any order of summation, so the top k are beyond doubt."""
    return random(*shape, seed=seed).round().clamp(-2, 2)


def of_tokens(make, spans, *shape, padded_tokens=0):
    """A token's values depend only on its request and position."""
    parts = [make(LENGTH, *shape, seed=span.request)[span.start : span.end] for span in spans]
    return torch.cat([*parts, torch.zeros(padded_tokens, *shape, device=DEVICE)])


def layer_inputs(built, spans, padded_tokens=0):
    """The attention's queries have the strides that the engine gives them."""
    values, heads = functools.partial(of_tokens, padded_tokens=padded_tokens), built.attention.num_heads
    return SimpleNamespace(
        index_q=values(whole_numbers, spans, INDEX_HEADS, 128).to(FP8),
        index_k=values(whole_numbers, spans, 128).to(built.dtype),
        weights=values(whole_numbers, spans, INDEX_HEADS),
        latent=values(random, spans, 576).to(built.dtype),
        absorbed=values(random, spans, heads, 512).to(built.dtype).transpose(0, 1).contiguous().transpose(0, 1),
        rotated=values(random, spans, heads, 192).to(built.dtype)[:, :, 128:],
    )


def run_layer(built, inputs):
    layer, metadata = built.attention, built.runner.metadata[built.attention.layer_name]
    latent, rope = (part.contiguous() for part in inputs.latent.split([512, 64], 1))
    engine("_custom_ops").concat_and_cache_mla(
        latent, rope, layer.kv_cache, metadata.slot_mapping, layer.kv_cache_dtype, layer._k_scale
    )
    built.indexer(inputs.latent, inputs.index_q, inputs.index_k, inputs.weights)
    return layer.impl.forward_mqa((inputs.absorbed, inputs.rotated), layer.kv_cache, metadata, layer)[0]


def write_contexts(built):
    """Through the engine's kernels alone."""
    for request, length in enumerate(CONTEXTS):
        inputs, layer, ops = layer_inputs(built, [Span(request, 0, length)]), built.attention, engine("_custom_ops")
        if length:
            slots = built.runner.slots(request, torch.arange(length)).to(DEVICE)
            latent, rope = (part.contiguous() for part in inputs.latent.split([512, 64], 1))
            ops.concat_and_cache_mla(latent, rope, layer.kv_cache, slots, layer.kv_cache_dtype, layer._k_scale)
            ops.indexer_k_quant_and_cache(inputs.index_k, built.indexer.k_cache.kv_cache, slots, 128, "ue8m0")


def exact_choice(built, spans, as_slots):
    rows = []
    for request, start, end in (span for span in spans if span != PADDING):
        inputs = layer_inputs(built, [Span(request, 0, end)])
        scores = torch.einsum("thd,kd->thk", inputs.index_q[start:].double(), inputs.index_k.double()).relu()
        for position, logits in enumerate(torch.einsum("thk,th->tk", scores, inputs.weights[start:].double()), start):
            chosen = logits[: position + 1].argsort(descending=True, stable=True)[:TOP_K].sort().values.cpu()
            chosen = built.runner.slots(request, chosen) if as_slots else chosen
            rows.append(torch.nn.functional.pad(chosen, (0, TOP_K - len(chosen)), value=-1))
    return torch.stack(rows).to(DEVICE)


def assert_layer(built, spans, inputs, out, as_slots=True):
    slots = exact_choice(built, spans, True)
    live = len(slots)
    assert torch.equal(built.indexer.topk_indices_buffer[:live].long(), exact_choice(built, spans, as_slots))
    assert_output(built.attention, out[:live], torch.cat([inputs.absorbed, inputs.rotated], 2)[:live], slots)


def assert_output(layer, out, q, slots):
    """The engine asks for no log-sum-exp, so the exact one stands in."""
    cache, scale = layer.kv_cache, layer.scale
    rows = decode_records(cache) if cache.dtype == torch.uint8 else cache.flatten(0, 1)
    lse = (q.double() @ rows.double()[slots].mT * scale).masked_fill(slots[:, None] < 0, -torch.inf).logsumexp(2)
    key_error = 2**-8 * (cache.dtype == torch.uint8)  # The engine's scales are no powers of two.
    assert_attention((out, lse.float()), q, rows, slots, scale, key_error=key_error)


def check_step(built, spans, padded_tokens=0, as_slots=True):
    write_contexts(built)
    built.indexer.topk_indices_buffer.fill_(5)
    inputs = layer_inputs(built, spans, padded_tokens)
    with built.runner.step(spans, padded_tokens):
        assert_layer(built, spans, inputs, run_layer(built, inputs), as_slots)
        needed = kernels_of([functools.partial(run_layer, built, inputs)], built.gpu)
    assert needed
    missing = needed.keys() - compiled_ahead(frozenset(built.workloads), built.gpu)
    stand_ins = ("store", "gather")  # They replace the engine's kernels where there is no GPU.
    assert [name for name in (needed[each][0].name for each in missing) if not name.startswith(stand_ins)] == []


@functools.cache
def compiled_ahead(workloads, gpu):
    ours = (each for each in workloads if type(each).__name__ in ("Attention", "Indexer"))
    return {kernel for each in ours for kernel in warmup.kernels_at(each, warmup.covering_counts(each, gpu), gpu)}


@pytest.mark.parametrize(
    "options",
    [{}, {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8_ds_mla", "tp": 8, "rank": 7}, {"dtype": "float16"}],
    ids=str,
)
def test_decode_prefill_and_a_mixed_batch(serve, options):
    built = serve(**options)
    assert built.left == {kind: set() for kind in ("linear", "MoE", "indexer", "attention")}
    assert built.attends_densely
    assert built.attention.kv_cache.shape[2] == (656 if "kv_cache_dtype" in options else 576)
    check_step(built, following(1, 1, 1, 1, 1))
    check_step(built, [Span(5, 0, 290)])
    check_step(built, following(1, 1, 70, 9, 20, 140))
    check_step(built, [*following(1, 1), PADDING, PADDING], padded_tokens=2)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_speculated_tokens(serve, count):
    built, queries = serve(**speculating(count)), count + 1
    check_step(built, following(queries, queries, queries))
    check_step(built, following(queries, 1, queries, 30))
    check_step(built, [*following(queries, queries), PADDING], padded_tokens=queries)


def test_a_prefill_that_the_engine_cuts_into_chunks(serve, monkeypatch):
    monkeypatch.setenv(f"{PREFIX}_SPARSE_INDEXER_MAX_LOGITS_MB", "1")
    built = serve()
    check_step(built, following(300, 300, 10, 10, 5, 300))
    assert len(built.runner.metadata[built.indexer.k_cache.prefix].prefill.chunks) > 1


def test_attention_follows_its_indexer_to_the_buffer_of_a_target_model(serve):
    built = serve()
    shared = torch.empty_like(built.indexer.topk_indices_buffer.fill_(-1))
    for module in (each for each in built.whole.modules() if hasattr(each, "topk_indices_buffer")):
        module.topk_indices_buffer = shared
    check_step(built, following(1, 1))


def test_positions_are_given_if_a_layer_is_not_ours(serve):
    built = serve()
    del built.runner.layers["model.layers.1.self_attn.attn"].anygemm_as_slots
    check_step(built, following(1, 1, 70, 9), as_slots=False)
    check_step(built, following(1, 1), as_slots=False)


def test_positions_are_given_in_a_pipeline(serve, monkeypatch):
    built = serve()
    with monkeypatch.context() as patch:
        patch.setattr(engine("distributed").get_pp_group(), "world_size", 2)
        check_step(built, following(1, 40), as_slots=False)


def test_positions_are_given_if_the_caches_have_other_pages(serve):
    built = serve()
    cache = built.runner.layers["model.layers.1.self_attn.indexer.k_cache"]
    cache.kv_cache = cache.kv_cache[1:]
    check_step(built, following(1, 40), as_slots=False)


def test_a_rank_attends_with_all_heads_for_its_share_of_the_tokens(serve):
    built, spans = serve(tp=2, rank=1), following(1, 1, 70, 9, 20, 140)
    if not hasattr(built.attention, "use_shardq"):
        pytest.skip("this release has no ShardQ")
    built.config.attention_config.sparse_mla_shard_q_min_tokens = 1
    built.attention.use_shardq = built.indexer.k_cache.use_shardq = True
    built.attention.num_heads *= 2
    built.runner = Runner(built.config)
    write_contexts(built)
    inputs, layer = layer_inputs(built, spans), built.attention
    with built.runner.step(spans):
        run_layer(built, inputs)
        share = built.runner.metadata[layer.layer_name].shardq
        tokens = share.local_token_ids + share.num_decode_tokens
        q = torch.cat([inputs.absorbed, inputs.rotated], 2)[tokens]
        out, _ = layer.impl.forward_mqa(q, layer.kv_cache, share.attn_metadata, layer)
    assert 100 < len(tokens) < 140
    assert_output(layer, out, q, exact_choice(built, spans, True)[tokens])


def test_a_back_end_that_the_user_chose_is_kept(build):
    built = build("deepseek", attention_backend="FLASH_ATTN_MLA_SPARSE")
    assert (built.left["attention"], built.left["indexer"]) == ({"--attention-backend is set"}, set())
    layer = built.config.compilation_config.static_forward_context["model.layers.0.self_attn.attn"]
    assert type(layer.impl).__name__ == "FlashAttnMLASparseImpl"


def test_profiling_sees_the_scratch(serve, monkeypatch):
    built, allocated, empty = serve(), [], torch.empty
    inputs = layer_inputs(built, following(5))
    monkeypatch.setattr(torch, "empty", lambda *a, **k: allocated.append(empty(*a, **k)) or allocated[-1])
    built.indexer(inputs.latent, inputs.index_q, inputs.index_k, inputs.weights)
    assert max(each.nbytes for each in allocated) == LOGITS_BYTES
    manager = engine("v1.worker.workspace").current_workspace_manager()
    monkeypatch.setattr(manager, "_locked", True)  # As it is while serving, when it may not grow.
    check_step(built, following(1, 1, 70, 9, 20, 140))


def test_batch_invariant_mode_gives_the_same_bits(serve, monkeypatch):
    monkeypatch.setenv(f"{PREFIX}_BATCH_INVARIANT", "1")
    built, outs = serve(), []
    assert not built.attends_densely
    write_contexts(built)
    for spans in (following(1), following(1, 1, 70, 9, 20, 140)):
        with built.runner.step(spans):
            outs.append(run_layer(built, layer_inputs(built, spans))[:1])
    assert same_bits(*outs)


@pytest.mark.gpu
@pytest.mark.parametrize(("cache", "queries"), [("auto", 1), ("fp8", 2)])
def test_a_graph_replays_on_other_requests_and_padding(serve, cache, queries):
    built = serve(kv_cache_dtype=cache, **speculating(1))
    write_contexts(built)
    spans = following(*[queries] * 4)
    inputs = layer_inputs(built, spans)
    with built.runner.step(spans):
        run_layer(built, inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = run_layer(built, inputs)
    spans = [following(*[queries] * 5)[4], spans[1], PADDING, PADDING]
    for name, values in vars(layer_inputs(built, spans, 2 * queries)).items():
        getattr(inputs, name).copy_(values)
    with built.runner.step(spans, 2 * queries):
        graph.replay()
    assert_layer(built, spans, inputs, out)


def run_model(built, spans):
    ids = of_tokens(random, spans, 1)[:, 0].mul(300).abs().int().clamp(max=1023)
    with built.runner.step(spans) as positions, built.config.kernel_config.ir_op_priority.set_priority():
        out = built.whole(ids, positions)
    return out[0] if isinstance(out, tuple) else out


@pytest.mark.parametrize(("model", "cache"), [("deepseek", "auto"), ("shared", "fp8")])
def test_the_whole_model_gives_the_same_bits_in_any_pages_by_slots_or_positions(serve, model, cache):
    engine("model_executor.layers.rotary_embedding")._ROPE_DICT.clear()  # Those of other tests call CUDA kernels.
    built, runs = serve(model, kv_cache_dtype=cache, **{} if HAS_GPU else PYTORCH_OPS), []
    for seed, as_slots in enumerate((True, False)):
        built.runner = Runner(built.config, seed)
        prompt = run_model(built, [Span(0, 0, 140)])
        assert {layer.anygemm_as_slots for layer in built.runner.layers.values()} == {as_slots}
        runs.append(torch.cat([prompt, run_model(built, [Span(0, 140, 141), Span(1, 0, 5)])]))
        for layer in built.runner.layers.values():
            layer.anygemm_as_slots = False
    assert 0.9 < runs[0].float().std() < 1.1
    assert same_bits(*runs)
