"""What comes before a Mega MoE call: the weights' transforms and the pre-dispatch."""

import pytest
import torch

import anygemm
from anygemm import compat
from fp4 import FP4, random_fp4, stored
from oracle import FP8, random_pair, random_values, same_bits
from orders import in_columns, interleaved, shuffled, words

CPU = torch.device("cpu")
SHAPES = (768, 256), (256, 384)
EXPERTS = pytest.mark.parametrize("experts", [(), (2,)], ids=["shared", "routed"])


def assert_alike(found, expected):
    assert same_bits(found, expected)
    assert found.stride() == expected.stride()


def test_sglangs_transform_interleaves_only_the_first_data():
    l1, l2 = (random_pair((2, *shape), (128, 128), CPU) for shape in SHAPES)
    (data, scales), down = compat.transform_weights_for_mega_moe_sm90(l1, l2)
    assert_alike(data, interleaved(l1[0]))
    assert (scales is l1[1], down[0] is l2[0], down[1] is l2[1]) == (True, True, True)


@EXPERTS
def test_block_scales_alternate_in_padded_columns(experts):
    l1, l2 = (random_pair((*experts, *shape), (128, 128), CPU) for shape in SHAPES)
    up, down = compat.transform_weights_for_mega_moe(l1, l2, arch_major=9)
    assert_alike(up[0], interleaved(l1[0]))
    assert down[0] is l2[0]
    for found in (up[1], compat.transform_fp8_block_sf_for_sm90_mega_moe(*l1, is_l1=True)):
        assert_alike(found, in_columns(interleaved(l1[1], 1)))
    for found in (down[1], compat.transform_fp8_block_sf_for_sm90_mega_moe(*l2, is_l1=False)):
        assert_alike(found, in_columns(l2[1]))


@EXPERTS
@pytest.mark.parametrize(("form", "dtype"), [("float32", torch.int8), ("e8m0", FP4), ("words", FP8), ("uint8", FP8)])
def test_mx_scales_become_shuffled_words(experts, form, dtype):
    l1, l2 = (
        random_pair((*experts, *shape), (1, 32), CPU, power_of_two=True)
        if dtype == FP8
        else random_fp4((*experts, *shape), CPU)
        for shape in SHAPES
    )
    given = stored(l1, form, dtype), stored(l2, form, dtype)
    up, down = compat.transform_weights_for_mega_moe(*given, "swiglu", "fp8xfp4")
    assert (up[0].dtype, down[0] is given[1][0]) == (dtype, True)
    assert_alike(up[0].view(torch.uint8), interleaved(l1[0].view(torch.uint8)))
    assert_alike(up[1], in_columns(shuffled(words(interleaved(l1[1])))))
    assert_alike(down[1], in_columns(shuffled(words(l2[1]))))


@EXPERTS
def test_bf16_is_only_interleaved(experts):
    l1, l2 = (random_values((*experts, *shape), CPU) for shape in SHAPES)
    up, down = compat.transform_weights_for_mega_moe(l1, l2)
    assert_alike(up, interleaved(l1))
    assert down is l2


def test_the_private_encodings_are_identities():
    data, scales = stored(random_fp4((128, 256), CPU, spread="wide"), "words", torch.int8)
    assert compat.relayout_fp4_weights_for_sm90_mega_moe(data) is data
    assert compat.transform_fp4_sf_for_sm90_mega_moe(scales, data) is scales
    assert all(map(same_bits, compat.clamp_fp4_exponent_span_for_sm90_mega_moe(data, scales), (data, scales)))
    pair = random_pair((128, 256), (1, 32), CPU)[0], scales
    assert all(map(same_bits, compat.requantize_fp8_weights_for_sm90_mega_moe(pair, True), pair))


