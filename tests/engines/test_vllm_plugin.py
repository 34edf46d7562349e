"""The plug-in's decisions, with no vLLM. tests/servers runs it in a real one."""

import importlib
import runpy
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from anygemm.core.device import TARGETS
from anygemm.engines.ownership import SHIM_FOLDER
from anygemm.engines.vllm import PLUG_IN, plugin, warmup
from anygemm.engines.vllm.experts import ExpertsFacts, Sizes, refusal
from anygemm.engines.vllm.summary import summarise
from anygemm.models.planning import kernels_of

SIZES = Sizes(max_tokens=8192, top_k=8, experts=128, hidden=2048, intermediate=768)
TAKEN = ExpertsFacts(SIZES, TARGETS["sm90"])
OFF = "anygemm's plug-in is off, and vLLM keeps its experts: "


@pytest.fixture
def register(monkeypatch, tmp_path):
    """Calls the entry point in a stand-in for vLLM, whose layers are in `their_layers`."""

    def register(version="0.26.0", switch="1", attach="import their_layers; their_layers.attached += 1"):
        (tmp_path / "their_layers.py").write_text("attached = 0")
        (tmp_path / "our_release.py").write_text(f"def attach(): {attach}")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
        monkeypatch.setenv(PLUG_IN.switch.name, switch)
        runpy.run_path(SHIM_FOLDER / "anygemm_vllm.py")["register"]()

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setitem(plugin.RELEASES, "0.26", plugin.Release("our_release", "their_layers"))
    yield register
    for name in ("their_layers", "our_release"):
        sys.modules.pop(name, None)


def attachments():
    return importlib.import_module("their_layers").attached


@pytest.mark.parametrize("version", ["0.26.0", "0.26.1+cu129"])
def test_it_attaches_when_vllm_imports_its_layers_and_no_sooner(register, caplog, version):
    register(version)
    assert "their_layers" not in sys.modules
    assert (attachments(), caplog.messages) == (1, [])


def test_it_attaches_to_layers_that_are_already_imported(register):
    register(switch="0")
    assert attachments() == 0
    register()
    assert attachments() == 1


@pytest.mark.parametrize("switch", ["", "0"])
def test_it_is_silent_when_off(register, caplog, switch):
    register("0.1.0", switch)
    assert (attachments(), caplog.messages) == (0, [])


@pytest.mark.parametrize("version", ["0.2.6", "0.36.0", "0.26.1.dev3+g1234", "dev"])
def test_another_release_gets_one_line(register, caplog, version):
    register(version)
    assert (attachments(), caplog.messages) == (0, [f"{OFF}it supports vLLM 0.26, and this is {version}"])


def test_a_failure_to_attach_does_not_break_vllms_import(register, caplog):
    register(attach="raise KeyError('moved')")
    assert (attachments(), caplog.messages) == (0, [f"{OFF}KeyError('moved')"])


def test_the_folder_of_run_declares_the_wheels_entry_point():
    (distribution,) = metadata.distributions(path=[str(PLUG_IN.folder)])
    (entry,) = distribution.entry_points
    assert entry.name == PLUG_IN.entry_point
    declared = f'[project.entry-points."{entry.group}"]\n{entry.name} = "{entry.value}"'
    assert declared in (Path(__file__).parents[2] / "pyproject.toml").read_text()


def test_a_plain_layer_is_taken():
    assert refusal(TAKEN) is None


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("gpu", TARGETS["sm100"], "B200"),
        ("gpu", TARGETS["gfx942"], "MI300X"),
        ("sizes", SIZES._replace(intermediate=192), "inside a scale block"),
        ("sizes", SIZES._replace(hidden=2880), "inside a scale block"),
        ("sizes", SIZES._replace(experts=5000), "4096 experts"),
        ("is_block_fp8", False, "128x128"),
        ("dtype", torch.float16, "float16"),
        ("activation", "gelu", "gelu"),
        ("has_lora", True, "LoRA"),
        ("has_bias", True, "biases"),
        ("weights_the_input", True, "input"),
        ("is_parallel_beyond_tp", True, "parallelism"),
        ("is_offloaded", True, "offloaded"),
        ("user_choice", "--moe-backend", "--moe-backend is set"),
        ("stock_backend", "MARLIN", "MARLIN"),
    ],
)
def test_any_other_is_left_with_its_reason(field, value, words):
    assert words in refusal(TAKEN._replace(**{field: value}))


def test_the_summary_names_the_exceptions_and_counts_the_rest():
    summary = summarise([("a", None), ("b", "one"), *((name, "two") for name in "cdef")])
    assert summary.startswith("anygemm takes 1 of 6 MoE layers. vLLM keeps b: one. vLLM keeps 4: two. Linear")


def test_the_warm_up_finds_a_kernel_that_lies_between_its_samples(monkeypatch):
    monkeypatch.setattr(warmup, "layer_call", lambda _, tokens: tokens)
    monkeypatch.setattr(warmup, "kernels_of", lambda calls, _: {max(-1, min(calls[0] - 5001, 1)): None})
    assert warmup.serving_kernels(SIZES, TAKEN.gpu).keys() == {-1, 0, 1}


def test_the_warm_up_plans_the_kernels_of_every_token_count():
    sizes = SIZES._replace(max_tokens=80)
    every = kernels_of((warmup.layer_call(sizes, tokens) for tokens in range(1, 81)), TAKEN.gpu)
    assert warmup.serving_kernels(sizes, TAKEN.gpu).keys() == every.keys()
