"""What `anygemm run` sets and says. tests/packaging/test_run.py starts real processes."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch

from anygemm.cli import gpus
from anygemm.core.device import TARGETS
from anygemm.engines import nvcc
from anygemm.engines.ownership import SHIM_FOLDER
from anygemm.engines.transformers import HUB_KERNEL
from anygemm.engines.transformers.nvcc import PLACEHOLDER_TOOLKIT
from anygemm.engines.vllm import PLUG_IN

OURS = f"kernels-community/deep-gemm={HUB_KERNEL}"
OUR_PATH = f"{SHIM_FOLDER}:{PLUG_IN.folder}"
SMALL_BATCHES = "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER"


def install_nvcc(toolkit, release):
    (toolkit / "bin").mkdir(parents=True, exist_ok=True)
    (toolkit / "bin" / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}'\n")
    (toolkit / "bin" / "nvcc").chmod(0o755)
    (toolkit / "version.txt").write_text(f"CUDA Version {release}.1")


@pytest.fixture
def start(run, monkeypatch, tmp_path):
    """Runs on a bare machine of one's choice, up to the moment where the command would take over."""

    def start(line="-- serve", gpu="sm90", release="12.9", **variables):
        def identify_gpus():
            if isinstance(gpu, Exception):
                raise gpu
            return [TARGETS[gpu]] if gpu else []

        started = SimpleNamespace()
        if release:
            install_nvcc(tmp_path / "cuda", release)
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), **variables})
            patch.setattr(os, "execvpe", lambda _, command, set_: vars(started).update(command=command, set=set_))
            patch.setattr(nvcc, "STANDARD_TOOLKIT", tmp_path / "cuda")
            patch.setattr("anygemm.cli.run.identify_gpus", identify_gpus)
            result = run(f"run {line}")
        assert (result.exit_code, result.stdout) == (0, "")
        started.said = result.stderr.splitlines()
        started.warnings = "\n".join(line for line in started.said if line.startswith("anygemm: warning: "))
        return started

    return start


def test_it_says_exactly_what_it_sets(start, tmp_path):
    expected = {
        "ANYGEMM_VLLM_PLUGIN": "1",
        "PYTHONPATH": OUR_PATH,
        "ANYGEMM_CACHE_DIR": str(tmp_path / "anygemm"),
        "ANYGEMM_REPLACE": "1",
        "LOCAL_KERNELS": OURS,
        "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
        "APHRODITE_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
    }
    started = start()
    assert started.set == expected | {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    assert started.said == [f"anygemm: set {name}={value}" for name, value in expected.items()]


@pytest.mark.parametrize("dashes", ["--", ""])
def test_the_commands_options_are_its_own(start, dashes):
    command = "serve --help --skip-nvcc-check x -- -y"
    assert start(f"{dashes} {command}").command == command.split()


@pytest.mark.parametrize(
    ("name", "value", "cost"),
    [
        ("VLLM_USE_DEEP_GEMM", "0", "vLLM runs no GEMM"),
        ("VLLM_USE_DEEP_GEMM", "1", None),
        ("APHRODITE_USE_DEEP_GEMM", "0", "Aphrodite runs no GEMM"),
        ("VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER", "1", "FlashInfer"),
        ("SGLANG_ENABLE_JIT_DEEPGEMM", "false", "SGLang"),
        ("SGLANG_ENABLE_JIT_DEEPGEMM", "True", None),
        ("USE_HUB_KERNELS", "NO", "transformers"),
        ("TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR", "1", "transformers"),
        ("ANYGEMM_REPLACE", "0", "another DeepGEMM"),
        ("ANYGEMM_VLLM_PLUGIN", "0", "vLLM keeps its own layers"),
        ("VLLM_PLUGINS", "", "add anygemm to that list"),
        ("VLLM_PLUGINS", "other,anygemm", None),
        ("APHRODITE_PLUGINS", "other", "add anygemm to that list"),
        ("ANYGEMM_CACHE_DIR", "/kernels", None),
        ("LOCAL_KERNELS", "kernels-community/deep-gemm=/mine", "not anygemm"),
    ],
)
def test_a_users_setting_is_kept_and_its_cost_named(start, name, value, cost):
    started = start(**{name: value})
    assert started.set[name] == value
    assert any(f"kept your {name}={value}" in line for line in started.said)
    assert cost in started.warnings if cost else not started.warnings


def test_lists_keep_their_entries_and_a_second_run_changes_nothing(start):
    first = start(PYTHONPATH="/a::/b", LOCAL_KERNELS="some/other=/c").set
    assert (first["PYTHONPATH"], first["LOCAL_KERNELS"]) == (f"{OUR_PATH}:/a::/b", f"some/other=/c:{OURS}")
    assert start(**first).set == first


@pytest.mark.parametrize(
    ("options", "is_on"),
    [
        ({"release": None}, True),
        ({"gpu": None, "ANYGEMM_REPLACE": "1"}, True),
        ({"gpu": "sm80"}, True),
        ({"gpu": "sm89"}, True),
        ({"gpu": "gfx942"}, False),
        ({"gpu": "sm100", "ANYGEMM_REPLACE": "1"}, False),
        ({"ANYGEMM_REPLACE": "0"}, False),
        ({"ANYGEMM_VLLM_PLUGIN": "0"}, False),
    ],
)
def test_the_plug_in_is_for_ampere_to_hopper_with_or_without_nvcc(start, options, is_on):
    variables = start(**options).set
    assert (variables.get("ANYGEMM_VLLM_PLUGIN") == "1") == is_on
    assert variables["PYTHONPATH"] == (OUR_PATH if is_on else str(SHIM_FOLDER))
    assert "--skip-nvcc-check vllm" not in start(**options).warnings


def test_an_unwritable_cache_leaves_the_engine_its_own(start, tmp_path):
    (tmp_path / "file").touch()
    assert "ANYGEMM_CACHE_DIR" not in start(XDG_CACHE_HOME=str(tmp_path / "file")).set


@pytest.mark.parametrize(("gpu", "words"), [("sm80", "Ampere"), ("sm89", "Ada"), ("gfx942", "MI300X")])
def test_it_does_not_insist_where_the_engines_refuse(start, gpu, words):
    started = start(gpu=gpu, release=None)
    assert [name for name in started.set if name.startswith(("VLLM_", "APHRODITE_"))] == []
    assert words in started.warnings
    assert "nvcc" not in started.warnings


@pytest.mark.parametrize("gpu", [*TARGETS, None])
@pytest.mark.parametrize("variables", [{}, {"ANYGEMM_REPLACE": "1"}])
def test_the_engines_keep_their_choice_of_experts(start, gpu, variables):
    started = start("--skip-nvcc-check vllm -- python -m sglang.launch_server", gpu=gpu, **variables)
    assert [name for name in started.set if "USE_DEEP_GEMM" in name] == []
    assert "--moe" not in started.warnings


def test_flashinfer_keeps_small_batches_that_would_not_come_to_us(start):
    assert SMALL_BATCHES not in start(VLLM_USE_DEEP_GEMM="0").set
    assert SMALL_BATCHES not in start(ANYGEMM_REPLACE="0").set


@pytest.mark.parametrize("gpu", ["sm100", "sm120"])
def test_on_blackwell_deepgemm_stays_unless_the_user_replaces_it(start, gpu):
    started = start("--skip-nvcc-check vllm -- serve", gpu=gpu)
    assert started.set.keys() == {"PATH", "XDG_CACHE_HOME", "PYTHONPATH", "ANYGEMM_CACHE_DIR"}
    assert "where DeepGEMM is tuned and anygemm is not" in started.warnings
    assert start(gpu=gpu, ANYGEMM_REPLACE="1").set["LOCAL_KERNELS"] == OURS


def test_with_no_gpu_in_sight_deepgemm_stays_unless_the_user_replaces_it(start):
    started = start("-- srun serve", gpu=None)
    assert started.set.keys() == {"PATH", "XDG_CACHE_HOME", "PYTHONPATH", "ANYGEMM_CACHE_DIR"}
    assert "none is visible here" in started.warnings
    replaced = start(gpu=None, ANYGEMM_REPLACE="1").set
    assert (replaced["LOCAL_KERNELS"], SMALL_BATCHES in replaced) == (OURS, False)


def test_only_anygemm_is_given_a_stand_in_for_nvcc(start):
    line = "--skip-nvcc-check vllm -- serve"
    assert start(line, gpu="sm100", release=None).set["ANYGEMM_REPLACE"] == "1"
    assert "DG_JIT_NVCC_COMPILER" not in start(line, release=None, ANYGEMM_REPLACE="0").set


def test_a_torch_for_the_cpu_does_not_hide_blackwell(monkeypatch):
    cuda = pytest.importorskip("cuda.bindings.driver")
    answers = {"cuInit": None, "cuDeviceGetCount": 2, "cuDeviceGet": 0, "cuDeviceGetName": b"B200\0  "}
    for name, answer in answers.items():
        monkeypatch.setattr(cuda, name, lambda *_, answer=answer: (0, answer))
    monkeypatch.setattr(cuda, "cuDeviceGetAttribute", lambda part, _: (0, 10 if "MAJOR" in part.name else 3))
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    assert [(gpu.name, gpu.arch) for gpu in gpus.identify_gpus()] == [("B200", 103)]


@pytest.mark.parametrize(
    ("gpu", "release", "refusing"),
    [
        ("sm90", None, ["vllm", "transformers"]),
        ("sm90", "12.2", ["vllm", "transformers"]),
        ("sm90", "12.8", ["vllm"]),
        ("sm100", "12.8", ["vllm", "transformers"]),
        ("sm90", "13.0", []),
    ],
)
def test_a_check_for_nvcc_that_would_fail_is_named(start, gpu, release, refusing):
    started = start(gpu=gpu, release=release, ANYGEMM_REPLACE="1", ANYGEMM_VLLM_PLUGIN="0")
    assert [name for name in ("vllm", "transformers") if f"--skip-nvcc-check {name}" in started.warnings] == refusing
    assert (SMALL_BATCHES in started.set) == (gpu == "sm90" and "vllm" not in refusing)
    assert "CUDA_HOME" not in started.set


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("README", "", "transformers cannot read the release"),
        ("include/cuda.h", "#define CUDA_VERSION 12020\n", "wants nvcc 12.3 and finds 12.2"),
        ("version.json", '{"cuda": {"version": "13.0.1"}, "cuda_nvcc": {"version": "11.8.2"}}', "finds 11.8"),
    ],
)
def test_transformers_reads_the_release_from_files(start, tmp_path, name, text, words):
    """So a wrapper of nvcc in /usr/local/bin passes vLLM's check, and fails this one."""
    install_nvcc(tmp_path / "cuda", "13.0")
    (tmp_path / "cuda" / "version.txt").unlink()
    (tmp_path / "cuda" / "include").mkdir()
    (tmp_path / "cuda" / name).write_text(text)
    started = start(release=None)
    assert words in started.warnings
    assert "vllm" not in started.warnings


def test_nvcc_is_found_on_the_path_unless_a_toolkit_is_named(start, tmp_path):
    install_nvcc(tmp_path / "other", "13.0")
    path = str(tmp_path / "other" / "bin")
    assert not start(release=None, PATH=path).warnings
    assert "finds no nvcc" in start(release=None, PATH=path, CUDA_PATH=str(tmp_path)).warnings


@pytest.mark.parametrize("release", [None, "12.4"])
def test_passing_vllms_check_shows_flashinfer_no_compiler(start, release):
    started = start("--skip-nvcc-check vllm -- serve", release=release)
    assert (started.set[SMALL_BATCHES], started.warnings) == ("0", "")
    assert b"release" not in subprocess.check_output([started.set["DG_JIT_NVCC_COMPILER"], "--version"])
    if release:
        assert "CUDA_HOME" not in started.set
    else:
        assert "bin" not in os.listdir(started.set["CUDA_HOME"])  # noqa: PTH208


def test_passing_transformers_check_gives_a_file_that_cannot_run(start):
    started = start("--skip-nvcc-check transformers -- serve", release=None, CUDA_HOME="/runtime-only")
    assert started.set["CUDA_HOME"] == str(PLACEHOLDER_TOOLKIT)
    assert (PLACEHOLDER_TOOLKIT / "bin" / "nvcc").is_file()
    assert shutil.which(PLACEHOLDER_TOOLKIT / "bin" / "nvcc") is None


@pytest.mark.parametrize("client", ["vllm", "transformers"])
def test_a_toolkit_that_passes_is_left_alone(start, client):
    assert start(f"--skip-nvcc-check {client} -- serve").set == start().set


def test_a_driver_that_fails_does_not_keep_the_command_from_starting(start):
    started = start(gpu=RuntimeError("CUDA unknown error"))
    assert started.command == ["serve"]
    assert "ANYGEMM_REPLACE" not in started.set
    assert "cannot tell which GPUs these are (RuntimeError('CUDA unknown error'))" in started.warnings


def test_a_checkout_of_deepgemm_in_the_current_folder_is_named(start, tmp_path):
    (tmp_path / "deep_gemm").mkdir()
    (tmp_path / "deep_gemm" / "__init__.py").touch()
    assert "this folder holds a deep_gemm" in start().warnings


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("run -- ./absent", 127, "cannot start './absent': No such file"),
        ("run -- ./", 126, "cannot start './': Permission denied"),
        ("run", 2, "Missing argument"),
        ("run --skip-nvcc-check sglang -- ./absent", 2, "'sglang' is not one of"),
    ],
)
def test_a_bad_command_is_named(run, line, status, words):
    result = run(line)
    assert result.exit_code == status
    assert words in result.stderr


def test_the_hub_kernels_digest_is_current():
    digest = base64.b64encode(hashlib.sha256((HUB_KERNEL / "__init__.py").read_bytes()).digest()).decode()
    assert json.loads((HUB_KERNEL / "metadata.json").read_text())["digest"]["files"] == {"__init__.py": digest}


@pytest.mark.parametrize(
    ("gpu", "words"), [("sm80", "A100 (Ampere, SM80)"), ("sm89", "L40S (Ada, SM89)"), ("sm90", "")]
)
def test_doctor_says_where_the_engines_refuse(run, monkeypatch, gpu, words):
    monkeypatch.setattr("anygemm.cli.doctor.identify_gpus", lambda: [TARGETS[gpu]])
    result = run("doctor")
    assert result.exit_code == 0
    plain = f"refuse DeepGEMM's GEMMs on {words}; here anygemm's kernels are reached through its native interface and"
    assert plain in result.output if words else "refuse" not in result.output


@pytest.mark.gpu
def test_gpus_are_identified():
    gpu = gpus.identify_gpus()[0]
    assert gpu.kind == "amd" or gpu == gpus._ask_the_driver()[0]
    assert gpu.name == torch.cuda.get_device_name(0)
    assert gpu.kind == "amd" or divmod(gpu.capability, 10) == torch.cuda.get_device_capability(0)
