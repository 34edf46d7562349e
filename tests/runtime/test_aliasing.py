"""Arguments that share memory, and views whose sign is only a flag."""

import pytest
import torch

import anygemm
from anygemm import compat
from layers import random_layer
from oracle import FP8, random_pair, same_bits


def inside(memory, tensor, offset=0):
    """A copy of `tensor` in those bytes."""
    room = memory[offset : offset + tensor.nbytes]
    return room.copy_(tensor.contiguous().view(-1).view(torch.uint8)).view(tensor.dtype).view(tensor.shape)


def negated(tensor):
    """The values of `tensor`, of which the memory holds the negatives."""
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    return view


@pytest.mark.parametrize("argument", ["x", "w2", "topk_weights", "out"])
def test_a_workspace_that_holds_another_argument_is_left_alone(device, argument):
    x, w13, w2, ids, gates = random_layer(device, 9, hidden=256)[:5]
    expected, out = anygemm.moe(x, w13, w2, ids, gates), None
    workspace = torch.zeros(1 << 20, dtype=torch.uint8, device=device)
    match argument:
        case "x":
            x = inside(workspace, x)
        case "w2":
            w2 = inside(workspace, w2[0]), w2[1]
        case "topk_weights":
            gates = inside(workspace, gates)
        case "out":
            out = inside(workspace, x)
    before = workspace.clone()
    assert same_bits(anygemm.moe(x, w13, w2, ids, gates, workspace=workspace, out=out), expected)
    assert out is not None or torch.equal(workspace, before)


@pytest.mark.parametrize("operand", [0, 1])
def test_an_output_may_lie_over_an_input_in_a_call_that_was_cached_without(device, operand):
    pairs = [random_pair((300, 256), (1, 128), device), random_pair((256, 256), (128, 128), device, seed=1)]
    expected = torch.empty(300, 256, dtype=torch.bfloat16, device=device)
    for _ in range(3):
        compat.fp8_gemm_nt(*pairs, expected)
    memory = torch.empty(expected.nbytes, dtype=torch.uint8, device=device)
    pairs[operand] = inside(memory, pairs[operand][0], offset=1024), pairs[operand][1]
    d = memory.view(torch.bfloat16).view(300, 256)
    with anygemm.override(strict=True), pytest.raises(anygemm.SlowPathError, match=r"d and the data of [ab] overlap"):
        compat.fp8_gemm_nt(*pairs, d)
    compat.fp8_gemm_nt(*pairs, d)
    assert same_bits(d, expected)


def test_neighbours_and_columns_of_the_same_rows_are_not_copied(device):
    weight, rows = random_pair((128, 128), (128, 128), device), torch.randn(8, 256, device=device)
    with anygemm.override(strict=True):
        for x, out in (rows[:, :128], rows[:, 128:]), rows.view(2, 8, 128):
            expected = anygemm.linear(x, weight)
            assert same_bits(anygemm.linear(x, weight, out=out), expected)


def test_two_outputs_in_the_same_memory_are_refused(device):
    data = torch.zeros(4, 128, dtype=FP8, device=device)
    with pytest.raises(anygemm.ArgumentError, match="have memory apart"):
        anygemm.activate(torch.ones(4, 256, device=device), out=(data, data.view(torch.float32).view(-1, 1)[:4]))
    assert not data.view(torch.uint8).any()


def test_the_lazy_sign_of_any_input_counts_in_a_call_that_was_cached_without(device):
    x, bias = torch.randn(5, 256, device=device), torch.randn(32, device=device)
    data, scales = random_pair((32, 256), (1, 128), device)
    expected, plain = anygemm.linear(x, (data, scales), bias), [x, scales, bias]
    for index in range(3):
        for _ in range(3):
            given = [torch.complex(each, each).imag for each in plain]
            anygemm.linear(given[0], (data, given[1]), given[2])
        given[index] = negated(plain[index])
        assert same_bits(anygemm.linear(given[0], (data, given[1]), given[2]), expected)


def test_a_lazily_negated_output_is_refused(device):
    out = negated(torch.ones(5, 32, device=device))
    with pytest.raises(anygemm.ArgumentError, match="out to hold its values as they are"):
        anygemm.linear(torch.ones(5, 128, device=device), random_pair((32, 128), (1, 128), device), out=out)
    assert (out == 1).all()
