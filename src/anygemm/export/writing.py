"""`write_checkpoint`: stream the source's tensors into the target."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from anygemm.core.dtypes import FP4
from anygemm.core.errors import ArgumentError
from anygemm.export.rounding import Loss, round_matrix
from anygemm.export.selection import Job, Selection, experts_module
from anygemm.export.source import Source
from anygemm.export.target import Shards, drafting, write_json

REPORT = "weight_errors.json"

Entry = tuple[str, Any]  # A tensor's name, and the open file that holds it.


class Written(NamedTuple):
    losses: dict[str, Loss]  # By module, with a layer's experts together.
    size: int  # Bytes of weights.


def write_checkpoint(
    source: Source,
    selection: Selection,
    target: Path,
    device: torch.device,
    track: Callable[[Iterable[Entry]], Iterable[Entry]] = iter,
) -> Written:
    """`track` sees each of the source's tensors go by."""
    if Path(os.path.realpath(target)).is_relative_to(os.path.realpath(source.folder)):
        raise ArgumentError(f"{target} is inside {source.folder}, which is never written to. Name a folder beside it")
    scheme, losses = selection.scheme, defaultdict[str, Loss](Loss)
    with drafting(target, _least_size(source, selection)) as draft:
        for path in source.companions:
            copy = draft / path.relative_to(source.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        shards = Shards(draft)
        for name, file in track(_entries(source)):
            if (job := selection.jobs.get(name)) is None:
                shards.add(name, file.get_tensor(name).clone())  # A view would keep its whole file mapped.
                continue
            for module, weight in _matrices(name, file, job):
                *pair, loss = round_matrix(name, weight.to(device), scheme)
                losses[job.matrix.name] = losses[job.matrix.name].plus(loss)
                for part, tensor in zip(scheme.parts, pair, strict=True):
                    shards.add(f"{module}.{part}", tensor)
        shards.finish()
        write_json(draft / REPORT, {module: loss.relative for module, loss in losses.items()})
        stated = scheme.config(selection.left, selection.needs_anygemm, only_experts=True)
        write_json(draft / "config.json", _without_statements(source.config) | {"quantization_config": stated})
    return Written(dict(losses), shards.size)


def _entries(source: Source) -> Iterator[Entry]:
    from safetensors import safe_open

    for path, names in source.files.items():
        with safe_open(path, "pt") as file:
            yield from ((name, file) for name in names)


def _matrices(name: str, file: Any, job: Job) -> Iterator[tuple[str, torch.Tensor]]:
    """With the names of their modules in the target. A stack is read one expert at a time."""
    if not job.projections:
        yield name.removesuffix(".weight"), file.get_tensor(name)
        return
    stack, module = file.get_slice(name), experts_module(job.matrix.name)
    for expert in range(job.matrix.shape[0]):
        for projection, rows in zip(job.projections, stack[expert].chunk(len(job.projections)), strict=True):
            yield f"{module}.{expert}.{projection}", rows


def _least_size(source: Source, selection: Selection) -> int:
    per_byte = 2 if selection.scheme.dtype == FP4 else 1
    return sum(each.numel // per_byte if name in selection.jobs else each.size for name, each in source.tensors.items())


def _without_statements(config: dict[str, Any]) -> dict[str, Any]:
    """A model that was dequantised may still describe its old format."""
    return {
        key: _without_statements(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }
