"""A backward pass through an operation with no gradient fails, and nothing else does."""

import copy
import weakref

import pytest
import torch

import anygemm
from anygemm import compat
from calls import CALLS, UTILITIES, K, N, floats, layer, tensors_of, tokens, weight
from oracle import same_bits

MESSAGE = r"has no gradient. Train with anygemm\.nn"
# Their results are integers, or are made in plain PyTorch, which has the gradient.
NO_FLOATS = ("topk", "store_keys", "gather_keys", "transposed_weight")
NAMES = [name for name in CALLS if name not in UTILITIES and not any(word in name for word in NO_FLOATS)]


@pytest.fixture(autouse=True)
def _quickest_back_end():
    torch.compiler.reset()
    with anygemm.override(backend=None if torch.cuda.is_available() else "reference"):
        yield


@pytest.mark.parametrize("name", NAMES)
def test_every_operation_refuses_a_backward_pass(name):
    function, args, kwargs = CALLS[name](11)
    given = tensors_of(args, kwargs)
    next(tensor for tensor in given if tensor.is_floating_point()).requires_grad_()
    outputs = [tensor for tensor in tensors_of(function(*args, **kwargs), given) if tensor.grad_fn is not None]
    assert outputs
    for output in outputs:
        with pytest.raises(anygemm.AnygemmError, match=MESSAGE):
            output.backward(
                torch.empty_like(output.view(torch.uint8) if output.itemsize == 1 else output).view(output.dtype)
            )


def residual_moe(x, w13, w2, ids, gates):
    return x + anygemm.moe(x, w13, w2, ids, gates).mul_(2)


def residual_by_pair(x, b):
    return x[:, :N] + anygemm.linear(anygemm.quantize(x, scale_dtype=torch.float8_e8m0fnu), b)


def residual_into_a_view(x, b):
    d = x.new_zeros(len(x) + 1, N)
    compat.fp8_gemm_nt(compat.per_token_cast_to_fp8(x, False), b, d[1:])
    return x[:, :N] + d[1:]


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.compiler)])
@pytest.mark.parametrize("function", [residual_moe, residual_by_pair, residual_into_a_view])
def test_a_residual_does_not_hide_it_and_the_forward_pass_is_unchanged(function, backend):
    arguments = layer(5) if function is residual_moe else (floats(5, K), weight())
    expected = function(*arguments)
    trained = arguments[-1 if function is residual_moe else 0].requires_grad_()
    with torch._inductor.config.patch(compile_threads=1):
        y = (torch.compile(function, backend=backend, fullgraph=True) if backend else function)(*arguments)
        assert same_bits(y.detach(), expected)
        with pytest.raises(anygemm.AnygemmError, match=MESSAGE):
            torch.autograd.grad(y.sum(), trained)


def test_a_cached_call_notices_that_an_input_now_needs_a_gradient():
    x, b = floats(5, K), weight()
    for needs in (False, False, False, True, True, True, False):
        assert anygemm.linear(x.requires_grad_(needs), b).requires_grad == needs
    with torch.no_grad():
        assert not anygemm.linear(x.requires_grad_(), b).requires_grad


@pytest.mark.parametrize("is_view", [False, True])
def test_a_buffer_can_be_reused_and_holds_only_the_last_graph(is_view):
    buffer, b, earlier = floats(6, N), weight(), []
    for _ in range(3):
        x = floats(5 if is_view else 6, K).requires_grad_()
        out = anygemm.linear(x, b, out=buffer[1:] if is_view else buffer)
        earlier.append(weakref.ref(x))
    with pytest.raises(anygemm.AnygemmError, match=MESSAGE):
        out.sum().backward()
    assert is_view or [reference() is None for reference in earlier] == [True, True, False]


def test_no_gradient_reaches_what_an_output_held_before():
    out = floats(5, N).requires_grad_() * 2
    with pytest.raises(anygemm.AnygemmError, match=MESSAGE):
        anygemm.linear(tokens(5), weight(), out=out).sum().backward()


def test_quantising_a_parameter_freezes_it():
    parameter = torch.nn.Parameter(floats(N, K))
    pair, original = anygemm.quantize(parameter, (128, 128)), weakref.ref(parameter)
    del parameter
    assert original() is None
    assert not anygemm.linear(floats(5, K), copy.deepcopy(pair)).requires_grad
