"""The two steps that only the backward pass has, against autograd in float64."""

import pytest
import torch

import anygemm
from anygemm.experts.backward.functions import gather_columns, gating_gradients
from anygemm.experts.formulas import activated
from gradients import quantized, randn

TOKENS = 70
LIVE_BLOCKS = [0, 2]


def rows_of(device):
    """A full block, a dead one, and one with 37 live rows."""
    tokens = torch.randint(TOKENS, (3, 128), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    tokens[1], tokens[2, 37:] = -1, -1
    return tokens.flatten().to(device)


def live(tensor, axis):
    return tensor.unflatten(axis, (3, -1)).index_select(axis, torch.tensor(LIVE_BLOCKS, device=tensor.device))


def assert_quantized(pair, exact, axis):
    """In the live blocks. `axis` is that of the sorted rows."""
    assert_blocks(*(live(each.double(), axis).flatten(axis, axis + 1) for each in (*pair, exact)))


def assert_blocks(data, scales, exact):
    """Each scale is its block's, and each value within half a step of FP8. All are in FP64."""
    blocks = exact.unflatten(1, (-1, 128))
    torch.testing.assert_close(scales, blocks.abs().amax(2).clamp(min=1e-30) / 448, rtol=1e-4, atol=0)
    error = (data.unflatten(1, (-1, 128)) * scales[..., None] - blocks).abs()
    assert (error <= blocks.abs() / 16 + scales[..., None] * 1.1 * 2**-10).all()


@pytest.mark.parametrize(
    ("dtype", "columns", "is_strided"),
    [(torch.bfloat16, 128, False), (torch.float16, 80, False), (torch.float32, 67, True)],
)
def test_gather_columns(device, dtype, columns, is_strided):
    x, rows = randn(TOKENS, columns, device=device, dtype=dtype), rows_of(device)
    x = x.T.contiguous().T if is_strided else x
    exact = x[rows].where(rows[:, None] >= 0, 0).T
    rows[-1] = TOKENS
    assert_quantized(gather_columns(x, rows), exact, axis=1)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_block(device, value):
    x = randn(256, 16, device=device, dtype=torch.bfloat16)
    x[133, 5] = value
    is_finite = anygemm.dequantize(gather_columns(x, torch.arange(256, device=device).int())).isfinite()
    assert not is_finite[5, 128:].any()
    assert (~is_finite).sum() == 128


@pytest.mark.parametrize(
    ("activation", "width", "with_columns"),
    [(anygemm.SwiGLU(), 256, True), (anygemm.SwiGLU(1.5, 1.702, 1), 128, True), (anygemm.SwiGLU(), 128, False)],
)
def test_gating_gradients(device, activation, width, with_columns):
    rows = rows_of(device)
    is_live, weights = rows[:, None] >= 0, randn(384, 1, device=device, seed=3)
    grad = randn(384, width, device=device, dtype=torch.bfloat16)
    pairs = [quantized(randn(384, count * width, device=device, seed=count), (1, 128)) for count in (2, 1)]
    gate_up, h = (data.double() * scales.double().repeat_interleave(128, 1) for data, scales in pairs)
    activated(gate_up.requires_grad_(), activation).backward(grad.double())
    h, gate_up_grad = h * is_live, gate_up.grad * is_live

    def spoiled(rows):
        return rows.float().where(is_live, torch.nan).to(rows.dtype)

    pairs = [tuple(map(spoiled, pair)) for pair in pairs]
    result = gating_gradients(spoiled(grad), *pairs, rows, spoiled(weights)[:, 0], activation, with_columns)
    terms = live(h * grad, 0)
    assert ((live(result.dots.sum(0), 0) - terms.sum(-1)).abs() <= 1e-5 * terms.abs().sum(-1)).all()
    assert_quantized(result.rows, gate_up_grad, axis=0)
    assert (result.columns is not None) == (result.h_columns is not None) == with_columns
    if with_columns:
        assert_quantized(result.columns, (gate_up_grad * weights).T, axis=1)
        assert_quantized(result.h_columns, (h * weights).T, axis=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grad": torch.ones(128, 96)}, "grad to have 128 rows of whole blocks"),
        ({"row_tokens": torch.ones(100).int()}, "row_tokens to be a vector of whole blocks"),
        ({"gate_up": quantized(torch.ones(128, 128), (1, 128))}, "the data of gate_up"),
        ({"row_weights": torch.ones(127)}, "row_weights"),
        ({"activation": anygemm.GeGLU()}, "activation to be a SwiGLU"),
    ],
)
def test_bad_arguments(change, message):
    good = {"grad": torch.ones(128, 128), "gate_up": quantized(torch.ones(128, 256), (1, 128))}
    good["h"] = quantized(good["grad"], (1, 128))
    good |= {"row_tokens": torch.ones(128).int(), "row_weights": torch.ones(128), "activation": anygemm.SwiGLU()}
    with pytest.raises(anygemm.ArgumentError, match=message):
        gating_gradients(**good | change, with_columns=True)
