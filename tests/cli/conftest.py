import pytest
import torch
from typer.testing import CliRunner

from anygemm.cli import app


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a command in an empty folder. Only tests marked `gpu` see a GPU."""
    monkeypatch.chdir(tmp_path)
    return lambda command: CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def _hide_gpus(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
