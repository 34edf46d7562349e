"""How a block of a record gets its scale. With vLLM's rules, a cache holds the same bytes whichever wrote it."""

from typing import NamedTuple

import torch

from anygemm.attention.caches import Cache
from anygemm.core.dtypes import UE8M0

LARGEST_CODE = 448.0


class Scaling(NamedTuple):
    """`scale = max(largest magnitude / 448, floor)` and `code = value / scale`, in FP32. The maximum ignores NaN."""

    floor: float
    power_of_two: bool  # Round the scale up.


def choose_scaling(cache: Cache, power_of_two: bool) -> Scaling:
    if cache.scale_dtype == UE8M0:
        return Scaling(1e-4 / LARGEST_CODE, True)
    return Scaling(1e-4 if power_of_two else torch.finfo(torch.float32).tiny, power_of_two)
