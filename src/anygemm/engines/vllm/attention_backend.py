"""A back end for vLLM's sparse MLA layer. The engine still writes the cache, and attends densely to short prompts."""

import inspect
from typing import Any

import torch

from anygemm.attention.functions import sparse_attention
from anygemm.engines.vllm import slots, sparse_releases, startup
from anygemm.engines.vllm.sparse import LATENT_SIZE


class AnygemmSparseImpl(sparse_releases.AttentionImpl):  # type: ignore[misc]
    supports_shardq = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False
        self._own_indexer = kwargs.get("indexer")

    def record_logical_topk_ready(self) -> None:
        """No other stream waits to convert the indices."""

    def forward_mqa(self, q: Any, cache: torch.Tensor, metadata: Any, layer: Any) -> tuple[torch.Tensor, None]:
        if self._own_indexer is not None:  # A draft model's indexer is given the target's buffer after it is built.
            self.topk_indices_buffer = self._own_indexer.topk_indices_buffer
        if startup.compilers:
            startup.load_kernels()
        tokens, first = len(q[0] if isinstance(q, tuple) else q), sparse_releases.first_row(metadata)
        indices = self.topk_indices_buffer[first : first + tokens]
        if not slots.as_slots(layer):
            tables = metadata.req_id_per_token[:tokens], metadata.block_table
            sizes = {"BLOCK_SIZE": metadata.block_size, "NUM_TOPK_TOKENS": indices.shape[1]}
            indices = sparse_releases.positions_to_slots(*tables, indices, **sizes)
        return sparse_attention(q, cache, indices, self.scale, value_size=LATENT_SIZE).out, None


class AnygemmSparseBackend(sparse_releases.FlashMLABackend):  # type: ignore[misc]
    """It keeps FlashMLA's name, by which the engine lays out the FP8 cache and matches caches between servers."""

    @staticmethod
    def get_builder_cls() -> Any:
        return sparse_releases.MetadataBuilder  # It plans nothing for any kernel.

    @staticmethod
    def get_impl_cls() -> Any:
        return AnygemmSparseImpl

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


if inspect.isabstract(AnygemmSparseImpl):
    raise TypeError(f"sparse attention needs {sorted(AnygemmSparseImpl.__abstractmethods__)}")
