"""A layer's calls for one batch, with every size and layout drawn at random, and none taken from warm-up's samples."""

import torch

from anygemm import Quantized
from anygemm.core.integers import align, ceil_div
from anygemm.engines.registry import ENGINES
from anygemm.models import calls, layers
from anygemm.models.layouts import EXPERT_KINDS, ExpertRows, Layouts, Logits, worst_case_rows
from anygemm.models.tensors import Tensors
from oracle import FP8
from planning import empty

SCALES = ("rows", "columns", "padded_columns")
INDICES = (torch.int32, torch.int64)


def batch_calls(layer, tokens, random):
    """Through DeepGEMM's names in one engine's layouts and in made-up ones, and then through ours."""
    tensors, weights = Tensors(), _weights(layer, random)
    context = random.randint(1, 1 << random.randint(4, 20))
    batch = calls.Batch(prompt_rows=tokens, context=context)
    if isinstance(layer, layers.Indexer):
        batch = batch._replace(requests=min(tokens, 512), queries=random.randint(1, 8))
    for layouts in [random.choice(ENGINES).layouts, *_made_up_layouts(layer, random)]:
        yield from calls.engine_calls(tensors, layer, weights, batch, layouts)
    match layer:
        case layers.Linear():
            yield calls.native_linear(tensors, weights[0], tokens, layer.bias, quantised=False)
            yield from calls.around_linear(tensors, layer, tokens)
        case layers.Experts():
            expert_map = random.choice([None, *INDICES]) if layer.local < layer.total else None
            routing = calls.Routing(random.choice(INDICES), expert_map=expert_map)
            yield calls.whole_moe(tensors, layer, weights, tokens, routing, quantised=False)
            yield calls.permute_tokens(tensors, layer, tokens, routing, quantised=False)
        case layers.Indexer():
            page_size = random.choice([32, 64])
            yield from calls.indexer_prefill(tensors, layer, batch)
            yield from calls.indexer_decode(tensors, layer, batch, page_size)
            yield from calls.indexer_cache(tensors, layer, batch, page_size, random.choice(INDICES))
        case layers.SparseAttention():
            yield calls.attention(tensors, layer, batch._replace(context=9999), head_axis=True)
        case layers.Prenorm():
            yield calls.prenorm_gemm(tensors, layer, tokens, splits=random.randint(1, 132))


def _weights(layer, random):
    leading = [getattr(layer, name) for name in ("local", "batches") if hasattr(layer, name)]
    if isinstance(layer, layers.Linear):
        return [_weight(layer.weight._replace(n=random.choice([layer.weight.n, *layer.parts])), random)]
    return [_weight(weight, random, *leading) for weight in layers.weights_of(layer)]


def _weight(weight, random, *leading):
    n, k, storage = weight
    dtype = random.choice([torch.float32, torch.float8_e8m0fnu]) if storage.power_of_two else torch.float32
    counts = map(ceil_div, (n, k), storage.format.block)
    return Quantized(empty(*leading, n, k, dtype=FP8), empty(*leading, *counts, dtype=dtype))


def _made_up_layouts(layer, random):
    """For experts, one for each kind of grouped GEMM."""
    for kind in EXPERT_KINDS if isinstance(layer, layers.Experts) else EXPERT_KINDS[:1]:

        def expert_rows(tokens, top_k, experts, kind=kind):
            rows, hint = worst_case_rows(tokens * top_k, experts), ceil_div(tokens * top_k, layer.total)
            if kind == "counts":
                return ExpertRows(kind, (experts, random.choice([tokens, 128, 1024, 4096])), hint)
            hint = random.choice([None, hint]) if kind == "ends" else None
            return ExpertRows(kind, (random.choice([rows, align(rows, 128)]),), hint)

        logits = Logits(*random.choices([False, True], k=3), page_size=random.choice([32, 64]))
        yield Layouts(random.choice(SCALES), random.choices(SCALES, k=2), (kind,), expert_rows, logits)
