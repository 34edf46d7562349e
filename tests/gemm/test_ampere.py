"""`linear` on the Ampere back end, which leaves float tokens as they are. With no GPU, its kernel is emulated."""

import math

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.formats.records import WHOLE_AXIS
from anygemm.gemm.backends.ampere import heuristics
from anygemm.gemm.backends.ampere.spec import Operands
from anygemm.runtime.backends import describe_device
from fp4 import UE8M0, fp4_values, random_fp4, random_nvfp4, stored
from oracle import (
    FP8,
    Guarded,
    assert_exact_product,
    assert_within,
    exact_values,
    random_pair,
    random_values,
    restride,
    same_bits,
)
from planning import empty, pair, plan

BF16 = torch.bfloat16
# The tokens' dtype, the weight's element, and its blocks.
KINDS = {
    "block FP8": (BF16, "fp8", (128, 128)),
    "MXFP4": (BF16, "mx", (1, 32)),
    "FP16 tokens": (torch.float16, "fp8", (128, 128)),
    "scales by row": (BF16, "fp8", (1, 128)),
    "blocks of 64": (BF16, "fp8", (64, 64)),
    "blocks of 32": (BF16, "fp8", (8, 32)),
    "FP4 in blocks of 32": (BF16, "fp4", (1, 32)),
    "FP4 in blocks of 64": (BF16, "fp4", (1, 64)),
    "FP4 in blocks of 128": (BF16, "fp4", (128, 128)),
    "NVFP4": (BF16, "nvfp4", (1, 16)),
    "MXFP8": (BF16, "mx8", (1, 32)),
    "channel scales": (BF16, "fp8", (1, WHOLE_AXIS)),
    "channel scales and FP16": (torch.float16, "fp8", (1, WHOLE_AXIS)),
}
TILES = list(heuristics.DENSE_TILES)
SMALL, MEDIUM = TILES[0], heuristics.DETERMINISTIC_TILE  # The first promotes, and the second rescales.


def random_weight(kind, n, k, device):
    """The pair, and its values."""
    _, element, block = KINDS[kind]
    if element == "fp8":
        weight = random_pair((n, k), block, device)
        return weight, exact_values(weight, block)
    if element == "mx8":
        weight = random_pair((n, k), block, device)[0], random_fp4((n, k), device, spread="wide")[1]
        return stored(weight, "words", FP8), exact_values(weight, block)
    if element == "nvfp4":
        return random_nvfp4((n, k), device)
    weight = random_fp4((n, k), device, spread="wide" if element == "mx" else "fractions", block=block)
    return stored(weight, "words" if element == "mx" else "float32"), fp4_values(weight, block)


def check(x, weight, values, dtype=torch.float32):
    out = Guarded((len(x), len(values)), dtype, x.device)
    assert anygemm.explain(anygemm.linear, x, weight).backend == "ampere"
    anygemm.linear(x, weight, out=out.tensor)
    out.check()
    assert_exact_product(out.tensor, x, values)


def tiles_and_kinds():
    """A GPU runs every tile with the usual kinds, and three with all. The emulation runs a tile or a kind once."""
    for index, tile in enumerate(TILES):
        for number, (kind, (dtype, element, block)) in enumerate(KINDS.items()):
            in_words = {"mx": "mx", "mx8": "mx", "nvfp4": "nvfp4"}.get(element)
            scaling = in_words or ("channel" if block[1] == WHOLE_AXIS else "promote")
            depth = min(block[1] * (4 if in_words else 1), 128)
            operands = Operands(element not in ("fp8", "mx8"), dtype != BF16, depth, scaling, 1)
            is_emulated = index % len(KINDS) == number
            if (config := operands.fit(tile, TARGETS["sm80"])) and (
                is_emulated or number < 2 or kind == "MXFP8" or index % 6 == 0
            ):
                yield pytest.param(config, kind, marks=() if is_emulated else pytest.mark.gpu, id=f"{tile}, {kind}")


