"""`anygemm warmup`."""

import contextlib
import time
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Annotated

from typer import Option

from anygemm.cli.layers import refusal
from anygemm.cli.model import MODEL_OPTION, ExpertRanks, Targets, TensorRanks, chosen_devices, print_heading
from anygemm.cli.prediction import plug_in_kernels
from anygemm.cli.terminal import say, tracked
from anygemm.core import settings
from anygemm.core.device import TARGETS, Device
from anygemm.core.errors import AnygemmError
from anygemm.core.processes import default_workers, run_in_processes
from anygemm.models.checkpoint import read_checkpoint
from anygemm.models.layers import Model, is_unquantised, weights_of
from anygemm.models.planning import Kernels, kernels_of
from anygemm.models.rank import describe_rank
from anygemm.models.warmup import serving_calls
from anygemm.runtime import disk_cache
from anygemm.runtime.backends import is_installed, is_interpreting
from anygemm.runtime.disk_cache import why_unwritable
from anygemm.runtime.kernels import KernelCall

# Tiles depend on the SM count, so a --target also covers other cards of its architecture: A30, A40, L4, H20 and more.
_OTHER_SM_COUNTS = {80: (56,), 86: (82, 84), 89: (34, 58, 128), 90: (78, 114), 120: (36, 188)}
_JOBS_HELP = "Compile in this many processes. By default one a core, up to 16."


def warmup(
    model: Annotated[str, MODEL_OPTION],
    tp: TensorRanks = 1,
    ep: ExpertRanks = 1,
    target: Targets = None,
    deterministic: Annotated[bool, Option("--deterministic", help="Turn deterministic mode on.")] = False,
    jobs: Annotated[int | None, Option(min=1, metavar="N", help=_JOBS_HELP)] = None,
) -> None:
    """Compile every kernel that serving a model needs into the cache. With --target, no GPU is needed."""
    started, folder = time.monotonic(), disk_cache.cache_dir()
    devices, checkpoint = chosen_devices("warmup", target), read_checkpoint(model)
    described = describe_rank(checkpoint, tp, ep)
    _check_can_compile(devices, folder)
    print_heading(checkpoint, described)
    for layer in described.layers:
        if reason := refusal(layer):
            say(f"No kernels for {layer.name}: {reason}.", "yellow")
    with settings.scoped(deterministic=True) if deterministic else contextlib.nullcontext():
        kernels = _plan(described, [card for device in devices for card in _cards(device, bool(target))])
    if not kernels:
        raise AnygemmError("warmup: no layer of this model runs on a kernel of ours, so there is nothing to compile")
    new, cards = _compile_missing(kernels, jobs or default_workers()), ", ".join(device.name for device in devices)
    say(
        f"{len(kernels)} kernels for {cards} are in {folder}: {new} new, in {time.monotonic() - started:.0f} s.",
        "green",
    )


def _check_can_compile(devices: list[Device], folder: Path) -> None:
    if not devices:
        raise AnygemmError(f"warmup: there is no GPU, so name one with --target: {', '.join(TARGETS)}")
    if any(device.kind == "amd" for device in devices):
        raise AnygemmError("warmup: on AMD, Triton compiles each kernel at first use and never reads anygemm's cache")
    if not is_installed("triton"):
        raise AnygemmError("warmup: Triton is not installed. Install the release that will serve the model")
    if is_interpreting():
        raise AnygemmError("warmup: TRITON_INTERPRET is set, and the interpreter compiles nothing")
    if settings.current().backend == "reference":
        raise AnygemmError("warmup: the reference back end is forced, and it has no kernels")
    if reason := why_unwritable(folder):
        raise AnygemmError(f"warmup: cannot write the cache {folder}: {reason}. Set ANYGEMM_CACHE_DIR")


def _cards(device: Device, is_target: bool) -> list[Device]:
    others = _OTHER_SM_COUNTS.get(device.capability, ()) if is_target else ()
    return [device, *(device._replace(sms=sms) for sms in others)]


def _plan(model: Model, devices: list[Device]) -> Kernels:
    kernels: Kernels = {}
    # A checkpoint with no quantised weight may be quantised as it loads. In any other, floats stay as they are.
    is_quantised = any(weight.storage.is_quantised for layer in model.layers for weight in weights_of(layer))
    layers = [layer for layer in model.layers if not (refusal(layer) or (is_quantised and is_unquantised(layer)))]
    work = [(layer, device) for device in devices for layer in layers]
    for layer, device in tracked(work, "planning", len(work)):
        kernels |= kernels_of(serving_calls(layer, model.dtype, device), device)
        kernels |= plug_in_kernels(layer, model, device)
    return kernels


def _compile_missing(kernels: Kernels, workers: int) -> int:
    """Compile the kernels that the cache lacks, and return their number."""
    from anygemm.runtime.compiler import is_cached  # It imports Triton.

    missing = [kernel for kernel in kernels.values() if not is_cached(*kernel)]
    if not missing:
        return 0
    workers = min(workers, len(missing))
    try:
        with contextlib.closing(run_in_processes(_compile_and_save, missing, workers)) as jobs:
            for job in tracked(jobs, f"compiling in {workers} processes", len(missing)):
                job.result()
    except BrokenExecutor as error:
        raise AnygemmError("warmup: a compiling process died, perhaps out of memory; lower --jobs") from error
    return len(missing)


def _compile_and_save(call: KernelCall, device: Device) -> None:
    """A server can ignore a failed write to the cache, but for `warmup` it is an error."""
    from anygemm.runtime.compiler import compile_call, is_cached

    compile_call(call, device)
    if not is_cached(call, device):
        folder = disk_cache.cache_dir()
        raise AnygemmError(f"warmup: a kernel was not saved in {folder}: {why_unwritable(folder) or 'it may be full'}")
