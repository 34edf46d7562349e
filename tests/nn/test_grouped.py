"""`nn.grouped_linear` and its gradients."""

import pytest
import torch

import anygemm
from anygemm import nn
from gradients import WEIGHT, assert_forward, assert_input_gradient, assert_weight_gradient, quantized, randn
from oracle import same_bits


def layout(sizes, alignment, spare, device):
    """The ends, each expert's rows, and which rows are dead."""
    runs, end = [], 0
    for size in sizes:
        first = -(-end // alignment) * alignment
        runs.append(slice(first, end := first + size))
    is_dead = torch.ones(end + spare, dtype=torch.bool, device=device)
    for run in runs:
        is_dead[run] = False
    return torch.tensor([run.stop for run in runs], dtype=torch.int32, device=device), runs, is_dead


def poisoned(is_dead, columns, seed):
    values = randn(len(is_dead), columns, device=is_dead.device, dtype=torch.bfloat16, seed=seed)
    return values.masked_fill(is_dead[:, None], torch.nan)


@pytest.mark.parametrize(
    ("sizes", "alignment", "spare", "n", "k"),
    [((130, 0, 5), 128, 130, 32, 48), ((3, 131, 0), 1, 2, 40, 20), ((0, 17, 20), 16, 0, 32, 48)],
)
def test_each_expert_is_a_dense_layer_and_dead_rows_reach_nothing(device, sizes, alignment, spare, n, k):
    ends, runs, is_dead = layout(sizes, alignment, spare, device)
    x, grad = poisoned(is_dead, k, 0).requires_grad_(), poisoned(is_dead, n, 1)
    weight = randn(len(sizes), n, k, device=device, seed=2).requires_grad_()
    y = nn.grouped_linear(x, weight, ends=ends, alignment=alignment)
    y.backward(grad)
    assert y.dtype == torch.bfloat16
    assert (y[is_dead] == 0).all()
    assert (x.grad[is_dead] == 0).all()
    for expert, run in enumerate(runs):
        assert_forward(y[run], x[run], weight[expert])
        assert_input_gradient(x.grad[run], grad[run], weight[expert])
        assert_weight_gradient(weight.grad[expert], grad[run], x[run])


def test_frozen_weights_give_the_input_gradient_of_their_master_weights(device):
    ends, _, is_dead = layout((9, 4), 128, 0, device)
    x, grad = poisoned(is_dead, 48, 0).requires_grad_(), poisoned(is_dead, 150, 1)
    weight = randn(2, 150, 48, device=device)
    frozen, master = (nn.grouped_linear(x, w, ends=ends) for w in (quantized(weight, WEIGHT), weight))
    assert same_bits(frozen.detach(), master.detach())
    assert same_bits(*(torch.autograd.grad(y, x, grad)[0] for y in (frozen, master)))


@pytest.mark.parametrize("alignment", [1, 128])
@pytest.mark.parametrize(("rows", "experts"), [(0, 2), (5, 2), (5, 0)])
def test_no_live_rows_give_zero_gradients(device, rows, experts, alignment):
    x = torch.full((rows, 48), torch.nan, device=device, requires_grad=True)
    weight, ends = randn(experts, 32, 48, device=device).requires_grad_(), x.new_zeros(experts, dtype=torch.int32)
    nn.grouped_linear(x, weight, ends=ends, alignment=alignment).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize("alignment", [1, 128])
def test_ends_that_break_the_rules_lead_nowhere_outside(device, alignment):
    x, weight = randn(20, 48, device=device).requires_grad_(), randn(4, 32, 48, device=device).requires_grad_()
    ends = torch.tensor([2**31 - 1, -(2**31), 999, 3], dtype=torch.int32, device=device)
    nn.grouped_linear(x, weight, ends=ends, alignment=alignment).sum().backward()
    assert x.grad.isfinite().all()
    assert weight.grad.isfinite().all()


def test_autocast_picks_the_result_dtype():
    x, weight = randn(20, 48).requires_grad_(), randn(1, 32, 48).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = nn.grouped_linear(x, weight, ends=torch.tensor([20], dtype=torch.int32))
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert_weight_gradient(weight.grad[0], torch.ones(20, 32), x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": randn(4, 100)}, "x to have 110 columns"),
        ({"x": randn(2, 4, 110)}, "x to have 2 dimensions"),
        ({"weight": randn(16, 110)}, r"weight to have shape \[experts, N, K\]"),
        ({"ends": [2, 4]}, "ends to be a tensor"),
        ({"ends": torch.tensor([2, 4])}, "ends to have dtype torch.int32"),
        ({"ends": torch.zeros(3, dtype=torch.int32)}, r"ends to have shape \[2\]"),
        ({"alignment": 0}, "alignment to be an integer"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    weight, ends = randn(2, 16, 110).requires_grad_(), torch.zeros(2, dtype=torch.int32)
    with pytest.raises(anygemm.ArgumentError, match=message):
        nn.grouped_linear(**{"x": randn(4, 110), "weight": weight, "ends": ends} | changes)
