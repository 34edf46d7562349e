"""The side of `run_in_processes` that runs in a worker: it stops when told, and leaves nothing behind."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn, TypeVar

Result = TypeVar("Result")

_GRACE_SECONDS = 5  # For a job in native code, which no signal handler interrupts.
_scratch = ""


class _Stopped(BaseException):
    """Unwinds a job, so that it removes the files that it was writing."""


def start(lifeline: Connection, scratch: str) -> None:
    """`scratch` takes the temporary files, which compilers do not remove when they are interrupted."""
    global _scratch
    _scratch = os.environ["TMPDIR"] = tempfile.tempdir = scratch
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # So that one signal ends this process and the compilers that it runs.
    signal.signal(signal.SIGTERM, _end)
    if wait([lifeline], timeout=0):
        _end()
    threading.Thread(target=_watch, args=(lifeline,), daemon=True).start()


def run(function: Callable[..., Result], job: Sequence[Any]) -> Result:
    try:
        signal.signal(signal.SIGTERM, _unwind)
        return function(*job)
    finally:
        if signal.signal(signal.SIGTERM, _end) is signal.SIG_IGN:  # `_unwind` ran, whatever the job then caught.
            _end()


def _watch(lifeline: Connection) -> None:
    wait([lifeline])
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    _end()


def _unwind(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one would interrupt the job's clean-up.
    raise _Stopped


def _end(*_: object) -> NoReturn:
    shutil.rmtree(_scratch, ignore_errors=True)  # Once one worker ends, the pool ends the others.
    if hasattr(os, "killpg"):
        with contextlib.suppress(OSError):
            os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
