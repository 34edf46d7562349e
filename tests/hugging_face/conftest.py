"""Tests against transformers, PEFT and compressed-tensors themselves. `make test-models` installs those."""

import importlib.util
from unittest.mock import patch

import pytest
import torch

LIBRARIES = ("transformers", "accelerate", "peft", "compressed_tensors")
collect_ignore_glob = [] if all(map(importlib.util.find_spec, LIBRARIES)) else ["*.py"]


@pytest.fixture
def place():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def register(monkeypatch):
    """`register`, undone after the test."""
    from transformers import PreTrainedConfig
    from transformers.quantizers import auto

    from anygemm.engines.transformers import quantizer, register
    from anygemm.nn import pretrained

    monkeypatch.setattr(PreTrainedConfig, "get_config_dict", vars(PreTrainedConfig)["get_config_dict"])
    monkeypatch.setattr(pretrained, "quantised_savers", [])
    with patch.dict(auto.AUTO_QUANTIZER_MAPPING), patch.dict(auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        yield register
    quantizer.register.cache_clear()
