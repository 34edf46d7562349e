"""Frozen MXFP4 weights in layers."""

import copy

import pytest
import torch

import anygemm
from anygemm import compat
from fp4 import FP4, SCALE_FORMS, fp4_values, random_fp4, stored
from oracle import assert_plain_product, exact_values, random_values, same_bits


@pytest.mark.parametrize("form", SCALE_FORMS)
def test_a_checkpoint_is_held_and_saved_as_it_is(device, form):
    pair, x = random_fp4((24, 256), device), random_values((3, 256), device)
    data, scales = stored(pair, form, FP4 if form == "e8m0" else torch.int8)
    layer = anygemm.nn.Linear(256, 24, bias=False, device=device, weight_dtype=FP4)
    layer.load_state_dict({"weight": data, "weight_scale_inv": scales})
    layer = layer.to(torch.bfloat16)
    assert_plain_product(layer(x), exact_values(anygemm.quantize(x), (1, 128)), fp4_values(pair))
    saved = layer.state_dict()
    assert (saved["weight"].dtype, same_bits(saved["weight_scale_inv"], scales)) == (data.dtype, True)


@pytest.mark.parametrize(
    ("depth", "k"), [(16, 64), (16, 96), (32, 16), (32, 96), (32, 128), (64, 256), (128, 128), (128, 384), (64, 512)]
)
def test_packed_scales_have_the_block_of_the_layer(device, depth, k):
    pair, x = random_fp4((24, k), device, block=(1, depth)), random_values((3, k), device)
    data, scales = stored(pair, "words")
    layer = anygemm.nn.Linear(k, 24, bias=False, device=device, block=(1, depth), weight_dtype=FP4)
    for state in ({"weight": data, "weight_scale_inv": scales}, None):
        layer.load_state_dict(state or copy.deepcopy(layer.state_dict()))
        with anygemm.override(strict=False):  # Blocks of 16 take a slow path.
            assert_plain_product(layer(x), exact_values(anygemm.quantize(x), (1, 128)), fp4_values(pair, (1, depth)))


@pytest.mark.parametrize(("depth", "k", "form"), [(16, 64, "uint8"), (32, 128, "words"), (64, 128, "words")])
def test_scales_that_a_plain_pair_leaves_ambiguous_work_backwards_and_compiled(depth, k, form):
    pair, grad = random_fp4((24, k), "cpu", block=(1, depth)), random_values((3, 24), "cpu", 1)
    layer = anygemm.nn.Linear(k, 24, bias=False, device="meta", block=(1, depth), weight_dtype=FP4)
    layer.load_state_dict(dict(zip(("weight", "weight_scale_inv"), stored(pair, form), strict=True)), assign=True)
    x, values = random_values((3, k), "cpu").requires_grad_(), fp4_values(pair, (1, depth))
    torch.compiler.reset()
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    y.backward(grad)
    assert_plain_product(y.detach(), exact_values(anygemm.quantize(x.detach()), (1, 128)), values)
    assert (x.grad - grad.double() @ values).norm() < 0.06 * (grad.double() @ values).norm()


def test_a_converted_model_passes_gradients_to_its_input(device):
    torch.manual_seed(0)
    original = torch.nn.Linear(128, 64, device=device)
    layer = anygemm.nn.convert(copy.deepcopy(original), weight_dtype=FP4)
    weight = anygemm.quantize(original.weight, dtype=FP4)
    assert torch.equal(layer.weight, weight.data.view(torch.uint8))
    x, grad = random_values((8, 128), device).requires_grad_(), random_values((8, 64), device, 1)
    layer(x).backward(grad)
    exact = grad.double() @ fp4_values(weight)
    assert (x.grad - exact).norm() < 0.06 * exact.norm()  # Both operands are rounded to FP8.


def test_a_float_checkpoint_is_quantised_into_a_layer_without_memory():
    original = torch.nn.Linear(64, 8)
    layer = anygemm.nn.Linear(64, 8, device="meta", weight_dtype=FP4)
    layer.load_state_dict(original.state_dict(), assign=True)
    expected = anygemm.linear(torch.ones(64), anygemm.quantize(original.weight, dtype=FP4), original.bias)
    assert torch.equal(layer(torch.ones(64)), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
@pytest.mark.parametrize("global_scale", [1.0, 2.0**-9])
def test_nvfp4s_bytes_are_not_loaded_as_exponents(dtype, global_scale):
    weight = random_values((16, 256), "cpu")
    data, words = compat.per_token_cast_to_nvfp4(weight, 16, True, global_scale)
    state = {"weight": data, "weight_scale_inv": words.view(dtype)}
    for first in ([], ["weight"], ["weight_scale_inv"]):
        layer = anygemm.nn.Linear(256, 16, False, block=(1, 16), weight_dtype=FP4)
        layer.load_state_dict({name: state[name] for name in first}, strict=False)
        with pytest.raises(RuntimeError, match="those of NVFP4"):
            layer.load_state_dict({name: state[name] for name in state if name not in first}, strict=False)


@pytest.mark.parametrize("change", [torch.sign, torch.zeros_like, lambda w: w**9, lambda w: w * 2.0**-40])
def test_a_layer_in_blocks_of_16_loads_its_own_exponents(change):
    source, layer = (anygemm.nn.Linear(256, 16, False, block=(1, 16), weight_dtype=FP4) for _ in range(2))
    source.load_state_dict({"weight": 0.75 * change(random_values((16, 256), "cpu", dtype=torch.float32))})
    layer.load_state_dict(source.state_dict())
    assert same_bits(layer(torch.ones(256)), source(torch.ones(256)))


def test_refusals():
    with pytest.raises(anygemm.ArgumentError, match="only frozen weights can be FP4"):
        anygemm.nn.Linear(64, 8, weight_dtype=FP4, trainable=True)
    with pytest.raises(anygemm.ArgumentError, match="in_features to be even"):
        anygemm.nn.Linear(63, 8, weight_dtype=FP4)
    data, scales = random_fp4((8, 64), "cpu")
    with pytest.raises(RuntimeError, match=r"weight_scale_inv to have shape \[8, 2\]"):
        anygemm.nn.Linear(64, 8, False, weight_dtype=FP4).load_state_dict(
            {"weight": data, "weight_scale_inv": scales[:4]}
        )
    with pytest.raises(RuntimeError, match="weight to have dtype"):
        anygemm.nn.Linear(64, 8, False).load_state_dict({"weight": data, "weight_scale_inv": scales})
