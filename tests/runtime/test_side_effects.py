"""What every operation does to its arguments, and what torch is told of that."""

import contextlib

import pytest
import torch

import anygemm
from anygemm.runtime import operation, program
from calls import CALLS, FP4, tensors_of
from oracle import same_bits

ROWS = 11


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_is_only_planned_changes_no_argument(name):
    function, args, kwargs = CALLS[name](ROWS)
    before = [(tensor.clone(), tensor._version) for tensor in tensors_of(args, kwargs)]
    with operation.record_plans():
        function(*args, **kwargs)
    for tensor, (copy, version) in zip(tensors_of(args, kwargs), before, strict=True):
        assert same_bits(tensor, copy)
        assert tensor._version == version


@pytest.mark.parametrize("name", CALLS)
def test_autograd_hears_of_each_write_though_kernels_do_not_tell_it(monkeypatch, name):
    (function, args, kwargs), silent = CALLS[name](ROWS), CALLS[name](ROWS)
    tensors = tensors_of(args, kwargs)
    copies = [tensor.clone() for tensor in tensors]
    function(*args, **kwargs)
    watched = tensors_of(silent.args, silent.kwargs)
    versions = [tensor._version for tensor in watched]
    monkeypatch.setattr(program.Program, "run", lambda self, *_: self.empty_results())
    silent.function(*silent.args, **silent.kwargs)
    for tensor, copy, twin, version in zip(tensors, copies, watched, versions, strict=True):
        assert same_bits(tensor, copy) or twin._version > version


@contextlib.contextmanager
def filled_allocations():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", CALLS)
def test_torchs_deterministic_mode_gives_the_bits_of_our_own(name):
    usual, filled = CALLS[name](ROWS), CALLS[name](ROWS)
    with anygemm.override(deterministic=True):
        expected = usual.function(*usual.args, **usual.kwargs)
    with filled_allocations():
        actual = filled.function(*filled.args, **filled.kwargs)
    assert all(same_bits(*pair) for pair in zip(tensors_of(actual), tensors_of(expected), strict=True))


@filled_allocations()
def test_an_fp4_layer_loads_and_moves_in_torchs_deterministic_mode():
    data, scales = anygemm.quantize(torch.ones(8, 64), dtype=FP4)
    layer = anygemm.nn.Linear(64, 8, bias=False, weight_dtype=FP4)
    layer.load_state_dict({"weight": data, "weight_scale_inv": scales})
    assert layer.bfloat16()(torch.ones(64)).tolist() == pytest.approx([64] * 8)
