"""Find the linears whose weights a module's code reads itself, and would misread once they are quantised."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from torch.nn import Module, ModuleDict, ModuleList, Sequential

from anygemm.nn.frozen import SCALES, WEIGHT

_CONTAINERS = (ModuleDict, ModuleList, Sequential)
_METADATA = {"device", "dtype", "is_cuda", "is_meta", "ndim", "requires_grad", "shape", "size"}
_ACCESSORS = {"children", "get_submodule", "getattr", "modules", "named_children", "named_modules"}


class _Reads(NamedTuple):
    """What a class's code does with attributes, by their names."""

    named: frozenset[str]  # Each `child` of a `child.weight`.
    passed: frozenset[str]  # Those that are stored, indexed, iterated or passed on, rather than called.
    is_indirect: bool  # It reads the values of a weight through a variable, an index or a call.
    finds_children: bool  # It may reach a child without naming it.


def modules_whose_weight_is_read(parent: Module) -> Iterator[Module]:
    kind: type = type(parent)
    reads = _find_reads(kind)
    if reads.is_indirect and (reads.finds_children or isinstance(parent, _CONTAINERS)):
        yield from _members(parent)
    for path, child in parent.named_modules(remove_duplicate=False) if reads.named or reads.is_indirect else ():
        name = path.rpartition(".")[2]
        if name in reads.named:
            yield child
        if reads.is_indirect and name in reads.passed:
            yield from _members(child) if isinstance(child, _CONTAINERS) else (child,)


def _members(module: Module) -> Iterator[Module]:
    for child in module.children():
        yield from _members(child) if isinstance(child, _CONTAINERS) else (child,)


@functools.lru_cache(maxsize=256)
def _find_reads(parent: type) -> _Reads:
    named, passed, is_indirect, finds_children = set(), set(), False, False
    for code, is_method in _reachable_code(parent):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        loads = [None, *map(_attribute, steps), None]
        is_reader = WEIGHT in code.co_consts and "getattr" in code.co_names
        for step, before, name, after in zip(steps, loads, loads[1:], loads[2:], strict=False):
            if name == WEIGHT and before and (is_method or after not in _METADATA):
                named.add(before)
            elif name == WEIGHT:
                is_reader |= after not in _METADATA
            elif name and not _is_method_call(step) and (after in (None, "items", "values") or after in _ACCESSORS):
                passed.add(name)
        if is_reader and SCALES not in code.co_names:  # Code that takes the scales too expects a quantised weight.
            is_indirect = True
        finds_children |= is_method and not _ACCESSORS.isdisjoint(code.co_names)
    return _Reads(frozenset(named), frozenset(passed), is_indirect, finds_children)


def _attribute(step: dis.Instruction) -> str | None:
    return step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None


def _is_method_call(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr  # The second since Python 3.12.


def _reachable_code(parent: type) -> Iterator[tuple[CodeType, bool]]:
    """That of `forward`, of the methods and functions that it names in turn, and whether each is a method's."""
    pending = [(function, True) for function in _methods(parent, "forward")]
    seen = set(pending)
    while pending:
        function, is_method = pending.pop()
        for code in _with_nested(function.__code__):
            yield code, is_method
            found = {(method, True) for name in code.co_names if is_method for method in _methods(parent, name)}
            found |= {(helper, False) for helper in _helpers(function, code)}
            pending += found - seen
            seen |= found


def _methods(parent: type, name: str) -> Iterator[FunctionType]:
    """Those of base classes too, which `super()` may call."""
    for base in set(parent.__mro__) - set(Module.__mro__):
        member = vars(base).get(name)
        function = member.fget if isinstance(member, property) else member
        if callable(function) and isinstance(function := inspect.unwrap(function), FunctionType):
            yield function


def _helpers(function: FunctionType, code: CodeType) -> Iterator[FunctionType]:
    """The global functions that the code names."""
    for name in code.co_names:
        helper = function.__globals__.get(name)
        if isinstance(helper, FunctionType) and isinstance(helper := inspect.unwrap(helper), FunctionType):
            yield helper


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """Comprehensions, lambdas and inner functions have code of their own."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
