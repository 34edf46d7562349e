"""`anygemm run`: set the variables that send an engine's calls to anygemm, and then become the command."""

import enum
import os
import shlex
import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from anygemm.cli.gpus import identify_gpus
from anygemm.cli.terminal import remark
from anygemm.core.device import Device
from anygemm.core.errors import AnygemmError
from anygemm.engines import ownership, serving
from anygemm.engines.nvcc import NvccCheck
from anygemm.engines.record import Engine, HubKernel, PlugIn, Switch
from anygemm.engines.registry import ENGINES
from anygemm.runtime.disk_cache import cache_dir, why_unwritable

_REPLACE = Switch("ANYGEMM_REPLACE", True, "another DeepGEMM comes first")
_NVCC_CHECKS = {engine.package: engine.environment.nvcc for engine in ENGINES if engine.environment.nvcc}
_PLUG_INS = [engine.environment.plug_in for engine in ENGINES if engine.environment.plug_in]
_NvccChoice = enum.Enum("_NvccChoice", {name: name for name in _NVCC_CHECKS}, type=str)  # type: ignore[misc]


def run(
    command: Annotated[list[str], Argument(metavar="COMMAND", help="The program and its arguments.")],
    skip_nvcc_check: Annotated[
        _NvccChoice | None,
        Option(help="Get past this client's check for a CUDA toolkit, which anygemm does not need."),
    ] = None,
) -> None:
    """Start an engine with anygemm as its DeepGEMM: anygemm run -- vllm serve MODEL."""
    variables = dict(os.environ)  # Taken first, as torch adds its own when it looks at the GPUs.
    gpus, skipped = _look_at_gpus(), _NVCC_CHECKS[skip_nvcc_check.value] if skip_nvcc_check else None
    replaces = _should_replace(variables, gpus, skipped)
    # With no GPU in sight, a plug-in looks for itself.
    for switch, capabilities in {plug_in.switch: plug_in.capabilities for plug_in in _PLUG_INS}.items():
        _switch(variables, switch, replaces and all(gpu.capability in capabilities for gpu in gpus))
    plug_ins = [plug_in for plug_in in _PLUG_INS if _is_on(variables, plug_in)]
    for plug_in in plug_ins:
        _check_allow_list(variables, plug_in)
    _put_the_shim_first(variables, list(dict.fromkeys(str(plug_in.folder) for plug_in in plug_ins)))
    _share_the_cache(variables)
    _switch(variables, _REPLACE, needed=replaces)
    if replaces:
        _steer_engines(variables, gpus, skipped)
    for caveat in filter(None, map(serving.gpu_caveat, gpus)):
        _warn(caveat)
    _become(command, variables)


def _look_at_gpus() -> list[Device]:
    """Empty where they are unknown. With none visible, the command may still start an engine on another machine."""
    try:
        gpus, why = identify_gpus(), "none is visible here"
    except Exception as error:  # noqa: BLE001 - torch raises several kinds, and the command may have another torch.
        gpus, why = [], repr(error)
    if not gpus:
        _warn(f"cannot tell which GPUs these are ({why}), so only ANYGEMM_REPLACE=1 replaces a working DeepGEMM")
    return gpus


def _should_replace(variables: dict[str, str], gpus: list[Device], skipped: NvccCheck | None) -> bool:
    """Whether to displace a working DeepGEMM. If not, the shim serves only where no other one imports."""
    if _REPLACE.name in variables:
        return _REPLACE.agrees_with(variables[_REPLACE.name])
    if gpus and not any(map(serving.is_blackwell, gpus)):
        return True
    # A DeepGEMM with no compiler does not work, and would fail on the stand-in that gets past the check.
    return skipped is not None and skipped.obstacle(variables, _newest(gpus)) is not None


def _newest(gpus: list[Device]) -> int:
    return max((gpu.capability for gpu in gpus), default=0)


def _is_on(variables: dict[str, str], plug_in: PlugIn) -> bool:
    return plug_in.switch.agrees_with(variables.get(plug_in.switch.name, ""))


def _check_allow_list(variables: dict[str, str], plug_in: PlugIn) -> None:
    if plug_in.allow_list in variables:
        is_allowed = plug_in.entry_point in variables[plug_in.allow_list].split(",")
        cost = f"{plug_in.switch.otherwise}; add {plug_in.entry_point} to that list"
        _keep(variables, plug_in.allow_list, None if is_allowed else cost)


