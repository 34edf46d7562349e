"""Processes that start together on an empty kernel cache, one of which is killed halfway through a write."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import anygemm

RACER = """
import os, pathlib, signal, sys
import torch
import anygemm, oracle, planning
from anygemm.runtime import compiler, disk_cache

def die_halfway(path, content):
    with path.open("wb") as file:
        file.write(content[: len(content) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

role, compiled, real = sys.argv[1], [], compiler._compile
compiler._compile = lambda *args: compiled.append(1) or real(*args)
if role == "victim":
    pathlib.Path.write_bytes = die_halfway
    disk_cache.read = lambda key: None  # It must write even if another has won already.
x = oracle.random_values((4, 128), "cuda" if torch.cuda.is_available() else "cpu")
print("ready", flush=True)
sys.stdin.read()
if x.is_cuda:
    oracle.assert_within(oracle.exact_values(anygemm.quantize(x), (1, 128)), x.double(), x.abs() / 15 + 1e-4)
else:
    plan = planning.plan(anygemm.quantize, x)
    assert compiler.compile_call(plan.steps[0], plan.device).code.startswith(b"\\x7fELF")
print("compiled" if compiled else "cached")
"""


def start(role, cache):
    paths = Path(anygemm.__file__).parents[1], Path(__file__).parents[1], os.environ.get("PYTHONPATH", "")
    environment = os.environ | {"ANYGEMM_CACHE_DIR": str(cache), "PYTHONPATH": os.pathsep.join(map(str, paths))}
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, "-c", RACER, role]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def finish(racer):
    """Its exit status and last word."""
    with racer:
        return racer.wait(timeout=300), racer.stdout.read().strip()


def test_sixteen_processes_race_and_one_dies_in_its_write(tmp_path, is_full):
    roles = ["victim", *["racer"] * (15 if is_full else 1), "latecomer"]
    victim, *racers, latecomer = everyone = [start(role, tmp_path) for role in roles]
    try:
        assert [process.stdout.readline() for process in everyone] == ["ready\n"] * len(everyone)
        for process in (victim, *racers):
            process.stdin.close()
        assert finish(victim) == (-signal.SIGKILL, "")
        outcomes = set(map(finish, racers))
        assert outcomes - {(0, "cached")} == {(0, "compiled")}
        assert sorted(path.suffix for path in tmp_path.iterdir()) == [".kernel", ".tmp"]
        latecomer.stdin.close()
        assert finish(latecomer) == (0, "cached")
    finally:
        for process in everyone:
            process.kill()
