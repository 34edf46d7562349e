"""`anygemm run`."""

import os
import shlex
import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from anygemm.cli import engines, nvcc
from anygemm.cli.files import why_unwritable
from anygemm.cli.terminal import remark
from anygemm.compat import ownership
from anygemm.core.device import Device
from anygemm.core.errors import AnygemmError
from anygemm.runtime.disk_cache import cache_dir

HUB_REPOSITORY = "kernels-community/deep-gemm"
HUB_KERNEL = Path(__file__).parent / "hub_kernel"


def run(
    command: Annotated[list[str], Argument(metavar="COMMAND", help="The program and its arguments.")],
    skip_nvcc_check: Annotated[
        nvcc.Checker | None,
        Option(help="Get past this client's check for a CUDA toolkit, which anygemm does not need."),
    ] = None,
) -> None:
    """Start an engine with anygemm as its DeepGEMM: anygemm run -- vllm serve MODEL."""
    variables = dict(os.environ)  # Taken first, as torch adds its own when it looks at the GPUs.
    gpus = _look_at_gpus()
    _put_the_shim_first(variables)
    _share_the_cache(variables)
    if _should_replace(variables, gpus, skip_nvcc_check):
        _switch(variables, engines.REPLACE)
        _replace_the_hub_kernel(variables)
        passing = _face_nvcc_checks(variables, gpus or [], skip_nvcc_check)
        _steer_engines(variables, gpus or [], nvcc.Checker.VLLM in passing)
    else:
        _switch(variables, engines.REPLACE, needed=False)
    for caveat in filter(None, map(engines.caveat, gpus or [])):
        _warn(caveat)
    _become(command, variables)


def _look_at_gpus() -> list[Device] | None:
    try:
        return engines.identify_gpus()
    except Exception as error:  # noqa: BLE001 - torch raises several kinds, and the command may have another torch.
        _warn(f"cannot tell which GPUs these are ({error!r}), so only ANYGEMM_REPLACE=1 replaces a working DeepGEMM")
        return None


def _should_replace(variables: dict[str, str], gpus: list[Device] | None, skip: nvcc.Checker | None) -> bool:
    """Otherwise the shim serves only where no other DeepGEMM imports."""
    if engines.REPLACE.name in variables:
        return engines.REPLACE.agrees_with(variables[engines.REPLACE.name])
    if gpus is not None and not any(map(engines.is_blackwell, gpus)):
        return True
    # A DeepGEMM with no compiler does not work, and would fail on the stand-in that gets past the check.
    return skip is not None and nvcc.obstacle(skip, variables, _newest(gpus or [])) is not None


def _newest(gpus: list[Device]) -> int:
    return max((gpu.capability for gpu in gpus), default=0)


def _put_the_shim_first(variables: dict[str, str]) -> None:
    shim = str(ownership.SHIM_FOLDER)
    if os.pathsep in shim:
        raise AnygemmError(f"run: PYTHONPATH cannot hold {shim}; install anygemm in a path with no {os.pathsep!r}")
    path = variables["PYTHONPATH"].split(os.pathsep) if variables.get("PYTHONPATH") else []
    _set(variables, "PYTHONPATH", os.pathsep.join([shim, *(folder for folder in path if folder != shim)]))
    if os.access(Path(ownership.NAME, "__init__.py"), os.F_OK):
        _warn(f"this folder holds a {ownership.NAME}, which its scripts and `python -m` find before anygemm's")


def _replace_the_hub_kernel(variables: dict[str, str]) -> None:
    entries = [entry for entry in variables.get("LOCAL_KERNELS", "").split(":") if entry]
    ours = f"{HUB_REPOSITORY}={HUB_KERNEL}"
    if any(entry.startswith(f"{HUB_REPOSITORY}=") and entry != ours for entry in entries):
        _keep(variables, "LOCAL_KERNELS", f"transformers loads that {HUB_REPOSITORY} and not anygemm")
    else:
        _set(variables, "LOCAL_KERNELS", ":".join(dict.fromkeys([*entries, ours])))


def _share_the_cache(variables: dict[str, str]) -> None:
    """Engines move DeepGEMM's cache, and would miss the kernels that `anygemm warmup` left."""
    if variables.get("ANYGEMM_CACHE_DIR"):
        _keep(variables, "ANYGEMM_CACHE_DIR", None)
    elif why_unwritable(cache_dir()) is None:
        _set(variables, "ANYGEMM_CACHE_DIR", str(cache_dir().absolute()))


def _face_nvcc_checks(variables: dict[str, str], gpus: list[Device], skip: nvcc.Checker | None) -> list[nvcc.Checker]:
    """Return the clients whose check passes."""
    capability = _newest(gpus)
    if skip is not None and nvcc.obstacle(skip, variables, capability):
        for name, value in nvcc.passing_variables(skip, variables).items():
            _set(variables, name, value)
    obstacles = {checker: nvcc.obstacle(checker, variables, capability) for checker in nvcc.Checker}
    if skip is None and all(map(engines.is_accepted, gpus)):
        for checker, obstacle in obstacles.items():
            if obstacle:
                name = checker.value
                _warn(f"{name} {obstacle}, so it would run no GEMM on anygemm; to use it, add --skip-nvcc-check {name}")
    return [checker for checker, obstacle in obstacles.items() if obstacle is None]


def _steer_engines(variables: dict[str, str], gpus: list[Device], vllm_finds_nvcc: bool) -> None:
    """FlashInfer keeps small batches wherever they would not come to anygemm's tuned kernels instead."""
    is_tuned = all(gpu.capability == 90 for gpu in gpus)
    for gemms, small_batches, passes in zip(engines.GEMMS, engines.SMALL_BATCHES, (vllm_finds_nvcc, True), strict=True):
        _switch(variables, small_batches, is_tuned and passes and gemms.agrees_with(variables.get(gemms.name, "1")))
    for switch in engines.RIGHT_BY_DEFAULT:
        _switch(variables, switch, needed=False)


def _switch(variables: dict[str, str], switch: engines.Switch, needed: bool = True) -> None:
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
