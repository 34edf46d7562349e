"""The names of a checkpoint's modules, and the patterns by which a config picks some."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from anygemm.core.errors import bad_argument
from anygemm.models.config import Config

Renames = Sequence[tuple[str, str]]  # From transformers' module names to the original checkpoint's, applied in turn.

_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
_REGEX = re.compile(r"^re:|^\.\*|[\\|(^$]")  # transformers also takes a regex with no "re:" prefix.
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Module:
    """A linear layer of a checkpoint."""

    names: tuple[str, ...]  # Each way in which a config may spell it.
    is_routed: bool

    @functools.cached_property
    def spans(self) -> set[str]:
        """Every dotted sub-path of its names, and of the name of the layer that engines fuse it into."""
        paths = [name.split(".") for name in self.names]
        paths += [[*path[:-1], _FUSED[path[-1]]] for path in paths if path[-1] in _FUSED]
        return {".".join(path[start:end]) for path in paths for end in range(len(path) + 1) for start in range(end)}


def module_at(index: int, name: str, prefixes: Sequence[str], renames: Renames) -> Module:
    """`name` is transformers' within decoder layer `index`, as "mlp.experts.0.up_proj"."""
    names, (parent, _, leaf) = [name], name.rpartition(".")
    for old, new in renames:
        names.append(names[-1].replace(old, new))
    is_routed = parent.startswith("mlp.experts.")
    if is_routed:  # transformers 5 stacks the experts.
        names.append(f"mlp.experts.{_FUSED.get(leaf, leaf)}")
    spellings = (f"{prefix}layers.{index}.{name}" for prefix in prefixes for name in dict.fromkeys(names))
    return Module(tuple(spellings), is_routed)


class Patterns:
    """Plain names, wildcards and regular expressions. A pattern that picks a module picks all inside it."""

    def __init__(self, patterns: Iterable[str], section: Config) -> None:
        self.given = list(patterns)
        self._plain: set[str] = set()
        self._expressions: list[re.Pattern[str]] = []
        wildcards = []
        for pattern in self.given:
            if _REGEX.search(pattern):
                self._expressions.append(_compiled(pattern, section))
            elif _WILDCARD.search(pattern):
                wildcards += [pattern, f"{pattern}.*"]
            else:
                self._plain.add(pattern.removesuffix(".weight").strip("."))
        if wildcards:
            self._expressions.append(re.compile("|".join(map(fnmatch.translate, wildcards))))

    def name(self, module: Module) -> bool:
        """Whether a plain name picks it."""
        return bool(self._plain) and not self._plain.isdisjoint(module.spans)

    def match(self, module: Module) -> bool:
        return self.name(module) or any(each.match(name) for each in self._expressions for name in module.names)


def _compiled(pattern: str, section: Config) -> re.Pattern[str]:
    try:
        return re.compile(pattern[3:] if pattern.startswith("re:") else rf"(?:{pattern})(?:\.|$)")
    except (re.error, OverflowError, RecursionError) as error:
        argument = f"each pattern in {section.prefix.rstrip('.') or 'the file'}"
        raise bad_argument(str(section.path), argument, "be a regular expression", f"{pattern!r}: {error}") from error
