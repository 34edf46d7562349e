"""Make Triton's interpreter quick on our kernels, which are many small steps.

At each step it checks types, promotes and broadcasts, to find a few calls of its builder, which does the arithmetic.
As in the compiler, those calls follow from types and constants alone. So they are recorded once and then replayed.
"""

import dataclasses
import functools
import types
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

BUILDER = interpreter.interpreter_builder


class Recorder:
    """Stands in for the builder during one step. Handles are numbered: the arguments, and then each call's result."""

    def __init__(self, handles):
        self._handles, self._calls = list(handles), []

    def __getattr__(self, name):
        method = getattr(BUILDER, name)

        def record(*args):
            result = method(*args)
            if isinstance(result, TensorHandle) or name.startswith("create_"):
                places = [(at, self._number(arg)) for at, arg in enumerate(args) if isinstance(arg, TensorHandle)]
                self._calls.append((method, [None if isinstance(arg, TensorHandle) else arg for arg in args], places))
                self._handles.append(result)
            return result

        return record if callable(method) else method

    def _number(self, handle):
        return [id(known) for known in self._handles].index(id(handle))

    def replayer(self, result):
        """A function that repeats the step on other handles."""
        calls = self._calls
        number, fields = (None, None) if result is None else (self._number(result.handle), vars(result) | {"handle": 0})

        def replay(handles):
            for method, constants, places in calls:
                args = constants.copy()
                for at, source in places:
                    args[at] = handles[source]
                handles.append(method(*args))
            if fields is None:
                return None
            tensor = object.__new__(tl.tensor)
            tensor.__dict__ = fields | {"handle": handles[number]}
            return tensor

        return replay


def _describe(values, key, handles):
    """Add to `key` all that the front end can see of the values, and to `handles` their data. False if we cannot."""
    for value in values:
        kind = type(value)
        if kind is tl.tensor:
            key.append(value.type.name)
            handles.append(value.handle)
        elif kind in (int, bool, str, types.NoneType):
            key.append((kind, value))
        elif kind in (float, slice, tl.dtype, tl.pointer_type):
            key.append((kind, repr(value)))  # Unlike ==, it tells -0.0 from 0.0 and finds NaN again.
        elif kind in (tuple, list, tl.tuple, tl.constexpr):
            items = [value.value] if kind is tl.constexpr else value
            key.append((kind, len(items)))
            if not _describe(items, key, handles):
                return False
        else:
            return False
    return True


def _replaying(builtin):
    replayers = {}

    def step(*args, _semantic=None, **kwargs):
        if _semantic is not None:  # A part of another step.
            return builtin(*args, **kwargs, _semantic=_semantic)
        key, handles = [len(args), *kwargs], []
        if not _describe((*args, *kwargs.values()), key, handles):
            return builtin(*args, **kwargs, _semantic=interpreter.interpreter_semantic)
        if replay := replayers.get(key := tuple(key)):
            return replay(handles)
        recorder = Recorder(handles)
        with mock.patch.multiple(tl.tensor, __bool__=lambda _: True, __index__=None):  # No data decides what is called.
            result = builtin(*args, **kwargs, _semantic=TritonSemantic(recorder))
        # A record of x * x would not tell which operand goes where.
        if len(set(map(id, handles))) == len(handles) and (result is None or type(result) is tl.tensor):
            replayers[key] = recorder.replayer(result)
        return result

    return step


def _widen(handle):
    """NumPy's own conversion of FP16 takes longer than the product."""
    if handle.dtype != tl.float16:
        return handle
    return TensorHandle(torch.from_numpy(np.array(handle.data)).float().numpy(), tl.float32)


@functools.cache
def hasten():
    dot = BUILDER.create_dot
    patch_language, numpy_type, numpy_types = interpreter._patch_lang, interpreter._get_np_dtype, {}

    @functools.cache
    def patch_for_good():
        """Triton patches the language again for every kernel and device function."""
        patch_language(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        return types.SimpleNamespace(restore=lambda: None)

    def cached_numpy_type(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    interpreter._patch_attr = lambda owner, name, builtin, *_: setattr(owner, name, _replaying(builtin))
    interpreter._patch_lang = lambda _: patch_for_good()
    interpreter._get_np_dtype = cached_numpy_type
    BUILDER.create_dot = lambda a, b, *rest: dot(_widen(a), _widen(b), *rest)
    BUILDER.options = dataclasses.replace(BUILDER.options, sanitize_overflow=False)  # It drops those checks unread.
