import pytest
import torch

import anygemm
import oracle
from anygemm import compat
from calls import DEVICE, floats

GRID = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
MIDPOINTS = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def codes(packed):
    return [[half for byte in row for half in (byte & 15, byte >> 4 & 15)] for row in packed.tolist()]


def test_every_code_has_its_value_and_its_half_of_the_byte():
    values = tensor([[*GRID, *(-value for value in GRID)]]) * 4
    data, scales = compat.per_token_cast_to_fp4(values, use_ue8m0=False)
    assert (data.dtype, scales.tolist()) == (torch.int8, [[4]])
    assert codes(data) == [[*range(8), 0, *range(9, 16)]]
    assert torch.equal(compat.cast_back_from_fp4(data, scales), values)


def test_ties_round_to_even():
    values = tensor([[*MIDPOINTS, 6]])
    assert codes(compat.per_token_cast_to_fp4(values, use_ue8m0=True)[0]) == [[0, 2, 2, 4, 4, 6, 6, 7]]
    assert codes(compat.per_token_cast_to_fp4(-values, use_ue8m0=True)[0]) == [[0, 10, 10, 12, 12, 14, 14, 15]]
    assert codes(compat.per_token_cast_to_nvfp4(values)[0]) == [[0, 2, 2, 4, 4, 6, 6, 7]]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_block(is_packed, value):
    x = floats(2, 256)
    x[0, 40] = value
    is_spoilt = ~anygemm.dequantize(compat.per_token_cast_to_fp4(x, True, 32, is_packed)).isfinite()
    assert is_spoilt.nonzero().tolist() == [[0, column] for column in range(32, 64)]


def assert_nearest(restored, x, scales, block):
    each = scales.double().repeat_interleave(block, -1)[..., : x.shape[-1]]
    distances = (x.double().abs()[..., None] - each[..., None] * tensor(GRID)).abs()
    oracle.assert_within(restored, x.double(), distances.amin(-1) + 1e-6 * each)


@pytest.mark.parametrize("shape", [(5, 256), (2, 3, 70), (0, 64), (3, 0), (34,)])
@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_each_value_becomes_the_nearest_at_its_blocks_scale(shape, use_ue8m0):
    x = floats(*shape) * torch.linspace(1, 50, shape[-1], device=DEVICE).bfloat16()
    data, scales = compat.per_token_cast_to_fp4(x, use_ue8m0, 32)
    assert (data.shape, scales.shape) == ((*shape[:-1], shape[-1] // 2), (*shape[:-1], -(-shape[-1] // 32)))
    for index in range(scales.shape[-1]):
        least = x[..., 32 * index : 32 * index + 32].abs().amax(-1).double() / 6
        expected = 2 ** (least.log2() - 1e-9).ceil() if use_ue8m0 else least
        torch.testing.assert_close(scales[..., index].double(), expected)
    assert_nearest(compat.cast_back_from_fp4(data, scales, 32), x, scales, 32)


def test_packed_scales_are_padded_with_ones():
    x = floats(70, 4).T
    (data, scales), (same, words) = (compat.per_token_cast_to_fp4(x, True, 32, packed) for packed in (False, True))
    assert torch.equal(data, same)
    assert data.is_contiguous()
    assert torch.equal(compat.unpack_ue8m0_from_int(words), torch.nn.functional.pad(scales, (0, 1), value=1))
    assert torch.equal(compat.cast_back_from_fp4(data, words, 32, True), compat.cast_back_from_fp4(data, scales, 32))


@pytest.mark.parametrize("global_scale", [None, 0.25])
def test_nvfp4_has_e4m3_scales(global_scale):
    x, outer = floats(6, 128), global_scale or 1
    x[2, 16:32] = 0
    data, scales = compat.per_token_cast_to_nvfp4(x, global_scale=global_scale)
    wanted = (x.double().abs().view(6, 8, 16).amax(2) / 6 / outer).clamp(min=2**-9)
    oracle.assert_within(scales, wanted, wanted / 16)
    assert torch.equal(scales.to(oracle.FP8).float(), scales)
    assert_nearest(compat.cast_back_from_fp4(data, scales * outer, 16), x, scales * outer, 16)
    for option in ("use_packed_e4m3", "use_packed_ue4m3"):
        _, words = compat.per_token_cast_to_nvfp4(x, global_scale=global_scale, **{option: True})
        assert torch.equal(compat.unpack_e4m3_sf_from_int(words), scales)


def test_e4m3_scales_pack_low_byte_first():
    scales = tensor([[1.03, 2, 1000, 2**-9, 0.5]])
    assert compat.cast_to_ue4m3(scales).tolist() == [[1, 2, 448, 2**-9, 0.5]]
    assert compat.pack_ue4m3_to_int(scales).tolist() == [[0x017E4038, 0x30]]
    laid_out = compat.transform_ue4m3_sf_into_required_layout(scales.expand(2, 6, 5), 6)
    assert (laid_out.shape, laid_out.stride()) == ((2, 6, 2), (16, 1, 8))
    assert compat.unpack_ue4m3_from_int(laid_out)[1, 5].tolist() == [1, 2, 448, 2**-9, 0.5, 0, 0, 0]


def test_transposing_moves_single_codes():
    data, _ = compat.per_token_cast_to_fp4(floats(6, 10), use_ue8m0=False)
    transposed = compat.transpose_packed_fp4(data)
    assert (transposed.dtype, transposed.is_contiguous()) == (torch.int8, True)
    assert codes(transposed) == [list(column) for column in zip(*codes(data), strict=True)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compat.per_token_cast_to_fp4(floats(2, 7), False), "even number of columns"),
        (lambda: compat.per_token_cast_to_fp4(floats(2, 8), False, 32, True), "use_ue8m0 to be True"),
        (lambda: compat.per_token_cast_to_fp4(floats(2, 8), False, 24), "gran_k to be a power of two"),
        (lambda: compat.per_token_cast_to_nvfp4(floats(2, 16), global_scale=0), "global_scale to be None or"),
        (lambda: compat.cast_back_from_fp4(floats(2, 64).char(), floats(2, 2).float()), r"shape \[2, 1\]"),
        (lambda: compat.transpose_packed_fp4(floats(3, 4).char()), "even number of rows"),
        (lambda: compat.transform_ue4m3_sf_into_required_layout(floats(3, 4), 4), "mn = 4 rows"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        call()
