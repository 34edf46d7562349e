"""The indexer and the decode of the engine's own DeepSeek-V4 attention layer, which is built with no weights."""

import json
from types import SimpleNamespace

import pytest
import torch

import latents
from configs import V4_FLASH
from oracle import FP8
from servers import ranks, steps
from servers.building import PREFIX
from servers.ranks import DEVICE, HAS_GPU, IS_HOPPER, engine
from servers.steps import Runner, Span
from servers.test_vllm_sparse import whole_numbers

pytestmark = [pytest.mark.xdist_group("sparse"), pytest.mark.usefixtures("deadline")]
TOP_K, HEADS, WINDOW, COMPRESSIONS = 32, 16, 128, (1, 4, 128)
MODEL = V4_FLASH | {
    "architectures": ["DeepseekV4ForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 1024, "hidden_size": 512,
    "num_hidden_layers": 3, "num_attention_heads": HEADS, "num_key_value_heads": 1, "o_groups": 2, "index_topk": TOP_K,
    "compress_ratios": [0, 4, 128], "sliding_window": WINDOW, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096, "rope_theta": 10000, "compress_rope_theta": 160000, "num_hash_layers": 0,
    "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 2048},
}  # fmt: skip


@pytest.fixture
def built(plug_in, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    monkeypatch.setenv(f"{PREFIX}_USE_BREAKABLE_CUDAGRAPH", "1")  # The engine would set it for good.
    monkeypatch.setattr(plug_in, "compile_soon", lambda _: None)
    monkeypatch.setattr(plug_in, "decisions", {"linear": [], "MoE": []})
    options = {"kv_cache_dtype": "fp8", "block_size": 256, "max_model_len": 2048, "max_num_batched_tokens": 1024}
    config = ranks.configure(SimpleNamespace(folder=tmp_path, config=MODEL), **options)
    attention = engine("models.deepseek_v4.nvidia.flashmla").DeepseekV4FlashMLAAttention
    if not HAS_GPU:
        monkeypatch.setattr(torch.cuda, "Event", object)
        steps.replace_cache_kernels(monkeypatch)
    with ranks.as_rank(config, 0), torch.no_grad():
        with DEVICE, engine("utils.torch_utils").set_default_torch_dtype(torch.bfloat16):
            buffer = torch.full((1024, TOP_K), 5, dtype=torch.int32)
            layers = {each: attention(config, f"model.layers.{i}.attn", buffer) for i, each in enumerate(COMPRESSIONS)}
        yield SimpleNamespace(config=config, layers=layers, buffer=buffer, decisions=plug_in.decisions)


@pytest.mark.parametrize(
    "spans",
    [[Span(0, 400, 401), Span(1, 2, 3), Span(2, 90, 300), Span(3, 0, 9)], [Span(0, 400, 401), Span(1, 0, 3)]],
    ids=["mixed", "a prompt with no compressed key"],
)
def test_the_indexer_gives_positions_of_compressed_keys(built, spans):
    assert built.decisions["indexer"] == [("model.layers.1.attn.indexer", None)]
    indexer, tokens = built.layers[4].indexer.indexer_op, sum(span.end - span.start for span in spans)
    runner = Runner(built.config, names=[indexer.k_cache.prefix], compression=4)
    q, weights = whole_numbers(tokens, 64, 128, seed=7), whole_numbers(tokens, 64, seed=8)
    expected = []
    for request, start, end in spans:
        keys, slots = whole_numbers(128, 128, seed=request), runner.slots(request, torch.arange(128)).to(DEVICE)
        engine("_custom_ops").indexer_k_quant_and_cache(keys.bfloat16(), indexer.k_cache.kv_cache, slots, 128, "ue8m0")
        for position in range(start, end):
            row, visible = len(expected), keys[: (position + 1) // 4].double()
            logits = weights[row].double() @ (q[row].double() @ visible.T).relu()
            chosen = sorted(logits.argsort(descending=True, stable=True)[:TOP_K].tolist())
            expected.append(chosen + [-1] * (TOP_K - len(chosen)))
    with runner.step(spans):
        indexer(weights, q.to(FP8), None, weights)
    assert built.buffer[:tokens].tolist() == expected


@pytest.mark.parametrize("compression", [1, 4])
def test_decode_attends_to_the_window_and_the_chosen_keys(built, compression):
    decisions = built.decisions["decode attention" if IS_HOPPER else "attention"]
    assert [reason is None for _, reason in decisions] == [True, True, not IS_HOPPER]
    layer, tokens, sizes = built.layers[compression], 3, {"pages": 5, "page_size": 64}
    window = latents.random_list(latents.V4, tokens, WINDOW, DEVICE, [WINDOW, 70, 1], **sizes)
    chosen = latents.random_list(latents.V4, tokens, TOP_K, DEVICE, seed=1, **sizes)
    chosen = chosen._replace(indices=chosen.indices.sort(descending=True).values)  # With the -1s last.
    built.buffer[:tokens], layer.swa_cache_layer.kv_cache = chosen.indices, window.cache
    layer.attn_sink[:HEADS] = torch.linspace(-2, 4, HEADS)
    metadata = SimpleNamespace(
        num_decodes=tokens,
        num_decode_tokens=tokens,
        is_valid_token=torch.ones(tokens, dtype=torch.bool, device=DEVICE),
        token_to_req_indices=torch.arange(tokens, dtype=torch.int32, device=DEVICE),
        decode_swa_indices=window.indices[:, None],
        decode_swa_lens=window.lengths,
        tile_sched_swaonly=(),
        tile_sched_c4a=(),
    )
    pages = SimpleNamespace(block_size=256, block_table=torch.arange(5, dtype=torch.int32, device=DEVICE).repeat(3, 1))
    q = whole_numbers(tokens, layer.padded_heads, 512, seed=2).bfloat16()
    out, has_keys = torch.full_like(q, torch.nan), compression > 1
    layer._forward_decode(q, chosen.cache if has_keys else None, metadata, pages, not has_keys, out)
    rows, slots = latents.joined(window, *[chosen] * has_keys)
    scores = (q[:, :HEADS].double() @ rows[slots].mT * layer.scale).masked_fill(slots[:, None] < 0, -torch.inf)
    result = out[:, :HEADS], scores.logsumexp(2).float()
    latents.assert_attention(result, q[:, :HEADS], rows, slots, layer.scale, sinks=layer.attn_sink[:HEADS])