@pytest.mark.parametrize(("tile", "kind"), list(tiles_and_kinds()))
def test_each_tile_at_its_edges(ampere, tile, kind):
    is_gpu = ampere.type == "cuda"
    m, n = (2 * tile.tokens + 3, 2 * tile.rows + 4) if is_gpu else (tile.tokens - 3, tile.rows - 4)
    k = (tile.stages + is_gpu * tile.stages) * tile.depth + 96
    with settings.scoped(tiling=tile):
        check(random_values((m, k), ampere, 1, KINDS[kind][0]), *random_weight(kind, n, k, ampere))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["block FP8", "MXFP4", "FP16 tokens", "NVFP4", "MXFP8"])
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (7168, 2048), (2880, 2880)])
@pytest.mark.parametrize("arch", [80, 86])
def test_model_shapes(ampere, arch, kind, n, k):
    weight, values = random_weight(kind, n, k, ampere)
    with anygemm.override(arch=min(arch, describe_device(ampere).capability)):
        for m in (1, 13, 32, 100, 1500):
            check(random_values((m, k), ampere, m, KINDS[kind][0]), weight, values, BF16)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (9, 19, 100), (35, 3, 130)])
@pytest.mark.parametrize("kind", ["block FP8", "FP4 in blocks of 32"])
def test_odd_shapes(ampere, kind, m, n, k):
    k += k % 2 * (kind != "block FP8")
    check(random_values((m, k), ampere, 1), *random_weight(kind, n, k, ampere), BF16)


@pytest.mark.parametrize("layout", ["columns", "padded rows", "odd rows", "shifted"])
def test_any_strides(ampere, layout):
    (data, scales), values = random_weight("scales by row", 20, 256, ampere)
    x = restride(random_values((3, 256), ampere, 1), layout)
    check(x, (restride(data, layout), restride(scales, layout)), values)


@pytest.mark.parametrize("form", ["uint8", "row-major words", "prepared"])
@pytest.mark.parametrize("k", [256, 160])
def test_each_form_of_mx_scales(ampere, form, k):
    weight = random_fp4((12, k), ampere, spread="wide")
    given = anygemm.prepare(stored(weight, "e8m0")) if form == "prepared" else stored(weight, form)
    check(random_values((2, k), ampere, 1), given, fp4_values(weight))


@pytest.mark.parametrize(("dtype", "kind"), [(torch.float32, "block FP8"), (torch.float16, "MXFP4")])
def test_tokens_that_the_tensor_cores_cannot_take_are_rounded_to_bf16(ampere, dtype, kind):
    x, (weight, values) = random_values((2, 3, 256), ampere, 1, dtype), random_weight(kind, 8, 256, ampere)
    y = anygemm.linear(x, weight, out_dtype=torch.float32)
    assert_within(y, x.double() @ values.T, x.double().abs() @ values.abs().T / 128)
    assert anygemm.linear(x, weight).dtype == dtype


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(("dtype", "strides"), [(torch.float32, None), (torch.float16, (1, 16))])
def test_bias_accumulation_and_splits(ampere, splits, dtype, strides):
    (weight, values), x = random_weight("block FP8", 20, 1296, ampere), random_values((10, 1296), ampere, 1)
    out, bias = Guarded((10, 20), dtype, ampere, strides), random_values((20,), ampere, 2)
    before = out.tensor.copy_(random_values((10, 20), ampere, 3)).double()
    with settings.scoped(tiling=SMALL._replace(splits=splits)), anygemm.override(num_sms=3):
        anygemm.linear(x, weight, bias, out=out.tensor, accumulate=True)
    out.check()
    assert_exact_product(out.tensor, x, values, before + bias.double())


