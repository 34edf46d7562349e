"""The tensors that a layer's calls take, on the meta device: they have shapes, strides and dtypes, and no memory."""

import torch

from anygemm.core import settings
from anygemm.core.device import Device
from anygemm.core.dtypes import FP8, NVFP4_WORDS, PACKED_UE8M0, SCALES_PER_WORD, UE8M0
from anygemm.core.formats import Quantized
from anygemm.core.integers import align, ceil_div
from anygemm.formats import nvfp4
from anygemm.formats.records import MX_BLOCK, NVFP4_BLOCK
from anygemm.formats.words import with_default_block
from anygemm.models.layers import Indexer, Weight
from anygemm.models.layouts import ExpertRows, ScaleLayout

CACHE_PAGES = 4096


class Tensors:
    """Makes the arguments of a batch. To run the calls, a subclass gives them memory and contents."""

    def __init__(self, dtype: torch.dtype = torch.bfloat16) -> None:
        self.dtype = dtype  # Of the activations.

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def activations(self, *shape: int) -> torch.Tensor:
        return self.empty(*shape, dtype=self.dtype)

    def quantised(self, *shape: int, scales: ScaleLayout = "rows") -> Quantized:
        """Activations in FP8, with a scale for each 128 values of a row."""
        *leading, rows, k = shape
        blocks, data = ceil_div(k, 128), self.empty(*shape, dtype=FP8)
        if scales == "rows":
            return Quantized(data, self.empty(*leading, rows, blocks))
        pitch = align(rows, 4) if scales == "padded_columns" else rows
        return Quantized(data, self.empty(*leading, blocks, pitch).mT[..., :rows, :])

    def expert_layout(self, rows: ExpertRows, experts: int, slots: int) -> torch.Tensor:
        """Which of the rows are whose, when `slots` (token, expert) pairs are live."""
        return self.empty(rows.layout_length(experts), dtype=torch.int32)

    def key_ranges(self, rows: int, context: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Where the keys start and end for each of a prompt's last rows."""
        return self.empty(rows, dtype=torch.int32), self.empty(rows, dtype=torch.int32)

    def context_lengths(self, requests: int, queries: int, context: int) -> torch.Tensor:
        return self.empty(requests, queries, dtype=torch.int32)

    def decode_schedule(self, lengths: torch.Tensor, page_size: int) -> torch.Tensor | None:
        """DeepGEMM's `schedule_meta`, which no kernel of ours reads."""
        return None

    def page_table(self, requests: int, pages: int) -> torch.Tensor:
        return self.empty(requests, pages, dtype=torch.int32)

    def key_cache(self, layer: Indexer, page_size: int) -> torch.Tensor:
        """Each key has its FP8 values and four bytes of scale."""
        return self.empty(CACHE_PAGES, page_size, 1, layer.head_size + 4, dtype=torch.uint8)


def stored_forms(weight: Weight, device: Device, *leading: int) -> list[Quantized]:
    """A weight with each type of scales that it has in checkpoints or in engines. The typical one comes first."""
    n, k, stored, empty = weight.n, weight.k, weight.storage.format, Tensors().empty
    assert stored is not None
    data = empty(*leading, n, k // stored.values_per_item, dtype=stored.element)
    counts = ceil_div(n, stored.block[0]), ceil_div(k, stored.block[1])
    floats, exponents = (empty(*leading, *counts, dtype=dtype) for dtype in (torch.float32, UE8M0))
    words = empty(*leading, n, ceil_div(counts[1], SCALES_PER_WORD), dtype=PACKED_UE8M0)
    if weight.storage.scheme == "nvfp4" and stored.block[1] == NVFP4_BLOCK:
        forms = [empty(*leading, n, nvfp4.word_count(k), dtype=NVFP4_WORDS)]
    elif stored.element == FP8:
        forms = [floats, exponents] if weight.storage.power_of_two else [floats]
        if device.capability >= 100 and stored.block[1] == 128:  # Engines pack scales for DeepGEMM on Blackwell.
            forms.append(with_default_block(words))
        elif settings.current().weight_only and stored.block == (1, MX_BLOCK) and words.shape[-1] > 1:
            forms.append(words)  # As `prepare` then holds them.
    else:
        forms = [exponents, floats] if weight.storage.power_of_two else [floats]
        if stored.block[1] == MX_BLOCK and words.shape[-1] > 1:  # A single word a row is ambiguous, and refused.
            forms.append(words)
    return [Quantized(data, scales) for scales in forms]
