"""`nn.linear` and its gradients."""

import concurrent.futures

import pytest
import torch

import anygemm
from anygemm import nn
from anygemm.runtime.operation import record_plans
from gradients import assert_forward, assert_input_gradient, assert_weight_gradient, quantized, randn, relative_error
from oracle import assert_product, pack_scales, random_pair, same_bits


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(256, 128, 256, torch.bfloat16), (133, 150, 70, torch.float32), (1, 32, 144, torch.float16)],
)
def test_all_three_products_are_those_of_the_recipe(device, m, n, k, dtype):
    x = randn(m, k, device=device, dtype=dtype).requires_grad_()
    weight, bias = (randn(*shape, device=device, seed=1).requires_grad_() for shape in ((n, k), (n,)))
    grad = randn(m, n, device=device, dtype=dtype, seed=2)
    y = nn.linear(x, weight, bias)
    y.backward(grad)
    assert y.dtype == dtype
    assert_forward(y, x, weight, bias.detach())
    assert_input_gradient(x.grad, grad, weight)
    assert_weight_gradient(weight.grad, grad, x)
    torch.testing.assert_close(bias.grad, grad.float().sum(0))
    assert relative_error(weight.grad, grad.double().T @ x.double()) < 0.05
    assert relative_error(x.grad, grad.double() @ weight.double()) < 0.05
    with torch.no_grad():
        assert same_bits(nn.linear(x, weight, bias), y.detach())


def test_any_strides_and_a_result_changed_in_place(device):
    x = randn(5, 3, 64, device=device).transpose(0, 1).requires_grad_()
    weight = randn(64, 48, device=device, seed=1).T.requires_grad_()
    nn.linear(x, weight).mul_(2).sum().backward()
    grad = torch.full((15, 48), 2.0, device=device)
    assert_input_gradient(x.grad.flatten(0, 1), grad, weight)
    assert_weight_gradient(weight.grad, grad, x.flatten(0, 1))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 32, 48), (3, 0, 48), (3, 32, 0)])
def test_an_empty_sum_gives_zero_gradients(device, m, n, k):
    x, weight = (torch.ones(shape, device=device, requires_grad=True) for shape in ((m, k), (n, k)))
    nn.linear(x, weight).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize(("block", "scale_dtype"), [((128, 128), torch.float8_e8m0fnu), ((64, 128), torch.float32)])
def test_a_frozen_weight_gives_the_input_gradient_of_its_own_values(device, block, scale_dtype):
    data, scales = random_pair((150, 144), block, device, power_of_two=True)
    x, grad = randn(7, 144, device=device).requires_grad_(), randn(7, 150, device=device, seed=1)
    nn.linear(x, (data, scales.to(scale_dtype))).backward(grad)
    depth = (1, block[0])
    assert_product(x.grad, quantized(grad, depth), (data.T, scales.T), depth, block[::-1])


@pytest.mark.parametrize("form", ["by row", "packed", "one scale"])
def test_frozen_weights_with_other_scales_give_input_gradients_too(form):
    data, scales = random_pair((160, 512), (1, 128), "cpu", power_of_two=True)
    weight = data, {"by row": scales, "packed": pack_scales(scales), "one scale": scales[0, 0]}[form]
    x, grad = randn(7, 512).requires_grad_(), randn(7, 160, seed=1)
    nn.linear(x, weight).backward(grad)
    assert relative_error(x.grad, grad @ anygemm.dequantize(weight)) < 0.05


def test_autocast_picks_the_result_dtype_and_gradients_keep_theirs(device):
    x, weight = (randn(rows, 64, device=device, seed=rows).requires_grad_() for rows in (15, 48))
    grad = randn(15, 48, device=device, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        y = nn.linear(x, weight)
        y.backward(grad)
    assert y.dtype == torch.bfloat16
    assert_forward(y, x, weight)
    assert_input_gradient(x.grad, grad, weight)
    assert_weight_gradient(weight.grad, grad, x)


def test_the_input_is_kept_in_fp8_and_only_for_the_weights_gradient():
    def saved_bytes(x, weight):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            nn.linear(x, weight)
        return sum(tensor.nbytes for tensor in saved) - weight.nbytes

    x, weight = randn(256, 64).requires_grad_(), randn(32, 64)
    assert saved_bytes(x, weight) == 0
    assert saved_bytes(x, weight.requires_grad_()) == 256 * 64 + 2 * 64 * 4


@pytest.mark.parametrize("is_compiling_elsewhere", [False, True])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_the_backward_pass_has_the_settings_of_the_forward_pass_on_any_thread(is_grouped, is_compiling_elsewhere):
    def forward():
        x, weight = randn(4, 32).requires_grad_(), randn(1, 16, 32).requires_grad_()
        with anygemm.override(num_sms=3):
            if is_grouped:
                return nn.grouped_linear(x, weight, ends=torch.tensor([4], dtype=torch.int32))
            return nn.linear(x, weight[0])

    def compiler(graph, _):
        results.append(pool.submit(forward).result())
        return graph

    def backward():
        with record_plans() as plans:
            results[0].sum().backward()
        return {plan.settings.num_sms for plan in plans}

    results = []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        if is_compiling_elsewhere:
            torch.compile(lambda x: x + 1, backend=compiler)(torch.ones(1))
        else:
            results.append(forward())
        assert pool.submit(backward).result() == {3}


def test_a_second_derivative_is_refused():
    x = randn(4, 32).requires_grad_()
    (grad,) = torch.autograd.grad(nn.linear(x, randn(16, 32)).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, w: (x[:, :100], w), r"x to have 110 columns like weight \[16, 110\]"),
        (lambda x, w: (x[0, 0], w), "x to have 110 columns"),
        (lambda x, w: (x.double(), w), "x to have dtype"),
        (lambda x, w: (anygemm.quantize(x), w), "x to be a tensor"),
        (lambda x, w: (x, w[None]), r"weight to have shape \[N, K\]"),
        (lambda x, w: (x, anygemm.quantize(w).data), "weight, unless it is a pair"),
        (lambda x, w: (x, [part.requires_grad_() for part in anygemm.quantize(w)]), "only float weights are trained"),
        (lambda x, w: (x, w, 1.0), "bias to be a tensor"),
        (lambda x, w: (x, w, w[0]), r"bias to have shape \[16\]"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        nn.linear(*arguments(randn(4, 110), randn(16, 110)))
