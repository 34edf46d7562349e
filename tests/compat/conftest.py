import pytest

from anygemm import compat
from anygemm.core import settings


@pytest.fixture(autouse=True)
def _restore_settings(monkeypatch):
    """DeepGEMM's setters are process-wide."""
    monkeypatch.setattr(settings, "_configured", settings._configured)
    monkeypatch.setattr(compat.settings, "_remembered", compat.settings._Remembered())
