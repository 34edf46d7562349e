"""The names of a checkpoint's modules, and the patterns by which a config picks some."""

import fnmatch
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from anygemm.core.errors import bad_argument
from anygemm.models.config import Config
from anygemm.models.names import is_head, place_of, usual_path

_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
# Configs keep the names of whichever library wrote them.
_STACKS = ("layers", "model.layers", "language_model.model.layers", "model.language_model.layers")
_HEADS = ("lm_head", "head", "language_model.lm_head")
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_REGEX = re.compile(r"^re:|^\.\*|[\\|(^$]")  # transformers also takes a regex with no "re:" prefix.
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Spellings:
    """Each way in which a config may name one module."""

    name: str
    is_multimodal: bool
    expert: int | None = None  # If it is a stack of experts, which a config may name whole or by this one.

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        place = place_of(self.name)
        if place is None:
            return (self.name, *_HEADS) if is_head(self.name) else (self.name,)
        paths = [place.path, usual_path(place.path)]
        if self.expert is not None:
            paths += [other for path in paths for other in _expert_paths(path, self.expert)]
        stacks = dict.fromkeys((place.stack, *(_STACKS if self.is_multimodal else _STACKS[:2])))
        return tuple(f"{stack}.{place.layer}.{path}" for stack in stacks for path in dict.fromkeys(paths))

    @functools.cached_property
    def spans(self) -> set[str]:
        """Every dotted sub-path of its names, and of the name of the layer that engines fuse it into."""
        paths = [name.split(".") for name in self.names]
        paths += [[*path[:-1], _FUSED[path[-1]]] for path in paths if path[-1] in _FUSED]
        return {".".join(path[start:end]) for path in paths for end in range(len(path) + 1) for start in range(end)}


def _expert_paths(stack: str, expert: int) -> list[str]:
    parent, _, leaf = stack.rpartition(".")
    parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    paths = [f"{parent}.{expert}.{name}" for part in parts for name in (part, _NUMBERED.get(part, part))]
    return [*paths, f"{parent}.{_FUSED.get(leaf, leaf)}"]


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

    def name(self, module: Spellings) -> bool:
        """Whether a plain name picks it."""
        return bool(self._plain) and not self._plain.isdisjoint(module.spans)

    def match(self, module: Spellings) -> bool:
        return self.name(module) or any(each.match(name) for each in self._expressions for name in module.names)


def _compiled(pattern: str, section: Config) -> re.Pattern[str]:
    try:
        return re.compile(pattern[3:] if pattern.startswith("re:") else rf"(?:{pattern})(?:\.|$)")
    except (re.error, OverflowError, RecursionError) as error:
        argument = f"each pattern in {section.prefix.rstrip('.') or 'the file'}"
        raise bad_argument(str(section.path), argument, "be a regular expression", f"{pattern!r}: {error}") from error
