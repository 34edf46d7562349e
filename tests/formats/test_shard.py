import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm
from anygemm.formats.backends.reference import round_up_to_power_of_two
from layers import assert_layer, random_layer
from oracle import assert_product, exact_values, pack_scales, random_pair, same_bits

FORMATS = {
    "fp32": lambda scales: scales,
    "ue8m0": lambda scales: scales.to(torch.float8_e8m0fnu),
    "packed": lambda scales: pack_scales(scales.flatten(0, -2)).unflatten(0, scales.shape[:-1]),
}


def sliced(values, rank, world_size, dim, parts):
    return torch.cat([part.chunk(world_size, dim)[rank] for part in values.split(parts, dim)], dim)


@settings(max_examples=120)
@given(
    shares=st.lists(st.sampled_from([1, 3, 8, 24, 32, 48, 64, 96, 128, 160, 192, 256]), min_size=1, max_size=3),
    world_size=st.sampled_from([1, 2, 3, 8]),
    others=st.sampled_from([(), (1,), (130,), (3, 40), (2, 260)]),
    block=st.sampled_from([(128, 128), (1, 128), (32, 32), (64, 128), (1, 1 << 20), (1 << 20, 1 << 20)]),
    scale_format=st.sampled_from(list(FORMATS)),
    data=st.data(),
)
def test_every_shard_holds_its_slice_exactly(shares, world_size, others, block, scale_format, data):
    parts, dim = [share * world_size for share in shares], data.draw(st.integers(0, len(others)))
    shape = (*others[:dim], sum(parts), *others[dim:])
    if scale_format == "packed" and (len(shape) == 1 or block[1] > 128):
        scale_format = "ue8m0"
    codes, scales = random_pair(shape, block[-len(shape) :], "cpu", power_of_two=scale_format != "fp32")
    weight = codes, FORMATS[scale_format](scales)
    shards = [anygemm.shard(weight, rank, world_size, dim=dim, parts=parts) for rank in range(world_size)]
    whole = anygemm.dequantize(weight)
    for rank, shard in enumerate(shards):
        assert same_bits(anygemm.dequantize(shard), sliced(whole, rank, world_size, dim, parts))
        assert shard.scales.shape == shards[0].scales.shape


@pytest.mark.parametrize(
    ("shape", "dim", "parts", "scale_shape"),
    [
        ((2048, 768), -1, 1, (16, 3)),
        ((2, 1536, 256), -2, 2, (2, 6, 2)),
        ((2, 3072, 256), 1, 2, (2, 6, 2)),
        ((4096, 256), 0, 2, (4, 2)),
        ((16, 200, 200), 0, 1, (2, 2, 2)),
        ((0, 256), 0, 2, (0, 2)),
        ((0, 256), 0, 2**62, (0, 2)),
        ((0, 768), 1, 1, (0, 3)),
    ],
)
def test_blocks_get_no_finer_than_the_split_needs(shape, dim, parts, scale_shape):
    assert anygemm.shard(random_pair(shape, (128, 128), "cpu"), 5, 8, dim=dim, parts=parts).scales.shape == scale_shape


@pytest.mark.parametrize("scale_format", FORMATS)
@pytest.mark.parametrize("dim", [-2, -1])
def test_products_read_a_shard_as_its_slice(device, scale_format, dim):
    """Rank 1 has 96 to 192: a quarter of one block and half of the next."""
    codes, scales = random_pair((2, 384, 384), (128, 128), device, power_of_two=scale_format != "fp32")
    shard = anygemm.shard((codes, FORMATS[scale_format](scales)), 1, 4, dim=dim)
    expected = exact_values((codes, scales), (128, 128)).narrow(dim, 96, 96)
    x = random_pair((2, 5, expected.shape[-1]), (1, 128), device, seed=1)
    grouped = anygemm.grouped_linear(x, shard, counts=torch.full((2,), 5, dtype=torch.int32, device=device))
    dense = anygemm.linear([part[0] for part in x], [part[0] for part in shard])
    for expert, out in ((0, dense), (0, grouped[0]), (1, grouped[1])):
        unscaled = expected[expert], torch.ones(1, 1, device=device)
        assert_product(out, [part[expert] for part in x], unscaled, (1, 128), (1024, 1024))


