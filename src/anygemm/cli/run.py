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
    _come_first(variables)
    _share_the_cache(variables)
    passing = _face_nvcc_checks(variables, gpus, skip_nvcc_check)
    _steer_engines(variables, gpus, nvcc.Checker.VLLM in passing)
    for caveat in filter(None, map(engines.caveat, gpus)):
        _warn(caveat)
    is_sglang = any(Path(word).name.partition(".")[0] == "sglang" for word in command)
    if is_sglang and not any("--moe-runner-backend" in word for word in command):
        _warn("SGLang keeps its experts from anygemm unless it has --moe-runner-backend deep_gemm or uses DeepEP")
    _become(command, variables)


def _look_at_gpus() -> list[Device]:
    try:
        return engines.identify_gpus()
    except Exception as error:  # noqa: BLE001 - torch raises several kinds, and the command may have another torch.
        _warn(f"cannot tell which GPUs these are ({error!r})")
        return []


def _come_first(variables: dict[str, str]) -> None:
    shim = str(ownership.SHIM_FOLDER)
    if os.pathsep in shim:
        raise AnygemmError(f"run: PYTHONPATH cannot hold {shim}; install anygemm in a path with no {os.pathsep!r}")
    path = variables["PYTHONPATH"].split(os.pathsep) if variables.get("PYTHONPATH") else []
    _set(variables, "PYTHONPATH", os.pathsep.join([shim, *(folder for folder in path if folder != shim)]))
    _switch(variables, engines.REPLACE)
    if os.access(Path(ownership.NAME, "__init__.py"), os.F_OK):
        _warn(f"this folder holds a {ownership.NAME}, which its scripts and `python -m` find before anygemm's")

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
    capability = max((gpu.capability for gpu in gpus), default=0)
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
    """Where an engine will refuse DeepGEMM, insisting on it would only stop a model that runs without."""
    accepted = all(map(engines.is_accepted, gpus))
    _switch(variables, engines.VLLM_GEMMS, accepted and vllm_finds_nvcc)
    for switch in (engines.APHRODITE_GEMMS, *engines.SMALL_BATCHES):
        _switch(variables, switch, accepted)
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
