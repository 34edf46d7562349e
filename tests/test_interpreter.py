"""A replayed step takes nothing but types and constants from the call that recorded it."""

import pytest
import torch

from anygemm.runtime.backends import is_interpreting

if not is_interpreting():
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

import triton
import triton.language as tl


@triton.jit
def steps(out, x, y, FACTOR: tl.constexpr):  # noqa: N803
    a, b = tl.load(x), tl.load(y)
    tl.store(out, a / a)
    tl.store(out + 1, a / b)
    tl.store(out + 2, tl.load(x, mask=a != a, other=b - 2))
    tl.store(out + 3, 1 / (a * FACTOR))


def test_later_calls_use_their_own_operands():
    out = torch.empty(4)
    for x, y, factor, expected in [(6, 2, 0.5, [1, 3, 0, 1 / 3]), (4, 8, 0.25, [1, 0.5, 6, 1])]:
        steps[(1,)](out, *torch.tensor([[x], [y]], dtype=torch.float32), factor)
        assert torch.equal(out, torch.tensor(expected))
