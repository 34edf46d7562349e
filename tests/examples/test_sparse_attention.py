"""The example agrees with dense PyTorch, and notices when a link of the chain is wrong."""

import runpy
from pathlib import Path

import pytest

import anygemm


def run_example():
    runpy.run_path(str(Path(__file__).parents[2] / "examples/sparse_attention.py"), run_name="__main__")


def test_both_phases_report_their_agreement(capsys):
    run_example()
    assert [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()[1:]] == ["prefill", "decode"]


@pytest.mark.parametrize(
    ("operation", "spoil"),
    [
        ("gather_keys", lambda keys: keys.scales[::2].mul_(2)),
        ("paged_indexer_topk", lambda slots: slots[:, ::20].fill_(-1)),
        ("sparse_attention", lambda attended: attended.out.mul_(1.03)),
    ],
)
def test_a_wrong_link_fails_the_run(operation, spoil, monkeypatch):
    right = getattr(anygemm, operation)

    def wrong(*arguments, **options):
        result = right(*arguments, **options)
        spoil(result)
        return result

    monkeypatch.setattr(anygemm, operation, wrong)
    with pytest.raises(SystemExit, match="disagree"):
        run_example()
