"""Every entry point takes scales in the types and shapes of checkpoints, and gives the bits of their FP32 form."""

import pytest
import torch

import anygemm
from layers import random_layer
from oracle import random_pair, random_values, same_bits

N, K = 40, 256


def as_bytes(scales):
    return scales.to(torch.float8_e8m0fnu).view(torch.uint8)


# The block, and how a checkpoint stores scales that are powers of two.
STORED = {
    "BF16 blocks": ((128, 128), torch.Tensor.bfloat16),
    "FP16 blocks": ((8, 128), torch.Tensor.half),
    "MXFP8's bytes": ((1, 32), as_bytes),
    "a vector of rows": ((1, K), lambda scales: scales[..., 0]),
    "a strided BF16 vector": ((1, K), lambda scales: scales.bfloat16().repeat(1, 2)[..., 0]),
    "a scalar": ((N, K), lambda scales: scales.bfloat16().squeeze()),
    "ModelOpt's blocks": ((8, 128), lambda scales: scales[..., :, None, :, None]),
}


def both_forms(name, device):
    block, store = STORED[name]
    data, scales = random_pair((N, K), block, device, power_of_two=True)
    return (data, scales), (data, store(scales))


@pytest.mark.parametrize("name", STORED)
def test_linear_and_dequantize(device, name):
    (plain, stored), x = both_forms(name, device), random_pair((3, K), (1, 128), device, 1)
    assert same_bits(anygemm.dequantize(stored), anygemm.dequantize(plain))
    assert same_bits(anygemm.linear(x, stored), anygemm.linear(x, plain))


@pytest.mark.parametrize("name", STORED)
def test_prepare_shard_and_gradients(name):
    plain, stored = both_forms(name, "cpu")
    values = anygemm.dequantize(plain)
    assert anygemm.prepare(stored).scales.dtype == torch.float32
    assert same_bits(anygemm.dequantize(anygemm.prepare(stored)), values)
    for dim in (0, 1):
        assert same_bits(anygemm.dequantize(anygemm.shard(stored, 1, 2, dim=dim)), values.chunk(2, dim)[1])
    x = random_values((3, K), "cpu").requires_grad_()
    gradients = (torch.autograd.grad(anygemm.nn.linear(x, weight).square().sum(), x)[0] for weight in (plain, stored))
    assert same_bits(*gradients)


@pytest.mark.parametrize("block", [(1, 1024), (1024, 1024)], ids=["by row", "by expert"])
def test_experts(block):
    layer = random_layer("cpu", hidden=256, intermediate=256, block=block)
    w13, w2 = ((data, scales.squeeze()) for data, scales in (layer.w13, layer.w2))
    assert same_bits(anygemm.moe(*layer._replace(w13=w13, w2=w2)), anygemm.moe(*layer))


def test_the_stacked_single_scales_of_experts():
    data, scales = random_pair((3, N, K), (N, K), "cpu")
    assert same_bits(anygemm.dequantize((data, scales.view(3, 1))), data.float() * scales)


@pytest.mark.parametrize(
    ("data", "scales", "message"),
    [
        ((8, 8, 128), (8,), "as many experts as rows"),
        ((8, 8, 128), (8, 1), "as many experts as rows"),
        ((N, K), (K,), "one scale for each index of its first axes"),
        ((4, N, K), (4, 2), "one scale for each index of its first axes"),
    ],
)
def test_shapes_that_do_not_say_what_they_scale_are_refused(data, scales, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        anygemm.dequantize((torch.zeros(data, dtype=torch.float8_e4m3fn), torch.ones(scales)))
