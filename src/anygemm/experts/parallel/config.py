"""The sizes that the ranks of a group agree on, and the form in which tokens travel between them."""

from typing import NamedTuple

import torch

from anygemm.core.dtypes import FP8
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.experts.records import ROW_SCHEME

SCALE_BLOCK = ROW_SCHEME.block[1]  # Columns that share a scale.
PARTIAL_SUM_DTYPE = torch.bfloat16  # A token's sum over one rank's experts returns to its source rank in this type.
CACHE_LINE = 128  # In bytes. Each token's row starts on one.


class GroupConfig(NamedTuple):
    ranks: int
    global_experts: int
    top_k: int
    hidden: int
    capacity: int  # The most tokens that one rank passes to a call.
    is_bf16: bool = False  # Otherwise tokens travel as FP8, with FP32 scales.

    @property
    def local_experts(self) -> int:
        return self.global_experts // self.ranks

    @property
    def max_recv_tokens(self) -> int:
        return self.ranks * self.capacity

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.is_bf16 else FP8

    @property
    def scale_columns(self) -> int:
        return 0 if self.is_bf16 else ceil_div(self.hidden, SCALE_BLOCK)


class Payload(NamedTuple):
    """What the dispatch sends: matrices with a row for each token."""

    data: View
    scales: View | None
    topk_ids: View
    topk_weights: View
