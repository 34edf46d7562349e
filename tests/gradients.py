"""What each product of an FP8 layer is held to: the FP64 product of operands that the reference has quantised."""

import torch

import anygemm
from oracle import assert_product

TOKENS, WEIGHT = (1, 128), (128, 128)


def randn(*shape, device="cpu", dtype=torch.float32, seed=0):
    """Rows and columns differ in size, so a scale from the wrong block shows."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator) * torch.linspace(0.5, 2, shape[-1])
    return (values * torch.rand(*shape[:-1], 1, generator=generator).add(0.5)).to(device, dtype)


def quantized(x, block):
    with anygemm.override(backend="reference"):
        return anygemm.quantize(x.detach(), block)


def assert_forward(y, x, weight, bias=None):
    assert_product(y.detach(), quantized(x, TOKENS), quantized(weight, WEIGHT), TOKENS, WEIGHT, bias)


def assert_input_gradient(x_grad, grad, weight):
    transposed = [part.T for part in quantized(weight, WEIGHT)]
    assert_product(x_grad, quantized(grad, TOKENS), transposed, TOKENS, WEIGHT)


def assert_weight_gradient(weight_grad, grad, x):
    assert_product(weight_grad, quantized(grad.T, TOKENS), quantized(x.T, TOKENS), TOKENS, TOKENS)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
