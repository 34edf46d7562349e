import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from anygemm.core.dtypes import FP8
from anygemm.core.integers import reciprocal
from anygemm.core.views import View
from anygemm.formats.operands import describe_operand
from anygemm.formats.records import WHOLE_AXIS


def view(*shape, dtype=torch.float32):
    return View.of(0, torch.empty(shape, dtype=dtype, device="meta"))


@pytest.mark.parametrize(
    ("data", "scales", "block"),
    [
        ((576, 7168), view(5, 56), (128, 128)),
        ((7, 96), view(7, 3), (1, 32)),
        ((7, 96), view(1, 2), (128, 64)),
        ((300, 300), view(1, 1), (WHOLE_AXIS, WHOLE_AXIS)),
        ((300, 300), view(), (WHOLE_AXIS, WHOLE_AXIS)),
        ((2, 384), view(2, 1, dtype=torch.int32), (1, 128)),
        ((2, 256), view(2, 2, dtype=torch.int32), (1, 32)),
        ((2, 1152), view(2, 3, dtype=torch.int32), (1, 128)),
    ],
)
def test_the_block_is_the_largest_that_gives_the_scales_shape(data, scales, block):
    assert describe_operand("test", "x", view(*data, dtype=FP8), scales).block == block


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.permutations(range(3)), st.tuples(*[st.integers(1, 3)] * 3), st.integers(1, 2))
def test_leading_axes_merge_exactly_when_torch_can_view_them(order, shape, step):
    tensor = torch.arange(54.0).view(6, 3, 3)[: shape[0] * step : step, : shape[1], : shape[2]].permute(order)
    flat, reshaped = View.of(0, tensor).flattened(1), tensor.reshape(-1, tensor.shape[-1])
    assert (flat is not None) == (reshaped.data_ptr() == tensor.data_ptr())
    assert flat is None or torch.equal(flat.bind([tensor]), reshaped)


@hypothesis.settings(max_examples=500)
@hypothesis.given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1))
def test_a_reciprocal_divides_exactly(x, divisor):
    for dividend in (x, x // divisor * divisor, max(x // divisor * divisor - 1, 0)):
        assert dividend * reciprocal(divisor) >> 62 == dividend // divisor
