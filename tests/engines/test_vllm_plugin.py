"""The plug-in's decisions, with no vLLM. tests/servers runs it in a real one."""

import importlib
import runpy
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.engines.ownership import SHIM_FOLDER
from anygemm.engines.vllm import PLUG_IN, background, experts, linear, plugin, warmup, workloads
from anygemm.engines.vllm.background import BackgroundCompiler
from anygemm.engines.vllm.deployment import Deployment
from anygemm.engines.vllm.experts import ExpertsFacts, Sizes
from anygemm.engines.vllm.formats import FORMATS, UNKNOWN
from anygemm.engines.vllm.linear import LinearFacts
from anygemm.engines.vllm.summary import summarise
from anygemm.runtime.compiler import is_cached

GPU = TARGETS["sm90"]
HOPPER, AMPERE = Deployment(GPU), Deployment(TARGETS["sm80"])
SIZES = Sizes(max_tokens=8192, top_k=8, experts=128, hidden=2048, intermediate=768)
EXPERTS, LINEAR = ExpertsFacts(SIZES, HOPPER), LinearFacts((4096, 512, 512), 2048, HOPPER)
OFF = "anygemm's plug-in is off, and vllm keeps its layers: "


@pytest.fixture
def register(monkeypatch, tmp_path, caplog):
    """Calls the entry point in a stand-in for an engine, and gives a function that builds a layer there."""
    caplog.set_level("WARNING", "vllm")  # `bench` quietens it for the rest of the process.

    def register(version="0.26.0", switch="1", engine="vllm", method="build", module="layers", handlers=""):
        (tmp_path / engine).mkdir(exist_ok=True)
        (tmp_path / engine / "__init__.py").write_text(f"__version__ = {version!r}")
        (tmp_path / engine / f"{module}.py").write_text(f"class Layer:\n  def {method}(self, n): return ['stock', n]")
        (tmp_path / "our_handlers.py").write_text(
            f"{handlers}\ndef build(stock, *given): return [*stock(*given), 'ours']"
        )
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv(PLUG_IN.switch.name, switch)
        runpy.run_path(SHIM_FOLDER / "anygemm_vllm.py")["register" if engine == "vllm" else f"register_{engine}"]()
        return lambda: getattr(importlib.import_module(f"{engine}.{module}").Layer(), method)(3)

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(plugin, "HOOKS", [plugin.Hook("layers", "Layer", "build", "build")])
    monkeypatch.setattr(plugin, "HANDLERS", "our_handlers")
    monkeypatch.setattr(plugin, "package", plugin.package)
    yield register
    for name in [name for name in sys.modules if name.partition(".")[0] in ("vllm", "aphrodite", "our_handlers")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("engine", "version"), [("vllm", "0.26.1+cu129"), ("vllm", "0.31.0"), ("vllm", "0.36.0"), ("aphrodite", "0.22.0")]
)
def test_it_attaches_when_the_engine_imports_its_layers_and_no_sooner(register, caplog, engine, version):
    build = register(version, engine=engine)
    assert f"{engine}.layers" not in sys.modules
    assert (build(), caplog.messages, plugin.package) == (["stock", 3, "ours"], [], engine)


def test_a_module_may_have_several_hooks_and_lack_optional_ones(register, monkeypatch, caplog):
    absent = (plugin.Hook(*place, "build", "build", is_optional=True) for place in (("layers", "New"), ("new", "New")))
    monkeypatch.setattr(plugin, "HOOKS", [*plugin.HOOKS, *absent])
    assert (register()(), caplog.messages) == (["stock", 3, "ours"], [])


def test_it_attaches_to_layers_that_are_already_imported(register):
    assert register(switch="0")() == ["stock", 3]
    assert register()() == ["stock", 3, "ours"]


@pytest.mark.parametrize("switch", ["", "0"])
def test_it_is_silent_when_off(register, caplog, switch):
    assert (register("0.1.0", switch)(), caplog.messages) == (["stock", 3], [])