@pytest.mark.parametrize("scale_format", FORMATS)
def test_a_layer_runs_on_its_shards(device, scale_format):
    layer = random_layer(device, tokens=3, experts=2, hidden=128, intermediate=384)
    w13, w2 = ((codes, round_up_to_power_of_two(scales)) for codes, scales in (layer.w13, layer.w2))
    stored = [(codes, FORMATS[scale_format](scales)) for codes, scales in (w13, w2)]
    shards = anygemm.shard(stored[0], 1, 4, dim=-2, parts=2), anygemm.shard(stored[1], 1, 4, dim=-1)
    out = anygemm.moe(layer.x, *shards, layer.topk_ids, layer.topk_weights)

    slices = sliced(exact_values(w13, (128, 128)), 1, 4, 1, 384), exact_values(w2, (128, 128))[..., 96:192]
    w13, w2 = ((values, torch.ones(2, 1, 1, device=device)) for values in slices)
    assert_layer(out, layer._replace(w13=w13, w2=w2), block=(1024, 1024))


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_shard_is_a_contiguous_copy(world_size):
    weight = [part.T for part in random_pair((256, 512), (128, 128), "cpu")]
    for part, whole in zip(anygemm.shard(weight, 0, world_size, dim=0), weight, strict=True):
        assert part.is_contiguous()
        assert part.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr()


def test_one_scale_for_the_tensor_stays_one():
    codes, _ = random_pair((768, 300), (128, 128), "cpu")
    assert anygemm.shard((codes, torch.tensor(0.5)), 1, 8, dim=0, parts=2).scales.tolist() == [[0.5]]


def test_it_traces_as_one_graph():
    codes, scales = random_pair((2, 256, 768), (128, 128), "cpu", power_of_two=True)
    weight = codes, FORMATS["packed"](scales)
    traced = torch.compile(anygemm.shard, fullgraph=True, dynamic=True, backend="eager")
    results = [function(weight, 1, 4, dim=-1, parts=2) for function in (traced, anygemm.shard)]
    assert all(map(same_bits, *results))


@pytest.mark.compiler
def test_inductor_takes_fp4_and_ue8m0():
    weight = anygemm.quantize(torch.linspace(-9, 9, 512).view(4, 128), dtype=torch.float4_e2m1fn_x2)
    results = [shard(weight, 1, 2, dim=-1) for shard in (torch.compile(anygemm.shard, fullgraph=True), anygemm.shard)]
    for compiled, eager in zip(*results, strict=True):
        assert compiled.dtype == eager.dtype
        assert torch.equal(compiled.view(torch.uint8), eager.view(torch.uint8))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"world_size": 5}, r"world_size to divide the length of each part, \[768\], got 5"),
        ({"parts": (764, 4)}, r"divide the length of each part, \[764, 4\]"),
        ({"world_size": 0}, "rank to be below the world_size of 0"),
        ({"rank": 8}, "rank to be below the world_size of 8"),
        ({"rank": -1}, "rank to be an integer of 0 or more"),
        ({"dim": 2}, r"dim to be an axis of a weight of shape \[768, 256\]"),
        ({"dim": None}, "dim to be an axis"),
        ({"parts": 5}, "parts to be a count that divides the 768"),
        ({"parts": 0}, "parts to be a count"),
        ({"parts": 2**62}, "parts to be a count that divides the 768"),
        ({"parts": (512, 128)}, "lengths that add up to it"),
        ({"parts": (384.0, 384)}, "each of parts to be an integer"),
        ({"weight": torch.ones(8, 8)}, "weight to be a pair"),
        ({"weight": (torch.ones(8, 8), None)}, "the scales of weight to be a tensor"),
        ({"weight": (torch.ones(8, 8), torch.ones(1))}, "the data of weight to have dtype"),
        ({"weight": (torch.ones(8, 8).to(torch.float8_e4m3fn), torch.ones(1, device="meta"))}, "to be on cpu"),
    ],
)
def test_a_bad_argument_is_named(changes, words):
    arguments = {"weight": random_pair((768, 256), (128, 128), "cpu"), "rank": 0, "world_size": 8, "dim": 0}
    with pytest.raises(anygemm.ArgumentError, match=words):
        anygemm.shard(**arguments | changes)
