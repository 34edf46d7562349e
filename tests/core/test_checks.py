import numpy as np
import pytest
import torch

import anygemm
from anygemm.core.checks import check_count


@pytest.mark.parametrize("value", [3, np.int32(3), np.uint8(3)])
def test_a_count_becomes_a_python_integer(value):
    count = check_count("probe", "n", value, least=3)
    assert (count, type(count)) == (3, int)


@pytest.mark.parametrize("value", [0, True, 2.0, "2", None, torch.tensor(2), np.array(2)])
def test_a_count_is_an_integer_that_cannot_change_under_a_cached_plan(value):
    with pytest.raises(anygemm.ArgumentError, match="probe: expected n to be an integer of 1 or more"):
        check_count("probe", "n", value, least=1)