@pytest.mark.parametrize(
    ("release", "obstacle"),
    [
        *(
            ({"version": version}, f"it supports vllm 0.26 to 0.36, and this is {version}")
            for version in ("0.3.6", "0.37.0", "1.26.0", "0.26.1.dev3+g1234", "dev")
        ),
        ({"module": "moved"}, "this release has no layers"),
        ({"method": "renamed"}, "AttributeError(\"type object 'Layer' has no attribute 'build'\")"),
        ({"handlers": "raise KeyError('moved')"}, "KeyError('moved')"),
    ],
)
def test_a_release_that_it_does_not_fit_serves_as_stock_with_one_line(register, caplog, release, obstacle):
    build = register(**release)
    assert (build(), build(), caplog.messages) == (["stock", 3], ["stock", 3], [OFF + obstacle])


def test_the_folder_of_run_declares_the_wheels_entry_points():
    (distribution,) = metadata.distributions(path=[str(PLUG_IN.folder)])
    assert distribution.entry_points.groups == {f"{engine}.general_plugins" for engine in plugin.RELEASES}
    for entry in distribution.entry_points:
        declared = f'[project.entry-points."{entry.group}"]\n{PLUG_IN.entry_point} = "{entry.value}"'
        assert declared in (Path(__file__).parents[2] / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"gpu": TARGETS["sm100"]}, "B200"),
        ({"gpu": TARGETS["gfx942"]}, "MI300X"),
        ({"dtype": torch.float32}, "float32"),
        ({"is_offloaded": True}, "offloaded"),
        ({"shares_weights": True}, "another process"),
    ],
)
def test_a_deployment_can_leave_both_kinds(changes, words):
    deployment = HOPPER._replace(**changes)
    assert words in experts.refusal(EXPERTS._replace(deployment=deployment))
    assert words in linear.refusal(LINEAR._replace(deployment=deployment))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sizes": SIZES._replace(intermediate=48), "tensor_ranks": 16}, "intermediate size is not a multiple of 32"),
        ({"sizes": SIZES._replace(hidden=2880), "all_to_all": "deepep_v2"}, "hidden size is not a multiple of 128"),
        ({"sizes": SIZES._replace(experts=5000)}, "4096 experts"),
        ({"deployment": HOPPER._replace(architecture="ErgoForCausalLM")}, "its own"),
        ({"format": None}, UNKNOWN),
        ({"activation": "gelu"}, "gelu"),
        ({"all_to_all": "moonep"}, "moonep"),
        ({"all_to_all": "deepep_low_latency", "deployment": AMPERE}, "deepep_low_latency"),
        ({"format": "nvfp4", "deployment": HOPPER._replace(architecture="GptOssForCausalLM")}, "its own"),
        ({"is_elastic": True}, "elastic"),
        ({"has_lora": True}, "LoRA"),
        ({"all_to_all": "deepep_low_latency", "has_bias": True}, "deepep_low_latency"),
        ({"all_to_all": "deepep_low_latency", "format": "nvfp4"}, "deepep_low_latency"),
        ({"format": "nvfp4", "sizes": SIZES._replace(intermediate=464)}, "intermediate size is not a multiple of 32"),
        ({"weights_the_input": True}, "input"),
        ({"has_own_class": True}, "its own"),
        ({"user_choice": "--moe-backend"}, "--moe-backend is set"),
    ],
)
def test_experts_are_left_with_their_reason(changes, words):
    assert words in experts.refusal(EXPERTS._replace(**changes))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"k": 200}, "multiple of 16"),
        ({"k": 48, "split": "k"}, "multiple of 32"),
        ({"format": None}, UNKNOWN),
        ({"format": "nvfp4", "k": 208}, "multiple of 32"),
        ({"format": "fp8_rows", "stock_kernel": "Humming"}, "only CUTLASS, and not Humming"),
        ({"format": "nvfp4", "is_batched": True}, "its own"),
        ({"format": "mxfp8", "deployment": HOPPER._replace(architecture="DeepseekV41ForCausalLM")}, "its own"),
        ({"user_choice": "--linear-backend"}, "--linear-backend is set"),
    ],
)
def test_a_linear_layer_is_left_with_its_reason(changes, words):
    assert words in linear.refusal(LINEAR._replace(**changes))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sizes": SIZES._replace(intermediate=96), "tensor_ranks": 8},
        {"sizes": SIZES._replace(hidden=2880, intermediate=208)},
        {"sizes": Sizes(8192, 16, 896, 3584, 384), "format": "mxfp4", "tensor_ranks": 8},
        {"all_to_all": "deepep_high_throughput", "deployment": HOPPER._replace(dtype=torch.float16)},
        {"all_to_all": "deepep_low_latency"},
        {"all_to_all": "deepep_low_latency", "format": "mxfp4"},
        {"all_to_all": "deepep_low_latency", "format": "fp8_rows"},
        {"sizes": SIZES._replace(intermediate=48), "format": "fp8_tensor", "tensor_ranks": 16},
        {"sizes": SIZES._replace(intermediate=928), "format": "nvfp4", "activation": anygemm.Ungated("relu2")},
        {"sizes": Sizes(8192, 4, 32, 2880, 736), "format": "gpt_oss", "has_bias": True, "is_interleaved": True},
        {"format": "nvfp4", "all_to_all": "deepep_high_throughput"},
        {"deployment": AMPERE},
        {"deployment": AMPERE, "sizes": SIZES._replace(intermediate=96), "tensor_ranks": 8},
        {
            "deployment": AMPERE._replace(dtype=torch.float16),
            "all_to_all": "allgather_reducescatter",
            "format": "mxfp4",
        },
    ],
)
def test_experts_that_are_taken_are_on_no_slow_path(changes):
    facts = EXPERTS._replace(**changes)
    assert experts.refusal(facts) is None
    assert (
        warmup.slow_path(workloads.Experts(facts, 2 * facts.sizes.experts, has_map=True), facts.deployment.gpu) is None
    )


