"""Choose the modules to quantise: those that every loader reads back as they were meant."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from anygemm.core.dtypes import FP4
from anygemm.core.errors import ArgumentError
from anygemm.export import loaders
from anygemm.export.schemes import STORED_FLOATS, Scheme
from anygemm.export.source import Source
from anygemm.models.matrices import Matrix
from anygemm.nn.conversion import matches

_EXPERT = re.compile(r"(?<=experts)\.\d+(?=\.)")
_PROJECTIONS = {
    "gate": ("gate_proj",),
    "up": ("up_proj",),
    "gate and up": ("gate_proj", "up_proj"),
    "down": ("down_proj",),
}
_MAY_BE_CUT = "transformers may cut this family's fused projections apart without their scales"
_SKIPPED = "--skip names them, or a layer that engines fuse with them"


class Job(NamedTuple):
    """What becomes of one of the source's tensors."""

    matrix: Matrix
    projections: tuple[str, ...] = ()  # Of stacked experts: those that each expert's rows are cut into.


class Selection(NamedTuple):
    scheme: Scheme
    jobs: dict[str, Job]  # By the tensor's name.
    reasons: dict[str, list[Matrix]]  # Why projections stay in floating point.
    left: list[str]  # Every module that a loader might otherwise expect to be quantised.
    needs_anygemm: bool  # transformers cannot read the result by itself.

    @property
    def parameters(self) -> int:
        return sum(matrix.parameters for matrix in {job.matrix for job in self.jobs.values()})


def select(source: Source, schemes: Sequence[Scheme], skip: Sequence[str] = ()) -> Selection:
    """With the first of the schemes that takes more than half as much as any does."""
    names = defaultdict(list)  # Of each module's weights.
    for name, tensor in source.tensors.items():
        if len(tensor.shape) > 1 and not name.endswith("bias"):
            names[_EXPERT.sub("", name).removesuffix(".weight")].append(name)
    for pattern in skip:
        if not any(matches(module, pattern) for module in names):
            raise ArgumentError(f"--skip {pattern} matches no module of {source.folder}. Name one as its tensors do")

    choices = [_select(source, scheme, skip, names) for scheme in schemes]
    if not (most := max(choice.parameters for choice in choices)):
        last = choices[-1]
        kind = "experts" if last.scheme.dtype == FP4 else "projections of a language model's layers"
        why = f"Its layers are left, as {'; '.join(last.reasons)}" if last.reasons else f"It has no {kind}"
        raise ArgumentError(f"nothing in {source.folder} can be stored as {last.scheme.label}. {why}")
    return next(choice for choice in choices if 2 * choice.parameters > most)


def _select(source: Source, scheme: Scheme, skip: Sequence[str], names: dict[str, list[str]]) -> Selection:
    jobs, reasons = dict[str, Job](), defaultdict[str, list[Matrix]](list)
    for fused in _fused_layers(source, scheme):
        is_skipped = any(matches(matrix.name, pattern) for matrix in fused for pattern in skip)
        obstacles = (_obstacle(source, scheme, matrix, names.get(matrix.name, [])) for matrix in fused)
        if reason := _SKIPPED if is_skipped else next(filter(None, obstacles), None):
            reasons[reason] += fused
        else:
            jobs |= {name: Job(each, _projections(source, each, name)) for each in fused for name in names[each.name]}
    left = [_loaders_name(module, source, each) for module, each in names.items() if each[0] not in jobs]
    family, is_cut = source.checkpoint.family, any(job.projections for job in jobs.values())
    needs_anygemm = (family in loaders.GRANITE and is_cut) or family in loaders.CUTS_FLOATS or _MAY_BE_CUT in reasons
    needs_anygemm |= scheme.dtype == FP4 and bool(reasons)  # transformers loses float experts among MXFP4 ones.
    return Selection(scheme, jobs, dict(reasons), loaders.with_aliases(left), needs_anygemm)


def experts_module(name: str) -> str:
    """The module that holds a stack of experts' projections. Granite's checkpoints have no name for it."""
    return name.rpartition(".")[0].removesuffix(".experts") + ".experts"


def _fused_layers(source: Source, scheme: Scheme) -> list[list[Matrix]]:
    """Engines run each of these as one layer, so all of it is quantised or none."""
    layers = defaultdict(list)
    for matrix in source.checkpoint.matrices:
        role = matrix.role
        if role and not role.only_if_named and (scheme.dtype != FP4 or role.name == "experts"):
            layers[matrix.layer, role.name].append(matrix)
    return list(layers.values())


def _obstacle(source: Source, scheme: Scheme, matrix: Matrix, names: list[str]) -> str | None:
    assert matrix.role is not None
    family = source.checkpoint.family
    if not names or any(source.tensors[name].dtype not in STORED_FLOATS for name in names):
        return "they are not in BF16, FP16 or FP32"
    if matrix.role.cut == "unknown":
        return "anygemm does not know what they are for"
    if matrix.role.name.startswith("Mamba") or family in loaders.OWN_LINEARS:
        return "transformers reads their weights as floating point"
    rows, columns = matrix.shape[-2:]
    if matrix.role.name == "experts":
        if matrix.bias:
            return "loaders take no quantised experts with biases in this format"
        width = rows if matrix.role.part == "down" else columns
        is_known = family in loaders.UNSTACKED and width == source.checkpoint.config.count("hidden_size")
        if len(source.tensors[names[0]].shape) > 2 and not is_known:
            return "loaders share no layout for this family's stacked experts"
    elif (matrix.role.cut == "qkv" or matrix.role.part == "gate and up") and family not in loaders.KEPT_FUSED:
        return _MAY_BE_CUT
    if scheme.divides(rows // 2 if matrix.role.part == "gate and up" else rows, columns):
        return None
    if scheme.dtype == FP4:
        return f"{scheme.block[1]} does not divide their widths"
    return f"loaders refuse or misread widths that {scheme.block[0]} does not divide (see --block)"


def _projections(source: Source, matrix: Matrix, name: str) -> tuple[str, ...]:
    if len(source.tensors[name].shape) == 2 or matrix.role is None:
        return ()
    return _PROJECTIONS[matrix.role.part]


def _loaders_name(module: str, source: Source, names: list[str]) -> str:
    is_stacked = len(source.tensors[names[0]].shape) == 3 and module.endswith(("input_linear", "output_linear"))
    return experts_module(module) if is_stacked or module.rpartition(".")[0].endswith(".experts") else module
