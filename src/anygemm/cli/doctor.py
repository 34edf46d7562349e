"""`anygemm doctor`."""

import contextlib
import math
import os
import platform
from collections.abc import Iterator
from typing import Annotated

import torch
from typer import Option

import anygemm
from anygemm.bench.report import installed_version, summarize, triton_version
from anygemm.cli import selftest
from anygemm.cli.gpus import identify_gpus
from anygemm.cli.layers import print_layers
from anygemm.cli.memory import print_memory
from anygemm.cli.model import (
    MODEL_OPTION,
    ExpertRanks,
    Targets,
    TensorRanks,
    chosen_devices,
    print_heading,
    visible_gpus,
)
from anygemm.cli.prediction import takes_attention, under_plug_in, untried
from anygemm.cli.terminal import say
from anygemm.core.device import TARGETS
from anygemm.core.errors import bad_argument
from anygemm.engines import serving
from anygemm.engines.ownership import describe_owner
from anygemm.engines.vllm.stock_kernels import has_own_attention
from anygemm.models.checkpoint import read_checkpoint
from anygemm.models.layers import Model, is_unquantised
from anygemm.models.rank import describe_rank
from anygemm.runtime.backends import describe_device
from anygemm.runtime.disk_cache import cache_dir, why_unwritable

_MEMORY_HELP = "A GPU's memory in GiB, if it is not that of the target or of the visible GPU."


def doctor(
    model: Annotated[str | None, MODEL_OPTION] = None,
    tp: TensorRanks = 1,
    ep: ExpertRanks = 1,
    target: Targets = None,
    memory: Annotated[float | None, Option(metavar="GIB", help=_MEMORY_HELP)] = None,
) -> None:
    """Test this installation on every device, or tell what runs each layer of a model, and whether it fits."""
    if memory is not None and not 0 < memory < math.inf:
        raise bad_argument("doctor", "--memory", "be a number above 0", memory)
    if model is not None:
        _check_model(model, tp, ep, target, memory)
    elif tp > 1 or ep > 1 or target or memory:
        raise anygemm.AnygemmError("doctor: --tp, --ep, --target and --memory need --model")
    else:
        _check_installation()


def _check_model(name: str, tp: int, ep: int, targets: list[str] | None, memory: float | None) -> None:
    gpus, checkpoint = chosen_devices("doctor", targets), read_checkpoint(name)
    model, failed = describe_rank(checkpoint, tp, ep), dict[str, None]()
    print_heading(checkpoint, model)
    for device in gpus or [describe_device(torch.device("cpu"))]:
        failed |= dict.fromkeys(print_layers(model, device))
        print_memory(checkpoint, model, device, memory)
    served = under_plug_in(model, gpus or [TARGETS["sm90"]])
    for note in filter(None, [*map(serving.gpu_caveat, gpus), untried(model, gpus), *_split_caveats(model, served)]):
        say(f"\n{note}.", "yellow")
    say("" if gpus else "\nThere is no GPU here. To plan for one, add --target, such as --target sm90.")
    without_attention = [gpu for gpu in gpus if not (takes_attention(model, gpu) or has_own_attention(model, gpu))]
    faults = serving.obstacles(served, without_attention)
    if failed:
        faults.insert(0, f"anygemm cannot run this model's {', '.join(failed)}")
    elif faults:
        say("Every layer runs through anygemm's native interface.")
    if faults:
        raise anygemm.AnygemmError(f"doctor: {'; '.join(faults)}")
    if any(map(is_unquantised, model.layers)):
        say("An engine keeps unquantised weights on its own kernels. They reach ours only after anygemm.quantize.")
    say("Every layer has a back end.", "green")


def _split_caveats(model: Model, served: Model) -> Iterator[str | None]:
    if restated := [layer.name for layer in model.layers if layer not in served.layers]:
        yield (
            f"This split ends inside the scale blocks of {', '.join(restated)}. "
            "vLLM loads them through anygemm's plug-in; without it, an engine may not start"
        )
    yield serving.split_caveat(served)
    if 1 < model.ep < model.tp:
        yield "vLLM does not have this split: its expert parallelism spans all ranks, so --ep is at least --tp"


def _check_installation() -> None:
    gpus = visible_gpus()
    variables = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("ANYGEMM_")]
    facts = {
        "anygemm": anygemm.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, built for {_torch_platform()}",
        "Triton": triton_version(),
        "cuda-bindings": installed_version("cuda-bindings"),
        "GPUs": str(len(gpus) or "none that torch can use"),
        "settings": " ".join(variables) or "none in the environment",
        "cache": _describe_cache(),
        "deep_gemm": describe_owner(),
    }
    for name, fact in facts.items():
        say(f"{name:<15}{fact}")
    for caveat in filter(None, map(serving.gpu_caveat, identify_gpus())):
        say(f"{'engines':<15}{caveat}", "yellow")

    failures = sum(map(_test_device, gpus))
    # A back end that is forced for the GPUs says nothing about the CPU.
    with anygemm.override(backend=None) if gpus else contextlib.nullcontext():
        failures += _test_device(torch.device("cpu"))
    say()
    if failures:
        raise anygemm.AnygemmError(f"doctor: {failures} of the checks failed")
    say("All checks passed.", "green")


def _torch_platform() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"


def _describe_cache() -> str:
    folder = cache_dir()
    sizes = []
    with contextlib.suppress(OSError):
        sizes = [path.stat().st_size for path in folder.glob("*.kernel")]
    access = "writable"
    if reason := why_unwritable(folder):
        access = f"not writable ({reason}), so each process compiles anew; set ANYGEMM_CACHE_DIR"
    return f"{folder}: {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB, {access}"


def _test_device(device: torch.device) -> int:
    """Print each operation's back end and verdict, and count the failures."""
    try:
        say(f"\n{_describe(device)}", "bold")
        checks = selftest.checks(device)
    except Exception as error:  # noqa: BLE001 - a broken installation raises anything.
        say(f"  FAILED  {device}: {summarize(error)}", "red")
        return 1
    return sum(not _passes(check) for check in checks)


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    card, memory = describe_device(device), torch.cuda.get_device_properties(device).total_memory
    arch = f"SM{card.arch}" if card.kind == "nvidia" else card.arch
    return f"{device}: {card.name}, {arch}, {card.sms} SMs, {memory / 2**30:.0f} GiB"


def _passes(check: selftest.Check) -> bool:
    findings, passed = [], False
    try:
        explanation = anygemm.explain(check.operation, *check.arguments)
        findings += [f"{explanation.backend} ({explanation.reason})", *explanation.warnings]
        passed = check.is_right(check.operation(*check.arguments))
        findings += [] if passed else ["the result differs from the reference"]
    except Exception as error:  # noqa: BLE001 - a broken installation raises anything.
        findings.append(summarize(error))
    say(f"  {'ok' if passed else 'FAILED':<8}{check.name:<18}  {'; '.join(findings)}", None if passed else "red")
    return passed
