"""`prepare` changes no value, leaves the calls nothing to convert, and keeps no second copy."""

import weakref

import pytest
import torch

import anygemm
from anygemm import Format, compat
from fp4 import FP4, SCALE_FORMS, UE8M0, fp4_values, random_fp4, stored, unscaled
from layers import random_layer
from oracle import FP8, assert_plain_product, exact_values, pack_scales, random_pair, restride, same_bits
from planning import pair, plan

N, K = 72, 416


def mxfp8(device, form):
    data, scales = random_pair((N, K), (1, 32), device, power_of_two=True)
    return (data, pack_scales(scales) if form == "words" else scales.to(UE8M0)), exact_values((data, scales), (1, 32))


def mxfp4(device, form):
    weight = random_fp4((N, K), device)
    return stored(weight, form), fp4_values(weight)


def relaid(device, layout):
    data, scales = random_pair((N, K), (128, 128), device)
    return (restride(data, layout), scales), exact_values((data, scales), (128, 128))


WEIGHTS = [
    *((mxfp8, form) for form in ("e8m0", "words")),
    *((mxfp4, form) for form in SCALE_FORMS),
    *((relaid, layout) for layout in ("rows", "columns", "odd rows", "shifted")),
]
each_weight = pytest.mark.parametrize(("make", "form"), WEIGHTS)


@each_weight
def test_the_values_and_the_product_stay_the_same(device, make, form):
    (weight, values), x = make(device, form), random_pair((5, K), (1, 128), device)
    prepared = anygemm.prepare(weight)
    assert torch.equal(anygemm.dequantize(prepared), values.float())
    assert_plain_product(anygemm.linear(x, prepared), exact_values(x, (1, 128)), values)


@each_weight
@pytest.mark.parametrize("target", ["sm90", "sm80"])
def test_a_call_then_launches_only_its_gemm(make, form, target):
    with anygemm.override(backend="reference"):
        prepared = [
            part.new_empty_strided(part.shape, part.stride(), device="meta")
            for part in anygemm.prepare(make("cpu", form)[0])
        ]
    planned = plan(anygemm.linear, pair(5, K, (1, 128)), prepared, target=target)
    assert ([step.name.endswith("_gemm") for step in planned.steps], planned.slow_paths) == ([True], [])


@each_weight
def test_nothing_is_held_twice(device, make, form):
    weight = make(device, form)[0]
    prepared, originals = anygemm.prepare(weight), [weakref.ref(part.untyped_storage()) for part in weight]
    assert (prepared.data.data_ptr() == weight[0].data_ptr()) == (make is not relaid or form == "rows")
    del weight
    held = [part.untyped_storage() for part in prepared]
    assert all(original() is None or any(original() is each for each in held) for original in originals)
    assert [part.data_ptr() for part in anygemm.prepare(prepared)] == [part.data_ptr() for part in prepared]


def test_it_is_accepted_wherever_a_pair_is(device):
    x, _, _, ids, gates = random_layer(device, 5, hidden=256)[:5]
    plain = [stored(random_fp4(shape, device), "uint8") for shape in ((4, 256, 256), (4, 256, 128))]
    prepared = [anygemm.prepare(weight) for weight in plain]
    tokens, ends = anygemm.quantize(x), torch.tensor([0, 5, 5, 5], dtype=torch.int32, device=device)

    def results(w13, w2):
        d = torch.empty(5, 256, device=device)
        compat.m_grouped_fp8_fp4_gemm_nt_contiguous(tokens, w13, d, ends, use_psum_layout=True)
        yield from (d, anygemm.moe(x, w13, w2, ids, gates), anygemm.grouped_linear(tokens, w13, ends=ends))
        yield anygemm.dequantize(anygemm.shard(w2, 1, 2, dim=-1))
        yield anygemm.nn.linear(x, [part[0] for part in w13])

    assert all(map(same_bits, results(*prepared), results(*plain)))


def test_a_prepared_weight_traces():
    with anygemm.override(backend="reference"):
        x, weight = torch.randn(5, K), anygemm.prepare(mxfp4("cpu", "uint8")[0])
        compiled = torch.compile(anygemm.linear, backend="eager", fullgraph=True)
        assert same_bits(compiled(x, weight), anygemm.linear(x, weight))


