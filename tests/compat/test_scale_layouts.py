import math

import pytest
import torch

import anygemm
import oracle
from anygemm import compat

transform = compat.transform_sf_into_required_layout


def powers_of_two(shape, device):
    return (2.0 ** (torch.arange(math.prod(shape)) % 23 - 11)).view(shape).to(device)


def test_aligned_sizes():
    sizes = [compat.get_tma_aligned_size(*given) for given in [(0, 4), (5, 4), (8, 4), (5, 2), (17, 1)]]
    assert sizes == [0, 8, 8, 8, 32]
    assert (compat.ceil_div(129, 128), compat.align(129, 128)) == (2, 256)


@pytest.mark.parametrize(
    ("shape", "strides"), [((5, 3), (1, 8)), ((1, 3), (1, 4)), ((8, 1), (1, 8)), ((2, 3, 3), (12, 1, 4))]
)
def test_columns_are_aligned_and_then_left_alone(device, shape, strides):
    scales = torch.linspace(0.3, 7, math.prod(shape), device=device).view(shape)
    aligned = compat.get_mn_major_tma_aligned_tensor(scales)
    assert aligned.stride() == strides
    assert torch.equal(aligned, scales)
    assert aligned.data_ptr() != scales.data_ptr()
    assert compat.get_mn_major_tma_aligned_tensor(aligned) is aligned


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 3, 5)])
def test_empty_scales(device, shape):
    scales = torch.empty(shape, device=device)
    assert compat.get_mn_major_tma_aligned_tensor(scales).shape == shape
    assert compat.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales).shape == (*shape[:-1], -(-shape[-1] // 4))


@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize(
    ("shape", "strides"), [((2, 3, 3), (4, 1, 4)), ((5, 4), (1, 8)), ((5, 1), (1, 8)), ((3, 6, 9), (24, 1, 8))]
)
def test_packing_takes_any_rows_groups_and_strides(device, shape, strides, column_major):
    scales = powers_of_two(shape, device)
    words = compat.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales.mT.contiguous().mT if column_major else scales)
    assert (words.dtype, words.stride()) == (torch.int32, strides)
    for column in range(words.shape[-1] * 4):
        exponents = words[..., column // 4] >> 8 * (column % 4) & 0xFF
        assert (exponents == (scales[..., column].log2().round() + 127 if column < shape[-1] else 0)).all()


@pytest.mark.parametrize("padding", [0.3, -1.0, math.nan])
def test_padding_rows_may_hold_anything(device, padding):
    scales = torch.full((2, 128, 1), padding, device=device)
    scales[0, 0] = 1.0
    ends = torch.tensor([1, 128], dtype=torch.int32, device=device)
    assert compat.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales, ends)[0, 0, 0] == 127
    assert oracle.same_bits(transform(scales, 128, 128, (1, 128), 2, psum_layout=ends), scales)


@pytest.mark.parametrize(
    ("shape", "arguments", "strides"),
    [
        ((5, 3), (5, 300, (1, 128, 128), None, True), (1, 8)),
        ((5, 3), (5, 300, [1, 128]), (1, 8)),
        ((4, 128, 8), (128, 256, (1, 1, 32), 4, False, True), (1024, 1, 128)),
    ],
)
def test_scales_by_row_become_column_major_and_keep_their_values(device, shape, arguments, strides):
    scales = powers_of_two(shape, device) * 0.3
    result = transform(scales, *arguments)
    assert result.stride() == strides
    assert oracle.same_bits(result, scales)


def test_block_scales_are_returned_as_they_are(device):
    scales = torch.full((2, 17, 2), 0.3, device=device)
    assert transform(sf=scales, mn=2112, k=256, recipe=(1, 128, 128), num_groups=2, is_sfa=False) is scales


def test_packed_scales_by_row_suit_a_block_recipe(device):
    words = compat.pack_ue8m0_to_int(powers_of_two((130, 5), device))
    result = transform(words, 130, 640, (1, 128, 128), is_sfa=False)
    assert result.stride() == (1, 132)
    assert torch.equal(result, words)


_SCALES = torch.ones(4, 2)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (transform, (_SCALES, 4, 256, (1, 128, 128)), "as is_sfa is not given"),
        (transform, (_SCALES, 4, 256, (1, 128), None, True), r"recipe to be \(gran_m, gran_n, gran_k\)"),
        (transform, (_SCALES, 4, 384, (1, 128)), r"sf to have shape \[4, 3\].* got shape \[4, 2\]"),
        (transform, (_SCALES, 4, 256, (1, 128), 2), r"sf to have shape \[2, 4, 2\]"),
        (transform, (_SCALES, -4, 256, (1, 128)), "mn to be an integer of 0 or more"),
        (compat.get_mn_major_tma_aligned_tensor, (_SCALES[0],), "2 or more dimensions"),
        (compat.get_mn_major_tma_aligned_packed_ue8m0_tensor, (_SCALES.half(),), "got torch.float16"),
        (compat.get_tma_aligned_size, (5, 3), "element_size .* got 3"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(anygemm.ArgumentError, match=f"^{function.__name__}: .*{message}"):
        function(*arguments)
