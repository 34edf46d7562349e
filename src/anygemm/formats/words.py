"""Scales packed four to an int32 word along the last axis, low byte first.

Where a row is a single word, its shape fits several blocks, and only DeepGEMM's layout states one.
"""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from anygemm.core.dtypes import PACKED_UE8M0, SCALES_PER_WORD
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import ALIGNMENT, row_major

MAX_AMBIGUOUS_K = 256  # Up to this K, a row is a single word under several blocks.


def is_single_word(scale_dtype: torch.dtype, shape: Sequence[int]) -> bool:
    return scale_dtype == PACKED_UE8M0 and shape[-1] == 1


def has_tma_columns(strides: Sequence[int]) -> bool:
    """Whether words lie as DeepGEMM requires: in columns that are a multiple of 16 bytes apart."""
    return len(strides) > 0 and strides[-1] > 0 and strides[-1] * PACKED_UE8M0.itemsize % ALIGNMENT == 0


def single_word_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Contiguous, and with TMA columns: a single column can be both."""
    rows, multiple = torch.sym_max(math.prod(shape[:-1]), 1), ALIGNMENT // PACKED_UE8M0.itemsize
    # Inductor sorts strides, and would compile a batch anew where its padded rows equal the unpadded ones.
    return (*row_major(shape)[:-1], rows * multiple if len(shape) > 2 else align(rows, multiple))


def with_default_block(words: torch.Tensor) -> torch.Tensor:
    """View contiguous words in blocks of 128 so that they need no recipe."""
    return words.as_strided(words.shape, single_word_strides(words.shape)) if words.shape[-1] == 1 else words


def without_default_block(word: torch.Tensor) -> torch.Tensor:
    """View a single word in finer blocks so that it needs a recipe. No address depends on the stride that changes."""
    return word.as_strided(word.shape, (*word.stride()[:-1], 1))


def join_words(codes: torch.Tensor) -> torch.Tensor:
    """Zeros fill the last word."""
    words = ceil_div(codes.shape[-1], SCALES_PER_WORD)
    padded = pad(codes, (0, words * SCALES_PER_WORD - codes.shape[-1]))
    return _reinterpret(padded, torch.int32, words)


def split_words(words: torch.Tensor) -> torch.Tensor:
    return _reinterpret(words, torch.uint8, words.shape[-1] * SCALES_PER_WORD)


def _reinterpret(x: torch.Tensor, dtype: torch.dtype, columns: int) -> torch.Tensor:
    """`Tensor.view(dtype)` for any strides, which `contiguous` leaves as they are on an axis of length 0 or 1."""
    return x.new_empty(x.shape).copy_(x).flatten().view(dtype).view(*x.shape[:-1], columns)
