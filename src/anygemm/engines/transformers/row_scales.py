"""Scales that transformers cannot stack or join, read from the files: FP8's for rows or tensors, and NVFP4's.

Each row gets its own, as the experts and projections that share a parameter do not share a scale.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from safetensors import safe_open
from transformers.core_model_loading import WeightRenaming

from anygemm.formats import nvfp4
from anygemm.formats.operands import full_scale_shape
from anygemm.nn.frozen import widen

HIDDEN = "scales_that_anygemm_reads"
_DIVISOR = "global_scale"  # compressed-tensors' ending. It divides the values, where ModelOpt's multiplies them.

Reader = Callable[[str], torch.Tensor]


class Part(NamedTuple):
    """A stored weight's place in its parameter, and the keys of its scales."""

    expert: int
    projection: int
    rows: tuple[int, ...]  # The weight's shape, less its last axis.
    scales: str
    global_scale: str | None = None


def hiding(keys: Iterable[str]) -> WeightRenaming:
    """Keeps transformers from loading these tensors, or their like in other experts."""
    patterns = {re.sub(r"(?<=experts\\\.)\d+(?=\\\.)", r"\\d+", re.escape(key)) for key in keys}
    return WeightRenaming(f"^(?:{'|'.join(sorted(patterns))})$", HIDDEN)


@contextlib.contextmanager
def reading(files: list[str]) -> Iterator[Reader]:
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(safe_open(path, "pt")) for path in files]
        holders = {key: file for file in opened for key in file.offset_keys()}
        yield lambda key: holders[key].get_tensor(key)


def joined_scales(parts: list[Part], read: Reader) -> torch.Tensor:
    """Those of all parts, one row after another."""
    return torch.cat([_by_row(part, read).flatten(0, -2) for part in sorted(parts)])


def _by_row(part: Part, read: Reader) -> torch.Tensor:
    """In int32 for NVFP4."""
    if part.global_scale is None:
        return _spread(widen(read(part.scales)), part.rows)
    factor = read(part.global_scale).float()
    factor = factor.reciprocal() if part.global_scale.endswith(_DIVISOR) else factor
    return nvfp4.join_scales(read(part.scales).view(torch.uint8), _spread(factor, part.rows)).view(torch.int32)


def _spread(scales: torch.Tensor, rows: tuple[int, ...]) -> torch.Tensor:
    shape = full_scale_shape("from_pretrained", "the scales", (*rows, 1), scales.shape)
    return scales.reshape(shape).expand(*rows, 1).contiguous()
