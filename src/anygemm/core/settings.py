"""Settings, from weakest to strongest: the environment, `configure`, `override`.

Deterministic mode is also on whenever torch's or an engine's is, whatever these say.
"""

import os
import sys
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypedDict

import torch
from typing_extensions import Unpack

from anygemm.core.backends import BACKENDS
from anygemm.core.checks import check_count, check_flag
from anygemm.core.device import Device
from anygemm.core.errors import bad_argument

ON_WORDS, OFF_WORDS = ("1", "true", "yes", "y", "on"), ("0", "false", "no", "n", "off")  # A flag variable's values.


class Changes(TypedDict, total=False):
    backend: str | None
    arch: int | None
    strict: bool
    num_sms: int
    pdl: bool | None
    deterministic: bool
    compile_ahead: bool | None
    weight_only: bool | None


class Settings(NamedTuple):
    backend: str | None = None
    arch: int | None = None
    strict: bool = False
    num_sms: int = 0
    pdl: bool | None = None  # None: where it is known to gain.
    deterministic: bool = False
    compile_ahead: bool | None = None  # None: only inside an engine.
    weight_only: bool | None = None  # None: as False, except in layers for which an engine keeps tokens in 16 bits.
    compile_only: bool = False  # Check, plan and compile each call, but launch nothing. See `set_compile_mode`.
    # For tests and tools, through `scoped` only:
    target: Device | None = None  # Plan for this device, whatever the tensors are on.
    tiling: Hashable = None  # Use this tiling instead of the cost model's.


_Items = tuple[tuple[str, Any], ...]
_configured: _Items = ()
_configuring = threading.Lock()
_overridden: ContextVar[_Items] = ContextVar("anygemm_settings", default=())
_latest: tuple[Hashable, Settings] = (None, Settings())  # The last fingerprint that `resolve` met, and its answer.

# `os.environ.get` costs about a microsecond for an unset name; the dictionary behind it does not.
_environment = getattr(os.environ, "_data", os.environ)
_encode = str if _environment is os.environ else os.environ.encodekey
_FLAG_VARIABLES = {
    name: f"ANYGEMM_{name.upper()}" for name in ("strict", "compile_ahead", "deterministic", "weight_only")
}
_OWN_VARIABLES = tuple(map(_encode, ("ANYGEMM_BACKEND", "ANYGEMM_ARCH", *_FLAG_VARIABLES.values())))
_variables = _OWN_VARIABLES  # And after them, those of `follow_deterministic_mode`.
_module_flags: tuple[tuple[str, str], ...] = ()
_modules = sys.modules
_is_torch_deterministic = torch._C._get_deterministic_algorithms


def follow_deterministic_mode(variables: Iterable[str], module_flags: Iterable[tuple[str, str]]) -> None:
    """Be deterministic whenever another program's variable is on, or a global of one of its loaded modules is true."""
    global _variables, _module_flags
    _variables = tuple(dict.fromkeys((*_variables, *map(_encode, variables))))
    _module_flags = tuple(dict.fromkeys((*_module_flags, *module_flags)))


def fingerprint() -> tuple[Any, ...]:
    """Changes whenever `current()` does. Each call hashes one, so it lists only variables that are set."""
    is_demanded = _is_torch_deterministic()
    for module, flag in _module_flags:
        if module in _modules and getattr(_modules.get(module), flag, False):
            is_demanded = True
    variables: tuple[Any, ...] = ()
    for name in _variables:
        if name in _environment:
            variables += ((name, _environment.get(name)),)
    return _configured, _overridden.get(), is_demanded, variables


def current() -> Settings:
    return resolve(fingerprint())


def resolve(taken: tuple[Any, ...]) -> Settings:
    """The settings when this fingerprint was taken, whatever another thread has changed since."""
    global _latest
    known, found = _latest
    if taken != known:
        process, scope, is_demanded, items = taken
        variables = dict(items)
        own = [variables.pop(name, None) for name in _OWN_VARIABLES]
        chosen = {**_from_environment(*own), **dict(process), **dict(scope)}
        if is_demanded or any(map(_is_on, variables.values())):
            chosen["deterministic"] = True
        found = Settings(**chosen)
        _latest = taken, found
    return found


