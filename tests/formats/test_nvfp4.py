"""NVFP4 keeps its scales as stored, with a global scale for the weight, for each expert or for each row."""

import io

import pytest
import torch

import anygemm
from anygemm import Format
from fp4 import FP4, random_nvfp4, unscaled
from layers import assert_layer, random_layer
from oracle import FP8, assert_plain_product, random_values, same_bits
from planning import plan

NVFP4 = Format(FP4, FP8, (1, 16))


@pytest.mark.parametrize("shape", [(), (3,), (3, 1, 1), (3, 20), (1, 20, 1)], ids=str)
def test_global_scales(shape):
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (3, 20, 40), generator=generator, dtype=torch.uint8)
    scales, factors = torch.rand(3, 20, 5, generator=generator).to(FP8), torch.rand(shape, generator=generator)
    weight = anygemm.prepare((data, scales), NVFP4._replace(global_scale=factors))
    combined = scales.float() * factors.reshape(shape + (1,) * (3 - len(shape)))
    assert torch.equal(anygemm.dequantize(weight), unscaled(data) * combined.repeat_interleave(16, -1))
    assert weight.scales.nbytes == 3 * 20 * 3 * 4


def test_it_survives_saving_and_preparing_again():
    (weight, _), file = random_nvfp4((8, 128), "cpu"), io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    assert same_bits(anygemm.dequantize(anygemm.prepare(torch.load(file))), anygemm.dequantize(weight))


def test_prepare_lays_out_stacked_experts_again():
    weight, _ = random_nvfp4((3, 8, 128), "cpu")
    again = anygemm.prepare((weight.data, torch.stack(list(weight.scales.view(torch.int32))).view(torch.uint32)))
    assert (again.scales.stride(), same_bits(again.scales, weight.scales)) == (weight.scales.stride(), True)
    assert anygemm.prepare(weight).scales.data_ptr() == weight.scales.data_ptr()


@pytest.mark.parametrize(("dim", "parts"), [(0, 1), (1, 2), (2, 1), (2, [32, 160])])
def test_shards(dim, parts):
    weight, _ = random_nvfp4((2, 8, 192), "cpu")
    values = anygemm.dequantize(weight)
    pieces = values.chunk(parts, dim) if isinstance(parts, int) else values.split(parts, dim)
    expected = torch.cat([piece.chunk(2, dim)[1] for piece in pieces], dim)
    assert same_bits(anygemm.dequantize(anygemm.shard(weight, 1, 2, dim=dim, parts=parts)), expected)


def test_refusals():
    weight, _ = random_nvfp4((8, 96), "cpu")
    plain = weight.data, torch.ones(8, 6).to(FP8)
    for call, message in (
        (lambda: anygemm.shard(weight, 0, 4, dim=1), "a multiple of 16 values along K"),
        (lambda: anygemm.dequantize((weight.data, weight.scales[:, :-1])), "as anygemm.prepare gives NVFP4's"),
        (lambda: anygemm.dequantize(plain), "come from anygemm.prepare"),
        (lambda: anygemm.prepare(plain, NVFP4._replace(global_scale=torch.ones(8, 6))), "for each row"),
    ):
        with pytest.raises(anygemm.ArgumentError, match=message):
            call()


@pytest.mark.parametrize(("target", "quantises"), [("sm80", False), ("sm89", False), ("sm90", False), ("sm120", True)])
def test_where_it_runs_on_tensor_cores(target, quantises):
    planned = plan(anygemm.linear, random_values((500, 256), "cpu"), random_nvfp4((64, 256), "cpu")[0], target=target)
    assert not planned.slow_paths
    assert quantises or [step.name for step in planned.steps] == ["ampere_dense_gemm"]


@pytest.mark.gpu
@pytest.mark.parametrize("pdl", [None, True])
@pytest.mark.parametrize("tokens", [1, 30, 700])
def test_linear_and_moe_on_hopper(card, tokens, pdl):
    layer = random_layer("cuda", tokens, 4, 16, 1040, 272)
    (w13, up), (w2, down) = (random_nvfp4(each[0].shape, "cuda", seed) for seed, each in enumerate(layer[1:3]))
    ones = torch.ones(16, 1, 1, device="cuda")
    with anygemm.override(pdl=pdl):
        out, y = anygemm.moe(layer.x, w13, w2, *layer[3:]), anygemm.linear(layer.x, (w13.data[3], w13.scales[3]))
    assert_layer(out, layer._replace(w13=(up, ones), w2=(down, ones)), block=(4096, 4096), weight_only=True)
    assert_plain_product(y, layer.x, up[3])
