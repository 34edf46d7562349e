import json
import sys

import pytest

import anygemm
from anygemm import compat
from anygemm.bench.report import Family, Limits, Report, Result, Row, read_report


@pytest.fixture
def saved(tmp_path):
    """Times chosen for their round ratios."""
    rows = [
        Row("1x2x3", {"anygemm": Result(10.0), "DeepGEMM": Result(80.0)}, 5.0),
        Row("4x5x6", {"anygemm": Result(20.0), "DeepGEMM": Result(10.0)}, 2.5),
        Row("7x8x9", {"anygemm": Result(1.0, "wrong result"), "DeepGEMM": Result(problem="bad shape [7, 8]")}, 1.0),
    ]
    sweep = Row("1..8x8x8", {"anygemm": Result(2e6, kernels_compiled=3), "DeepGEMM": Result(6e6, kernels_compiled=9)})
    families = [Family("dense", rows), Family("sweep", [sweep])]
    report = Report("Card", {"torch": "2"}, False, ["anygemm"], ["DeepGEMM"], {}, Limits("FP8", 1e15, 2e12), families)
    (tmp_path / "saved.json").write_text(report.to_json())
    return report


def words_of(result):
    return " ".join(result.output.split())


def test_own_shapes_run_on_the_cpu_and_show_the_same_when_saved(run, tmp_path):
    result = run("bench --shape 3x200x130 --shape 1X1X1 --backend auto --backend reference --json out.json")
    assert result.exit_code == 0
    assert "DeepGEMM is left out: it needs an NVIDIA GPU" in result.output
    (family,) = read_report(tmp_path / "out.json").families
    assert [row.case for row in family.rows] == ["3x200x130", "1x1x1"]
    assert list(family.rows[0].results) == ["anygemm", "anygemm reference", "torch BF16"]
    assert words_of(run("bench --from out.json")) == words_of(result)
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def test_a_wrong_result_fails_the_run_and_is_saved(run, tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "fp8_gemm_nt", lambda a, b, d, **options: anygemm.linear(a, b, out=d).mul_(1.05))
    result = run("bench --shape 8x128x128 --peer none --json out.json")
    assert result.exit_code == 1
    assert "8x128x128 wrong" in words_of(result)
    assert read_report(tmp_path / "out.json").our_failures == 1


def test_the_table_derives_its_figures_from_right_results_only(run, saved, tmp_path):
    assert read_report(tmp_path / "saved.json") == saved
    output = words_of(run("bench --from saved.json"))
    for expected in (
        "Card, torch 2, dependent launch off",
        "1000 TFLOP/s in FP8, 2.00 TB/s",
        "1x2x3 10.0 us 8.00 50%",
        "7x8x9 wrong refused -",
        "geometric mean (2 of 3) 2.00 (2 of 3) 25%",
        "Slowest: 4x5x6, at 0.50 of DeepGEMM",
        "DeepGEMM on 7x8x9: bad shape [7, 8]",
        "DeepGEMM: 6.0 s, kernels compiled: 9",
    ):
        assert expected in output


def test_a_chart_shows_the_named_families(run, saved, tmp_path):
    assert run("bench dense --from saved.json --chart chart.svg").exit_code == 0
    svg = (tmp_path / "chart.svg").read_text()
    assert all(text in svg for text in ("relative to DeepGEMM", "2.00x"))
    assert "sweep" not in svg
    assert run("bench --from saved.json --chart chart.PNG").exit_code == 0
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "need a GPU"),
        ("dense-large", "need a GPU"),
        ("dense", "be one of dense-large"),
        ("replay", "sparse-attention, got 'replay'"),
        ("--shape 4x4", "MxNxK"),
        ("--shape 0x4x4", "MxNxK"),
        ("--shape 4x4x9999999999", "MxNxK"),
        ("--shape 4x4x4 --peer cudnn", "be any of deepgemm"),
        ("--shape 4x4x4 --peer none --peer bf16", "none alone"),
        ("--shape 4x4x4 --backend fast", "--backend"),
        ("--shape 4x4x4 --arch 80", "needs an NVIDIA GPU"),
        ("--shape 4x4x4 --json missing/out.json", "No such file"),
        ("--shape 4x4x4 --json .", "not a regular file"),
        ("--shape 4x4x4 --json out.json --chart out.pdf", ".svg or .png"),
        ("--shape 4x4x4 --json out.json --chart out.svg --peer deepgemm", "has none; DeepGEMM is left out"),
        ("--shape 4x4x4 --from saved.json", "times nothing"),
        ("--from missing.json", "cannot read"),
        ("--from saved.json --json saved.json", "different files"),
        ("quantize --from saved.json", "(dense, sweep)"),
    ],
)
def test_bad_input_is_named_before_anything_is_timed_or_written(run, saved, tmp_path, arguments, words):
    result = run(f"bench {arguments}")
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["saved.json"]


def test_a_chart_without_matplotlib_is_refused_at_once(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = run("bench --shape 4x4x4 --chart out.svg")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "anygemm[plot]" in result.stderr


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:40], "is not a report"),
        (lambda text: "[]", "got None"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 2}), "expected format_version 1, got 2"),
        (lambda text: text.replace("80.0", "-80.0"), "rows[0].results.DeepGEMM.microseconds cannot be -80.0"),
        (lambda text: text.replace('"device"', '"card"'), "report.device cannot be null"),
    ],
)
def test_a_damaged_report_is_refused(run, saved, tmp_path, damage, words):
    (tmp_path / "saved.json").write_text(damage(saved.to_json()))
    result = run("bench --from saved.json")
    assert result.exit_code == 1
    assert words in result.stderr
