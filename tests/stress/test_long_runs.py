"""What a server does for days: graph replays, calls from many threads, and calls without end."""

import contextvars
import gc
import itertools
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import anygemm
import calls
from anygemm.bench.accuracy import as_integers
from anygemm.bench.timing import Replay, synchronize
from anygemm.core import settings
from anygemm.runtime import operation, program_cache
from anygemm.runtime.program_cache import ProgramCache
from groups import assert_grouped_product, grouped_operands
from indexing import assert_paged_topk, random_paged
from layers import assert_layer, random_layer
from stress.contention import bits_of

THREADS = 8
# One of each kind. The tests of tracing compile their kernels at these row counts.
NAMES = (
    "linear",
    "linear, FP4",
    "grouped_linear",
    "k_grouped_linear",
    "moe",
    "permute",
    "indexer_topk",
    "paged_indexer_logits",
    "sparse_attention",
    "store_keys",
    "bf16_gemm_nn",
    "m_grouped_fp8_gemm_nt_masked",
)
ROW_COUNTS = (11, 256)


def whole_layer(device, tokens):
    """Gives a call, what changes its inputs in place, and what holds its result to the oracle."""
    layer = random_layer(device, tokens)

    def reroute(generator, step):
        """From nearly all slots dead, or on one expert, to an even spread."""
        layer.topk_ids.random_(-(step % 3), 1 + step % 5, generator=generator)
        layer.x.normal_(generator=generator)

    return lambda: anygemm.moe(*layer), reroute, lambda out: assert_layer(out, layer)


def masked_product(device, capacity):
    case = grouped_operands("counts", [capacity] * 3, 136, 272, device)

    def call():
        out = torch.full(case.out_shape, torch.nan, dtype=torch.bfloat16, device=device)
        anygemm.grouped_linear(case.x, case.weight, **case.options, out=out)
        past_count = torch.arange(capacity, device=device) - case.layout[:, None]
        return out.masked_fill(((past_count >= 0) & (past_count < 16))[..., None], torch.nan)  # They are unspecified.

    def check(out):
        runs = [(expert, 0, count, count) for expert, count in enumerate(case.layout.clamp(0, capacity).tolist())]
        assert_grouped_product(out, case._replace(runs=runs))

    return call, lambda generator, _: case.layout.random_(-20, capacity + 20, generator=generator), check


def paged_selection(device, context):
    paged = random_paged([[context] * 2] * 4, device, heads=32)

    def reroute(generator, _):
        paged.lengths.random_(-20, context + 1, generator=generator)
        paged.page_table.random_(1, len(paged.cache) - 1, generator=generator)

    return lambda: anygemm.paged_indexer_topk(*paged, 7), reroute, lambda out: assert_paged_topk(out, paged, 7)


@pytest.mark.parametrize(
    ("scenario", "size"), [(whole_layer, 9), (whole_layer, 1200), (masked_product, 130), (paged_selection, 640)]
)
def test_a_thousand_replays_follow_their_routing(device, scenario, size, is_full, first_seed):
    """Every replay has the bits of an eager call, and some are held to the oracle too."""
    if (settings.current().backend == "reference") != (device.type == "cpu"):
        pytest.skip("a GPU replays kernels only, and the CPU only runs the test's own code")
    call, reroute, check = scenario(device, size)
    generator, results = torch.Generator(device).manual_seed(first_seed), []
    with anygemm.override(pdl=True):
        replay = Replay([lambda: results.append(call())], device)
    differences = []
    for step in range(1000 if is_full else 3):
        reroute(generator, step)
        as_integers(results[-1]).fill_(-1)
        replay.run()
        differences.append((as_integers(results[-1]) != as_integers(call())).any())
        if step % 101 == 2:
            check(results[-1])
    assert not (steps := torch.stack(differences).nonzero().flatten().tolist()), f"seed {first_seed}, steps {steps}"


def prepared(name, rows):
    """A function that makes the call, and gives every tensor that it returned or may have written."""
    function, args, kwargs = calls.CALLS[name](rows)
    return lambda: [leaf for leaf in tree_leaves((function(*args, **kwargs), args)) if isinstance(leaf, torch.Tensor)]


@pytest.fixture
def few_programs(monkeypatch):
    """Programs are evicted and planned again all the time."""
    monkeypatch.setattr(operation, "_programs", ProgramCache())
    monkeypatch.setattr(program_cache, "MAX_PROGRAMS", 8)


@pytest.mark.parametrize("is_evicting", [False, True])
def test_eight_threads_on_their_own_streams_share_programs(is_evicting, is_full, request):
    def work(thread):
        own = {key: prepared(*key) for key in keys}
        stream = torch.cuda.Stream() if calls.DEVICE.type == "cuda" else None
        synchronize(calls.DEVICE)
        start.wait(timeout=60)
        with torch.cuda.stream(stream):
            # Threads run in pairs, so that some make the same call at once.
            order = (keys[thread // 2 :] + keys[: thread // 2]) * (10 if is_full else 1)
            differences = torch.stack([(bits_of(own[key]()) != expected[key]).any() for key in order]).tolist()
        return set(itertools.compress(order, differences))

    keys = list(itertools.product(NAMES, ROW_COUNTS[: 1 + is_full]))
    expected, start = {key: bits_of(prepared(*key)()) for key in keys}, threading.Barrier(THREADS)
    if is_evicting:
        request.getfixturevalue("few_programs")
    with ThreadPoolExecutor(THREADS) as pool:
        futures = [pool.submit(contextvars.copy_context().run, work, thread) for thread in range(THREADS)]
    assert [future.result() for future in futures] == [set()] * THREADS


def memory_in_use():
    """Python's blocks, and the bytes that the process holds on the host and in torch's pool on the GPU."""
    synchronize(calls.DEVICE)
    sys._clear_type_cache()  # It keeps up to 4096 attribute names alive, and which ones depends on addresses.
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return sys.getallocatedblocks(), resident, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def assert_no_growth(functions, count):
    """The slack allows for allocators' noise. It is under a block and 50 bytes for each of 100,000 calls."""

    def memory_after(calls_made):
        for function in itertools.islice(endless, calls_made):
            function()
        return memory_in_use()

    endless = itertools.cycle(functions)
    before, after = memory_after(max(count // 10, 2 * len(functions))), memory_after(count)
    blocks, resident, allocated, reserved = (late - early for early, late in zip(before, after, strict=True))
    assert blocks < 200 + count / 100
    assert resident < 4 << 20
    assert allocated <= 0
    assert reserved <= 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
class TestMemory:
    def test_it_does_not_grow_over_100_000_calls(self, is_full):
        assert_no_growth([prepared(name, ROW_COUNTS[0]) for name in NAMES], 100_000 if is_full else 300)

    @pytest.mark.usefixtures("few_programs")
    def test_it_does_not_grow_when_every_call_is_planned_anew(self, is_full):
        assert_no_growth([prepared(name, ROW_COUNTS[0]) for name in NAMES], 10_000 if is_full else 300)

    def test_a_leak_is_noticed(self):
        kept = []
        with pytest.raises(AssertionError):
            assert_no_growth([lambda: kept.append(object())], 100_000)  # What earlier tests free would hide a few.
