"""What a server relies on: graphs, streams, threads, dependent launch, and very large tensors."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anygemm
from oracle import FP8, assert_product, random_pair, same_bits

pytestmark = pytest.mark.gpu

TOKENS, WEIGHTS = (1, 128), (128, 128)
SHAPES = [(4, 576, 7168), (128, 576, 4096), (1500, 4096, 1024)]


def operands(m, n, k, device, seed=0):
    return random_pair((m, k), TOKENS, device, seed), random_pair((n, k), WEIGHTS, device, seed + 1000)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_call_gives_the_same_bits(device, shape):
    a, b = operands(*shape, device)
    first, *others = [anygemm.linear(a, b, out_dtype=torch.float32) for _ in range(20)]
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize("pdl", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_graph_replays_on_new_contents(device, shape, pdl):
    (m, n, k), graph = shape, torch.cuda.CUDAGraph()
    x, weight = torch.zeros(m, k, device=device, dtype=torch.bfloat16), random_pair((n, k), WEIGHTS, device)
    torch.mm(x.double(), x.double().T)  # The reference back end's cuBLAS cannot start inside a capture.
    with anygemm.override(pdl=pdl), torch.cuda.graph(graph):
        y = anygemm.linear(x, weight)
    for seed in range(3):
        x.normal_()
        for part, fresh in zip(weight, random_pair((n, k), WEIGHTS, device, seed), strict=True):
            part.copy_(fresh)
        graph.replay()
        assert_product(y, anygemm.quantize(x), weight, TOKENS, WEIGHTS)


@pytest.mark.parametrize("m", [3, 100, 1000])
def test_a_dependent_chain_reads_what_the_kernel_before_it_wrote(device, m):
    def chain():
        y = x
        for _ in range(12):
            y = anygemm.linear(y, anygemm.quantize(weight, WEIGHTS))
        return y

    x, weight = torch.randn(m, 1024, device=device).bfloat16(), torch.randn(1024, 1024, device=device) / 32
    with anygemm.override(pdl=False):
        expected, graph = chain(), torch.cuda.CUDAGraph()
    with anygemm.override(pdl=True):
        assert same_bits(chain(), expected)
        with torch.cuda.graph(graph):
            y = chain()
    graph.replay()
    assert same_bits(y, expected)


def test_no_call_waits_for_the_device(device):
    x, weight = torch.randn(5, 256, device=device), random_pair((64, 256), WEIGHTS, device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = anygemm.linear(anygemm.quantize(x, scale_dtype=torch.float8_e8m0fnu), weight)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_product(y, anygemm.quantize(x, power_of_two=True), weight, TOKENS, WEIGHTS)


def test_the_current_stream_orders_the_call(device):
    (data, scales), b = operands(64, 256, 512, device)
    expected, late = anygemm.linear((data, scales), b), torch.zeros_like(scales)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        late.copy_(scales)
        y = anygemm.linear((data, late), b)
    torch.cuda.synchronize()
    assert same_bits(y, expected)


def test_threads_on_their_own_streams(device):
    def work(a, b):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [anygemm.linear(a, b) for _ in range(25)]
            torch.cuda.current_stream().synchronize()
        return results

    problems = [operands(*SHAPES[index % 2], device, index) for index in range(8)]
    expected = [anygemm.linear(*problem) for problem in problems]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(contextvars.copy_context().run, work, *problem) for problem in problems]
    for future, wanted in zip(futures, expected, strict=True):
        assert all(same_bits(result, wanted) for result in future.result())


def test_a_thread_that_has_never_used_cuda():
    a, b = operands(8, 128, 256, "cuda")
    out = torch.empty(8, 128, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(anygemm.linear, a, b, out=out).result()
    assert_product(out, a, b, TOKENS, WEIGHTS)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current():
    for index in (0, 1):
        a, b = operands(128, 128, 128, torch.device("cuda", index))
        assert_product(anygemm.linear(a, b), a, b, TOKENS, WEIGHTS)


@pytest.mark.parametrize("shape", [(524416, 128, 4096), (524416, 4096, 128), (8, 524416, 4096)])
def test_tensors_past_two_to_the_31_elements(device, shape):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    if anygemm.explain(anygemm.quantize, torch.empty(1, device=device)).backend == "reference":
        pytest.skip("PyTorch does the addressing")
    (m, n, k), tail = shape, 128
    ends = operands(min(m, tail), min(n, tail), k, device)
    a = torch.zeros(m, k, device=device, dtype=FP8), torch.zeros(m, k // 128, device=device)
    b = torch.zeros(n, k, device=device, dtype=FP8), torch.zeros(n // 128, k // 128, device=device)
    for whole, end in zip((*a, *b), (*ends[0], *ends[1]), strict=True):
        whole[-len(end) :] = end
    assert_product(anygemm.linear(a, b)[-tail:, -tail:], *ends, TOKENS, WEIGHTS)
    del a, b, whole
    torch.cuda.empty_cache()
