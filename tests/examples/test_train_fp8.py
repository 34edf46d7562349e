"""The example learns, and FP8 keeps up with BF16."""

import re
import runpy
import sys
from pathlib import Path

import pytest


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["train_fp8.py", *arguments])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train_fp8.py"), run_name="__main__")


@pytest.mark.parametrize(
    ("arguments", "reached"), [(("--size", "cpu", "--steps", "20"), 3), pytest.param((), 1, marks=pytest.mark.gpu)]
)
def test_the_fp8_loss_is_within_two_percent_of_bf16s(monkeypatch, capsys, arguments, reached):
    run_example(monkeypatch, *arguments)
    first_bf16, bf16, first_fp8, fp8 = map(float, re.findall(r"([\d.]+) (?:at|in) ", capsys.readouterr().out))
    assert (first_fp8, fp8) != (first_bf16, bf16)
    assert bf16 < reached
    assert fp8 == pytest.approx(bf16, rel=0.02)


def test_a_text_that_is_too_short_is_named(monkeypatch, capsys, tmp_path):
    (tmp_path / "short.txt").write_text("abc")
    with pytest.raises(SystemExit):
        run_example(monkeypatch, "--text", str(tmp_path / "short.txt"))
    assert "short.txt must hold more than 4 bytes" in capsys.readouterr().err
