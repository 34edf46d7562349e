from typer.testing import CliRunner

from benchmarks.race import command
from benchmarks.race.timing import busy_time


def test_overlapping_kernels_are_charged_once():
    spans = [(20, 25, "a"), (0, 10, "a"), (5, 12, "b"), (6, 8, "c")]
    assert busy_time(spans) == {"busy_us": 17, "kernels_us": {"a": 15, "b": 2, "c": 0}}


def test_engines_are_compared_with_the_stock_one_of_their_model():
    def report(busy, logprob):
        return {"logprobs": [logprob], "prefill": {"busy_us": busy}}

    reports = {"qwen:stock": report(3, -1), "qwen:ours": report(2, -1.5), "dsv32:ours": report(1, 0), "qwen:shim": {}}
    times, scores = command.compare(reports)
    assert (times.startswith("qwen:ours"), times.endswith("prefill 1.50"), "by 0.500" in scores) == (True, True, True)


def test_an_engine_that_fails_has_its_log_shown(monkeypatch, tmp_path):
    monkeypatch.setitem(command.PREFIXES, "stock", ["sh", "-c", "echo no GPU", "sh"])
    result = CliRunner().invoke(command.app, [str(tmp_path / "out.json"), "qwen:stock"])
    assert (result.exit_code, result.output.strip()) == (1, "qwen:stock failed:\nno GPU")
    assert CliRunner().invoke(command.app, [str(tmp_path / "out.json"), "qwen"]).exit_code == 2
