"""For tests that start Python again."""

import contextlib
import io
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

TIMEOUT = 300
# A first line for a short script. Collecting garbage among torch's objects takes a quarter of its time.
FEWER_COLLECTIONS = "import atexit, gc; gc.set_threshold(1_000_000); atexit.register(gc.freeze)\n"


@contextlib.contextmanager
def forks_of_torch():
    """A function that runs scripts side by side and returns what each prints. It imports torch only once.

    Each has a new process with the given environment, in which neither anygemm nor Triton has been imported.
    """
    start = FEWER_COLLECTIONS + "import torch"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, (start, {})) as warm:
        yield lambda scripts, environment: warm.submit(_fork_each, scripts, environment).result()


def _fork_each(scripts, environment):
    with multiprocessing.get_context("fork").Pool(len(scripts), maxtasksperchild=1) as pool:
        return pool.starmap_async(_execute, [(script, environment) for script in scripts], chunksize=1).get(TIMEOUT)


def _execute(script, environment):
    assert not {"anygemm", "triton"} & sys.modules.keys()
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0], tempfile.tempdir = environment["PYTHONPATH"].split(os.pathsep), None
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(script, {})
    return output.getvalue().strip()
