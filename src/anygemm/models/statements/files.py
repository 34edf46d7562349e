"""Find everything in a checkpoint's folder that states a format, and give each module's."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from anygemm.models.config import Config, read_config, read_start
from anygemm.models.sources.headers import INDEX
from anygemm.models.statements.patterns import Spellings
from anygemm.models.statements.section import Section
from anygemm.models.statements.spellings import expert_storage
from anygemm.models.storage import UNQUANTISED, Storage

_SECTIONS = ("quantization_config", "compression_config", "quantization")
_MODELOPT_FILE = "hf_quant_config.json"
_SIDE_FILES = {  # Each with the label to report if the file names no format.
    _MODELOPT_FILE: f"the format of {_MODELOPT_FILE}",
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
_QUANTISED_TENSOR = re.compile(rb'[._](qweight|weight_packed|weight_scale\w*|scales?|absmax|SCB)"')

FILES = ("config.json", *_SIDE_FILES, *_MARKER_FILES)


def find_config(path: Path) -> Path:
    """`path` is the config, a side file of it, or the folder that holds it as `config.json`."""
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):  # noqa: PTH112 - `is_dir` raises for a closed folder.
        return path / "config.json"
    return path.with_name("config.json") if path.name in _SIDE_FILES else path


class Statements:
    def __init__(self, outer: Config, text: Config) -> None:
        """`text` is the `text_config` of `outer`, or `outer` itself."""
        configs, folder = [outer] if text is outer else [text, outer], outer.path.parent
        # A language model that was cut out of a multimodal one keeps the names that its modules had there.
        self._is_multimodal = text is not outer or text.word("model_type").endswith("_TEXT")
        self._sections = [*(section for config in configs for section in _sections(config)), *_side_files(folder)]
        overrides = [*(section.experts for section in self._sections), *map(expert_storage, configs)]
        self._experts = _decisive([storage for storage in overrides if storage])
        label = None if self._sections else next(_markers(configs, folder), None)
        self._unstated = Storage(label) if label else None
        self.method = _method(outer, text)

    def storage(self, name: str, experts: int = 0, only_if_named: bool = False) -> Storage:
        """Of a module, or of a stack of this many experts. `only_if_named` ignores formats for all layers."""
        if not experts:
            return self._storage(name, None, only_if_named)
        first, last = (self._storage(name, expert, only_if_named) for expert in (0, experts - 1))
        if first != last:
            return Storage(f"a mix of {first.label} and {last.label}")
        is_overridden = first.scheme.startswith("fp8") or not self._sections
        return self._experts if self._experts and is_overridden else first

    def check(self) -> None:
        for section in self._sections:
            section.check()

    def _storage(self, name: str, expert: int | None, only_if_named: bool) -> Storage:
        if not self._sections:
            return UNQUANTISED if only_if_named else self._unstated or UNQUANTISED
        module = Spellings(name, self._is_multimodal, expert)
        found = [storage for section in self._sections if (storage := section.storage(module, only_if_named))]
        return _decisive(found) or UNQUANTISED


def _method(outer: Config, text: Config) -> str:
    """The `quant_method` by which vLLM chooses its loader, if it finds one. It reads only the first statement."""
    path, keys = outer.path.with_name(_MODELOPT_FILE), _SECTIONS[:2]
    sections = [config.section(key) for config in (outer, text) for key in keys]
    if os.path.lexists(path):
        sections.insert(1, read_config(path))
    first = next((section for section in sections if section.values), sections[0])
    inner, producer = first.get("quantization"), first.get("producer")
    is_modelopt = isinstance(producer, dict) and producer.get("name") == "modelopt"
    if isinstance(inner, dict) and inner.get("quant_algo") and (is_modelopt or "modelopt_quant_config" in inner):
        return "modelopt"
    return first.word("quant_method").lower().replace("compressed_tensors", "compressed-tensors")


def _decisive(storages: Sequence[Storage]) -> Storage | None:
    """The unknown or narrower format wins: converters copy their input's sections, so the other may be stale."""
    return min(storages, key=lambda storage: (storage.format is not None, storage.bits), default=None)


def _sections(config: Config) -> Iterator[Section]:
    mlx = config.get("quantization")
    if isinstance(mlx, dict) and "bits" in mlx:  # MLX repeats it as `quantization_config`.
        section = config.section("quantization")
        label = f"MLX's {section.size('bits')}-bit {section.word('mode').lower() or 'affine'} format"
        yield Section(Config(config.path, {}), label)
        return
    for key in _SECTIONS:
        if key == "quantization" and mlx and not isinstance(mlx, dict):
            yield Section(Config(config.path, {}), f"the format of the key {key}")
        elif (section := config.section(key)).values:
            yield Section(_unwrapped(section), f"the format of the key {key}")


def _side_files(folder: Path) -> Iterator[Section]:
    for name, fallback in _SIDE_FILES.items():
        if os.path.lexists(folder / name):
            yield Section(_unwrapped(read_config(folder / name)), fallback)
    for name, label in _MARKER_FILES.items():
        if os.path.lexists(folder / name):
            yield Section(Config(folder / name, {}), label)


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
    if os.path.lexists(folder / INDEX) and _QUANTISED_TENSOR.search(read_start(folder / INDEX)):
        yield f"the unstated format of the tensors in {INDEX}"
    if any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors")):
        yield "GGUF"


def _is_marker(config: Config, key: str) -> bool:
    return bool(_MARKER_KEY.search(key) and key.isidentifier() and config.get(key))
