"""A forward and backward pass as a whole: its plans for GPUs, compiled, and captured."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from anygemm import nn
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.runtime.kernels import KernelCall
from anygemm.runtime.operation import record_plans
from gradients import WEIGHT, quantized, randn
from oracle import FP8, same_bits
from planning import empty


def tuned_products(target, layer, x, weight, **options):
    """Meta tensors have no values, so this also shows that the host reads none."""
    with settings.scoped(target=TARGETS[target], backend=None, arch=None), record_plans() as plans:
        layer(x.requires_grad_(), weight, **options).sum().backward()
    assert [warning for plan in plans for warning in plan.slow_paths] == []
    tuned = {"hopper"} if target == "sm90" else {"ampere", "portable"}
    assert {plan.backend for plan in plans if "linear" in plan.operation} <= tuned
    assert all(isinstance(step, KernelCall) for plan in plans for step in plan.steps)
    return [plan.operation for plan in plans if plan.operation.endswith("linear")]


@pytest.mark.parametrize("target", ["sm90", "sm80"])
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 2112, 7168), (1001, 50257, 768), (1, 1, 1), (77, 100, 30)])
def test_master_weights_of_any_shape_stay_on_the_tuned_path(target, m, n, k):
    x = empty(m, k, dtype=torch.bfloat16)
    assert tuned_products(target, nn.linear, x, empty(n, k).requires_grad_()) == ["linear"] * 3
    for alignment in (1, 32, 128, 256):
        options = {"ends": empty(8, dtype=torch.int32), "alignment": alignment}
        products = tuned_products(target, nn.grouped_linear, x, empty(8, n, k).requires_grad_(), **options)
        assert products == ["grouped_linear", "grouped_linear", "k_grouped_linear"]


@pytest.mark.parametrize("target", ["sm90", "sm80"])
@pytest.mark.parametrize("scale_rows", [1, 8, 32, 1001])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu])
def test_frozen_weights_stay_on_the_tuned_path(target, scale_rows, scale_dtype):
    x, weight = empty(77, 768), (empty(4, 1001, 768, dtype=FP8), empty(4, scale_rows, 6, dtype=scale_dtype))
    assert tuned_products(target, nn.linear, x, [part[0] for part in weight]) == ["linear"] * 2
    ends = empty(4, dtype=torch.int32)
    assert tuned_products(target, nn.grouped_linear, x, weight, ends=ends) == ["grouped_linear"] * 2


class Layers(torch.nn.Module):
    """Every kind of layer, with nothing between them that a compiler would round differently."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.trained = nn.Linear(70, 48, bias=False, device=device, trainable=True)
        self.frozen = nn.Linear(48, 48, bias=False, device=device)
        self.experts = torch.nn.Parameter(randn(2, 48, 48, device=device))
        self.frozen_experts = quantized(randn(2, 40, 48, device=device), WEIGHT)

    def forward(self, x, ends):
        x = self.frozen(self.trained(x))
        x = nn.grouped_linear(x, self.experts, ends=ends, alignment=1)
        return nn.grouped_linear(x, self.frozen_experts, ends=ends, alignment=1)

    def step(self, function, x, ends, grad):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = function(x, ends)
        return y.detach(), *torch.autograd.grad(y, (x, self.trained.weight, self.experts), grad)


def batch(rows, first, device):
    x, grad = randn(rows, 70, device=device, seed=first), randn(rows, 40, device=device, dtype=torch.bfloat16)
    return x.requires_grad_(), torch.tensor([first, rows - 1], dtype=torch.int32, device=device), grad


@pytest.mark.parametrize(
    ("place", "compiler"),
    [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=[pytest.mark.gpu, pytest.mark.compiler])],
)
def test_one_compiled_graph_gives_the_eager_bits_for_many_token_counts(place, compiler):
    torch.compiler.reset()
    layers, counter = Layers(place), CompileCounterWithBackend(compiler)
    compiled = torch.compile(layers, fullgraph=True, backend=counter)
    for rows in (300, 256, 129):
        x, ends, grad = batch(rows, rows // 3, place)
        torch._dynamo.mark_dynamic(x, 0)
        assert all(map(same_bits, layers.step(compiled, x, ends, grad), layers.step(layers, x, ends, grad)))
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_a_captured_step_replays_on_new_tokens_and_routing():
    graph, stream, layers = torch.cuda.CUDAGraph(), torch.cuda.Stream(), Layers("cuda")
    tensors, fresh = batch(300, 100, "cuda"), batch(300, 7, "cuda")
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        layers.step(layers, *tensors)
    with torch.cuda.graph(graph, stream=stream):
        results = layers.step(layers, *tensors)
    for tensor, contents in zip(tensors, fresh, strict=True):
        tensor.detach().copy_(contents.detach())
    graph.replay()
    assert all(map(same_bits, results, layers.step(layers, *fresh)))


def test_a_row_count_that_depends_on_data_compiles(device):
    def chosen(x, least):
        return layer(x[torch.where(x[:, 0] > least)])

    def step(function, least):
        y = function(x, torch.tensor(least, device=device))
        with torch.autograd.set_multithreading_enabled(False):  # So that the chosen back end runs the backward pass.
            return y.detach(), *torch.autograd.grad(y.sum(), [x, layer.weight])

    layer, x = nn.Linear(64, 48, device=device, trainable=True), randn(150, 64, device=device).requires_grad_()
    compiled = torch.compile(chosen, fullgraph=True, backend="aot_eager")
    for least in (0.0, 99.0, -99.0):
        assert all(map(same_bits, step(compiled, least), step(chosen, least)))
