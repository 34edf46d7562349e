import math

import pytest
import torch

import anygemm
import oracle
from anygemm import compat


def test_magnitudes_round_up_to_normal_powers_of_two(device):
    x = torch.tensor([1.0, 1 + 2**-23, 0.3, -3.0, 0.0, 3e38, math.inf], device=device)
    assert compat.ceil_to_ue8m0(x).tolist() == [1.0, 2.0, 0.5, 4.0, 2.0**-126, 2.0**127, 2.0**127]
    assert compat.ceil_to_ue8m0(x[2].bfloat16()).dtype == torch.float32


def test_the_first_scale_takes_the_low_byte(device):
    scales = torch.tensor([1.0, 0.5, 0.25, 4.0, 2.0], device=device)
    assert [word & 0xFFFFFFFF for word in compat.pack_ue8m0_to_int(scales).tolist()] == [0x817D7E7F, 0x80]


@pytest.mark.parametrize("layout", ["rows", "columns", "shifted", "stepped"])
@pytest.mark.parametrize("shape", [(5, 4), (1, 3), (3, 9), (0, 4), (3, 0)])
def test_unpacking_undoes_packing(device, shape, layout):
    scales = (2.0 ** (torch.arange(math.prod(shape)) * 7 - 100)).view(shape).to(device)
    words = compat.pack_ue8m0_to_int(oracle.restride(scales, layout))
    unpacked = compat.unpack_ue8m0_from_int(oracle.restride(words, layout))
    assert torch.equal(unpacked, torch.nn.functional.pad(scales, (0, -shape[1] % 4)))


@pytest.mark.parametrize("function", [compat.ceil_to_ue8m0, compat.pack_ue8m0_to_int, compat.unpack_ue8m0_from_int])
def test_bad_arguments_are_named(function):
    with pytest.raises(anygemm.ArgumentError, match=f"^{function.__name__}: .* got torch.int64"):
        function(torch.ones(4, dtype=torch.int64))
    with pytest.raises(anygemm.ArgumentError, match="to be a tensor, got float"):
        function(1.0)
