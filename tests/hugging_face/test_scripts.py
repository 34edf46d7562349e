"""The example and the benchmarks that need transformers, at small sizes."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import decoding, in_transformers, moe_training

EXAMPLES = Path(__file__).parents[2] / "examples"


def fine_tune(monkeypatch, text, folder):
    arguments = [EXAMPLES / "opticks.txt", text, folder, "--size", "cpu"]
    monkeypatch.setattr(sys, "argv", ["fine_tune_moe.py", *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / "fine_tune_moe.py"), run_name="__main__")


def test_fine_tuning_learns_and_fp8_keeps_up(monkeypatch, tmp_path):
    (tmp_path / "text").write_bytes((EXAMPLES / "opticks.txt").read_bytes().upper())
    fine_tune(monkeypatch, tmp_path / "text", tmp_path / "out")
    scores = json.loads((tmp_path / "out/losses.json").read_text())["held out"]
    assert scores["BF16"] < 0.95 * scores["the base"]
    assert scores["FP8"] != scores["BF16"] == pytest.approx(scores["FP8"], rel=0.01)
    assert "FP8 over" in (tmp_path / "out/losses.svg").read_text()


def test_a_text_that_is_too_short_is_named(monkeypatch, capsys, tmp_path):
    (tmp_path / "short.txt").write_text("abc")
    with pytest.raises(SystemExit):
        fine_tune(monkeypatch, tmp_path / "short.txt", tmp_path)
    assert "short.txt must hold at least 320 bytes" in capsys.readouterr().err


@pytest.fixture
def small(monkeypatch, place):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 128}
    for name, size in (sizes | {"num_experts": 8}).items():
        monkeypatch.setitem(in_transformers.QWEN3_30B_A3B, name, size)
    monkeypatch.setattr(in_transformers, "ROUNDS", 1)
    return torch.device(place)


def test_the_training_benchmark_compares_like_with_like(small, capsys):
    moe_training.report(moe_training.prepare(16, False, small), small)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FP8 differs")]
    assert len(lines) == 5
    assert all(0 < float(line.split()[3].rstrip("%")) < 10 for line in lines)


def test_each_decoding_step_adds_a_token(small):
    for decoder in decoding.prepare(1, 2, False, small).values():
        decoder()
        assert decoder.cache.get_seq_length() == decoding.PROMPT + decoding.WARM_UP + 1
