import subprocess
import sys
from types import SimpleNamespace

import pytest

import anygemm
from anygemm.cli import run
from anygemm.core.device import TARGETS
from anygemm.engines import compile_ahead, ownership, serving
from anygemm.engines.record import Environment, Switch
from anygemm.engines.registry import ENGINES
from anygemm.engines.transformers import register
from anygemm.runtime import tracing


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.package)
def test_an_engine_serves_experts_in_the_layouts_that_it_lists(engine):
    kinds = {engine.layouts.expert_rows(tokens, 8, 256).kind for tokens in (1, 100, 10_000)}
    assert kinds == set(engine.layouts.expert_kinds)


def test_the_shim_knows_only_listed_engines():
    assert set(ownership.BUNDLING_ENGINES) <= {engine.package for engine in ENGINES}


def test_each_operation_that_is_watched_for_a_warm_up_exists():
    import anygemm.compat  # noqa: F401 - it defines them.

    assert compile_ahead._PREDICTORS.keys() <= tracing._operations.keys()


def test_a_new_record_is_all_that_the_commands_need(monkeypatch):
    environment = Environment((), (Switch("NEW_USES_DEEP_GEMM", True, "New runs no GEMM"),))
    new = ENGINES[0]._replace(name="New", accepts=lambda gpu: gpu.capability == 89, environment=environment)
    for module in (run, serving):
        monkeypatch.setattr(module, "ENGINES", [new])
    variables = {}
    run._steer_engines(variables, [TARGETS["sm90"]], None)
    assert variables == {"NEW_USES_DEEP_GEMM": "1"}
    assert serving.gpu_caveat(TARGETS["sm89"]) is None
    assert serving.gpu_caveat(TARGETS["sm80"]).startswith("New refuses DeepGEMM's GEMMs on A100")


def test_importing_anygemm_loads_the_records_and_nothing_heavy():
    script = "import sys, torch; before = set(sys.modules); import anygemm; print(*sys.modules.keys() - before)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    heavy = ("triton", "cuda", "typer", "anygemm.compat", "anygemm.cli", "anygemm.models.layers")
    assert "anygemm.engines.registry" in loaded
    assert [name for name in loaded if name.startswith((*heavy, *(engine.package for engine in ENGINES)))] == []


@pytest.mark.parametrize("release", ["4.57.1", "5.9.0", "5.26.0.dev0", None])
def test_register_names_the_transformers_that_it_needs(monkeypatch, release):
    monkeypatch.setitem(sys.modules, "transformers", release and SimpleNamespace(__version__=release))
    with pytest.raises(anygemm.AnygemmError, match=rf"transformers 5\.27 or later, but .*{release or 'imported'}"):
        register()
