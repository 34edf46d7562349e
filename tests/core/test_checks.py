import numpy as np
import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.core.checks import check_count


@pytest.mark.parametrize("value", [3, np.int32(3), np.uint8(3)])
def test_a_count_becomes_a_python_integer(value):
    count = check_count("probe", "n", value, least=3)
    assert (count, type(count)) == (3, int)


@pytest.mark.parametrize("value", [0, True, 2.0, "2", None, torch.tensor(2), np.array(2)])
def test_a_count_is_an_integer_that_cannot_change_under_a_cached_plan(value):
    with pytest.raises(anygemm.ArgumentError, match="probe: expected n to be an integer of 1 or more"):
        check_count("probe", "n", value, least=1)


def test_narrow_numpy_integers_are_taken_and_never_overflow():
    size = compat._C.get_symm_buffer_size_for_mega_moe
    sizes = 8, 256, 1 << 18, 8, 7168, 2048
    assert size(*map(np.int32, sizes), "bf16xbf16") == size(*sizes, "bf16xbf16") == (3_785_109_504, None)
    assert compat.get_tma_aligned_size(np.int8(127), np.int8(4)) == 128
    assert compat.per_custom_dims_cast_to_fp8(torch.ones(3, 4), (np.int64(-1),), False)[1].shape == (4,)
    weight = anygemm.quantize(torch.ones(256, 128), (128, 128))
    assert anygemm.shard(weight, np.int8(1), np.int8(2), dim=np.int8(0)).data.shape == (128, 128)
