"""What one section or side file of a config says about the format of each module."""

import re
from collections.abc import Iterator

from anygemm.core.errors import ArgumentError
from anygemm.models.config import Config
from anygemm.models.statements.patterns import Patterns, Spellings
from anygemm.models.statements.spellings import (
    expert_storage,
    fp8_storage,
    group_storage,
    method_storage,
    named_storage,
    quark_storage,
)
from anygemm.models.storage import Storage

_IGNORE_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "exclude")
_OUTSIDE_THE_DECODER = re.compile(r"head|embed|vis(ion|ual)|projector|mtp", re.IGNORECASE)
_ALL = "Linear"  # The target that stands for every linear layer.


class Section:
    def __init__(self, section: Config, fallback: str) -> None:
        """`fallback` names the format if the section does not."""
        self._section = section
        self._ignored = Patterns((name for key in _IGNORE_KEYS for name in section.strings(key)), section)
        self._default: Storage | None = None
        self._source: Storage | None = None  # The format before ModelOpt ran, which the modules that it skipped keep.
        targets: dict[Storage, list[str]] = {}
        for storage, names in _schemes(section, fallback):
            if _ALL in names and (self._default is None or storage.format is None):
                self._default = storage
            if named := [name for name in names if name != _ALL]:
                targets.setdefault(storage, []).extend(named)
        if section.word("quant_method") == "FP8" and section.word("quant_algo") not in ("", "FP8"):
            self._source = fp8_storage(section)
        self._targets = {storage: Patterns(names, section) for storage, names in targets.items()}
        self._unmatched = set(targets)
        self.experts = expert_storage(section)

    def storage(self, module: Spellings, only_if_named: bool = False) -> Storage | None:
        """The module's storage, or None if this section says nothing about it."""
        found = [storage for storage, targets in self._targets.items() if targets.match(module)]
        self._unmatched.difference_update(found)
        if self._ignored.match(module):
            return None if only_if_named else self._source
        if found:  # A plain name comes before a pattern.
            return next((storage for storage in found if self._targets[storage].name(module)), found[0])
        return None if only_if_named else self._default or self._source

    def check(self) -> None:
        """Call after looking up every module. Refuses a format whose targets matched none of them."""
        for storage, targets in self._targets.items():
            names = [name for name in targets.given if not _OUTSIDE_THE_DECODER.search(name)]
            if names and storage in self._unmatched:
                raise ArgumentError(
                    f"{self._section.path} states {storage.label} for {names[0]!r}, which is no layer that anygemm "
                    "knows in this model, so the formats of its layers cannot be told"
                )


def _schemes(section: Config, fallback: str) -> Iterator[tuple[Storage, list[str]]]:
    """Each format, with its targets."""
    method, algorithm = section.word("quant_method"), section.word("quant_algo")
    layers, groups = section.section("quantized_layers"), section.section("config_groups")
    if (sparsity := section.section("sparsity_config").word("format")) not in ("", "DENSE"):
        yield Storage(sparsity), [_ALL]
    elif layers.values:
        for name in layers.values:
            yield named_storage(layers.section(name).word("quant_algo") or fallback), [name]
    elif algorithm and not (algorithm == "MIXED_PRECISION" and groups.values):
        has_blocks = algorithm == "FP8" and section.get("weight_block_size")
        yield fp8_storage(section) if has_blocks else named_storage(algorithm), [_ALL]
    elif groups.values:
        yield from _groups(groups)
    elif method == "QUARK":
        yield from _quark_schemes(section)
    elif not _is_only_about_the_cache(section):
        yield method_storage(section, method or fallback), [_ALL]


def _groups(groups: Config) -> Iterator[tuple[Storage, list[str]]]:
    for name, value in groups.values.items():
        if isinstance(value, list):
            yield named_storage(name.upper()), groups.strings(name)
        elif (group := groups.section(name)).get("weights"):
            yield group_storage(group), group.strings("targets") or [_ALL]


def _quark_schemes(section: Config) -> Iterator[tuple[Storage, list[str]]]:
    yield quark_storage(section.section("global_quant_config")), [_ALL]
    layers = section.section("layer_quant_config")
    for pattern in layers.values:
        yield quark_storage(layers.section(pattern)), [pattern]


def _is_only_about_the_cache(section: Config) -> bool:
    is_known = section.word("quant_method") == "COMPRESSED-TENSORS" or "quant_algo" in section.values
    return is_known and bool(section.get("kv_cache_scheme") or section.get("kv_cache_quant_algo"))
