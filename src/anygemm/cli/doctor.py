"""`anygemm doctor`."""

import contextlib
import os
import platform
import tempfile

import torch

import anygemm
from anygemm.bench.report import installed_version, summarize, triton_version
from anygemm.cli import selftest
from anygemm.cli.terminal import say
from anygemm.compat.ownership import describe_owner
from anygemm.runtime.backends import describe_device
from anygemm.runtime.disk_cache import cache_dir


def doctor() -> None:
    """Report on this installation and test every device. Exits with 1 if a test fails."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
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
    try:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
        with tempfile.TemporaryFile(dir=nearest):
            access = "writable"
    except OSError as error:
        access = f"not writable ({error.strerror}), so each process compiles anew; set ANYGEMM_CACHE_DIR"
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
    say(f"  {'ok' if passed else 'FAILED':<8}{check.name:<18}{'; '.join(findings)}", None if passed else "red")
    return passed
