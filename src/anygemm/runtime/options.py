"""A call's options as arguments of a custom op: a string that means the same in any process, and a list of numbers.

Numbers travel apart from the string so that they can be symbolic.
"""

import ast
import dataclasses
import functools
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from anygemm.core.activations import GeGLU, SiTU, StepSwiGLU, SwiGLU, Ungated


def encode(value: Any, numbers: list[Any]) -> str:
    """A Python literal with a dict for each named thing, and `...` for anything else, which is added to `numbers`."""
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, torch.dtype):
        return f"{{'{value}': None}}"
    if type(value) in (tuple, list):
        items = "".join([f"{encode(item, numbers)}," for item in value])
        return f"({items})" if type(value) is tuple else f"[{items}]"
    if type(value) in (SwiGLU, StepSwiGLU, SiTU, GeGLU, Ungated):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return f"{{'{type(value).__module__}:{type(value).__name__}': {encode(fields, numbers)}}}"
    numbers.append(value)
    return "..."


def decode(text: str, numbers: Sequence[Any]) -> Any:
    return _build(_parse(text), iter(numbers))


_parse = functools.cache(ast.literal_eval)
_resolve = functools.cache(pkgutil.resolve_name)


def _build(item: Any, numbers: Iterator[Any]) -> Any:
    if item is ...:
        return next(numbers)
    if isinstance(item, (tuple, list)):
        return type(item)([_build(each, numbers) for each in item])
    if isinstance(item, dict):
        ((name, fields),) = item.items()
        return _resolve(name) if fields is None else _resolve(name)(*_build(fields, numbers))
    return item
