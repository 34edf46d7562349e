"""Whether the indexers hand attention cache slots, or positions in each request as vLLM's own layers expect.

Slots spare attention a pass over the indices. But all layers share one buffer of them, a draft model's too, so slots
need every layer with a cache to be ours and to have the same pages. A pipeline's stage cannot see the other stages'
layers, to which it may send the buffer, so it gives positions.
"""

from typing import Any

from anygemm.engines.vllm import sparse_releases


def mark_taken(layer: Any) -> None:
    """`layer` is an attention layer, or an indexer's cache."""
    layer.anygemm_as_slots = None


def is_taken(layer: Any) -> bool:
    return hasattr(layer, "anygemm_as_slots")


def as_slots(layer: Any) -> bool:
    """It is settled for all layers at once, in the first step that has caches."""
    if layer.anygemm_as_slots is None:
        context = sparse_releases.forward_context()
        layers = [each for each in context.no_compile_layers.values() if isinstance(each, sparse_releases.CachingLayer)]
        sees_all = sparse_releases.pipeline_group().world_size == 1
        answer = sees_all and all(map(is_taken, layers)) and _share_pages(layers, context.attn_metadata)
        for each in filter(is_taken, layers):
            each.anygemm_as_slots = answer
    return bool(layer.anygemm_as_slots)


def _share_pages(layers: list[Any], metadata: dict[str, Any]) -> bool:
    mappings = {each.slot_mapping.data_ptr() for each in metadata.values()}
    return len(mappings) == len({layer.kv_cache.shape[:2] for layer in layers}) == 1
