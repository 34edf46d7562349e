import pytest
import torch
import typer
from typer.testing import CliRunner

from anygemm import cli
from anygemm.bench.families import FAMILIES
from anygemm.bench.report import read_report
from benchmarks import command
from benchmarks.families import ONLY_WHEN_NAMED, all_families


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return lambda words: CliRunner().invoke(command.app, words.split(), catch_exceptions=False)


def test_it_has_the_options_of_anygemm_bench_and_a_seed():
    public, own = typer.main.get_command(cli.app).commands["bench"], typer.main.get_command(command.app)
    assert [each.opts for each in own.params if each.name != "seed"] == [each.opts for each in public.params]


def test_its_report_opens_in_anygemm_bench(run, tmp_path):
    result = run("--shape 3x128x128 --peer none --json out.json")
    assert result.exit_code == 0
    assert read_report(tmp_path / "out.json").families[0].rows[0].case == "3x128x128"
    assert CliRunner().invoke(cli.app, ["bench", "--from", "out.json"]).output == result.output


def test_the_slow_families_run_only_when_named_and_the_seed_is_passed_on(run, monkeypatch):
    asked = []
    monkeypatch.setattr(cli.bench, "run_benchmark", lambda known, names, *_: asked.append((known, names)))
    run("")
    run("random --seed 1")
    (_, usual), (known, named) = asked
    assert set(FAMILIES) < set(usual) == set(all_families()) - set(ONLY_WHEN_NAMED)
    assert (named, known["random"]) == (["random"], all_families(1)["random"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("replay", "need a GPU"),
        ("dense", "cold-sweep, replay, got 'dense'"),
        ("--shape 4x4x4 --seed 1", "`random`, which is not named"),
        ("random --seed 1 --from saved.json", "times nothing"),
    ],
)
def test_bad_input_is_named(run, arguments, words):
    result = run(arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr
