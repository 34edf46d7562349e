"""FP4 (E2M1) in plain PyTorch. A byte holds two codes, the earlier one in its low half."""

import torch

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGN = 8


def encode(values: torch.Tensor) -> torch.Tensor:
    """Ties round to even. A code counts the midpoints below its value: a table would need a copy from the host."""
    size = values.abs()
    codes = torch.zeros_like(values, dtype=torch.uint8)
    for code in range(1, len(_MAGNITUDES)):
        midpoint = (_MAGNITUDES[code - 1] + _MAGNITUDES[code]) / 2
        codes = codes + (size >= midpoint if code % 2 == 0 else size > midpoint)
    return _join(torch.where((values < 0) & (codes > 0), codes + _SIGN, codes))


def decode(pairs: torch.Tensor) -> torch.Tensor:
    """To FP16, in which a code's bits read as its value, low by 2^14."""
    codes = _split(pairs).to(torch.int16)
    return ((codes & _SIGN) << 12 | (codes & (_SIGN - 1)) << 9).view(torch.float16) * 2.0**14


def transpose(pairs: torch.Tensor) -> torch.Tensor:
    """[..., M, K / 2] to [..., K, M / 2]."""
    return _join(_split(pairs).mT)


def _join(codes: torch.Tensor) -> torch.Tensor:
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def _split(pairs: torch.Tensor) -> torch.Tensor:
    unsigned = pairs.view(torch.uint8)
    return torch.stack([unsigned & 0xF, unsigned >> 4], -1).flatten(-2)
