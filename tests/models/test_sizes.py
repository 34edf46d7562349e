"""Parameters and bytes from a config alone, against the figures that the models' makers give."""

import pytest

from anygemm.models.checkpoint import read_checkpoint
from configs import FP8, GLM_5, KIMI_K2, QWEN3_30B, QWEN3_235B, V3, V4_FLASH, describe, save, scheme
from headers import size_of


@pytest.mark.parametrize(
    ("config", "billions"),
    [
        (V3 | {"num_hidden_layers": 61}, 671),
        (V4_FLASH | {"num_hidden_layers": 43, "compress_ratios": [0, 0] + [4, 128] * 21}, 284),
        (QWEN3_235B | {"num_hidden_layers": 94}, 235),
        (KIMI_K2 | {"num_hidden_layers": 61, "first_k_dense_replace": 1}, 1026),
        (GLM_5 | {"num_hidden_layers": 78}, 744),
    ],
)
def test_the_parameters_of_published_models(tmp_path, config, billions):
    assert round(read_checkpoint(save(tmp_path, config)).parameters / 1e9) == billions


@pytest.mark.parametrize(
    ("quantization", "stored"),
    [
        (None, lambda n, k: [("BF16", n, k)]),
        (FP8, lambda n, k: [("F8_E4M3", n, k), ("F32", n // 128, k // 128)]),
        ({"quant_algo": "MXFP8"}, lambda n, k: [("F8_E4M3", n, k), ("U8", n, k // 32)]),
        ({"quant_algo": "NVFP4"}, lambda n, k: [("U8", n, k // 2), ("F8_E4M3", n, k // 16)]),
        ({"quant_method": "mxfp4"}, lambda n, k: [("U8", n, k // 2), ("U8", n, k // 32)]),
        (scheme(num_bits=4, type="int", group_size=32), lambda n, k: [("I32", n, k // 8), ("BF16", n, k // 32)]),
    ],
)
def test_a_ranks_bytes_are_those_of_its_tensors(tmp_path, quantization, stored):
    matrices = [(1280, 2048), (2048, 1024)] + [(768, 2048), (2048, 384)] * 64
    layer = [("BF16", 128, 2048), *(tensor for shape in matrices for tensor in stored(*shape))]
    tensors = layer * 4 + [("BF16", 151936 // 4, 2048)] * 2
    model = describe(tmp_path, QWEN3_30B | {"quantization_config": quantization}, tp=4, ep=2)
    assert model.size == size_of(dict(enumerate(tensors)))


def test_an_unknown_format_has_no_size(tmp_path):
    assert describe(tmp_path, QWEN3_30B | {"quantization_config": {"quant_method": "exl3"}}).size is None
