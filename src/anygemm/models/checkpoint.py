"""Find everything in a checkpoint's folder that states a format, and give each module's."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from anygemm.models.config import Config, read_config, read_start
from anygemm.models.modules import Renames, module_at
from anygemm.models.quantization import Quantization
from anygemm.models.storage import UNQUANTISED, Storage, expert_storage

_SECTIONS = ("quantization_config", "compression_config", "quantization")
_SIDE_FILES = {  # Each with the label to report if the file names no format.
    "hf_quant_config.json": "the format of hf_quant_config.json",
    "quantization_config.json": "the format of quantization_config.json",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
}
_MARKER_FILES = {
    "quant_model_description.json": "ModelSlim",
    "quanto_qmap.json": "Quanto",
    "quantization_map.json": "Quanto",
}
_MARKER_KEY = re.compile(r"quant(?!il|it)|^load_in_\dbit$")
_NARROW_DTYPE = re.compile(r"INT|F(LOAT|P)[468]")
_INDEX = "model.safetensors.index.json"
_QUANTISED_TENSOR = re.compile(rb'[._](qweight|weight_packed|weight_scale\w*|scales?|absmax|SCB)"')
_TEXT_PREFIXES = ("model.", "language_model.model.", "model.language_model.")


def find_config(path: Path) -> Path:
    """`path` is the config, a side file of it, or the folder that holds it as `config.json`."""
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):  # noqa: PTH112 - `is_dir` raises for a closed folder.
        return path / "config.json"
    return path.with_name("config.json") if path.name in _SIDE_FILES else path


class Checkpoint:
    def __init__(self, outer: Config, text: Config, renames: Renames) -> None:
        """`text` is the `text_config` of `outer`, or `outer` itself."""
        configs = [outer] if text is outer else [text, outer]
        folder = outer.path.parent
        self._prefixes = ("", *(_TEXT_PREFIXES[:1] if text is outer else _TEXT_PREFIXES))
        self._renames = renames
        self._sources = [*(source for config in configs for source in _sections(config)), *_side_files(folder)]
        overrides = [*(source.experts for source in self._sources), *map(expert_storage, configs)]
        self._experts = _decisive([storage for storage in overrides if storage])
        label = None if self._sources else next(_markers(configs, folder), None)
        self._unstated = Storage(label) if label else None

    def storage(self, index: int, name: str, only_if_named: bool = False) -> Storage:
        """The storage of module `name` in decoder layer `index`. `only_if_named` ignores formats for all layers."""
        module = module_at(index, name, self._prefixes, self._renames)
        found = [storage for source in self._sources if (storage := source.storage(module, only_if_named))]
        storage = _decisive(found) or self._unstated or UNQUANTISED
        return self._experts if module.is_routed and self._experts and storage.format else storage

    def check(self) -> None:
        for source in self._sources:
            source.check()


def _decisive(storages: Sequence[Storage]) -> Storage | None:
    """An unsupported format wins: converters copy their input's sections, so a supported one may be stale."""
    return min(storages, key=lambda storage: storage.format is not None, default=None)


def _sections(config: Config) -> Iterator[Quantization]:
    mlx = config.get("quantization")
    if isinstance(mlx, dict) and "bits" in mlx:  # MLX repeats it as `quantization_config`.
        section = config.section("quantization")
        label = f"MLX's {section.size('bits')}-bit {section.word('mode').lower() or 'affine'} format"
        yield Quantization(Config(config.path, {}), label)
        return
    for key in _SECTIONS:
        if key == "quantization" and mlx and not isinstance(mlx, dict):
            yield Quantization(Config(config.path, {}), f"the format of the key {key}")
        elif (section := config.section(key)).values:
            yield Quantization(_unwrapped(section), f"the format of the key {key}")


def _side_files(folder: Path) -> Iterator[Quantization]:
    for name, fallback in _SIDE_FILES.items():
        if os.path.lexists(folder / name):
            yield Quantization(_unwrapped(read_config(folder / name)), fallback)
    for name, label in _MARKER_FILES.items():
        if os.path.lexists(folder / name):
            yield Quantization(Config(folder / name, {}), label)


def _unwrapped(section: Config) -> Config:
    """ModelOpt, and early compressed-tensors, put their settings one level down."""
    for key in ("quantization", "quantization_config"):
        if isinstance(section.get(key), dict):
            inner = section.section(key)
            return Config(section.path, {**section.values, **inner.values}, prefix=inner.prefix)
    return section


def _markers(configs: Sequence[Config], folder: Path) -> Iterator[str]:
    """Signs of quantised weights, for a checkpoint that states no format in any place that we read."""
    for config in configs:
        yield from (f"the format of the key {key}" for key in config.values if _is_marker(config, key))
        if _NARROW_DTYPE.search(dtype := config.word("dtype")):
            yield f"{dtype} with unstated scales"
    if os.path.lexists(folder / _INDEX) and _QUANTISED_TENSOR.search(read_start(folder / _INDEX)):
        yield f"the unstated format of the tensors in {_INDEX}"
    if any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors")):
        yield "GGUF"


def _is_marker(config: Config, key: str) -> bool:
    return bool(_MARKER_KEY.search(key) and key.isidentifier() and config.get(key))
