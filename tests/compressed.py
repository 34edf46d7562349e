"""Weights as compressed-tensors itself quantises and stores them."""

import torch
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def compress(weights, preset):
    """The weights' values after quantising, their tensors, and the config that states the format."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(*each.shape[::-1], bias=False) for each in weights.values()))
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]})
    quantization.apply_quantization_config(layers, config)
    rounded = {}
    for (name, weight), layer in zip(weights.items(), layers, strict=True):
        layer.weight.data, stated, outer = weight.float(), layer.quantization_scheme.weights, None
        if stated.strategy == "tensor_group":
            outer = layer.weight_global_scale.data = generate_gparam(layer.weight.min(), layer.weight.max()).detach()
        blocks = layer.weight.data.reshape(*layer.weight_scale.shape, -1)
        scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), stated, outer)
        layer.weight_scale.data = scales
        rounded[name] = quantization.fake_quantize(layer.weight.data, scales, zeros, stated, global_scale=outer)
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    pairs = zip(weights, layers, strict=True)
    tensors = {name.replace("weight", end): each for name, layer in pairs for end, each in layer.state_dict().items()}
    return rounded, tensors, compressor
