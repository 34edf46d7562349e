"""Compile a kernel call for a device, with no GPU and no C compiler, through our own disk cache."""

import contextlib
import functools
import hashlib
import json
import os
import pkgutil
import tempfile
import threading
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from anygemm.core.device import Device
from anygemm.core.errors import AnygemmError, KernelError
from anygemm.primitives import releases
from anygemm.runtime import disk_cache, sources
from anygemm.runtime.kernels import (
    Hinted,
    KernelCall,
    Long,
    Pointer,
    TensorMap,
    leaves,
    map_leaves,
)

_POINTER_TYPES = {
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}
_THREADS = 4  # One each for the front end, the passes and the assembler, and one queued for the front end.
_TEMPORARY_BYTES = 1 << 22  # More than the files of any kernel.

_locks: dict[str, threading.Lock] = {}  # For each kernel, and for each part of the compiler.
_unsaved: dict[str, "Binary"] = {}  # Kernels that were compiled ahead and could not be written to the disk cache.
_tried: set[Hashable] = set()  # Variants that this process has read, compiled or failed to compile.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)  # The threads that held them do not exist in the child.


class Parameter(NamedTuple):
    """What the compiler is told about one argument."""

    type: str
    attribute: tuple[str, int] | None = None
    constant: Hashable = None


class Binary(NamedTuple):
    name: str
    threads: int
    shared_memory: int
    ptx: str  # Lets a newer NVIDIA GPU run the code of an older one.
    code: bytes


_I32, _I64, _FP32, _ABSENT = map(Parameter, ("i32", "i64", "fp32", "constexpr"))
_PLAIN = {int: _I32, Long: _I64, float: _FP32, type(None): _ABSENT}


def parameter(argument: Any) -> Parameter:
    """Planning a new row count calls this dozens of times, so it returns shared objects and avoids `match`."""
    if isinstance(argument, Hinted):
        if argument.value == 1:
            return _constant(1)
        return _variable("i64" if argument.wide else "i32", argument.value % 16 == 0)
    if isinstance(argument, Pointer):
        return _variable(_POINTER_TYPES[argument.view.dtype], argument.hinted and argument.view.aligned)
    if isinstance(argument, TensorMap):
        return _constant(argument.symbol)
    for kind, plain in _PLAIN.items():
        if isinstance(argument, kind):
            return plain
    raise TypeError(f"{argument!r} is not a kernel argument")


@functools.cache
def _constant(value: Hashable) -> Parameter:
    return Parameter("constexpr", constant=value)


@functools.cache
def _variable(type_name: str, is_multiple_of_16: bool) -> Parameter:
    return Parameter(type_name, releases.MULTIPLE_OF_16 if is_multiple_of_16 else None)


def variant(call: KernelCall, device: Device) -> Hashable:
    """Equal for two calls exactly when they share machine code."""
    parameters = tuple([_PLAIN.get(type(argument)) or parameter(argument) for argument in call.flat_arguments])
    options = call.warps, call.extra_warps, call.stages, call.registers
    return call.kernel, parameters, tuple(call.constants.items()), options, device.arch


def is_cached(call: KernelCall, device: Device) -> bool:
    return disk_cache.read(_cache_key(call, device)) is not None


def _cache_key(call: KernelCall, device: Device) -> str:
    """A digest of the variant, our source and the compiler. It holds no path, so a cache can be moved and shared."""
    try:
        identity = repr((variant(call, device), sources.DIGEST, releases.compiler_identity()))
    except ImportError as error:
        raise KernelError(f"Triton {releases.VERSION} cannot compile {call.name}\n{error}") from error
    return f"{call.name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def compile_call(call: KernelCall, device: Device) -> Binary:
    """Read the kernel from the disk cache, or compile and save it."""
    key = _cache_key(call, device)
    with _lock(key):
        _tried.add(variant(call, device))
        if key in _unsaved:
            return _unsaved.pop(key)
        if (stored := disk_cache.read(key)) is not None:
            header, _, code = stored.partition(b"\n")
            return Binary(**json.loads(header), code=code)
        binary = _compile(call, device)
        fields = {name: value for name, value in binary._asdict().items() if name != "code"}
        if not sources.have_changed():
            disk_cache.write(key, json.dumps(fields).encode() + b"\n" + binary.code)
    return binary


def compile_ahead(calls: Iterable[KernelCall], device: Device) -> None:
    """Compile in parallel threads, and wait. A kernel that fails here is left for the call that needs it to report.

    Triton's front end is Python and takes half of the time. The rest releases the GIL, so it overlaps with that.
    """

    def prepare(call: KernelCall) -> None:
        binary = compile_call(call, device)
        if not is_cached(call, device):
            _unsaved[_cache_key(call, device)] = binary

    new = {key: call for call in calls if (key := variant(call, device)) not in _tried}
    pool = ThreadPoolExecutor(_THREADS, "anygemm-compile")
    try:
        with contextlib.suppress(RuntimeError):  # No thread can be started, so each kernel is compiled at its use.
            for call in new.values():
                pool.submit(prepare, call)
        pool.shutdown()
    finally:
        pool.shutdown(cancel_futures=True)


def _lock(name: str) -> threading.Lock:
    return _locks.setdefault(name, threading.Lock())


def _compile(call: KernelCall, device: Device) -> Binary:
    signature = {name: map_leaves(lambda item: parameter(item).type, value) for name, value in call.arguments.items()}
    signature |= dict.fromkeys(call.constants, "constexpr")
    parameters = {path: parameter(argument) for path, argument in leaves(call.arguments.values())}
    constants: dict[Any, Any] = {path: p.constant for path, p in parameters.items() if p.type == "constexpr"}
    attributes = {path: [p.attribute] for path, p in parameters.items() if p.attribute}
    symbols = [item.symbol for item in call.flat_arguments if isinstance(item, TensorMap)]
    extension = releases.PtxExtension(call.warps + call.extra_warps, symbols) if call.shared_memory else None
    # Overflow checks run only in Triton's debug mode, but building them always takes time.
    options = {**call.options, "maxnreg": call.registers, "sanitize_overflow": False}
    try:
        with _lock("imports"):
            function = pkgutil.resolve_name(call.kernel)
        if list(signature) != function.arg_names:
            raise TypeError(f"it takes {function.arg_names}, not {list(signature)}")
        metadata, ptx, code = releases.compile_kernel(
            function, signature, constants | dict(call.constants), attributes, options, extension, device, _lock
        )
    except Exception as error:
        _check_temporary_folder(call)
        raise KernelError(f"{call.name} did not compile for {device.name}\n{error}") from error
    limit = 0 if call.shared_memory else device.shared_memory
    if metadata["shared"] > limit:
        raise KernelError(f"{call.name} needs {metadata['shared']} bytes of shared memory and may use {limit}")
    return Binary(
        metadata["name"], (metadata["num_warps"] + call.extra_warps) * device.warp_size, metadata["shared"], ptx, code
    )


def _check_temporary_folder(call: KernelCall) -> None:
    """Triton passes PTX to ptxas in a temporary file, and neither names the folder when that cannot be written."""
    folder = os.environ.get("TMPDIR") or "/tmp"
    try:
        with tempfile.TemporaryFile(dir=(folder := tempfile.gettempdir())) as probe:
            probe.write(bytes(_TEMPORARY_BYTES))
    except OSError as error:
        raise AnygemmError(
            f"{call.name} did not compile, as the temporary folder {folder} cannot be written ({error.strerror}). "
            "Free some space there, or set TMPDIR to another folder."
        ) from error
