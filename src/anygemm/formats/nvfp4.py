"""NVFP4's scales as `prepare` holds them, in one tensor so that the weight stays a pair.

A row's words hold its E4M3 scales, four to a word with the first in the low byte, and then its global scale in FP32.
Each row has its own, as fused projections and experts do not share one.
"""

import torch

from anygemm.core.dtypes import FP8, NVFP4_WORDS, SCALES_PER_WORD
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.formats.layouts import to_tma_columns
from anygemm.formats.records import NVFP4_BLOCK
from anygemm.formats.words import join_words, split_words


def word_count(k: int) -> int:
    """For a row of k values, with its global scale."""
    return ceil_div(k, NVFP4_BLOCK * SCALES_PER_WORD) + 1


def join_scales(codes: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """From uint8 [..., N, blocks] and FP32 [..., N, 1]. The words are column-major."""
    return with_global_scales(join_words(codes), factors)


def with_global_scales(words: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Likewise from int32 words, in one copy where N is a multiple of 4."""
    columns = torch.cat([words.mT, factors.view(torch.int32).mT], -2)
    return to_tma_columns(columns.mT).view(NVFP4_WORDS)


def split_scales(words: torch.Tensor, blocks: int) -> tuple[torch.Tensor, torch.Tensor]:
    signed = words.view(torch.int32)
    return split_words(signed[..., :-1])[..., :blocks], signed[..., -1:].view(torch.float32)


def global_scales(words: View) -> View:
    """Each row's last word, as FP32."""
    offset = words.offset + 4 * (words.shape[-1] - 1) * words.strides[-1]
    return words._replace(shape=(*words.shape[:-1], 1), dtype=torch.float32, offset=offset)


def widen_scales(words: torch.Tensor, out: torch.Tensor) -> None:
    """Each block's scale times the global one, in FP32."""
    codes, factors = split_scales(words, out.shape[-1])
    torch.mul(codes.view(FP8).float(), factors, out=out)