@pytest.mark.parametrize(("tile", "dtype"), [(SMALL, BF16), (SMALL, torch.float16), (MEDIUM, BF16)])
def test_every_fp8_code_comes_out_exactly_and_nan_spoils_only_its_column(ampere, tile, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=ampere)
    data = torch.zeros(40, 16, dtype=torch.uint8, device=ampere)
    data[:16] = codes.masked_fill(codes & 127 == 127, 0).view(16, 16)
    data[20, 3], data[29, 12], data[30] = 0x7F, 0xFF, 0xFE
    with settings.scoped(tiling=tile):
        y = anygemm.linear(torch.eye(16, dtype=dtype, device=ampere), (data.view(FP8), torch.ones(1, device=ampere)))
    expected = data.view(FP8).to(dtype).T
    torch.testing.assert_close(
        y, expected.masked_fill(expected.isnan().any(0), math.nan), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("tile", [SMALL, MEDIUM])
def test_fp8_scales_apply_as_given(ampere, tile):
    """Each row has its own sequence of blocks. Small tokens would underflow if the weights stayed too small."""
    scales = [[1.5, 0, 3], [0, 0, 0], [1e-38, 1, 1e-38], [1e30, 1e-3, -7], [3e-30, 1e-44, 1e-31], [300, 1e-10, 1e5]]
    weight = random_pair((6, 384), (1, 128), ampere)[0], torch.tensor(scales, device=ampere)
    x = random_values((4, 384), ampere, 1) * torch.tensor([[1], [1e-6], [1], [1]], device=ampere).to(BF16)
    x[2, :128], x[3, 128:] = 0, 0
    with settings.scoped(tiling=tile):
        y = anygemm.linear(x, weight, out_dtype=torch.float32)
        spoilt = anygemm.linear(x, (weight[0], weight[1].index_fill(1, torch.tensor([1], device=ampere), math.nan)))
    values = exact_values(weight, (1, 128))
    assert_within(y, x.double() @ values.T, 2e-6 * x.double().abs() @ values.abs().T + 1e-38)
    assert spoilt.isnan().all()


def test_every_fp4_code_with_the_extreme_exponents(ampere):
    exponents = torch.tensor([0, 1, 100, 127, 128, 200, 252, 255], dtype=torch.uint8, device=ampere)
    data = (torch.arange(64, device=ampere) % 8 * 0x22 + 0x10).to(torch.uint8).repeat(8, 1)
    weight = data, exponents[:, None].repeat(1, 4).view(UE8M0)
    y = anygemm.linear(torch.eye(16, 128, dtype=BF16, device=ampere), weight, out_dtype=torch.float32)
    torch.testing.assert_close(y.double(), fp4_values(weight)[:, :16].T, rtol=0, atol=0, equal_nan=True)


def test_every_nvfp4_scale(ampere):
    scales = torch.arange(256, device=ampere).to(torch.uint8)[:, None].view(FP8)
    data = (torch.arange(8, device=ampere) * 0x22 + 0x10).to(torch.uint8).repeat(256, 1)
    weight = anygemm.prepare((data, scales), anygemm.Format(torch.float4_e2m1fn_x2, FP8, (1, 16), 0.25))
    with settings.scoped(tiling=MEDIUM):
        y = anygemm.linear(torch.eye(16, dtype=BF16, device=ampere), weight)
    torch.testing.assert_close(y.double(), fp4_values((data, scales), (1, 16)).T / 4, rtol=0, atol=0, equal_nan=True)


def test_a_nan_token_stays_in_its_row(ampere):
    (weight, values), x = random_weight("block FP8", 16, 128, ampere), random_values((3, 128), ampere, 1)
    x[1, 5] = math.nan
    y = anygemm.linear(x, weight)
    assert y[1].isnan().all()
    assert_exact_product(y[::2], x[::2], values)


@pytest.mark.parametrize("kind", ["block FP8", pytest.param("MXFP4", marks=pytest.mark.gpu)])
def test_deterministic_rows_do_not_depend_on_the_batch(ampere, kind):
    (weight, _), x = random_weight(kind, 24, 384, ampere), random_values((70, 384), ampere, 1)
    with anygemm.override(deterministic=True):
        whole = anygemm.linear(x, weight, out_dtype=torch.float32)
        for rows in (slice(5, 6), slice(50, 70)):
            assert same_bits(anygemm.linear(x[rows], weight, out_dtype=torch.float32), whole[rows])


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 64, 600])
def test_the_same_bits_beside_a_contending_stream(ampere, m):
    (weight, _), x = random_weight("block FP8", 4096, 2048, ampere), random_values((m, 2048), ampere, 1)
    first, other, traffic = anygemm.linear(x, weight), torch.cuda.Stream(), torch.ones(1 << 24, device=ampere)
    differs = torch.zeros((), dtype=torch.bool, device=ampere)
    torch.cuda.synchronize()
    for _ in range(1000):
        with torch.cuda.stream(other):
            traffic.neg_()
        differs |= (anygemm.linear(x, weight) != first).any()
    assert not differs


