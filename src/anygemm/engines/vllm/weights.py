"""From a weight's tensors, as the engine has loaded them, to the pair that our kernels read. No value changes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from anygemm.core.dtypes import FP4, FP8, UE8M0
from anygemm.core.formats import Pair
from anygemm.core.integers import ceil_div
from anygemm.engines.vllm.formats import FormatName, weight_only
from anygemm.formats.records import MX_BLOCK, NVFP4_BLOCK, WHOLE_AXIS, Format
from anygemm.gemm.preparation import prepare
from anygemm.models.sample_calls import empty, mxfp4, pair

ROWS = (1, WHOLE_AXIS)  # The block of a scale for each row.


class Names(NamedTuple):
    """Of a weight's parameters in its layer."""

    data: str
    scales: str
    global_scales: str | None

    @classmethod
    def of(cls, layer: torch.nn.Module, weight: str) -> "Names":
        """`weight` is "weight", "w13_weight" or "w2_weight"."""

        def first(*suffixes: str) -> str | None:
            return next((weight + suffix for suffix in suffixes if hasattr(layer, weight + suffix)), None)

        scales = first("_scale_inv") or f"{weight}_scale"
        return cls(first("_packed") or weight, scales, first("_scale_2", "_global_scale"))


def mark_unloaded(layer: torch.nn.Module, names: Names) -> None:
    """A checkpoint that is already fused may fill only the first part's global scale."""
    if names.global_scales:
        getattr(layer, names.global_scales).data.fill_(torch.nan)


def clear_padding(layer: torch.nn.Module, names: Names) -> None:
    """Where an all-to-all widens the tokens, no loader writes the last columns, and a stray NaN spoils each sum."""
    for tensor in (getattr(layer, name).data for name in (names.data, names.scales)):
        if tensor.dtype.itemsize == 1:
            tensor.view(torch.uint8).zero_()


def lay_out(
    layer: torch.nn.Module, names: Names, stored: FormatName, parts: Sequence[int], block: tuple[int, int]
) -> Pair:
    """`parts` are the rows of each weight that is fused in it, and `block` is what FP32 scales are to be held in."""
    data, scales = getattr(layer, names.data).data, getattr(layer, names.scales).data
    match stored:
        case "fp8_block":
            return data, scales
        case "fp8_rows":
            return data, scales.view(*data.shape[:-1], 1)
        case "fp8_tensor":
            blocks = ceil_div(data.shape[-1], block[1])
            return data, _by_row(scales, data, parts)[..., :: block[0], :].repeat_interleave(blocks, -1)
        case "nvfp4":
            assert names.global_scales
            global_scales = _by_row(getattr(layer, names.global_scales).data, data, parts)
            is_inverse = names.global_scales.endswith("_global_scale")  # As compressed-tensors stores it.
            return _prepare_nvfp4(data, scales, global_scales.reciprocal() if is_inverse else global_scales)
        case "mxfp8":
            return _prepare_mxfp8(data, scales.view(UE8M0))
    return prepare((data, scales.view(UE8M0)))


def sample(stored: FormatName, n: int, k: int, block: tuple[int, int], *leading: int) -> Pair:
    """What `lay_out` gives, in meta tensors."""
    match stored:
        case "fp8_block" | "fp8_rows" | "fp8_tensor":
            return pair(n, k, block, *leading)
        case "mxfp8":
            return _prepare_mxfp8(empty(*leading, n, k, dtype=FP8), empty(*leading, n, k // MX_BLOCK, dtype=UE8M0))
        case "nvfp4":
            scales = empty(*leading, n, k // NVFP4_BLOCK, dtype=FP8)
            return _prepare_nvfp4(mxfp4(*leading, n, k).data, scales, empty(*leading, n, 1))
    return prepare(mxfp4(*leading, n, k, scales=UE8M0))


def _prepare_mxfp8(data: torch.Tensor, exponents: torch.Tensor) -> Pair:
    with weight_only(True):
        return prepare((data, exponents))


def _prepare_nvfp4(data: torch.Tensor, scales: torch.Tensor, global_scales: torch.Tensor) -> Pair:
    return prepare((data, scales), Format(FP4, FP8, (1, NVFP4_BLOCK), global_scales))


def _by_row(scales: torch.Tensor, data: torch.Tensor, parts: Sequence[int]) -> torch.Tensor:
    """From one for each part to [..., N, 1]. A part that is still marked as unloaded takes the first's."""
    by_part = scales.view(*data.shape[:-2], len(parts))
    by_part = by_part.where(by_part > torch.finfo(FP8).min, by_part[..., :1])
    return by_part.repeat_interleave(torch.tensor(parts, device=scales.device), -1).unsqueeze(-1)
