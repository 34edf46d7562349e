"""Checkpoints that compressed-tensors itself has written. It needs that and transformers."""

import pytest
import torch

from anygemm.models import checkpoint
from anygemm.models.checkpoint import read_checkpoint
from anygemm.models.rank import describe_rank

transformers = pytest.importorskip("transformers", minversion="5.27")
compressed_tensors = pytest.importorskip("compressed_tensors", minversion="0.20")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 512, "head_dim": 128}


def write(folder, preset):
    """Return the bytes of its tensors."""
    config = transformers.Qwen3Config(num_attention_heads=4, num_key_value_heads=2, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    stated = {"config_groups": {preset: ["Linear"]}, "ignore": ["lm_head", "re:.*o_proj"]}
    quantization = compressed_tensors.quantization
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(**stated))
    for name, parameter in model.named_parameters():
        if name.endswith(("scale", "zero_point")):
            parameter.data.fill_(name.endswith("scale"))
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return sum(tensor.nbytes for tensor in safetensors.load_file(folder / "model.safetensors").values())


@pytest.mark.parametrize(
    ("preset", "scheme", "inputs"),
    [
        ("FP8", "fp8_tensor", "static"),
        ("FP8_DYNAMIC", "fp8_rows", "dynamic"),
        ("FP8_BLOCK", "fp8_block", "dynamic"),
        ("MXFP8", "mxfp8", "dynamic"),
        ("MXFP4A16", "mxfp4", "float"),
        ("NVFP4", "nvfp4", "dynamic"),
        ("NVFP4A16", "nvfp4", "float"),
        ("W4A16", "integer", "float"),
        ("W8A8", "integer", "dynamic"),
    ],
)
def test_the_headers_and_the_config_agree(tmp_path, monkeypatch, preset, scheme, inputs):
    size = write(tmp_path, preset)
    from_headers = describe_rank(read_checkpoint(tmp_path), 1, 1)
    monkeypatch.setattr(checkpoint, "read_headers", lambda _: {})
    from_config = describe_rank(read_checkpoint(tmp_path), 1, 1)
    found = [(layer.weight.storage.scheme, layer.weight.storage.inputs) for layer in from_headers.layers]
    assert found == [(scheme, inputs), ("float", "float"), (scheme, inputs), (scheme, inputs)]
    assert (from_headers.layers, from_headers.notes) == (from_config.layers, ())
    assert (from_headers.size, from_config.size) == (size, pytest.approx(size, rel=0.01))
