"""As `releases`, for sparse attention and its indexer. If this import fails, only those layers are left."""

import importlib
import inspect
from typing import Any

import torch

from anygemm.engines.vllm.plugin import package
from anygemm.engines.vllm.releases import _envs, _find, _require

_ATTENTION, _MLA = "model_executor.layers.attention", "v1.attention.backends.mla"

ops = importlib.import_module(f"{package}._custom_ops")
forward_context = _find("forward_context", "get_forward_context")
pipeline_group = _find("distributed", "get_pp_group")
layer_name = _find("utils.torch_utils", "_resolve_layer_name")
outside_graphs = _find("compilation.breakable_cudagraph", "eager_break_during_capture")

CachingLayer = _find("model_executor.layers.attention_layer_base", "AttentionLayerBase")
FlashMLABackend = _find(f"{_MLA}.flashmla_sparse", "FlashMLASparseBackend")
MetadataBuilder = _find(f"{_MLA}.flashattn_mla_sparse", "FlashAttnMLASparseMetadataBuilder")
AttentionImpl = _find(f"{_ATTENTION}.sparse_mla_attention", "SparseMLACommonImpl")
positions_to_slots = _find(f"{_MLA}.sparse_utils", "triton_convert_req_index_to_global_index")
_require(positions_to_slots, "BLOCK_SIZE NUM_TOPK_TOKENS")

indexer_module = importlib.import_module(f"{package}.model_executor.layers.sparse_attn_indexer")
stock_indexer = indexer_module.sparse_attn_indexer
_require(
    stock_indexer,
    "k_cache_prefix kv_cache q_quant k weights quant_block_size scale_fmt topk_tokens head_dim max_model_len "
    "total_seq_lens topk_indices_buffer skip_k_cache_insert skip_topk_buffer_clear",
)
INDEXER_DEFAULTS = {name: each.default for name, each in inspect.signature(stock_indexer).parameters.items()}


def dispatch_key() -> str:
    return str(_find("platforms", "current_platform").dispatch_key)


def prefill_logits_bytes() -> int:
    """The engine cuts a prefill into chunks whose logits fit this."""
    return int(getattr(_envs, f"{package.upper()}_SPARSE_INDEXER_MAX_LOGITS_MB")) << 20


def is_batch_invariant() -> bool:
    return bool(getattr(_envs, f"{package.upper()}_BATCH_INVARIANT"))


def is_context_parallel(config: Any) -> bool:
    parallel = config.parallel_config
    return bool(parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1)


def attention_choice(config: Any) -> str | None:
    attention = config.attention_config
    options = {"backend": "--attention-backend", "backend_per_kind": "backend_per_kind", "hisparse_config": "HiSparse"}
    return next((option for field, option in options.items() if getattr(attention, field, None)), None)


def indexer_choice(config: Any) -> str | None:
    if getattr(config.kernel_config, "sparse_indexer_topk_backend", "auto") != "auto":
        return "--sparse-indexer-topk-backend"
    if getattr(config.attention_config, "indexer_logits_dtype", "auto") == "bfloat16":
        return "indexer_logits_dtype"
    return "HiSparse" if getattr(config.attention_config, "hisparse_config", None) else None


def may_split_tokens(config: Any) -> bool:
    """In later releases, each rank attends with all heads for its share of a long prefill's tokens (ShardQ)."""
    return bool(getattr(config.attention_config, "sparse_mla_shard_q", False))


def rank_tokens(prefill: Any) -> torch.Tensor | None:
    """That share, if this step has one."""
    return getattr(prefill, "shardq_gather_indices", None)


def first_row(metadata: Any) -> int:
    """Where the keys that were chosen for that share start, in the buffer of indices."""
    return getattr(metadata, "topk_start", 0)


def longest_request(metadata: Any, chunk: Any) -> int:
    """A bound on the keys of any query in a chunk of a prefill."""
    return int(getattr(chunk, "max_seqlen_k", None) or metadata.max_seq_len)


def attends_densely(call: Any, context: Any) -> bool:
    """Later releases tell the indexer when attention will not read its choice."""
    name = layer_name(getattr(call, "dense_mha_metadata_layer_name", ""))
    return bool(name) and indexer_module.should_skip_indexer_scoring(
        context.attn_metadata.get(name), context.cudagraph_runtime_mode
    )
