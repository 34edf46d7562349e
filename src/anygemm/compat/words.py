"""Bytes four to an int32 along the last axis, low byte first."""

import torch
from torch.nn.functional import pad

from anygemm.core.formats import SCALES_PER_WORD
from anygemm.core.integers import ceil_div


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
