"""Run a taken indexer inside vLLM's own op, so that its graphs, and where they are split, stay as they are."""

import functools
import sys
import warnings
from types import SimpleNamespace
from typing import Any

import torch

from anygemm.core.dtypes import FP8
from anygemm.core.integers import ceil_div
from anygemm.engines.vllm import releases, slots, sparse_releases, startup
from anygemm.engines.vllm.plugin import package
from anygemm.engines.vllm.sparse_releases import INDEXER_DEFAULTS, ops, stock_indexer
from anygemm.indexer.planning import padded_columns
from anygemm.indexer.selection.functions import LOGITS_BYTES, indexer_topk, paged_indexer_topk


@functools.cache
def install() -> torch.library.Library:
    """The op's new kernel lasts as long as the result. Some models bypass the op, and import its function."""
    library, route = torch.library.Library(package, "IMPL"), sparse_releases.outside_graphs(_route)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is overridden.
        library.impl("sparse_attn_indexer", route, sparse_releases.dispatch_key(), allow_override=True)
    for name, module in list(sys.modules.items()):
        if (
            name.startswith(f"{package}.")
            and getattr(module, "__dict__", {}).get("sparse_attn_indexer") is stock_indexer
        ):
            vars(module)["sparse_attn_indexer"] = route
    return library


def _route(*args: Any, **kwargs: Any) -> Any:
    call = SimpleNamespace(**INDEXER_DEFAULTS | dict(zip(INDEXER_DEFAULTS, args, strict=False)) | kwargs)
    context, name = sparse_releases.forward_context(), sparse_releases.layer_name(call.k_cache_prefix)
    layer = context.no_compile_layers.get(name)
    if not slots.is_taken(layer):
        return stock_indexer(*args, **kwargs)
    if startup.compilers:
        startup.load_kernels()
    if not isinstance(context.attn_metadata, dict):
        _show_scratch(call, layer.anygemm_decode_rows)
        return call.topk_indices_buffer
    metadata = context.attn_metadata[name]
    if not call.skip_k_cache_insert:
        keys = call.k[: len(metadata.slot_mapping)]  # The rest are padding.
        ops.indexer_k_quant_and_cache(keys, call.kv_cache, metadata.slot_mapping, call.quant_block_size, call.scale_fmt)
    if not sparse_releases.attends_densely(call, context):
        _select(call, metadata, slots.as_slots(layer))
    return call.topk_indices_buffer


def _show_scratch(call: Any, decode_rows: int) -> None:
    """The engine is profiling memory, so allocate the most that a step can."""
    _key_buffers(call, call.total_seq_lens)
    decode_bytes = decode_rows * padded_columns(call.max_model_len, torch.float32) * torch.float32.itemsize
    logits_bytes = min(max(sparse_releases.prefill_logits_bytes(), decode_bytes), LOGITS_BYTES)
    torch.empty(logits_bytes, dtype=torch.uint8, device=call.q_quant.device)


def _key_buffers(call: Any, keys: int) -> tuple[torch.Tensor, torch.Tensor]:
    data, scales = releases.current_workspace_manager().get_simultaneous(
        ((keys, call.head_dim), FP8), ((keys, torch.float32.itemsize), torch.uint8)
    )
    return data, scales


def _select(call: Any, metadata: Any, as_slots: bool) -> None:
    buffer, decoded = call.topk_indices_buffer, metadata.num_decode_tokens
    chunks, tokens = metadata.prefill.chunks if metadata.prefill else (), decoded + metadata.num_prefill_tokens
    # The top-k writes whole rows. But a request with no compressed key yet is in no chunk.
    is_all_written = decoded + sum(chunk.token_end - chunk.token_start for chunk in chunks) == tokens
    if not (call.skip_topk_buffer_clear or (is_all_written and buffer.shape[1] == call.topk_tokens)):
        buffer[:tokens] = -1
    if chunks:
        _select_for_prefill(call, metadata, as_slots)
    if decoded:
        _select_for_decode(call, metadata.decode, decoded, as_slots)


def _select_for_prefill(call: Any, metadata: Any, as_slots: bool) -> None:
    q, weights, chunks = call.q_quant, call.weights, metadata.prefill.chunks
    share, page_size = sparse_releases.rank_tokens(metadata.prefill), call.kv_cache.shape[1]
    if share is not None and len(share) != len(q):
        q, weights = q[share], weights[share]
    buffers = _key_buffers(call, max(chunk.total_seq_lens for chunk in chunks))
    for chunk in chunks:
        data, scales = (buffer[: chunk.total_seq_lens] for buffer in buffers)
        if not chunk.skip_kv_gather:
            ops.cp_gather_indexer_k_quant_cache(call.kv_cache, data, scales, chunk.block_table, chunk.cu_seq_lens)
        rows, longest = slice(chunk.token_start, chunk.token_end), sparse_releases.longest_request(metadata, chunk)
        indexer_topk(
            q[rows],
            (data, scales.view(torch.float32)[:, 0]),
            weights[rows],
            chunk.cu_seqlen_ks,
            chunk.cu_seqlen_ke,
            call.topk_tokens,
            max_length=longest,
            page_table=_pages_of_queries(chunk, ceil_div(longest, page_size)) if as_slots else None,
            page_size=page_size,
            out=call.topk_indices_buffer[rows, : call.topk_tokens],
        )


def _pages_of_queries(chunk: Any, pages: int) -> torch.Tensor:
    table: torch.Tensor = chunk.block_table[:, :pages]
    starts = chunk.cu_seqlen_ks
    if len(table) == 1:
        return table.expand(len(starts), -1)
    return table.index_select(0, torch.searchsorted(chunk.cu_seq_lens[1:-1], starts, right=True))


def _select_for_decode(call: Any, decode: Any, tokens: int, as_slots: bool) -> None:
    requests = len(decode.decode_lens)
    lengths, table = decode.seq_lens[:requests], decode.block_table[:requests]
    if decode.requires_padding or lengths.numel() != tokens:
        lengths, table = _one_query_a_request(lengths, table, decode.decode_lens, tokens)
    paged_indexer_topk(
        call.q_quant[:tokens].unflatten(0, lengths.shape),
        call.kv_cache,
        call.weights[:tokens],
        lengths,
        table,
        call.topk_tokens,
        max_length=call.max_model_len,
        as_slots=as_slots,
        out=call.topk_indices_buffer[:tokens, : call.topk_tokens],
    )


def _one_query_a_request(
    lengths: torch.Tensor, table: torch.Tensor, queries: torch.Tensor, tokens: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """For requests with unequal numbers of queries. A request's last query has the last of its row of lengths."""
    ends, token, width = queries.cumsum(0), torch.arange(tokens, device=table.device), lengths.shape[1]
    request = torch.searchsorted(ends[:-1], token, right=True)
    column = (token - ends[request] + width).clamp(0, width - 1)
    return lengths[request, column][:, None], table[request]
