"""Compilation runs in child processes, as this one may have Triton's interpreter switched on."""

import os
import shutil
from pathlib import Path

import pytest

import anygemm
from anygemm.runtime import disk_cache
from children import forks_of_torch

SOURCE, TESTS = Path(anygemm.__file__).parent, Path(__file__).parents[1]
KERNELS = "formats/backends/portable/device/kernels.py"
COMPILE = """
import hashlib, anygemm, planning
from anygemm.runtime import compiler
real, compiled = compiler._compile, []
compiler._compile = lambda *args: compiled.append(1) or real(*args)
plan = planning.plan(anygemm.quantize, planning.empty(4, 128))
assert compiler.compile_call(plan.steps[0], plan.device).code.startswith(b"\\x7fELF")
print("compiled" if compiled else "cached")
"""
COMPILE_AHEAD = """
import threading, torch, anygemm, planning
from anygemm.runtime import compiler
plans = [planning.plan(anygemm.quantize, planning.empty(4, 128, dtype=d)) for d in (torch.float32, torch.half)]
calls, device = [plan.steps[0] for plan in plans], plans[0].device
compiler.compile_ahead([calls[0]._replace(kernel="anygemm:absent"), *calls, *calls], device)
assert threading.active_count() == 1
alone, compiler._compile = [compiler._compile(call, device) for call in calls], None
same = [compiler.compile_call(call, device) for call in calls] == alone
compiler.compile_call = lambda call, _: print(call.name, "was tried again")
compiler.compile_ahead([calls[0]._replace(kernel="anygemm:absent"), *calls], device)
print(same)
"""


@pytest.fixture(scope="module")
def run():
    """What a script prints in each of `count` processes."""

    def outputs(source=SOURCE, script=COMPILE, count=1, **variables):
        unset = ("TRITON_INTERPRET", "ANYGEMM_CACHE_DIR", "DG_JIT_CACHE_DIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR")
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        variables["PYTHONPATH"] = os.pathsep.join([str(source.parent), str(TESTS)])
        return fork([script] * count, environment | {name: str(value) for name, value in variables.items()})

    with forks_of_torch() as fork:
        yield outputs


def test_racing_processes_leave_one_file_that_survives_a_move(run, tmp_path):
    assert "compiled" in run(count=4, ANYGEMM_CACHE_DIR=tmp_path / "cache")
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".kernel"]

    moved, cache = shutil.copytree(SOURCE, tmp_path / "prefix/anygemm"), (tmp_path / "cache").rename(tmp_path / "moved")
    assert run(moved, ANYGEMM_CACHE_DIR=cache) == ["cached"]
    with (moved / KERNELS).open("a") as kernels:
        kernels.write("# Edited.\n")
    assert run(moved, ANYGEMM_CACHE_DIR=cache) == ["compiled"]


def test_an_upgrade_under_a_running_process_caches_no_kernel_under_either_key(run, tmp_path):
    live = shutil.copytree(SOURCE, tmp_path / "prefix/anygemm")
    upgrade = f"import anygemm; open({str(live / KERNELS)!r}, 'a').write('# Upgraded.')"
    assert run(live, upgrade + COMPILE, ANYGEMM_CACHE_DIR=tmp_path / "cache") == ["compiled"]
    assert not (tmp_path / "cache").exists()


def test_a_temporary_folder_that_takes_no_file_is_named(run, tmp_path):
    """A limit on the size of files fails writes as a full disk does."""
    script = """
import resource, sys, anygemm, planning
from anygemm.runtime import compiler
plan = planning.plan(anygemm.quantize, planning.empty(4, 128))
sys.dont_write_bytecode = True  # Python would keep a cut-off file, which breaks every later import.
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
try:
    compiler.compile_call(plan.steps[0], plan.device)
except anygemm.AnygemmError as error:
    print(error)
"""
    (said,) = run(script=script, TMPDIR=tmp_path, ANYGEMM_CACHE_DIR=tmp_path / "cache")
    assert f"the temporary folder {tmp_path} cannot be written" in said


def test_compiling_needs_no_home_and_no_program_on_the_path(run, tmp_path):
    (tmp_path / "file").touch()  # Not even root can make a folder inside a file.
    assert run(HOME=tmp_path / "file", PATH=tmp_path) == ["compiled"]


@pytest.mark.parametrize("folder", ["cache", "file/cache"])
def test_kernels_compiled_side_by_side_are_the_same_and_are_kept_even_with_no_disk(run, tmp_path, folder):
    (tmp_path / "file").touch()
    assert run(script=COMPILE_AHEAD, ANYGEMM_CACHE_DIR=tmp_path / folder) == ["True"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b + b"\0"])
def test_a_damaged_file_is_a_miss_and_is_replaced(cache, damage):
    disk_cache.write("key", b"machine code")
    (path,) = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert disk_cache.read("key") is None
    disk_cache.write("key", b"machine code")
    assert disk_cache.read("key") == b"machine code"


def test_the_least_recently_used_kernels_make_room_and_no_other_file_does(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    keys = [f"gemm-{number:032x}" for number in range(4)]
    for name in ("notes.kernel", f"{keys[0]}.{'f' * 32}.tmp"):
        (cache / name).write_bytes(bytes(5000))
        os.utime(cache / name, (0, 0))
    for age, key in enumerate(keys[:3], 1):
        disk_cache.write(key, bytes(1000))
        os.utime(cache / f"{key}.kernel", (age, age))
    assert disk_cache.read(keys[0])
    disk_cache.write(keys[3], bytes(1000))
    assert {path.name for path in cache.iterdir()} == {f"{name}.kernel" for name in ("notes", keys[0], *keys[2:])}


def test_an_engine_that_moves_deepgemms_cache_finds_the_kernels_of_warmup(tmp_path, monkeypatch):
    for name in ("ANYGEMM_CACHE_DIR", "DG_JIT_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    disk_cache.write("key", b"machine code")
    monkeypatch.setenv("DG_JIT_CACHE_DIR", str(tmp_path / "engine"))
    assert disk_cache.read("key") == b"machine code"


def test_a_file_under_another_name_is_a_miss(cache):
    disk_cache.write("key", b"machine code")
    (cache / "key.kernel").rename(cache / "other.kernel")
    assert disk_cache.read("other") is None


def test_a_full_disk_leaves_nothing_behind(cache, monkeypatch):
    def fill(path, content):
        path.touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    disk_cache.write("key", b"machine code")
    assert list(cache.iterdir()) == []


def test_the_folder_is_read_from_the_environment_at_each_use(monkeypatch):
    for name in ("ANYGEMM_CACHE_DIR", "DG_JIT_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert disk_cache.cache_dir() == Path.home() / ".cache/anygemm"
    for name, expected in [("XDG_CACHE_HOME", "anygemm"), ("DG_JIT_CACHE_DIR", "anygemm"), ("ANYGEMM_CACHE_DIR", "")]:
        monkeypatch.setenv(name, f"/{name}")
        assert disk_cache.cache_dir() == Path("/", name, expected)


def test_a_user_with_no_home_gets_no_folder_named_tilde(tmp_path, monkeypatch):
    for name in ("ANYGEMM_CACHE_DIR", "DG_JIT_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", str)
    monkeypatch.chdir(tmp_path)
    disk_cache.write("key", b"machine code")
    assert (disk_cache.read("key"), list(tmp_path.iterdir())) == (None, [])
