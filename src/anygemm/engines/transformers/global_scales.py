"""NVFP4's scales as a checkpoint holds them, with one global scale for all the projections that engines fuse."""

from collections import defaultdict
from typing import Any

import torch

from anygemm.core.dtypes import FP8
from anygemm.formats import nvfp4
from anygemm.formats.records import NVFP4_BLOCK
from anygemm.models.names import usual_path
from anygemm.models.roles import role_of
from anygemm.nn.frozen import SUFFIX

_BLOCK_BYTES = NVFP4_BLOCK // 2
_MAGNITUDES = 0x77  # The bits of two FP4 codes, less their signs.
_MOST_CHANGE = 2**-10  # Of a weight's block scales, by their norm. Rounding to FP4 errs a hundred times as much.


def split_global_scales(entries: dict[str, Any], modules: list[str]) -> str | None:
    """Take these modules' words apart, up to any whose values would change with the global scale that it must share.

    Global scales that differ by a power of two only move the exponents of the block scales.
    """
    fused, groups = _fused_layers(entries), defaultdict(list)
    for module in modules:
        groups[fused[module]].append(module)
    for group in groups.values():
        parts = {module: _split(entries, module) for module in group}
        shared = max(factors.max().item() for _, factors in parts.values())
        for module, (codes, factors) in parts.items():
            scales = codes.contiguous().view(FP8)
            if (factors != shared).any():
                exact = scales.float() * (factors / shared)
                scales = exact.to(FP8)
                if not _is_faithful(scales.float(), exact, entries[f"{module}.weight"]):
                    return module
            entries[f"{module}.weight{SUFFIX}"] = scales
            entries[f"{module}.weight_global_scale"] = factors.new_full((1,), shared).reciprocal()
    return None


def _split(entries: dict[str, Any], module: str) -> tuple[torch.Tensor, torch.Tensor]:
    return nvfp4.split_scales(
        entries[f"{module}.weight{SUFFIX}"], entries[f"{module}.weight"].shape[-1] // _BLOCK_BYTES
    )


def _is_faithful(rounded: torch.Tensor, exact: torch.Tensor, data: torch.Tensor) -> bool:
    """Scales that become subnormal lose bits. Trained weights have a few such blocks, which are all but zero."""
    has_values = (data & _MAGNITUDES).unflatten(-1, (-1, _BLOCK_BYTES)).any(-1)
    change, size = ((each.double() * has_values).norm() for each in (rounded - exact, exact))
    return bool(change <= _MOST_CHANGE * size)


def _fused_layers(entries: dict[str, Any]) -> dict[str, str]:
    """For each module with a weight, a name that it shares with those that engines run as one layer with it."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for module in (key.removesuffix(".weight") for key in entries if key.endswith(".weight")):
        families[module.rpartition(".")[0]][module] = usual_path(".".join(module.split(".")[-2:]))
    return {
        module: f"{parent}.{role.name}" if (role := role_of(path, tuple(paths.values()), True)) else module
        for parent, paths in families.items()
        for module, path in paths.items()
    }