def _put_the_shim_first(variables: dict[str, str], after_it: list[str]) -> None:
    shim = str(ownership.SHIM_FOLDER)
    if os.pathsep in shim:
        raise AnygemmError(f"run: PYTHONPATH cannot hold {shim}; install anygemm in a path with no {os.pathsep!r}")
    path = variables["PYTHONPATH"].split(os.pathsep) if variables.get("PYTHONPATH") else []
    ours = [shim, *after_it]
    _set(variables, "PYTHONPATH", os.pathsep.join([*ours, *(folder for folder in path if folder not in ours)]))
    if os.access(Path(ownership.NAME, "__init__.py"), os.F_OK):
        _warn(f"this folder holds a {ownership.NAME}, which its scripts and `python -m` find before anygemm's")


def _replace_hub_kernel(variables: dict[str, str], engine: Engine, kernel: HubKernel) -> None:
    entries = [entry for entry in variables.get("LOCAL_KERNELS", "").split(":") if entry]
    ours = f"{kernel.repository}={kernel.folder}"
    if any(entry.startswith(f"{kernel.repository}=") and entry != ours for entry in entries):
        _keep(variables, "LOCAL_KERNELS", f"{engine.name} loads that {kernel.repository} and not anygemm")
    else:
        _set(variables, "LOCAL_KERNELS", ":".join(dict.fromkeys([*entries, ours])))


def _share_the_cache(variables: dict[str, str]) -> None:
    """Engines move DeepGEMM's cache, and would miss the kernels that `anygemm warmup` left."""
    if variables.get("ANYGEMM_CACHE_DIR"):
        _keep(variables, "ANYGEMM_CACHE_DIR", None)
    elif why_unwritable(cache_dir()) is None:
        _set(variables, "ANYGEMM_CACHE_DIR", str(cache_dir().absolute()))


def _steer_engines(variables: dict[str, str], gpus: list[Device], skipped: NvccCheck | None) -> None:
    """The command may start any engine, so each is prepared for."""
    capability, is_tuned = _newest(gpus), {gpu.capability for gpu in gpus} == {90}
    for engine in ENGINES:
        if engine.environment.hub_kernel:
            _replace_hub_kernel(variables, engine, engine.environment.hub_kernel)
    if skipped is not None and skipped.obstacle(variables, capability):
        for name, value in skipped.passing_variables(variables).items():
            _set(variables, name, value)
    for engine in ENGINES:
        environment, name = engine.environment, engine.package
        obstacle = environment.nvcc.obstacle(variables, capability) if environment.nvcc else None
        has_plug_in = environment.plug_in is not None and _is_on(variables, environment.plug_in)  # It needs no nvcc.
        if obstacle and skipped is None and not has_plug_in and all(map(engine.accepts, gpus)):
            _warn(f"{name} {obstacle}, so it would run no GEMM on anygemm; to use it, add --skip-nvcc-check {name}")
        reaches_us = not obstacle and environment.has_default_switches(variables)
        for switch in environment.tuned_switches:
            _switch(variables, switch, needed=is_tuned and reaches_us)
        for switch in environment.default_switches:
            _switch(variables, switch, needed=False)


def _switch(variables: dict[str, str], switch: Switch, needed: bool) -> None:
    """Set the switch if it is needed and unset. A value of the user's is always kept."""
    if switch.name in variables:
        _keep(variables, switch.name, None if switch.agrees_with(variables[switch.name]) else switch.otherwise)
    elif needed:
        _set(variables, switch.name, switch.value)


def _set(variables: dict[str, str], name: str, value: str) -> None:
    variables[name] = value
    remark(f"anygemm: set {name}={shlex.quote(value)}")


def _keep(variables: dict[str, str], name: str, cost: str | None) -> None:
    kept = f"kept your {name}={shlex.quote(variables[name])}"
    if cost:
        _warn(f"{kept}, so {cost}")
    else:
        remark(f"anygemm: {kept}")


def _warn(text: str) -> None:
    remark(f"anygemm: warning: {text}", "yellow")


def _become(command: list[str], variables: dict[str, str]) -> None:
    """No process stays in between, so signals and the exit status are the command's own."""
    # Python ignores these, which the command would inherit.
    ignored = [getattr(signal, name) for name in ("SIGPIPE", "SIGXFSZ") if hasattr(signal, name)]
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in ignored}
    try:
        os.execvpe(command[0], command, variables)
    except (OSError, ValueError) as error:
        remark(f"error: run: cannot start {command[0]!r}: {getattr(error, 'strerror', error)}", "red")
        is_absent = isinstance(error, FileNotFoundError) or not command[0]
        raise Exit(127 if is_absent else 126) from error  # As a shell does, which sets it apart from a failed command.
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
