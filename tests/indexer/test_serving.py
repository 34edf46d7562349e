"""What a server relies on: real sizes, graphs, streams, dependent launch, and very large tensors."""

import contextvars
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anygemm
from indexing import (
    UNTOUCHED,
    Paged,
    Prefill,
    assert_paged,
    assert_paged_topk,
    assert_prefill,
    assert_prefill_topk,
    causal_lengths,
    random_paged,
    random_prefill,
)
from oracle import same_bits

pytestmark = pytest.mark.gpu

K = 2048
HUGE_STRIDE = (1 << 30) + 1024  # Two of them pass 2**31, and four pass 2**32.


@pytest.fixture
def kernel_device(device):
    if anygemm.explain(anygemm.quantize, torch.ones(1, device=device)).backend == "reference":
        pytest.skip("the reference back end reads ranges on the host")
    return device


@pytest.fixture
def roomy_device(kernel_device):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    yield kernel_device
    torch.cuda.empty_cache()


def prefill(device, rows=300, count=5000, seed=0):
    """Two requests, each causal over its half of the keys."""
    half = count // 2
    ranges = [(first, first + half - row - seed) for first in (0, half) for row in reversed(range(rows // 2))]
    return random_prefill(ranges, count, device, seed=seed)


def decode(device, requests=40, longest=6000, queries=2, seed=0, **options):
    lengths = torch.randint(longest, (requests,), generator=torch.Generator().manual_seed(seed)).tolist()
    return random_paged(causal_lengths([*lengths[1:], longest], queries), device, seed=seed, **options)


def everything(prefill_call, paged_call):
    """The results of all five functions, with no column left unwritten."""
    logits = anygemm.indexer_logits(*prefill_call)
    return (
        logits,
        anygemm.select_topk(logits, K, prefill_call.starts, prefill_call.ends),
        anygemm.indexer_topk(*prefill_call, K),
        anygemm.paged_indexer_logits(*paged_call, fill=True),
        anygemm.paged_indexer_topk(*paged_call, K, as_slots=True),
    )


def all_same(results, expected):
    return all(same_bits(*both) for both in zip(results, expected, strict=True))


@pytest.mark.parametrize(("rows", "count"), [(2048, 8192), (16, 262144)])
def test_a_prefill_of_real_size(kernel_device, rows, count):
    call = prefill(kernel_device, rows, count)
    assert_prefill(anygemm.indexer_logits(*call), call, -math.inf)
    assert_prefill_topk(anygemm.indexer_topk(*call, K), call, K)


@pytest.mark.parametrize(
    ("requests", "longest", "queries", "heads"),
    [(256, 8192, 1, 64), (2, 131072, 2, 64), (32, 8192, 3, 64), (64, 4096, 1, 16)],
)
def test_a_decode_of_real_size(kernel_device, requests, longest, queries, heads):
    call = decode(kernel_device, requests, longest, queries, heads=heads)
    assert_paged(anygemm.paged_indexer_logits(*call), call, None)
    assert_paged_topk(anygemm.paged_indexer_topk(*call, K, as_slots=True), call, K, as_slots=True)


@pytest.mark.parametrize("sms", [0, 3, 131])
def test_the_same_call_gives_the_same_bits(kernel_device, sms):
    calls = prefill(kernel_device), decode(kernel_device)
    expected = everything(*calls)
    with anygemm.override(num_sms=sms):
        assert all(all_same(everything(*calls), expected) for _ in range(20))


def test_in_deterministic_mode_a_rows_bits_are_the_same_in_any_batch(device):
    whole, batch = prefill(device, 40), decode(device, 12)
    with anygemm.override(deterministic=True):
        expected = everything(whole, batch)
        for first, last in ((0, 1), (3, 6), (1, 12), (11, 12)):
            rows, paged_rows = slice(first, last), slice(2 * first, 2 * last)
            part = Prefill(whole.q[rows], whole.keys, whole.weights[rows], whole.starts[rows], whole.ends[rows])
            few = Paged(
                batch.q[rows], batch.cache, batch.weights[paged_rows], batch.lengths[rows], batch.page_table[rows]
            )
            wanted = [result[rows] for result in expected[:3]] + [result[paged_rows] for result in expected[3:]]
            assert all_same(everything(part, few), wanted)
        last_queries = batch._replace(q=batch.q[:, 1:], weights=batch.weights[1::2], lengths=batch.lengths[:, 1:])
        assert same_bits(anygemm.paged_indexer_topk(*last_queries, K, as_slots=True), expected[4][1::2])


@pytest.mark.parametrize("pdl", [False, True])
def test_a_graph_replays_on_new_lengths_and_tables(kernel_device, pdl):
    def tensors(call):
        return [tensor for part in call for tensor in (part if isinstance(part, tuple) else [part])]

    prefill_call, paged_call = prefill(kernel_device), random_paged([[6000, 6000]] * 40, kernel_device)
    for tensor in (prefill_call.ends, paged_call.lengths, paged_call.page_table):
        tensor.zero_()  # As engines capture.
    graph = torch.cuda.CUDAGraph()
    with anygemm.override(pdl=pdl), torch.cuda.graph(graph):
        results = everything(prefill_call, paged_call)
    graph.replay()
    assert all(
        (result == empty).all() for result, empty in zip(results, (-math.inf, -1, -1, -math.inf, -1), strict=True)
    )
    for seed in range(1, 4):
        fresh = prefill(kernel_device, seed=seed), decode(kernel_device, seed=seed)
        for call, fresh_call in zip((prefill_call, paged_call), fresh, strict=True):
            for tensor, contents in zip(tensors(call), tensors(fresh_call), strict=True):
                tensor[: len(contents)] = contents
        graph.replay()
        assert_prefill(results[0], fresh[0], -math.inf)
        assert_paged(results[3], fresh[1], -math.inf)
        assert all_same(results, everything(*fresh))


def test_a_dependent_chain_reads_what_the_kernel_before_it_wrote(kernel_device):
    def chain():
        """Each step's lengths are indices of the step before it."""
        lengths, steps = call.lengths, []
        for _ in range(8):
            steps.append(anygemm.paged_indexer_topk(*call._replace(lengths=lengths), 512))
            lengths = steps[-1][:, -1].view_as(lengths)
        return steps

    call = decode(kernel_device)
    expected, graph = chain(), torch.cuda.CUDAGraph()
    with anygemm.override(pdl=True):
        assert all_same(chain(), expected)
        with torch.cuda.graph(graph):
            results = chain()
    graph.replay()
    assert all_same(results, expected)


def test_no_call_waits_for_the_device(kernel_device):
    calls = prefill(kernel_device), decode(kernel_device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = everything(*calls)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_paged(results[3], calls[1], -math.inf)


def test_the_current_stream_orders_the_call(kernel_device):
    prefill_call, paged_call = prefill(kernel_device), decode(kernel_device)
    expected = everything(prefill_call, paged_call)
    ends, lengths = torch.zeros_like(prefill_call.ends), torch.zeros_like(paged_call.lengths)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        late = prefill_call._replace(ends=ends.copy_(prefill_call.ends))
        results = everything(late, paged_call._replace(lengths=lengths.copy_(paged_call.lengths)))
    torch.cuda.synchronize()
    assert all_same(results, expected)


def test_threads_on_their_own_streams(kernel_device):
    def work(*calls):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [everything(*calls) for _ in range(10)]
            torch.cuda.current_stream().synchronize()
        return results

    problems = [(prefill(kernel_device, seed=seed), decode(kernel_device, seed=seed)) for seed in range(4)]
    expected = [everything(*problem) for problem in problems]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(contextvars.copy_context().run, work, *problem) for problem in problems]
    for future, wanted in zip(futures, expected, strict=True):
        assert all(all_same(results, wanted) for results in future.result())


def test_pages_past_two_to_the_32_bytes(roomy_device):
    call = random_paged([[199, 200], [63, 64]], roomy_device, gap=HUGE_STRIDE)
    assert_paged(anygemm.paged_indexer_logits(*call), call, None)


def test_keys_past_two_to_the_31_bytes(roomy_device):
    call, skipped = prefill(roomy_device, 20, 600), 1 << 24
    keys = [part.new_empty(skipped + 600, *part.shape[1:]) for part in call.keys]
    for whole, part in zip(keys, call.keys, strict=True):
        whole[skipped:] = part
    far = Prefill(call.q, keys, call.weights, call.starts + skipped, call.ends + skipped)
    assert_prefill(anygemm.indexer_logits(*far, max_length=300, fill=False), call, None, 300)


def test_logits_past_two_to_the_31_elements(roomy_device):
    out = torch.empty_strided((4, 256), (HUGE_STRIDE, 1), device=roomy_device)
    call = random_paged([[99, 100], [149, 150]], roomy_device)
    assert_paged(anygemm.paged_indexer_logits(*call, fill=True, out=out.fill_(UNTOUCHED)), call, -math.inf)
    call = prefill(roomy_device, 4, 256)
    assert_prefill(anygemm.indexer_logits(*call, out=out.fill_(UNTOUCHED)), call, -math.inf)
    indices = out.view(torch.int32)[:, :7]
    expected = anygemm.select_topk(out.contiguous(), 7, call.starts, call.ends)
    assert torch.equal(anygemm.select_topk(out, 7, call.starts, call.ends), expected)
    assert torch.equal(anygemm.indexer_topk(*call, 7, out=indices), expected)


def test_8192_queries_over_a_million_keys_take_under_a_gib(roomy_device):
    count = 1 << 20
    ranges = [(row * 128, row * 128 + 100) if row % 1000 else (0, count) for row in range(8192)]
    call = random_prefill(ranges, count, roomy_device)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    indices = anygemm.indexer_topk(*call, K, as_slots=True)
    assert torch.cuda.max_memory_allocated() - before < 1 << 30
    rows = torch.tensor([0, 1, 127, 128, 4000, 8000, 8191], device=roomy_device)
    sample = Prefill(call.q[rows], call.keys, call.weights[rows], call.starts[rows], call.ends[rows])
    assert_prefill_topk(indices[rows], sample, K, as_slots=True)
