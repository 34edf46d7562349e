"""`Linear` in NVFP4, in MXFP8, and in FP8 with a scale for each row or the tensor."""

import copy
import io

import pytest
import safetensors.torch
import torch

import anygemm
from anygemm import nn
from fp4 import FP4, random_nvfp4
from gradients import randn, relative_error
from oracle import FP8, same_bits

N, K = 72, 160
UE8M0 = torch.float8_e8m0fnu
NVFP4 = {"weight_dtype": FP4, "scale_dtype": FP8}
FORMATS = {
    "nvfp4": NVFP4,
    "mxfp8": {"block": (1, 32), "scale_dtype": UE8M0},
    "rows": {"block": (1, None)},
    "tensor": {"block": (None, None)},
}
each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=list(FORMATS))


def values(layer):
    return anygemm.dequantize((layer.weight, layer.weight_scale_inv))


@each_format
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_converted_layer_is_the_quantised_product(device, options):
    plain, x = torch.nn.Linear(K, N, device=device), randn(5, K, device=device).requires_grad_()
    named = {key.removeprefix("weight_"): each for key, each in options.items()}
    pair = anygemm.quantize(plain.weight.detach(), **named, power_of_two=options == NVFP4)
    layer = nn.convert(copy.deepcopy(plain), **options)
    assert same_bits(values(layer), anygemm.dequantize(pair))
    y, grad = layer(x), randn(5, N, device=device, seed=1)
    assert relative_error(y, x @ values(layer).T + plain.bias) < 0.04
    assert relative_error(torch.autograd.grad(y, x, grad)[0], grad @ values(layer)) < 0.06


@each_format
def test_every_way_of_saving_and_loading_keeps_the_bits(options):
    plain, file, x = torch.nn.Linear(K, N), io.BytesIO(), randn(5, K)
    layer = nn.convert(copy.deepcopy(plain), **options)
    stored = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    others = [nn.Linear(K, N, **options), nn.Linear(K, N, **options)]
    others.append(nn.Linear(K, N, device="meta", **options).to_empty(device="cpu"))
    assert values(others[-1]).isnan().all()
    for other, entries in zip(others, (stored, plain.state_dict(), stored), strict=True):
        other.load_state_dict(entries)
    torch.save(layer, file)
    file.seek(0)
    others += [torch.load(file, weights_only=False), torch.compile(layer, fullgraph=True, backend="aot_eager")]
    assert all(same_bits(other(x), layer(x)) for other in others)
    assert same_bits(values(copy.deepcopy(layer).half()), values(layer))


@pytest.mark.parametrize(
    ("block", "shape"),
    [((1, None), (N,)), ((1, None), (N, 1, 1, 1)), ((None, None), ()), ((None, None), (1,))],
    ids=str,
)
def test_scales_need_no_axes_of_length_one(block, shape):
    layer, data, scales = nn.Linear(K, N, False, block=block), randn(N, K).to(FP8), torch.rand(shape).bfloat16()
    layer.load_state_dict({"weight": data, "weight_scale_inv": scales})
    assert torch.equal(values(layer), data.float() * scales.float().reshape(-1, 1))
    assert f"block={block}" in repr(layer)


def test_bytes_are_exponents_and_are_saved_as_they_came():
    layer, data = nn.Linear(K, N, False, **FORMATS["mxfp8"]), randn(N, K).to(FP8)
    exponents = torch.randint(100, 140, (N, K // 32), dtype=torch.uint8)
    layer.load_state_dict({"weight": data, "weight_scale_inv": exponents})
    assert torch.equal(values(layer), data.float() * (exponents - 127.0).exp2().repeat_interleave(32, 1))
    assert same_bits(layer.state_dict()["weight_scale_inv"], exponents)


def test_nvfp4_loads_what_prepare_gives_and_nothing_without_its_global_scale():
    layer, (weight, _) = nn.Linear(K, N, False, **NVFP4), random_nvfp4((N, K), "cpu")
    layer.load_state_dict({"weight": weight.data, "weight_scale_inv": weight.scales})
    for dtype, message in ((FP8, "adds NVFP4's global scale"), (torch.uint8, "to have dtype torch.uint32")):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict({"weight": weight.data, "weight_scale_inv": torch.ones(N, K // 16).to(dtype)})
    assert same_bits(values(layer), anygemm.dequantize(weight))
