"""Real processes as ranks. A set starts once and then runs one function after another.

    with Ranks(4) as ranks:
        results = ranks.run(function, *arguments, size=2)

`function(group, *arguments)` runs on the first `size` ranks, with a process group of those. It must be at the top level
of a file under tests/, which each rank loads. Arguments and results are pickled. All ranks share GPU 0 if there is one,
and there a change of size starts them anew.
"""

import atexit
import contextlib
import functools
import gc
import multiprocessing
import os
import pickle
import runpy
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from anygemm.runtime.backends import is_interpreting

TIMEOUT = 90  # Seconds for one function, in which a rank may have to compile its kernels.
# Imported once, in the process that all ranks are forked from.
PRELOADED = [
    "anygemm",
    "pytest",
    "torch.distributed._symmetric_memory",
    "triton.language",
    "triton.runtime.interpreter",
    *([] if torch.cuda.is_available() else ["torch._dynamo"]),  # Nothing may touch a GPU before the fork.
]


class Ranks(contextlib.AbstractContextManager):
    def __init__(self, count, backend="gloo"):
        self.count, self._backend, self._processes = count, backend, []

    def run(self, function, *arguments, size=None, timeout=TIMEOUT):
        """Each rank's result, or None for one that exits with status 0. After an error, the ranks start anew."""
        size, deadline, results = size or self.count, time.monotonic() + timeout, {}
        # Torch 2.11 pairs up symmetric memory by a count for each process, so on a GPU none may sit out.
        needed = size if torch.cuda.is_available() else self.count
        if len(self._processes) != needed:
            self.close()
            self._start(needed)
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes[:size])}
        try:
            for pipe in waiting:
                pipe.send((function.__code__.co_filename, function.__name__, size, pickle.dumps(arguments)))
            while waiting:
                ready = wait(waiting, max(deadline - time.monotonic(), 0))
                assert ready, f"ranks {list(waiting.values())} did not finish in {timeout} s"
                rank = waiting.pop(ready[0])
                results[rank] = self._receive(rank)
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in range(size)]

    def close(self):
        if self._processes:
            for process in self._processes:
                process.kill()
                process.join()
            self._processes = []
            self._folder.cleanup()

    def __exit__(self, *_):
        self.close()

    def _start(self, count):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self._folder, self._pipes = tempfile.TemporaryDirectory(), []
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, count, self._backend, self._folder.name, dict(os.environ)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _receive(self, rank):
        try:
            error, result = pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, ConnectionError):
            self._processes[rank].join()
            assert self._processes[rank].exitcode == 0, f"rank {rank} ended with {self._processes[rank].exitcode}"
            return None
        assert error is None, f"on rank {rank}:\n{error}"
        return result


@contextlib.contextmanager
def four_ranks():
    """On the CPU they last for the session, with all that they have imported. On a GPU they must free its memory."""
    try:
        yield _session_ranks()
    finally:
        if torch.cuda.is_available():
            _session_ranks().close()


@functools.cache
def _session_ranks():
    ranks = Ranks(4)
    atexit.register(ranks.close)
    return ranks


def _serve(pipe, rank, count, backend, folder, environment):
    gc.freeze()  # A collection would walk, and so copy, all that was preloaded.
    os.environ.clear()
    os.environ.update(environment)
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if is_interpreting():
        import interpreter

        interpreter.hasten()
    if torch.cuda.is_available():
        torch.cuda.set_device(0)
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, count, rank)
    groups = {size: dist.new_group(list(range(size)), timeout) for size in range(1, count)} | {count: dist.group.WORLD}
    load = functools.cache(runpy.run_path)
    with contextlib.suppress(EOFError):
        while True:
            path, name, size, arguments = pipe.recv()
            try:
                reply = None, load(path)[name](groups[size], *pickle.loads(arguments))
            except BaseException:  # noqa: BLE001 (pytest's failures are no Exceptions)
                reply = traceback.format_exc(), None
            pipe.send_bytes(pickle.dumps(reply))