def test_it_tells_the_format_that_it_holds(device):
    assert anygemm.prepare(mxfp8(device, "words")[0]).format == Format(FP8, torch.float32, (1, 32))
    assert anygemm.prepare(mxfp4(device, "uint8")[0]).format == Format(FP4, torch.int32, (1, 32))


@pytest.mark.parametrize("form", ["e8m0", "words"])
def test_mxfp8_for_float_tokens_has_its_exponents_in_words(device, form):
    weight, values = mxfp8(device, form)
    with anygemm.override(weight_only=True):
        prepared = anygemm.prepare(weight)
    assert prepared.format == Format(FP8, torch.int32, (1, 32))
    assert torch.equal(anygemm.dequantize(prepared, torch.float32).double(), values)


@pytest.mark.parametrize("carrier", [FP8, torch.uint8, torch.int32])
def test_nvfp4_is_read_once_it_is_stated(device, carrier):
    data, scales = random_fp4((N, 128), device, spread="fractions", block=(1, 16))
    scales, x = (scales * 64).to(FP8), random_pair((5, 128), (1, 128), device)
    with pytest.raises(anygemm.ArgumentError):
        anygemm.prepare((data, scales.view(carrier)))
    weight = anygemm.prepare((data, scales.view(carrier)), Format(FP4, FP8, (1, 16), global_scale=0.3))
    values = unscaled(data).double() * (scales.float() * 0.3).double().repeat_interleave(16, 1)
    assert torch.equal(anygemm.dequantize(weight), values.float())
    assert_plain_product(anygemm.linear(x, weight), exact_values(x, (1, 128)), values)


@pytest.mark.parametrize("depth", [32, 64, 128])
def test_a_single_word_is_read_in_the_stated_blocks(device, depth):
    data, scales = random_pair((N, 128), (1, depth), device, power_of_two=True)
    weight = anygemm.prepare((data, pack_scales(scales).clone()), Format(FP8, UE8M0, (1, depth)))
    assert torch.equal(anygemm.dequantize(weight), exact_values((data, scales), (1, depth)).float())


def test_bf16_scales_are_taken_exactly(device):
    data, scales = random_pair((N, K), (128, 128), device)
    weight = anygemm.prepare((data, scales.bfloat16()), Format(FP8, torch.bfloat16, (128, 128)))
    assert same_bits(weight.scales, scales.bfloat16().float())


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ("mxfp4", "format to be None or an anygemm.Format"),
        (Format(torch.float8_e5m2, UE8M0, (1, 32)), "the elements of format"),
        (Format(FP8, UE8M0, (1, 32)), "the data of weight to have dtype"),
        (Format(FP4, None, (1, 32)), "the scales of format"),
        (Format(FP4, torch.float32, (1, 32)), "the scales of weight to have dtype torch.float32"),
        (Format(FP4, UE8M0, (1, 16)), r"have shape \[72, 26\] for blocks of \[1, 16\]"),
        (Format(FP4, UE8M0, (1, 24)), "block to be"),
        (Format(FP4, UE8M0, (1, 32), float("nan")), "the global scale of format"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(stated, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        anygemm.prepare(mxfp4("cpu", "uint8")[0], stated)


@pytest.mark.parametrize("shape", [(0, 256), (8, 0), (0, 8, 256)])
def test_an_empty_weight_stays_empty(device, shape):
    weight = anygemm.quantize(torch.empty(shape, device=device), (1, 32), scale_dtype=UE8M0)
    assert anygemm.dequantize(anygemm.prepare(weight)).shape == shape


def test_mxfp4_with_one_word_a_row_is_still_read_in_place():
    weight = random_fp4((N, 128), "cpu")
    prepared = anygemm.prepare(stored(weight, "uint8"))
    assert torch.equal(anygemm.dequantize(prepared).double(), fp4_values(weight))
    (call,) = plan(anygemm.linear, torch.ones(1, 128).bfloat16(), prepared, target="sm80").steps
    assert call.constants["SPEC"].scaling == "mx"
