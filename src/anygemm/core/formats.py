"""The quantised pair. Files of `torch.save` name this module, so the class must stay here."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from anygemm.core.errors import bad_argument


class Quantized(NamedTuple):
    """FP8 or FP4 data with one scale for each block of it."""

    data: torch.Tensor
    scales: torch.Tensor


Pair = Quantized | tuple[torch.Tensor, torch.Tensor] | Sequence[torch.Tensor]


def split_pair(operation: str, name: str, pair: Pair) -> Sequence[torch.Tensor]:
    if not isinstance(pair, (tuple, list)):
        raise bad_argument(operation, name, "be a pair (data, scales)", type(pair).__name__)
    if len(pair) != 2:
        raise bad_argument(operation, name, "be a pair (data, scales)", f"{len(pair)} items")
    return pair