@pytest.mark.parametrize(
    ("changes", "block"),
    [
        ({"split": "n"}, (128, 128)),
        ({"parts": (1536, 576), "k": 208}, (128, 128)),  # Only the last blocks are partial.
        ({"parts": (576, 576), "split": "n"}, (64, 128)),
        ({"parts": (48, 48)}, (16, 128)),
        ({"parts": (2048,), "k": 96, "split": "k"}, (128, 32)),
        ({"parts": (3072, 192, 128), "split": "n", "deployment": HOPPER._replace(architecture="MiMoV2")}, (128, 128)),
    ],
)
def test_a_linear_layers_block_is_finer_only_where_a_part_starts_inside_one(changes, block):
    facts = LINEAR._replace(**changes)
    assert (linear.refusal(facts), linear.scale_block(facts)) == (None, block)
    assert warmup.slow_path(workloads.Linear(8192, sum(facts.parts), facts.k, block, torch.bfloat16, True), GPU) is None


def refusals_by_kind(deployment, stock_kernel="Marlin", names=("fp8_block", "mxfp4", "nvfp4")):
    changes = {"deployment": deployment, "stock_kernel": stock_kernel}
    reasons = {(name, "experts"): experts.refusal(EXPERTS._replace(format=name, **changes)) for name in names}
    dense = (name for name in names if name not in ("mxfp4", "gpt_oss"))  # No loader gives those to linear layers.
    return reasons | {(name, "linear"): linear.refusal(LINEAR._replace(format=name, **changes)) for name in dense}


@pytest.mark.parametrize("card", ["sm80", "sm86"])
def test_before_hopper_only_marlin_is_replaced(card):
    deployment = Deployment(TARGETS[card])
    assert set(refusals_by_kind(deployment).values()) == set(refusals_by_kind(HOPPER, "Triton").values()) == {None}
    assert all("only Marlin, and not Triton" in each for each in refusals_by_kind(deployment, "Triton").values())


def test_ada_gives_up_only_its_mxfp4_experts():
    reasons = refusals_by_kind(Deployment(TARGETS["sm89"]))
    assert [kind for kind, reason in reasons.items() if reason is None] == [("mxfp4", "experts")]


def test_a_forced_portable_back_end_leaves_the_layers():
    layer = workloads.Linear(300, 2112, 7168, (128, 128), torch.bfloat16, has_bias=False)
    with anygemm.override(backend="portable"):
        assert warmup.slow_path(layer, TARGETS["sm80"]) == "the portable back end is forced"