@pytest.mark.gpu
def test_a_weight_past_two_to_the_32_bytes(ampere):
    data = torch.zeros((1 << 18) + 128, 1 << 14, dtype=FP8, device=ampere)
    (data[-128:], scales), values = random_weight("block FP8", 128, 1 << 14, ampere)
    x = random_values((2, 1 << 14), ampere, 1)
    assert_exact_product(anygemm.linear(x, (data, scales.expand(len(data) // 128, -1)))[:, -128:], x, values)


def steps(m, weight, target, x=None, **changes):
    x = empty(m, 4096, dtype=BF16) if x is None else x
    planned = plan(anygemm.linear, x, weight, target=target, changes=changes)
    assert not planned.slow_paths
    return [step.name for step in planned.steps]


def test_which_calls_are_weight_only():
    fp8, fp4 = pair(4096, 4096, (128, 128)), (empty(4096, 2048, dtype=torch.uint8), empty(4096, 128, dtype=UE8M0))
    own = ["ampere_dense_gemm"]
    assert steps(4096, fp8, "sm80") == steps(4096, fp8, "sm86") == steps(16, fp8, "sm89") == own
    assert steps(4096, fp4, "sm89") == steps(4096, fp8, "sm89", deterministic=True) == own
    assert steps(4096, fp8, "sm89")[-1] == steps(1, fp8, "sm80", pair(1024, 4096, (1, 128)))[-1] == "portable_gemm"


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    shape=st.tuples(st.integers(1, 300) | st.integers(1, 9000), st.integers(1, 40000), st.integers(4, 600)),
    kind=st.sampled_from(list(KINDS)),
    target=st.sampled_from(["sm80", "sm86"]),
    deterministic=st.booleans(),
)
def test_every_choice_fits_its_card(shape, kind, target, deterministic):
    (m, n, k), (dtype, element, block) = (*shape[:2], 32 * shape[2]), KINDS[kind]
    data, scales = pair(n, k, block)
    if element == "nvfp4":
        data, scales = empty(n, k // 2, dtype=torch.uint8), empty(n, -(-k // 64) + 1, dtype=torch.uint32)
    elif element == "mx8" and k > 128:
        scales = empty(n, -(-k // 128), dtype=torch.int32)
    elif element not in ("fp8", "mx8"):
        data, scales = empty(n, k // 2, dtype=torch.uint8), scales.to(UE8M0 if element == "mx" else torch.float32)
    options = {"target": target, "changes": {"deterministic": deterministic}}
    steps = plan(anygemm.linear, empty(m, k, dtype=dtype), (data, scales), **options).steps
    (call,) = [step for step in steps if step.name == "ampere_dense_gemm"]
    assert call.constants["SPEC"].is_legal
    assert call.shared_memory <= TARGETS[target].shared_memory
    assert 0 < k - (call.arguments["splits"] - 1) * call.arguments["split_depth"] <= call.arguments["split_depth"]
