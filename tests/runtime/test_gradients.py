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
# Their inputs or results are integers, or they run in plain PyTorch, which has the gradient.
NO_FLOATS = ("topk", "store_keys", "gather_keys", "store_latent", "gather_latent", "transposed_weight")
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


@pytest.mark.parametrize("is_cleared", [False, True])
@pytest.mark.parametrize("is_view", [False, True])
def test_a_buffer_can_be_reused_and_holds_only_the_last_graph(is_view, is_cleared):
    buffer, b, earlier = floats(6, N), weight(), []
    for _ in range(3):
        x = floats(5 if is_view else 6, K).requires_grad_()
        if is_cleared:
            buffer.zero_()
        out = anygemm.linear(x, b, out=buffer[1:] if is_view else buffer)
        earlier.append(weakref.ref(x))
    with pytest.raises(anygemm.AnygemmError, match=MESSAGE):
        out.sum().backward()
    assert [reference() is None for reference in earlier] == [True, True, False]


def test_no_gradient_reaches_what_an_output_held_before():
    out = floats(5, N).requires_grad_() * 2
    with pytest.raises(anygemm.AnygemmError, match=MESSAGE):
        anygemm.linear(tokens(5), weight(), out=out).sum().backward()


SECOND_WRITES = {
    "accumulates": lambda d, b: compat.fp8_gemm_nt(tokens(len(d)), b, d, c=d),
    "fills other rows": lambda d, b: anygemm.linear(floats(2, K), b, out=d[:2]),
    "reads it": lambda d, b: anygemm.linear(d, anygemm.quantize(floats(N, N), (128, 128)), out=d),
}


@pytest.mark.parametrize("name", SECOND_WRITES)
def test_a_second_write_does_not_hide_the_first(name):
    x, d, b = floats(5, K).requires_grad_(), floats(5, N), weight()
    anygemm.linear(x, b, out=d)
    SECOND_WRITES[name](d, b)
    with pytest.raises(anygemm.AnygemmError, match=MESSAGE):
        (x.sum() + d.sum()).backward()


def test_the_outputs_of_chunk_can_be_written_and_used():
    x, b, buffer = floats(6, K).requires_grad_(), weight(), floats(6, N)
    outs = [anygemm.linear(rows, b, out=out) for rows, out in zip(x.chunk(2), buffer.chunk(2), strict=True)]
    assert same_bits(torch.cat(outs).detach(), torch.cat([anygemm.linear(rows, b) for rows in x.detach().chunk(2)]))
    with pytest.raises(anygemm.AnygemmError, match=MESSAGE):
        outs[0].sum().backward()


def test_a_compiled_output_that_nothing_uses_is_no_obstacle():
    x, b = floats(5, K).requires_grad_(), weight()
    both = torch.compile(lambda x: (x * 2, anygemm.linear(x, b)), backend="aot_eager", fullgraph=True)
    both(x)[0].sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 2))


WEIGHTS = {
    "itself": lambda parameter: parameter,
    "cast": lambda parameter: parameter.half(),
    "joined": lambda parameter: torch.cat([parameter, parameter]).T.contiguous().T[:N],
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_quantising_a_weight_freezes_it(name):
    parameter = torch.nn.Parameter(floats(N, K))
    pair, original = anygemm.quantize(WEIGHTS[name](parameter), (128, 128)), weakref.ref(parameter)
    del parameter
    assert original() is None
    assert not anygemm.linear(floats(5, K), copy.deepcopy(pair)).requires_grad


@pytest.mark.parametrize("multiply", [anygemm.linear, anygemm.nn.linear])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_computed_weight_serves_but_does_not_train(multiply, is_prepared):
    x, computed = floats(5, K).requires_grad_(), torch.nn.Parameter(floats(N, K)) * 2
    pair = anygemm.quantize(computed, (128, 128))
    pair = anygemm.prepare(pair) if is_prepared else pair
    y = multiply(x, pair)
    assert same_bits(y.detach(), multiply(x.detach(), anygemm.quantize(computed.detach(), (128, 128))))
    for result in (y, multiply(x.detach(), pair)):
        with pytest.raises(anygemm.AnygemmError, match=MESSAGE):
            result.sum().backward()