@pytest.mark.parametrize(
    ("message", "l1", "options"),
    [
        ("multiple of 256 rows", lambda: random_pair((384, 128), (128, 128), CPU), {}),
        (r"shape \[2, 1\]", lambda: random_pair((256, 128), (64, 64), CPU), {}),
        ("in blocks of 1x32", lambda: random_fp4((256, 128), CPU, block=(1, 16)), {}),
        ("powers of two", lambda: random_fp4((256, 128), CPU, spread="fractions"), {}),
        ("mma_type", lambda: random_fp4((256, 128), CPU), {"mma_type": "mxf4xmxf4"}),
        ("l2_weights to be a tensor", lambda: random_values((256, 128), CPU), {}),
    ],
)
def test_a_transform_refuses_what_no_call_reads(message, l1, options):
    with pytest.raises(anygemm.ArgumentError, match=message):
        compat.transform_weights_for_mega_moe(l1(), random_fp4((128, 128), CPU), **options)


def buffer_parts(device, scale_dtype=torch.float32, rows=200):
    parts = ((256, FP8), (2, scale_dtype), (3, torch.int64), (3, torch.float32))
    return [torch.full((rows, columns), 7.0, device=device).to(dtype) for columns, dtype in parts]


def batch(device, rows):
    x = random_values((rows, 256), device)
    x[:1, :128] = 0
    ids = torch.arange(3 * rows, dtype=torch.int32, device=device).view(3, rows).T - 1
    return x, ids, random_values((rows, 3), device, 1, torch.float32)


@pytest.mark.parametrize(("rows", "tokens"), [(0, 0), (1, 1), (19, 17), (200, 200)])
def test_pre_dispatch_fills_its_rows_and_clears_the_others(device, rows, tokens):
    (x, ids, weights), staged = batch(device, rows), buffer_parts(device)
    compat.mega_moe_pre_dispatch_sm90(x, ids, weights, *staged, num_tokens=tokens, routed_scaling_factor=2.5)
    blocks, expected = x[:tokens].float().view(tokens, 2, 128), buffer_parts(device)
    largest = blocks.abs().amax(-1).clamp(min=1e-10)
    scales = largest / torch.full_like(largest, 448)
    codes = (blocks * scales.reciprocal()[..., None]).clamp(-448, 448).to(FP8).view(tokens, 256)
    expected[2][:], expected[3][:] = -1, 0
    for part, live in zip(expected, (codes, scales, ids[:tokens], weights[:tokens] * 2.5), strict=True):
        part[:tokens] = live
    assert list(map(same_bits, staged, expected)) == [True] * 4


def test_pre_dispatch_packs_scales_for_blackwell(device):
    (x, ids, weights), staged = batch(device, 5), buffer_parts(device, torch.int32)
    compat.mega_moe_pre_dispatch(x, ids, weights, *staged, num_tokens=5, group_size=32, mma_type="fp8xfp4")
    expected = *compat.per_token_cast_to_fp8(x, True, 32, True), ids.long(), weights
    assert [same_bits(part[:5], live) for part, live in zip(staged, expected, strict=True)] == [True] * 4
    assert (staged[1][5:] == 7).all()
    assert (staged[2][5:] == -1).all()


@pytest.mark.parametrize(
    ("message", "rows", "scale_dtype", "options"),
    [
        ("num_tokens to be at most 200", 201, torch.float32, {"num_tokens": 201}),
        ("x to have 6 or more rows", 5, torch.float32, {"num_tokens": 6}),
        ("buf_x_sf to have dtype", 5, torch.int32, {"num_tokens": 5}),
        ("group_size to be 128", 5, torch.float32, {"num_tokens": 5, "group_size": 64}),
        ("finite in FP32", 5, torch.float32, {"num_tokens": 5, "routed_scaling_factor": None}),
        ("finite in FP32", 5, torch.float32, {"num_tokens": 5, "routed_scaling_factor": 1e39}),
        ("num_tokens to be an integer", 5, torch.float32, {"num_tokens": torch.tensor(5)}),
    ],
)
def test_pre_dispatch_refuses_before_it_writes(message, rows, scale_dtype, options):
    staged = buffer_parts(CPU, scale_dtype)
    with pytest.raises(anygemm.ArgumentError, match=message):
        compat.mega_moe_pre_dispatch_sm90(*batch(CPU, rows), *staged, **options)
    assert all(map(same_bits, staged, buffer_parts(CPU, scale_dtype)))
