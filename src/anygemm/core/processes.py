"""Work in parallel processes, as a process compiles one kernel at a time. They end with their parent."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from typing import Any, TypeVar

from anygemm.core import worker
from anygemm.core.errors import AnygemmError

Result = TypeVar("Result")

_MAX_WORKERS = 16  # Each holds a copy of torch and of the compiler.


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_WORKERS)


def run_in_processes(
    function: Callable[..., Result], jobs: Iterable[Sequence[Any]], workers: int
) -> Generator[Future[Result], None, None]:
    """Call `function(*job)` for each job, and yield each as it ends. Leaving early stops the others."""
    context, exits = multiprocessing.get_context("spawn"), _ExitOnSignals()
    with contextlib.ExitStack() as stack:
        stack.enter_context(exits.installed())
        with _starting("Set TMPDIR to a temp folder that can be written and has room"):
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="anygemm-", ignore_cleanup_errors=True))
        with _starting("Their semaphores need room in /dev/shm"), _holding_interrupts():
            # Nothing is ever sent. Workers stop when our end closes, as it does even if we are killed.
            watched, lifeline = map(stack.enter_context, context.Pipe(duplex=False))
            pool = ProcessPoolExecutor(workers, context, worker.start, (watched, scratch))
        stack.callback(pool.shutdown, cancel_futures=True)
        others = set(multiprocessing.active_children())
        try:
            with _starting("Try fewer"), _holding_interrupts():
                futures = [pool.submit(worker.run, function, job) for job in jobs]
            with exits.at_once():
                yield from as_completed(futures)
        except BaseException:
            lifeline.close()
            for child in set(multiprocessing.active_children()) - others:
                child.terminate()  # One that is still importing does not watch its lifeline yet.
            raise


@contextlib.contextmanager
def _starting(remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AnygemmError(f"worker processes cannot start: {error}. {remedy}") from error


class _ExitOnSignals:
    """Unwind, so that the workers are gone before we are. A handler of the program's, or `nohup`, is respected.

    An exit would leave the pool half started or half stopped, so outside `at_once` it waits.
    """

    def __init__(self) -> None:
        self._pending: int | None = None
        self._is_immediate = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if is_main and hasattr(signal, name)]
        with contextlib.ExitStack() as stack:
            stack.callback(self._exit_if_signalled)
            for number in numbers:
                if signal.getsignal(number) == signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        try:
            self._is_immediate = True
            self._exit_if_signalled()
            yield
        finally:
            self._is_immediate = False

    def _handle(self, number: int, _frame: object) -> None:
        self._pending = number
        if self._is_immediate:
            self._exit_if_signalled()

    def _exit_if_signalled(self) -> None:
        if (number := self._pending) is not None:
            self._is_immediate, self._pending = False, None
            raise SystemExit(128 + number)


@contextlib.contextmanager
def _holding_interrupts() -> Iterator[None]:
    """New processes inherit the mask, so a terminal's signals spare the resource tracker and a starting worker."""
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGHUP])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield
