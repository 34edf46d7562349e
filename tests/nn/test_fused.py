"""The fused experts as a function. test_experts.py has them in a module."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anygemm
from anygemm.experts.formulas import activated
from anygemm.nn.fused import fused_experts
from gradients import WEIGHT, quantized, randn, relative_error
from oracle import FP8, same_bits

NAMES = ("x", "w13", "w2", "weights")
PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SILU = anygemm.SwiGLU()


def problem(device, tokens=150, experts=3, top_k=2, hidden=48, width=128, dtype=torch.bfloat16, seed=0):
    """Expert 1 gets no token, some slots are other ranks', and some tokens choose an expert twice."""
    ids = torch.randint(-1, experts + 1, (tokens, top_k), generator=torch.Generator().manual_seed(seed))
    ids = ids.where(ids != 1, 0).to(device)
    weights = randn(tokens, top_k, seed=seed + 1).sigmoid().to(device).where((ids >= 0) & (ids < experts), torch.nan)
    w13 = randn(experts, 2 * width, hidden, seed=2) / hidden**0.5 / 2
    w2 = randn(experts, hidden, width, seed=3) / width**0.5
    floats = randn(tokens, hidden, seed=seed), w13, w2, weights
    return ids, *(each.to(device, dtype).requires_grad_() for each in floats)


def layer(ids, x, w13, w2, weights, activation=SILU):
    return fused_experts(x, w13, w2, ids, weights, activation)


def exact_layer(ids, x, w13, w2, weights, activation=SILU):
    """On the values that the weights have in FP8."""
    w13, w2 = (w.double() + (anygemm.dequantize(quantized(w, WEIGHT)) - w.detach()) for w in (w13, w2))
    y = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(w2)):
        tokens, slots = (ids == expert).nonzero().T
        result = activated(x[tokens].double() @ w13[expert].T, activation) @ w2[expert].T
        y = y.index_add(0, tokens, result * weights[tokens, slots, None])
    return y


def results(function, ids, *floats, **options):
    y = function(ids, *floats, **options)
    wanted = {name: each for name, each in zip(NAMES, floats, strict=True) if each.requires_grad}
    grad = randn(*y.shape, seed=7).to(y.device, floats[0].dtype).to(y.dtype)
    return {"y": y.detach()} | dict(zip(wanted, torch.autograd.grad(y, list(wanted.values()), grad), strict=True))


def assert_right(arguments, **options):
    """Up to seven roundings to FP8 each add 2.7% in quadrature. Each expert is held to that by itself."""
    ours, exact = (results(each, *arguments, **options) for each in (layer, exact_layer))
    errors = {name: relative_error(ours[name], exact[name]) for name in ours}
    for name in ("w13", "w2"):
        assert not ours[name][1].any()
        errors |= {(name, e): relative_error(ours[name][e], each) for e, each in enumerate(exact[name]) if e != 1}
    assert all(error < 0.08 for error in errors.values()), errors
    assert [ours[name].dtype for name in NAMES] == [each.dtype for each in arguments[1:]]
    assert not ours["weights"][arguments[4].isnan()].any()


def test_result_and_gradients(device):
    assert_right(problem(device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("place", PLACES)
def test_other_types_and_swiglus(place, dtype):
    assert_right(problem(place, width=256, dtype=dtype), activation=anygemm.SwiGLU(7, 1.702, 1))


@pytest.mark.gpu
def test_a_large_layer():
    assert_right(problem("cuda", tokens=4096, experts=16, top_k=8, hidden=2048, width=768))


@pytest.mark.parametrize("name", NAMES)
def test_each_gradient_alone_is_the_same(name):
    ids, *floats = problem("cpu", tokens=20)
    alone = [each.detach().requires_grad_(own == name) for own, each in zip(NAMES, floats, strict=True)]
    assert same_bits(results(layer, ids, *alone)[name], results(layer, ids, *floats)[name])


@pytest.mark.parametrize("place", PLACES)
def test_no_tokens_give_zero_gradients(place):
    found = results(layer, *problem(place, tokens=0))
    assert found["y"].shape == found["x"].shape == (0, 48)
    assert not found["w13"].any()
    assert not found["w2"].any()


def test_it_keeps_only_its_inputs_and_fp8_activations():
    arguments, kept = problem("cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        layer(*arguments)
    new = [(each.dtype, each.shape[1]) for each in kept if not any(each is given for given in arguments)]
    assert new == [(FP8, 256), (torch.float32, 2), (FP8, 128), (torch.float32, 1)]


@pytest.mark.parametrize("reenters", [False, True])
def test_checkpointing_gives_the_same_bits(reenters):
    arguments = problem("cpu", tokens=20)
    expected = results(layer, *arguments)
    y = checkpoint(layer, *arguments, use_reentrant=reenters)
    y.backward(randn(*y.shape, seed=7).to(y.dtype))
    assert same_bits(y.detach(), expected["y"])
    assert all(same_bits(each.grad, expected[name]) for name, each in zip(NAMES, arguments[1:], strict=True))


@pytest.mark.parametrize(
    ("place", "backend"),
    [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=[pytest.mark.gpu, pytest.mark.compiler])],
)
def test_one_graph_serves_many_token_counts(place, backend):
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for tokens in (20, 192):
        ids, x, _, _, weights = arguments = problem(place, tokens)
        for each in (ids, x, weights):
            torch._dynamo.mark_dynamic(each, 0)
        with torch.compiler.set_stance("default" if tokens == 20 else "fail_on_recompile"):
            ours = results(compiled, *arguments)
        assert all(same_bits(ours[name], each) for name, each in results(layer, *arguments).items())


def test_the_token_count_may_depend_on_data():
    def of_some_tokens(ids, x, w13, w2, weights):
        (chosen,) = torch.where(x[:, 0] > 0)
        return torch.zeros_like(x).index_add(0, chosen, layer(ids[chosen], x[chosen], w13, w2, weights[chosen]))

    arguments = problem("cpu", tokens=20)
    ours = results(torch.compile(of_some_tokens, backend="aot_eager", fullgraph=True), *arguments)
    assert all(same_bits(ours[name], each) for name, each in results(of_some_tokens, *arguments).items())


@pytest.mark.gpu
def test_a_captured_step_replays_on_new_tokens_and_routing():
    def step():
        y = layer(*held)
        return y.detach(), *torch.autograd.grad(y, held[1:], grad)

    held, grad = problem("cuda"), randn(150, 48, device="cuda", dtype=torch.bfloat16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for each, new in zip(held, problem("cuda", seed=5), strict=True):
        each.detach().copy_(new.detach())
    graph.replay()
    assert all(map(same_bits, captured, step()))
