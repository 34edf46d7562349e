"""How `torch.compile` sees an operation: as a call of one of three custom ops, which runs it by name.

So a cached graph means the same in another process. An eager call never enters a custom op, which is slow.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from anygemm.core.backends import REFERENCE
from anygemm.core.device import Device
from anygemm.core.dtypes import FP4, FP8, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.settings import Settings
from anygemm.core.views import View
from anygemm.runtime.definition import Definition
from anygemm.runtime.gradients import block_traced_backward
from anygemm.runtime.options import decode, encode
from anygemm.runtime.plan import Plan
from anygemm.runtime.program import allocate_results

# A call's `roles` string has a letter for each tensor, in upper case if the tensor is written. 8-bit floats travel as
# bytes, as Inductor fails on an op that writes and has an argument of a type that the GPU cannot compute with.
_ABSENT, _PLAIN = "-", "t"
_BYTE_LETTERS = {FP8: "f", UE8M0: "e", FP4: "p"}
_BYTE_DTYPES = {letter: dtype for dtype, letter in _BYTE_LETTERS.items()}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


class Traceable(Protocol):
    """What tracing needs of an `Operation`."""

    definition: Definition

    def run(self, tensors: Sequence[Any], options: tuple[Any, ...], /) -> Sequence[torch.Tensor]: ...


_operations: dict[str, Traceable] = {}


def register(traceable: Traceable) -> None:
    name = traceable.definition.name
    if _operations.setdefault(name, traceable) is not traceable:
        raise ValueError(f"two operations are named {name}, and a compiled graph knows them by name")


def call(traceable: Traceable, tensors: Sequence[Any], options: tuple[Any, ...]) -> Sequence[torch.Tensor]:
    """Dynamo traces this function."""
    operation, roles = traceable.definition, ""
    read: list[torch.Tensor] = []
    written: list[torch.Tensor] = []
    for name, tensor in zip(operation.tensor_names, tensors, strict=True):
        if tensor is None and name in operation.optional:
            roles += _ABSENT
            continue
        if not isinstance(tensor, torch.Tensor):
            raise bad_argument(operation.name, name, "be a tensor", type(tensor).__name__)
        letter = _BYTE_LETTERS.get(tensor.dtype, _PLAIN)
        plain = tensor.detach() if tensor.requires_grad else tensor
        (written if name in operation.writes else read).append(plain if letter == _PLAIN else plain.view(torch.uint8))
        roles += letter.upper() if name in operation.writes else letter
    numbers: list[Any] = []
    arguments = operation.name, roles, encode(options, numbers), numbers, read
    for number in numbers:
        if not isinstance(number, _NUMBERS):
            expected = "expected the options to hold only Python's own numbers"
            torch._dynamo.graph_break(f"{operation.name}: {expected}, got {type(number).__name__}")
            untraced: Sequence[torch.Tensor] = torch.compiler.disable(traceable.run)(tensors, options)
            return untraced
    results: list[torch.Tensor] = []
    if not written:
        results = torch.ops.anygemm.compute(*arguments)
    elif operation.results is None or roles[operation.tensor_names.index(operation.writes[-1])] != _ABSENT:
        torch.ops.anygemm.write(*arguments, written)
    else:
        results = [torch.ops.anygemm.compute_with_scratch(*arguments, written)]
    outs = [tensor for tensor, letter in zip(tensors, roles, strict=True) if letter.isupper()]
    return block_traced_backward(operation.name, results, outs, tensors)


def _tensors(roles: str, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    reads, writes = iter(read), iter(written)
    tensors: list[torch.Tensor | None] = []
    for letter in roles:
        tensor = None if letter == _ABSENT else next(writes if letter.isupper() else reads)
        dtype = _BYTE_DTYPES.get(letter.lower())
        tensors.append(tensor if tensor is None or dtype is None else tensor.view(dtype))
    return tensors


def _run(
    name: str,
    roles: str,
    options: str,
    numbers: Sequence[Any],
    read: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor] = (),
) -> list[torch.Tensor]:
    results = _operations[name].run(_tensors(roles, read, written), decode(options, numbers))
    if written:
        torch.autograd.graph.increment_version(written)
    return list(results)


def _infer(
    name: str,
    roles: str,
    options: str,
    numbers: Sequence[Any],
    read: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor] = (),
) -> list[torch.Tensor]:
    """The results of a call on fake tensors. If they cannot be allocated, the planner's checks say what is wrong."""
    operation, tensors = _operations[name].definition, _tensors(roles, read, written)
    assert operation.results is not None
    views = [None if t is None else View(slot, tuple(t.shape), t.stride(), t.dtype) for slot, t in enumerate(tensors)]
    plan = _blank_plan(name, len(tensors))
    try:
        return allocate_results(operation.results(plan, *views, *decode(options, numbers)), read[0].device)
    except Exception:
        examples = [view and _example(view) for view in views]
        operation.planner(_blank_plan(name, len(tensors)), *examples, *decode(options, [*map(_specialised, numbers)]))
        raise


def _blank_plan(name: str, inputs: int) -> Plan:
    return Plan(name, Device("cpu", "CPU"), Settings(), (REFERENCE,), "it is traced", inputs)


def _example(view: View) -> View:
    """With its symbolic sizes replaced by their current values."""
    return view._replace(shape=tuple(map(int, view.shape)), strides=tuple(map(int, view.strides)))


def _specialised(number: Any) -> Any:
    return float(number) if isinstance(number, (float, torch.SymFloat)) else int(number)


def _define(name: str, rest_of_schema: str, run: Any, infer: Any) -> None:
    schema = f"{name}(str operation, str roles, str options, Scalar[] numbers, Tensor[] read{rest_of_schema}"
    _library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"anygemm::{name}", infer, lib=_library)


def _write(*arguments: Any) -> None:
    _run(*arguments)


_library = torch.library.Library("anygemm", "DEF")
_define("compute", ") -> Tensor[]", _run, _infer)
_define("write", ", Tensor(a!)[] written) -> ()", _write, lambda *_: None)
# An op that writes cannot return a list.
_define("compute_with_scratch", ", Tensor(a!)[] written) -> Tensor", lambda *a: _run(*a)[0], lambda *a: _infer(*a)[0])
