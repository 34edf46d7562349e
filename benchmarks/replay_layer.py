"""The tensors of one rank's share of a DeepSeek-V3.2 layer at TP=8, in the layouts that engines give them."""

import math

import torch

from anygemm.core.dtypes import FP8
from anygemm.core.formats import Quantized
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import row_major

# Attention's four projections, the indexer's two, and the shared expert.
LINEARS = ((2112, 7168), (3072, 1536), (4096, 512), (7168, 2048), (8192, 1536), (128, 7168), (512, 7168), (7168, 256))
EXPERT_LINEARS = ((512, 7168), (7168, 256))
EXPERTS, TOP_K = 256, 8
MAX_CONTEXT = 163840
MAX_CAPACITY = 1024  # Of an expert, in the masked layout.
PAGE_SIZE = 64

_HEADS, _HEAD_SIZE, _HIDDEN = 64, 128, 7168
_PAGES = 4096
_MAX_REQUESTS = 512
_DRAWN = 1 << 20


class Layer:
    """Activations and results are views of a few workspaces, as in the engines. On the meta device it holds nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        elements = EXPERTS * MAX_CAPACITY * _HIDDEN
        self._data = self._codes(elements)
        self._scales = self._drawn_scales(elements // 128)
        self._results = torch.empty(elements, dtype=torch.bfloat16, device=device)
        self.linears = [self._weight(*shape) for shape in LINEARS]
        self.experts = [self._weight(EXPERTS, *shape) for shape in EXPERT_LINEARS]
        self.key_cache = torch.zeros(_PAGES, PAGE_SIZE, 1, _HEAD_SIZE + 4, dtype=torch.uint8, device=device)
        self._page_table = torch.randint(
            _PAGES, (_MAX_REQUESTS, MAX_CONTEXT // PAGE_SIZE), dtype=torch.int32, device=device
        )
        self._counting = torch.arange(EXPERTS * MAX_CAPACITY + 1, dtype=torch.int32, device=device)

    def tokens(self, *shape: int, by_columns: bool) -> Quantized:
        """Scales are row-major, or column-major with each column on a 16-byte boundary."""
        *leading, rows, k = shape
        pitch, blocks = align(rows, 4), k // 128
        strides = (*[blocks * pitch] * len(leading), 1, pitch) if by_columns else row_major((*leading, rows, blocks))
        return Quantized(_view(self._data, shape), self._scales.as_strided((*leading, rows, blocks), strides))

    def result(self, *shape: int) -> torch.Tensor:
        return _view(self._results, shape)

    def row_experts(self, rows: int) -> torch.Tensor:
        return self._counting[:rows] // 128 % EXPERTS

    def counts(self, tokens: int) -> torch.Tensor:
        """The rows of each expert, where the tokens spread evenly."""
        return (self._counting[:EXPERTS] + tokens * TOP_K) // EXPERTS

    def ends(self, tokens: int) -> torch.Tensor:
        counts = self.counts(tokens)
        padded = (counts + 127) // 128 * 128
        return padded.cumsum(0, dtype=torch.int32) - padded + counts

    def prefill(
        self, rows: int, context: int
    ) -> tuple[torch.Tensor, Quantized, torch.Tensor, torch.Tensor, torch.Tensor]:
        """The queries, keys, weights and bounds of the last rows of a prompt."""
        keys = Quantized(_view(self._data, (context, _HEAD_SIZE)), self._scales[:context])
        ends = self._counting[:rows] + (context - rows + 1)
        q, weights = _view(self._data, (rows, _HEADS, _HEAD_SIZE)), _view(self._scales, (rows, _HEADS))
        return q, keys, weights, torch.zeros_like(ends), ends

    def decode(self, requests: int, context: int, pages: int) -> tuple[torch.Tensor, ...]:
        """The queries, cache, weights, lengths and page table of one token for each request."""
        q, weights = _view(self._data, (requests, 1, _HEADS, _HEAD_SIZE)), _view(self._scales, (requests, _HEADS))
        lengths = torch.full((requests, 1), context, dtype=torch.int32, device=self.device)
        return q, self.key_cache, weights, lengths, self._page_table[:requests, :pages]

    def _weight(self, *shape: int) -> Quantized:
        blocks = (*shape[:-2], ceil_div(shape[-2], 128), shape[-1] // 128)
        return Quantized(self._codes(math.prod(shape)).view(shape), self._drawn_scales(math.prod(blocks)).view(blocks))

    def _codes(self, count: int) -> torch.Tensor:
        drawn = torch.randn(_DRAWN, device=self.device).to(FP8).view(torch.uint8)
        return drawn.repeat(ceil_div(count, _DRAWN))[:count].view(FP8)

    def _drawn_scales(self, count: int) -> torch.Tensor:
        return torch.rand(count, device=self.device) + 0.5


def _view(workspace: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return workspace.as_strided(shape, row_major(shape))
