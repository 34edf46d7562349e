"""Decide on each sparse attention layer and each indexer, as the engine builds it.

What needs the engine's sparse layers is imported only here, so that other models neither wait for it nor depend on it.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from anygemm.engines.vllm import releases, sparse, sparse_workloads, startup, v4_kernels, window_attention

_KNOWN_OPTIONS = frozenset(
    [
        "self",
        "num_heads",
        "scale",
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "v_head_dim",
        "q_lora_rank",
        "kv_lora_rank",
        "kv_b_proj",
        "cache_config",
        "quant_config",
        "prefix",
        "use_sparse",
        "indexer",
        "topk_indices_buffer",
        "index_group_builder",
        "shardq_eligible",
    ]
)


def build_attention(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    """`layer` is any MLA layer. A sparse one that is taken gets our back end, so the engine does not look for one."""
    backend = None
    if kwargs.get("use_sparse"):
        backend = _choose_backend(inspect.signature(stock).bind(layer, *args, **kwargs))
    if backend is None:
        stock(layer, *args, **kwargs)
        return
    from anygemm.engines.vllm import slots, sparse_releases

    stock(layer, *args, **kwargs | {"attn_backend": backend})
    slots.mark_taken(layer)
    if sparse_releases.is_batch_invariant():
        layer.prefill_backend = None  # Whether a prompt is attended to densely depends on the others in its batch.


def build_window_attention(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    workload, has_no_flash_mla = None, False
    try:
        deployment = startup.describe_deployment()
        has_no_flash_mla = deployment.is_weight_only and sparse.window_refusal(sparse.WindowFacts(deployment)) is None
        if has_no_flash_mla:
            v4_kernels.install()  # As it is built, the layer names the kernels that the engine will warm up.
    except Exception as error:  # noqa: BLE001 - the engine keeps its own kernels.
        startup.blame("DeepSeek-V4's attention", error)
    stock(layer, *args, **kwargs)
    try:
        from anygemm.engines.vllm import sparse_releases

        config = releases.current_config()
        facts = sparse.WindowFacts(
            startup.describe_deployment(),
            layer.compress_ratio,
            sparse_releases.is_context_parallel(config),
            sparse_releases.attention_choice(config),
        )
        if (reason := sparse.window_refusal(facts)) is None:
            tokens, model = config.scheduler_config.max_num_batched_tokens, config.model_config.hf_text_config
            top_k = model.index_topk if facts.compression > 1 else 0
            sizes = layer.n_local_heads, layer.window_size, top_k
            workload = sparse_workloads.WindowAttention(tokens, *sizes, has_no_flash_mla, max(facts.compression, 4))
            methods = window_attention.methods(layer, with_prefill=has_no_flash_mla)
    except Exception as error:  # noqa: BLE001 - it leaves the layer to the engine.
        reason = startup.blame(layer.prefix, error)
    if startup.decide("attention" if has_no_flash_mla else "decode attention", layer.prefix, reason, workload):
        vars(layer).update(methods)


def build_indexer(stock: Callable[..., None], indexer: Any, *args: Any, **kwargs: Any) -> None:
    stock(indexer, *args, **kwargs)
    name, workload = getattr(indexer.k_cache, "prefix", "indexer").removesuffix(".k_cache"), None
    try:
        from anygemm.engines.vllm import indexer_op, slots, sparse_releases

        config = releases.current_config()
        facts = sparse.IndexerFacts(
            startup.describe_deployment(),
            indexer.topk_tokens,
            indexer.use_fp4_cache,
            sparse_releases.is_context_parallel(config),
            sparse_releases.indexer_choice(config),
        )
        if (reason := sparse.indexer_refusal(facts)) is None:
            workload = _indexer_workload(indexer, config)
            indexer_op.install()
    except Exception as error:  # noqa: BLE001 - it leaves the layer to the engine.
        reason = startup.blame(name, error)
    if startup.decide("indexer", name, reason, workload) and workload:
        slots.mark_taken(indexer.k_cache)
        indexer.k_cache.anygemm_decode_rows = min(workload.max_requests * workload.max_queries, workload.max_tokens)
    else:
        startup.compile_logits()


def _choose_backend(call: inspect.BoundArguments) -> Any:
    given = call.arguments
    name, workload, backend = given.get("prefix", "attention"), None, None
    try:
        from anygemm.engines.vllm import sparse_releases
        from anygemm.engines.vllm.attention_backend import AnygemmSparseBackend

        config, parameters = releases.current_config(), call.signature.parameters
        changed = (option for option, value in given.items() if value is not parameters[option].default)
        facts = sparse.AttentionFacts(
            startup.describe_deployment(),
            _cache_dtype(given),
            (given["kv_lora_rank"], given["qk_rope_head_dim"]),
            sparse_releases.is_context_parallel(config),
            sparse_releases.attention_choice(config),
            next((option for option in changed if option not in _KNOWN_OPTIONS), None),
        )
        if (reason := sparse.attention_refusal(facts)) is None:
            heads, ranks = given["num_heads"], config.parallel_config.tensor_parallel_size
            workload = sparse_workloads.Attention(
                config.scheduler_config.max_num_batched_tokens,
                (heads, heads * ranks) if ranks > 1 and sparse_releases.may_split_tokens(config) else (heads,),
                config.model_config.hf_text_config.index_topk,
                facts.deployment.dtype,
                facts.cache_dtype in sparse.FP8_CACHES,
            )
            backend = AnygemmSparseBackend
    except Exception as error:  # noqa: BLE001 - it leaves the layer to the engine.
        reason = startup.blame(name, error)
    return backend if startup.decide("attention", name, reason, workload) else None


def _cache_dtype(given: Mapping[str, Any]) -> str:
    cache = given["cache_config"]
    skipped = set(given["prefix"].split(".")) & set(cache.kv_cache_dtype_skip_layers or ())
    return "auto" if skipped else str(cache.cache_dtype)


def _indexer_workload(indexer: Any, config: Any) -> sparse_workloads.Indexer:
    scheduler, speculation = config.scheduler_config, config.speculative_config
    return sparse_workloads.Indexer(
        scheduler.max_num_batched_tokens,
        scheduler.max_num_seqs,
        1 + (speculation.num_speculative_tokens if speculation else 0),
        indexer.max_model_len,
        config.model_config.hf_text_config.index_n_heads,
        indexer.head_dim,
        indexer.topk_tokens,
    )