@pytest.mark.parametrize(
    ("name", "kind", "deployment", "reason"),
    [
        ("fp8_block", "linear", AMPERE, "on A100 the plug-in leaves block-FP8 linear layers to the engine"),
        ("fp8_rows", "linear", HOPPER, "on H100 the plug-in leaves per-channel FP8 linear layers to the engine"),
        ("gpt_oss", "experts", HOPPER, "on H100 the plug-in leaves gpt-oss's experts to the engine"),
    ],
)
def test_one_entry_of_the_table_leaves_one_kind_of_layer(monkeypatch, name, kind, deployment, reason):
    arguments = deployment, "Marlin" if deployment is AMPERE else "CUTLASS", FORMATS
    monkeypatch.setitem(FORMATS, name, FORMATS[name]._replace(**{kind: (80, 90)}))
    before = refusals_by_kind(*arguments)
    monkeypatch.setitem(FORMATS, name, FORMATS[name]._replace(**{kind: (86,)}))
    assert dict(refusals_by_kind(*arguments).items() - before.items()) == {(name, kind): reason}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("weight_only", [None, False, True])
def test_on_hopper_tokens_are_quantised_only_in_formats_that_do_not_keep_them(name, weight_only):
    layer = workloads.Experts(EXPERTS._replace(format=name), 128, has_map=False)
    with settings.scoped(target=GPU, weight_only=weight_only):
        steps = str(anygemm.explain(layer.run, 300).steps)
    keeps_floats = FORMATS[name].keeps_floats if weight_only is None else weight_only
    assert ("quanti" not in steps) == (name == "nvfp4" or keeps_floats)


def test_the_summary_names_the_exceptions_and_counts_the_rest():
    kinds = {"linear": [("a", None), ("b", "one")], "MoE": [(name, "two") for name in "cd"]}
    expected = "anygemm takes 1 of 2 linear layers and 0 of 2 MoE layers. vLLM keeps b: one. vLLM keeps 2 MoE: two."
    assert summarise("vLLM", kinds) == expected


def test_the_warm_up_finds_a_kernel_that_lies_between_its_samples(monkeypatch):
    monkeypatch.setattr(warmup, "kernels_at", lambda _, counts, __: {max(-1, min(counts[0] - 5001, 1)): None})
    _, middle, _ = warmup.covering_counts(SIZES, GPU)
    assert middle == 5001


@pytest.mark.parametrize(
    "workload",
    [
        workloads.Experts(EXPERTS._replace(sizes=SIZES._replace(max_tokens=80)), 128, has_map=False),
        workloads.Linear(300, 2112, 7168, (128, 128), torch.bfloat16, has_bias=False),
        workloads.BatchedLinear(80, 2, 1024, 4096),
        workloads.Gate(256, 128, 2048, torch.bfloat16),
        workloads.PrefillLogits(80, 64, 128, is_compressed=True),
        workloads.DecodeLogits(80, 64, 128, queries=2),
    ],
    ids=lambda workload: type(workload).__name__,
)
def test_the_warm_up_plans_the_kernels_of_every_token_count(workload):
    every = warmup.kernels_at(workload, range(1, workload.max_tokens + 1), GPU)
    assert every
    assert warmup.kernels_at(workload, warmup.covering_counts(workload, GPU), GPU).keys() == every.keys()


def test_another_process_compiles_into_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    workload, compiler = workloads.DecodeLogits(1, 8, 128, queries=1), BackgroundCompiler(workers=1)
    compiler.add(workload, GPU)
    assert compiler.wait() == {workload: [1]}
    assert {is_cached(*kernel) for kernel in warmup.kernels_at(workload, [1], GPU).values()} == {True}


def test_nothing_is_compiled_for_a_cache_that_cannot_be_written(monkeypatch, tmp_path, capfd):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "file"))
    request = workloads.DecodeLogits(1, 8, 128, queries=1), GPU, settings.current()
    monkeypatch.setattr(background, "_requests", lambda: [request])
    monkeypatch.setattr(background.ProcessPoolExecutor, "submit", lambda *_: pytest.fail("it would be lost"))
    background._serve(1)
    assert capfd.readouterr().out == "\n[[1]]"


@pytest.mark.parametrize("python", ["/absent", "false"])
def test_a_process_that_fails_only_answers_nothing(monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    workload, compiler = workloads.DecodeLogits(1, 8, 128, queries=1), BackgroundCompiler(workers=1)
    compiler.add(workload, GPU)
    assert compiler.wait() == {workload: None}
