"""Whoever asks for batch-invariant results gets them, without a word to anygemm."""

import sys
import types

import pytest
import torch

import anygemm
from anygemm import compat
from oracle import random_pair, same_bits
from planning import plan_linear

ENGINE_VARIABLES = ("VLLM_BATCH_INVARIANT", "APHRODITE_BATCH_INVARIANT", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE")
VARIABLES = ("ANYGEMM_DETERMINISTIC", *ENGINE_VARIABLES)


@pytest.fixture(params=[*VARIABLES, "torch", "SGLang's function"])
def turn_on(request, monkeypatch):
    def turn_on():
        if request.param in VARIABLES:
            monkeypatch.setenv(request.param, "True" if request.param.startswith("SGLANG") else "1")
        elif request.param == "torch":
            torch.use_deterministic_algorithms(True, warn_only=True)
        else:
            module = types.SimpleNamespace(_batch_invariant_MODE=True)
            monkeypatch.setitem(sys.modules, "sglang.srt.batch_invariant_ops.batch_invariant_ops", module)

    yield turn_on
    torch.use_deterministic_algorithms(False)


def splits_k():
    return plan_linear(16, 2112, 7168).steps[0].cluster > 1


def test_k_is_not_split(turn_on):
    assert splits_k()
    turn_on()
    assert not splits_k()
    assert compat.get_deterministic_algorithms()


@pytest.mark.gpu
def test_a_row_has_the_same_bits_in_any_batch_even_after_a_call_without_the_mode(device, turn_on):
    a, b = random_pair((512, 7168), (1, 128), device), random_pair((2112, 7168), (128, 128), device)

    def first_rows(m):
        d = torch.empty(m, 2112, device=device)
        compat.fp8_gemm_nt([part[:m] for part in a], b, d)
        return d[:16]

    first_rows(16), first_rows(16)
    turn_on()
    assert same_bits(first_rows(16), first_rows(512))


def test_our_own_setting_does_not_turn_an_engines_mode_off(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "2")
    with anygemm.override(deterministic=False):
        assert not splits_k()


@pytest.mark.parametrize("value", ["0", "00", "", "False", "perhaps"])
def test_an_engines_variable_that_is_not_on_changes_nothing(monkeypatch, value):
    for name in ENGINE_VARIABLES:
        monkeypatch.setenv(name, value)
    assert splits_k()
