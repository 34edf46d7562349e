"""The engines' own wrapper modules, each in a process of its own. `client.py` checks the results of their calls."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

CLIENT = Path(__file__).with_name("client.py")
OURS = {"library": "anygemm.compat", "enabled": True}
RUN = ("env", "ANYGEMM_REPLACE=1", sys.executable, "-m", "anygemm", "run")  # It sees no GPU to decide by.


@pytest.fixture
def start(unpacked, tmp_path):
    """Runs the client with no GPU and no CUDA toolkit, and gives its report."""

    def run(engine, bundled="as it is", launcher=()):
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("ANYGEMM_", "DG_JIT"))}
        path = [unpacked / engine, unpacked / "libraries", CLIENT.parents[1], tmp_path / "site"]
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "CUDA_VISIBLE_DEVICES": ""}
        variables |= dict.fromkeys(("HOME", "XDG_CACHE_HOME", "CUDA_HOME"), str(tmp_path))
        variables.pop("TRITON_INTERPRET", None)
        command = [*launcher, sys.executable, CLIENT, engine, bundled]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.mark.parametrize("engine", ["vllm", "aphrodite"])
def test_a_working_bundled_copy_stays_in_use(start, engine):
    assert start(engine, "working")["library"] == f"{engine}.third_party.deep_gemm"


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="its copy is built for this Python")
def test_aphrodites_copy_for_another_python_is_replaced(start):
    assert start("aphrodite") == OURS


@pytest.mark.skipif(torch.version.cuda is not None, reason="its copy may load with a GPU build of torch")
def test_vllms_copy_that_cannot_load_is_replaced_but_its_check_for_nvcc_stands(start):
    assert start("vllm") == OURS | {"enabled": False}


@pytest.mark.parametrize(("engine", "options"), [("vllm", ["--skip-nvcc-check", "vllm"]), ("aphrodite", [])])
def test_run_puts_ours_before_a_working_bundled_copy(start, engine, options):
    assert start(engine, "working", [*RUN, *options, "--"]) == OURS


def test_sglang_takes_ours_where_it_has_no_other(start):
    assert start("sglang") == OURS


def test_sglang_keeps_its_own_distribution_except_under_run(start, tmp_path):
    layout = tmp_path / "site/deep_gemm/utils/layout.py"
    layout.parent.mkdir(parents=True)
    layout.write_text("get_mn_major_tma_aligned_tensor = None\n")
    (tmp_path / "site/deep_gemm/__init__.py").touch()
    assert start("sglang") == {"library": "deep_gemm", "enabled": True}
    assert start("sglang", launcher=[*RUN, "--"]) == OURS
