"""Workers end with their parent, and leave no files."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import anygemm
from anygemm.core import processes

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and process groups")

# Each job acts as a compiler does: it has a temporary file, a draft in the cache and a child of its own.
PROGRAM = f"""
import contextlib, os, pathlib, signal, subprocess, sys, tempfile, types
from concurrent.futures import ProcessPoolExecutor

sys.modules["anygemm"] = types.ModuleType("anygemm")  # Without its __init__, which takes seconds to import torch.
sys.modules["anygemm"].__path__ = [{str(Path(anygemm.__file__).parent)!r}]
from anygemm.core.processes import run_in_processes

def job(seconds):
    draft = pathlib.Path("cache", str(os.getpid()))
    try:
        draft.touch()  # In here, as the job may be stopped the moment that it exists.
        tempfile.mkstemp()
        child = subprocess.Popen(["sleep", seconds])
        os.write(1, b"%d\\n" % os.getpid())
        child.wait()
    finally:
        draft.unlink(missing_ok=True)

def signalled(method):
    def call(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)  # Its handler runs before this returns.
        result = method(*arguments, **options)
        os.write(1, b"completed\\n")
        return result
    return call

if __name__ == "__main__":
    for name in os.environ.get("SIGNAL_IN", "").split():
        setattr(ProcessPoolExecutor, name, signalled(getattr(ProcessPoolExecutor, name)))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Whatever the test's runner ignores.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        # Left to its finaliser, the generator would print and swallow an exit that a signal raises as it closes.
        with contextlib.closing(run_in_processes(job, [[seconds] for seconds in sys.argv[1:]], 2)) as jobs:
            next(jobs)
    except KeyboardInterrupt:
        sys.exit(130)
    except RuntimeError as error:
        sys.exit(type(error).__name__)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    for name in ("cache", "temp"):
        (tmp_path / name).mkdir()
    options = {"cwd": tmp_path, "start_new_session": True}
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return lambda *seconds: subprocess.Popen([sys.executable, "program.py", *seconds], **options, **pipes)


def finish(parent, folder):
    """The pipes close only when every worker and every child of one has ended."""
    _, errors = parent.communicate(timeout=100)
    assert list(folder.glob("*/*")) == []
    return errors


@pytest.mark.parametrize("send", ["kill", "killpg"])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGKILL"])
def test_workers_end_with_their_parent(start, tmp_path, name, send):
    parent, number = start(*["300"] * 5), getattr(signal, name)
    assert parent.stdout.readline() != parent.stdout.readline()  # Both are at work.
    getattr(os, send)(parent.pid, number)
    errors = finish(parent, tmp_path)
    if name == "SIGKILL":
        assert parent.returncode == -number
    else:
        assert (parent.returncode, errors) == (128 + number, "")


def test_leaving_early_stops_the_other_jobs(start, tmp_path):
    parent = start("0", "300", "300", "300")
    assert (finish(parent, tmp_path), parent.returncode) == ("", 0)


@pytest.mark.parametrize("steps", ["submit", "shutdown", "submit shutdown"])
def test_a_signal_waits_while_the_pool_starts_or_stops(start, tmp_path, monkeypatch, steps):
    monkeypatch.setenv("SIGNAL_IN", steps)
    parent = start("0")
    output, errors = parent.communicate(timeout=100)
    assert (parent.returncode, errors, output.count("completed")) == (128 + signal.SIGTERM, "", len(steps.split()))
    assert list(tmp_path.glob("*/*")) == []


def test_a_service_manager_may_signal_the_workers_too(start, tmp_path):
    parent = start("300", "300")
    workers = [int(parent.stdout.readline()) for _ in range(2)]
    os.kill(workers[0], signal.SIGTERM)
    parent.terminate()
    assert "Traceback" not in finish(parent, tmp_path)


def test_an_unusable_temp_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(anygemm.AnygemmError, match=f"{tmp_path}/missing.*Set TMPDIR"):
        next(processes.run_in_processes(print, [()], 1))


def test_no_room_for_semaphores_is_named(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(processes, "ProcessPoolExecutor", full)
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(anygemm.AnygemmError, match=r"No space left on device.*/dev/shm"):
        next(processes.run_in_processes(print, [()], 1))
    assert signal.getsignal(signal.SIGTERM) == before
