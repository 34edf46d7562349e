"""The example's wiring, on a tiny random model."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")


@pytest.fixture
def example():
    spec = importlib.util.spec_from_file_location("granite_moe", Path(__file__).parents[2] / "examples/granite_moe.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def model():
    """Its gates are near 1, where SiLU tells them from the ups."""
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.GraniteMoeConfig(
        **sizes, num_hidden_layers=2, num_local_experts=4, num_experts_per_tok=2, initializer_range=1 / 16
    )
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return transformers.GraniteMoeForCausalLM(config).to(device, torch.bfloat16).eval().requires_grad_(False)


@pytest.mark.parametrize(("format_name", "least", "most"), [("FP8", 0.01, 0.1), ("MXFP4", 0.1, 0.3)])
def test_every_layer_gives_what_its_own_experts_gave(example, model, format_name, least, most):
    x = torch.randn(2, 10, 256).to(model.device, torch.bfloat16)
    blocks = [layer.block_sparse_moe for layer in model.model.layers]
    expected = [block(x).float() for block in blocks]
    with example.quantized_experts(model, format_name):
        for block, before in zip(blocks, expected, strict=True):
            assert least < (block(x) - before).norm() / before.norm() < most
    assert torch.equal(blocks[0](x).float(), expected[0])


def test_perplexity_scores_each_token_once(example, model, monkeypatch):
    tokens = torch.randint(64, (1, 13), device=model.device)
    first, second = (model(part, labels=part).loss for part in (tokens[:, :9], tokens[:, 8:]))
    monkeypatch.setattr(example, "WINDOW", 8)
    assert example.perplexity(model, tokens[0]) == pytest.approx(((8 * first + 4 * second) / 12).exp().item(), rel=0.01)


def test_a_missing_text_is_named(example, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["granite_moe.py", "--text", str(tmp_path / "absent.txt")])
    with pytest.raises(SystemExit):
        example.main()
    assert "absent.txt" in capsys.readouterr().err