def configured() -> Settings:
    """What `configure` alone has set. Dynamo can trace this, unlike `current`."""
    return Settings(**dict(_configured))


def configure(**changes: Unpack[Changes]) -> None:
    """Change settings for the whole process.

    Args:
        backend: Force "hopper", "ampere", "portable" or "reference"; None chooses by device.
        arch: Run the code of an older NVIDIA architecture, such as 80; None uses the GPU's own.
        strict: Raise `SlowPathError` where a call would log a slow-path warning.
        num_sms: Use at most this many SMs; 0 uses the whole GPU.
        pdl: Programmatic dependent launch: a kernel may start while the one before it finishes (SM90 and later).
            None uses it between the kernels of one call and for those that latency bounds, and True for the others too.
        deterministic: Make a row's bits independent of the other rows in its batch. Torch's deterministic mode and
            the engines' batch-invariant modes do so too, even where this is False.
        compile_ahead: After 16 different calls of a DeepGEMM function on one weight, compile at once the kernels that
            serving will need. None does so only inside a serving engine.
        weight_only: Have `linear` and `moe` leave float tokens in 16 bits on SM89 and SM90 too. It is more accurate,
            and slower with many tokens.
    """
    assign(**_checked("configure", dict(changes)))


def assign(**changes: Any) -> None:
    """`configure` without its checks, for any field of `Settings`."""
    global _configured
    with _configuring:
        _configured = _merged(_configured, changes)


def override(**changes: Unpack[Changes]) -> AbstractContextManager[None]:
    """Change the settings of `configure` inside a `with` block, for this thread or task only."""
    return scoped(**_checked("override", dict(changes)))


@contextmanager
def scoped(**changes: Any) -> Iterator[None]:
    """`override` without its checks, for any field of `Settings`."""
    token = _overridden.set(_merged(_overridden.get(), changes))
    try:
        yield
    finally:
        _overridden.reset(token)


def _merged(items: _Items, changes: dict[str, Any]) -> _Items:
    return tuple(sorted({**dict(items), **changes}.items()))


def _word(value: str | bytes | None) -> str:
    return os.fsdecode(value or "").strip().lower()


def _is_on(value: str | bytes | None) -> bool:
    """For another program's variable, whose value is not ours to refuse. Any integer but 0 counts as on."""
    word = _word(value)
    return word in ON_WORDS or (word.lstrip("+-").isdecimal() and bool(word.strip("+-0")))


def _from_environment(*values: str | bytes | None) -> dict[str, Any]:
    backend, arch, *flags = map(_word, values)
    found: dict[str, Any] = {}
    if backend:
        found["backend"] = _backend("environment", "ANYGEMM_BACKEND", backend)
    if arch:
        found["arch"] = _arch("environment", "ANYGEMM_ARCH", int(arch) if arch.isdecimal() else arch)
    for (name, variable), flag in zip(_FLAG_VARIABLES.items(), flags, strict=True):
        if flag:
            if flag not in ON_WORDS + OFF_WORDS:
                raise bad_argument("environment", variable, "be 0 or 1", repr(flag))
            found[name] = flag in ON_WORDS
    return found


def _checked(operation: str, changes: dict[str, Any]) -> dict[str, Any]:
    for name in changes:
        if name not in _CHECKS:
            raise bad_argument(operation, "each setting", f"be one of {', '.join(_CHECKS)}", repr(name))
    return {name: _CHECKS[name](operation, name, value) for name, value in changes.items()}


def _backend(operation: str, name: str, value: Any) -> Any:
    if value not in (None, "auto", *BACKENDS):
        raise bad_argument(operation, name, f"be one of auto, {', '.join(BACKENDS)}", repr(value))
    return None if value == "auto" else value


def _arch(operation: str, name: str, value: Any) -> Any:
    if value not in (None, 80, 86, 89):
        raise bad_argument(operation, name, "be 80, 86 or 89", repr(value))
    return value and int(value)


def _optional_flag(operation: str, name: str, value: Any) -> Any:
    return None if value is None else check_flag(operation, name, value)


_CHECKS = {
    "backend": _backend,
    "arch": _arch,
    "strict": check_flag,
    "num_sms": check_count,
    "pdl": _optional_flag,
    "deterministic": check_flag,
    "compile_ahead": _optional_flag,
    "weight_only": _optional_flag,
}
