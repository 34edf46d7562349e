"""The layer for a few tokens, where each slot streams its own expert."""

import pytest
import torch

import anygemm
from anygemm.experts.workspace import quantised_workspace_size
from layers import ACTIVATIONS, assert_layer, random_layer, run_guarded, showing_the_activation
from oracle import Guarded, restride, same_bits


def is_gemv(layer):
    return [step.partition(":")[0] for step in anygemm.explain(anygemm.moe, *layer).steps] == [
        "gate_up_gemv",
        "down_gemv",
    ]


def few_tokens(device, tokens=1, top_k=2, hidden=48, intermediate=16, **options):
    layer = random_layer(device, tokens, top_k, 8 * tokens * top_k, hidden, intermediate, **options)
    assert is_gemv(layer)
    return layer


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_each_activation(kernel_device, activation):
    run_guarded(showing_the_activation(few_tokens(kernel_device, top_k=1, hidden=16)), activation)


@pytest.mark.parametrize(("top_k", "hidden", "intermediate"), [(3, 144, 16), (2, 16, 144), (19, 16, 16)])
def test_edges_of_blocks_and_of_steps(kernel_device, top_k, hidden, intermediate):
    run_guarded(few_tokens(kernel_device, 1, top_k, hidden, intermediate), dtype=torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 8, 2048, 768), (2, 8, 7168, 256), (2, 6, 2880, 192), (1, 10, 2064, 96)])
def test_widths_of_real_models(kernel_device, shape):
    run_guarded(few_tokens(kernel_device, *shape))


def test_dead_repeated_and_garbage_ids(kernel_device):
    ids = torch.tensor([[-1, 2**32 + 1], [2, 2], [-(2**63), 47]], device=kernel_device)
    layer = few_tokens(kernel_device, tokens=3, hidden=16)._replace(topk_ids=ids)
    layer.topk_weights[(ids < 0) | (ids > 47)] = torch.nan
    layer.x[0] = torch.nan
    assert (run_guarded(layer)[0] == 0).all()


def test_an_expert_map_with_garbage(kernel_device):
    expert_map = torch.tensor([-1, 2, 2**31 - 1, 0, *[-1] * 44], dtype=torch.int32, device=kernel_device)
    ids = torch.tensor([[1, 3], [0, 48], [2, 1]], dtype=torch.int32, device=kernel_device)
    layer = few_tokens(kernel_device, tokens=3, hidden=16)._replace(topk_ids=ids, expert_map=expert_map)
    assert is_gemv(layer)
    run_guarded(layer)


def test_a_nan_token_stays_in_its_row(kernel_device):
    layer = few_tokens(kernel_device, tokens=2, hidden=16)
    clean = anygemm.moe(*layer)
    layer.x[0, 7] = torch.nan
    out = anygemm.moe(*layer)
    assert out[0].isnan().all()
    assert same_bits(out[1], clean[1])


def test_strides_and_dtypes(kernel_device):
    layer = few_tokens(kernel_device, tokens=2, hidden=16)
    layer = layer._replace(x=layer.x.half(), topk_weights=layer.topk_weights.double())
    x, ids, weights = (restride(part, "columns") for part in (layer.x, layer.topk_ids, layer.topk_weights))
    out = Guarded((2, 16), torch.float16, kernel_device, (1, 2))
    anygemm.moe(x, layer.w13, layer.w2, ids, weights, out=out.tensor)
    out.check()
    assert_layer(out.tensor, layer)


@pytest.mark.parametrize("setting", [{"deterministic": True}, pytest.param({"num_sms": 1}, marks=pytest.mark.gpu)])
def test_settings_that_keep_the_grouped_gemms(kernel_device, setting):
    layer = few_tokens(kernel_device)
    with anygemm.override(**setting):
        assert not is_gemv(layer)


@pytest.mark.gpu
def test_layers_in_a_chain_with_dependent_launch(kernel_device):
    layer = few_tokens(kernel_device, 1, 8, 2048, 768)
    workspace = torch.empty(quantised_workspace_size(1, 8, 64, 2048, 768), dtype=torch.uint8, device=kernel_device)

    def chain():
        x = layer.x
        for step in range(30):
            y = anygemm.moe(
                x, layer.w13, layer.w2, (layer.topk_ids + step) % 64, layer.topk_weights, workspace=workspace
            )
            x = anygemm.moe(y, *layer[1:], workspace=workspace).sign()
        return x

    with anygemm.override(pdl=False):
        expected = chain()
    graph = torch.cuda.CUDAGraph()
    with anygemm.override(pdl=True):
        chain()
        with torch.cuda.graph(graph):
            actual = chain()
    for _ in range(100):
        graph.replay()
        assert same_bits(actual, expected)
