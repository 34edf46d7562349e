import json

import pytest
from typer.testing import CliRunner

from benchmarks.race import as_sm80, audit, command, record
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


@pytest.mark.parametrize(
    ("errors", "gap", "verdicts"),
    [([1, 0.1, 0, 0.5], 0, [1, 1, 1, 1, 1]), ([1.1, float("nan"), 0], 0.01, [0, 0, 1, 0, 0])],
    ids=["right", "wrong, and with no attention"],
)
def test_an_engine_as_sm80_is_judged_by_each_kind_of_layer(tmp_path, errors, gap, verdicts):
    findings = {kind: audit.Finding([1], error) for kind, error in zip(audit.KINDS, errors, strict=False)}
    (result := tmp_path / "ours.json").write_text(json.dumps({"findings": findings, "graph_gaps": [0, gap]}))
    assert [is_right for is_right, _ in as_sm80.judge("ours", "", result)] == verdicts


def test_only_the_want_of_an_attention_back_end_counts_as_stocks_failure(monkeypatch, tmp_path):
    error = "ValueError: No valid attention backend found for cuda"
    for said, verdict in ((error, f"ok      stock: it stops with {error}"), ("no GPU", "FAILED  stock")):
        for engine in ("stock", "ours"):
            monkeypatch.setitem(command.PREFIXES, engine, ["sh", "-c", f"echo {said}", "sh"])
        result = CliRunner().invoke(as_sm80.app, [str(tmp_path)])
        assert (result.exit_code, result.output.startswith(verdict)) == (1, True), result.output
        assert "FAILED  ours: it did not finish" in result.output


def test_a_record_has_each_kernel_of_tritons_caches_once(tmp_path):
    options = {"num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None, "enable_fp_fusion": True}
    for cache, warps in enumerate((4, 4, 8)):
        (folder := tmp_path / str(cache)).mkdir()
        (folder / "add.ttir").write_text("module {}")
        (folder / "add.json").write_text(json.dumps(options | {"name": "add", "num_warps": warps, "shared": 0}))
    kernels = record.compiled_under(tmp_path)
    assert kernels == [("add", "module {}", options), ("add", "module {}", options | {"num_warps": 8})]
    records = {"ours": record.Record({"vllm": "0.26.0"}, ["sm_80"], {}, ["add"], kernels)}
    record.write(tmp_path / "record.json.xz", records)
    assert record.read(tmp_path / "record.json.xz") == records
