"""Read a model from a folder or from the Hub, with no weights: `read_checkpoint`."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import torch

from anygemm.core.errors import ArgumentError
from anygemm.models.config import Config, read_config
from anygemm.models.matrices import Matrix, describe_matrices
from anygemm.models.modules import Tensor, gather_modules
from anygemm.models.names import is_in_tower
from anygemm.models.sources import hub
from anygemm.models.sources.families import FAMILIES, family_name
from anygemm.models.sources.headers import HeaderError, read_headers
from anygemm.models.sources.meta_model import NotBuiltError, build_on_meta
from anygemm.models.statements.files import FILES, Statements, find_config

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")


class Checkpoint(NamedTuple):
    """A whole model."""

    family: str
    config: Config  # Of the language model.
    dtype: torch.dtype  # Of the activations.
    method: str  # Its `quant_method`, if vLLM finds one.
    architecture: str  # The name of its class.
    matrices: list[Matrix]
    source: str  # Of the shapes.
    notes: tuple[str, ...]

    @property
    def parameters(self) -> int:
        return sum(matrix.parameters for matrix in self.matrices)


def read_checkpoint(model: str | Path) -> Checkpoint:
    """`model` is a folder, a config file or a Hub id. Raises `ArgumentError` if it cannot be described.

    The weights' headers come first, as they cannot be stale. Without them, the config gives shapes and formats.
    """
    repository = hub.as_repository(model)
    outer = read_config(find_config(hub.fetch_files(repository, FILES) if repository else Path(model)))
    text = next((outer.section(key) for key in _TEXT_SECTIONS if outer.get(key)), outer)
    reader = _Reader(outer, text)
    try:
        tensors = _headers(outer.path, repository)
        return reader.from_headers(tensors) if tensors else reader.from_config(None)
    except HeaderError as error:
        return reader.from_config(error)


def _headers(config: Path, repository: hub.Repository | None) -> dict[str, Tensor]:
    if config.name != "config.json":  # The weights beside it belong to another config.
        return {}
    if repository is None:
        return read_headers(config.parent)
    with contextlib.suppress(HeaderError):  # The Hub's cache may hold only some of the files.
        if tensors := read_headers(config.parent):
            return tensors
    return hub.fetch_headers(repository, config.parent)


class _Reader:
    def __init__(self, outer: Config, text: Config) -> None:
        self._outer = outer
        self._text = text
        self._name = family_name(text, outer)
        self._family = FAMILIES.get(self._name)
        self._statements = Statements(outer, text)

    def from_headers(self, tensors: dict[str, Tensor]) -> Checkpoint:
        config = self._family.completed(self._text) if self._family else self._text
        checkpoint = self._describe(tensors, config, "the weights' headers", [])
        found = max((matrix.layer[1] + 1 for matrix in checkpoint.matrices if matrix.layer), default=0)
        if found < (depth := self._text.count("num_hidden_layers")):
            raise HeaderError(f"the safetensors files hold {found} of the model's {depth} layers")
        return checkpoint

    def from_config(self, problem: HeaderError | None) -> Checkpoint:
        notes = [f"The weights' headers were not used: {problem}"] if problem else []
        if self._family:
            tensors, config, source = self._family.tensors(self._text), self._family.completed(self._text), "the config"
            if self._text is not self._outer:
                notes.append("The sizes are the language model's. The rest is counted only from the safetensors files")
        else:
            tensors, config, source = *self._built(problem), "the config, by transformers"
        checkpoint = self._describe(tensors, config, source, notes)
        self._statements.check()
        return checkpoint

    def _built(self, problem: HeaderError | None) -> tuple[dict[str, Tensor], Config]:
        path, weights = self._outer.path, "give a folder that has the model's safetensors files, or its Hub id"
        unusable = f". The files here cannot serve: {problem}" if problem else ""
        if not self._name:
            raise ArgumentError(f"{path} has neither model_type nor architectures. Add one, or {weights}{unusable}")
        try:
            tensors, defaults = build_on_meta(self._outer)
        except NotBuiltError as error:
            missing = f"{path} does not give the shapes of {self._name} by itself, and {error}"
            raise ArgumentError(f"{missing}, or {weights}{unusable}") from error
        if self._text is self._outer and "vision_config" not in self._outer.values:  # transformers adds a default one.
            tensors = {name: tensor for name, tensor in tensors.items() if not is_in_tower(name)}
        return tensors, self._text.with_defaults(defaults)

    def _describe(self, tensors: dict[str, Tensor], config: Config, source: str, notes: list[str]) -> Checkpoint:
        outer, text = self._outer, self._text
        is_tied = bool(outer.values.get("tie_word_embeddings", text.get("tie_word_embeddings")))
        matrices = describe_matrices(gather_modules(tensors), config, self._statements, is_tied)
        is_fp16 = (text.word("dtype") or outer.word("dtype")).removeprefix("TORCH.") == "FLOAT16"
        dtype = torch.float16 if is_fp16 else torch.bfloat16
        method, architecture = self._statements.method, str(next(iter(outer.items("architectures")), ""))
        return Checkpoint(self._name or "model", config, dtype, method, architecture, matrices, source, tuple(notes))
