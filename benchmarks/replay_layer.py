"""One rank's share of a DeepSeek-V3.2 layer at TP=8, with real tensors for its calls."""

import json
import math
import tempfile
from pathlib import Path

import torch

from anygemm.compat.indexer import get_paged_mqa_logits_metadata
from anygemm.compat.settings import get_num_sms
from anygemm.core.dtypes import FP8
from anygemm.core.formats import Quantized
from anygemm.core.integers import ceil_div
from anygemm.core.views import row_major
from anygemm.engines.sglang import MAX_MASKED_CAPACITY
from anygemm.models.layers import Experts, Indexer, Layer, weights_of
from anygemm.models.layouts import EXPERT_ALIGNMENT, ExpertRows
from anygemm.models.rank import describe_model
from anygemm.models.tensors import CACHE_PAGES, Tensors

MAX_CONTEXT = 163840
MAX_REQUESTS = 512
PAGE_SIZE = 64

_CONFIG = {
    "model_type": "deepseek_v32",
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "quantization_config": {"quant_method": "fp8"},
}
_RANDOM_VALUES = 1 << 20  # Larger tensors repeat them.


class Rank(Tensors):
    """Activations and results are views of a few workspaces, as in the engines. On the meta device it holds nothing."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.sms = get_num_sms()
        layers = _describe_layers()
        self.layers = [(layer, self._weights(layer)) for layer in layers]
        (indexer,) = (layer for layer in layers if isinstance(layer, Indexer))
        (self.moe,) = (layer for layer in layers if isinstance(layer, Experts))
        rows = self.moe.local * MAX_MASKED_CAPACITY
        self._workspaces = {
            FP8: self._random_fp8(rows * self.moe.w13.k),
            torch.float32: self._random_scales(rows * self.moe.w13.k // 128),
            self.dtype: torch.empty(rows * self.moe.w13.k, dtype=self.dtype, device=device),
        }
        self._key_cache = torch.zeros_like(Tensors().key_cache(indexer, PAGE_SIZE), device=device)
        table_shape = MAX_REQUESTS, MAX_CONTEXT // PAGE_SIZE
        self._page_table = torch.randint(CACHE_PAGES, table_shape, dtype=torch.int32, device=device)
        self._range = torch.arange(rows + 1, dtype=torch.int32, device=device)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self._workspaces[dtype].as_strided(shape, row_major(shape))

    def expert_layout(self, rows: ExpertRows, experts: int, slots: int) -> torch.Tensor:
        """The slots are spread evenly over the experts."""
        if rows.kind == "row_experts":
            return self._range[: rows.shape[0]] // EXPERT_ALIGNMENT % experts
        counts = (self._range[:experts] + slots) // experts
        if rows.kind == "counts":
            return counts
        padded = (counts + EXPERT_ALIGNMENT - 1) // EXPERT_ALIGNMENT * EXPERT_ALIGNMENT
        return padded.cumsum(0, dtype=torch.int32) - padded + counts

    def key_ranges(self, rows: int, context: int) -> tuple[torch.Tensor, torch.Tensor]:
        ends = self._range[:rows] + (context - rows + 1)
        return torch.zeros_like(ends), ends

    def context_lengths(self, requests: int, queries: int, context: int) -> torch.Tensor:
        return torch.full((requests, queries), context, dtype=torch.int32, device=self.device)

    def decode_schedule(self, lengths: torch.Tensor, page_size: int) -> torch.Tensor:
        return get_paged_mqa_logits_metadata(lengths, page_size, self.sms)

    def page_table(self, requests: int, pages: int) -> torch.Tensor:
        return self._page_table[:requests, :pages]

    def key_cache(self, layer: Indexer, page_size: int) -> torch.Tensor:
        return self._key_cache

    def _weights(self, layer: Layer) -> list[Quantized]:
        leading = (layer.local,) if isinstance(layer, Experts) else ()
        return [self._random_weight(*leading, weight.n, weight.k) for weight in weights_of(layer)]

    def _random_weight(self, *shape: int) -> Quantized:
        blocks = (*shape[:-2], ceil_div(shape[-2], 128), shape[-1] // 128)
        data, scales = self._random_fp8(math.prod(shape)), self._random_scales(math.prod(blocks))
        return Quantized(data.view(shape), scales.view(blocks))

    def _random_fp8(self, count: int) -> torch.Tensor:
        drawn = torch.randn(_RANDOM_VALUES, device=self.device).to(FP8).view(torch.uint8)
        return drawn.repeat(ceil_div(count, _RANDOM_VALUES))[:count].view(FP8)

    def _random_scales(self, count: int) -> torch.Tensor:
        return torch.rand(count, device=self.device) + 0.5


def _describe_layers() -> list[Layer]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        return describe_model(Path(folder), tp=8).layers
