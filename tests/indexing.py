"""Random calls of the indexer, a paged cache built from its byte layout, and what their results are held to."""

import contextlib
import math
from typing import NamedTuple

import torch

import anygemm
from anygemm.core import settings
from anygemm.core.device import Device
from oracle import FP8, Guarded, assert_within

EXAMPLES = 40 if torch.cuda.is_available() else 8  # For Hypothesis. The interpreter is slow.
NAN_BYTE = 0xFF  # Alone it is an FP8 NaN, and four of it are an FP32 one.
UNTOUCHED = -4096.0  # Not NaN, which a kernel could have computed from padding.
INT32_MIN, INT32_MAX = -(1 << 31), (1 << 31) - 1
GARBAGE = {
    torch.int32: [INT32_MIN, INT32_MIN + 1, -1, INT32_MAX - 1, INT32_MAX],
    torch.int64: [-(1 << 63), -(1 << 32) + 5, 1 << 31, (1 << 32) + 5, (1 << 63) - 1],  # Some are small in 32 bits.
}


class Prefill(NamedTuple):
    q: torch.Tensor
    keys: tuple[torch.Tensor, torch.Tensor]
    weights: torch.Tensor
    starts: torch.Tensor
    ends: torch.Tensor


class Paged(NamedTuple):
    q: torch.Tensor
    cache: torch.Tensor
    weights: torch.Tensor
    lengths: torch.Tensor
    page_table: torch.Tensor


def random_queries(shape, device, seed=0):
    """FP8 queries, and weights of either sign."""
    generator = torch.Generator(device).manual_seed(seed)
    q = torch.randn(shape, generator=generator, device=device).mul_(16).to(FP8)
    return q, torch.randn(shape[:-1], generator=generator, device=device) / 16


def random_keys(count, head_size, device, seed=0):
    generator = torch.Generator(device).manual_seed(seed + 1000)
    data = torch.randn(count, head_size, generator=generator, device=device).mul_(64).clamp_(-448, 448).to(FP8)
    return data, torch.exp2(torch.rand(count, generator=generator, device=device) * 3 - 10)


def random_prefill(ranges, count, device, heads=64, head_size=128, index=torch.int32, seed=0):
    """A query for each of `ranges`. Those of the `count` keys that no query scores are NaN."""
    q, weights = random_queries((len(ranges), heads, head_size), device, seed)
    data, scales = random_keys(count, head_size, device, seed)
    unused = torch.ones(count, dtype=torch.bool)
    for start, end in ranges:
        unused[slice(*clamped(start, end, count))] = False
    data.view(torch.uint8)[unused], scales[unused] = NAN_BYTE, math.nan
    starts, ends = (torch.tensor([pair[side] for pair in ranges], dtype=index, device=device) for side in (0, 1))
    return Prefill(q, (data, scales), weights, starts, ends)


def random_paged(lengths, device, heads=64, head_size=128, page_size=64, index=torch.int32, seed=0, **layout):
    """`lengths` has a list for each request. Unused entries of the table are garbage, and unused slots NaN."""
    counts = [max(0, *own) for own in lengths]
    needs = [-(-count // page_size) for count in counts]
    # Garbage is clamped to the first or the last page, so those stay NaN.
    pages = torch.randperm(sum(needs), generator=torch.Generator().manual_seed(seed)) + 1
    table = torch.tensor(GARBAGE[index], dtype=index)[torch.arange(max(needs) + 1) % 5].repeat(len(lengths), 1)
    slots = []
    for row, own_pages, count in zip(table, pages.split(needs), counts, strict=True):
        row[: len(own_pages)] = own_pages
        slots.append((own_pages[:, None] * page_size + torch.arange(page_size)).flatten()[:count])
    cache = nan_cache(len(pages) + 2, page_size, head_size, device, **layout)
    write_slots(cache, torch.cat(slots).to(device), *random_keys(sum(counts), head_size, device, seed))
    q, weights = random_queries((len(lengths), len(lengths[0]), heads, head_size), device, seed)
    return Paged(q, cache, weights.flatten(0, 1), torch.tensor(lengths, dtype=index, device=device), table.to(device))


def causal_lengths(lengths, queries):
    """Each request's last query sees all its keys, and each earlier one a key less."""
    return [[max(length - lag, 0) for lag in reversed(range(queries))] for length in lengths]


def nan_cache(pages, page_size, head_size, device, gap=0, offset=0):
    """With `gap` bytes after each page, and `offset` bytes before the first."""
    width = head_size + 4
    stride = page_size * width + gap
    memory = torch.full((offset + pages * stride,), NAN_BYTE, dtype=torch.uint8, device=device)
    return memory.as_strided((pages, page_size, 1, width), (stride, width, width, 1), offset)


def split_pages(cache):
    """The bytes of the keys and of their scales, both [pages, page size, bytes]. A page holds all its keys first."""
    page_size, head_size = cache.shape[1], cache.shape[-1] - 4
    data, scales = cache.flatten(1).split([page_size * head_size, page_size * 4], dim=1)
    return data.unflatten(1, (page_size, head_size)), scales.unflatten(1, (page_size, 4))


def write_slots(cache, slots, data, scales):
    place = slots // cache.shape[1], slots % cache.shape[1]
    for part, values in zip(split_pages(cache), (data, scales[:, None]), strict=True):
        part[place] = values.view(torch.uint8)


def read_slots(cache, slots):
    data, scales = (part[slots // cache.shape[1], slots % cache.shape[1]] for part in split_pages(cache))
    return data.view(FP8), scales.flatten().view(torch.float32)


def slots_of(call, request, positions):
    pages, page_size = call.cache.shape[:2]
    return (
        call.page_table[request, positions // page_size].long().clamp(0, pages - 1) * page_size + positions % page_size
    )


def clamped(start, end, count, longest=None):
    start = min(max(start, 0), count)
    end = min(max(end, start), count)
    return start, end if longest is None else min(end, start + longest)


def prefill_ranges(call, max_length=None):
    bounds = zip(call.starts.tolist(), call.ends.tolist(), strict=True)
    return [clamped(start, end, len(call.keys[0]), max_length) for start, end in bounds]


def paged_lengths(call, max_length=None):
    """Of each row of the result."""
    lengths = (
        call.lengths.tolist() if call.lengths.ndim == 2 else causal_lengths(call.lengths.tolist(), call.q.shape[1])
    )
    capacity = call.page_table.shape[1] * call.cache.shape[1] if len(call.cache) else 0
    return [clamped(0, length, capacity, max_length)[1] for own in lengths for length in own]


def exact_logits(q, weights, data, scales):
    """One query's logits in FP64, and how far off each may be."""
    q, weights, data, scales = (part.double() for part in (q, weights, data, scales))
    exact = scales * ((data @ q.T).relu() @ weights)
    norm = (data.square() @ (weights.square() @ q.square())).sqrt()
    return exact, exact.abs() / 128 + 0.005 * scales.abs() * norm


def assert_prefill(out, call, outside, max_length=None):
    """Hold each logit to the formula, and every other column to `outside`, unless that is None."""
    data, scales = call.keys
    assert out.shape == (len(call.q), len(data) if max_length is None else max_length)
    rows = [
        (row, start if max_length is None else 0, call.q[row], call.weights[row], data[start:end], scales[start:end])
        for row, (start, end) in enumerate(prefill_ranges(call, max_length))
        if start < end
    ]
    _assert_rows(out, rows, outside)


def assert_paged(out, call, outside, max_length=None):
    requests, queries, heads, _ = call.q.shape
    columns = call.page_table.shape[1] * call.cache.shape[1] if max_length is None else max_length
    assert out.shape == (requests * queries, columns)
    weights = call.weights.reshape(requests * queries, heads)

    def rows():
        for row, length in enumerate(paged_lengths(call, max_length)):
            if length:
                slots = slots_of(call, row // queries, torch.arange(length, device=out.device))
                yield row, 0, call.q[divmod(row, queries)], weights[row], *read_slots(call.cache, slots)

    _assert_rows(out, rows(), outside)


def _assert_rows(out, rows, outside):
    exact, allowed = (torch.zeros(out.shape, dtype=torch.float64, device=out.device) for _ in range(2))
    is_live = torch.zeros(out.shape, dtype=torch.bool, device=out.device)
    for row, first, *operands in rows:
        place = row, slice(first, first + len(operands[-1]))
        exact[place], allowed[place] = exact_logits(*operands)
        is_live[place] = True
    assert_within(out.masked_fill(~is_live, 0), exact, allowed)
    if outside is not None:
        wrong = ~is_live & (out != outside)
        assert not wrong.any(), f"outside its range, {wrong.nonzero()[0].tolist()} is {out[wrong][0]}, not {outside}"


def guarded_logits(function, call, shape, dtype=torch.float32, strides=None, offset=0, **options):
    """The logits, written over UNTOUCHED inside guard bands."""
    out = Guarded(shape, dtype, call.q.device, strides, offset)
    assert function(*call, out=out.tensor.fill_(UNTOUCHED), **options) is out.tensor
    out.check()
    return out.tensor


def stepped(tensor):
    """The same values three elements apart, with NaN or -1 between them."""
    shape = *tensor.shape, 3 * tensor.element_size()
    memory = torch.full(shape, NAN_BYTE, dtype=torch.uint8, device=tensor.device)
    return memory.view(tensor.dtype)[..., 1].copy_(tensor)


def sorted_topk(logits, k, ranges):
    """By a stable sort, on the CPU: the offsets of each row's k largest in rising order, and then -1."""
    values = logits.cpu().double()
    values = values.masked_fill(values.isnan(), -math.inf)
    expected = torch.full((len(values), k), -1, dtype=torch.int32)
    for row, (start, end) in enumerate(ranges):
        best = (-values[row, start:end]).sort(stable=True).indices[:k]
        expected[row, : len(best)] = best.sort().values
    return expected.to(logits.device)


def assert_prefill_topk(indices, call, k, max_length=None, as_slots=False):
    """Rounding may reorder close logits, so the choice is held to those of the same back end."""
    logits = anygemm.indexer_logits(*call, max_length=max_length or len(call.keys[0]), fill=False)
    ranges = prefill_ranges(call, max_length)
    expected = sorted_topk(logits, k, [(0, end - start) for start, end in ranges])
    if as_slots:
        for row, (start, _) in zip(expected, ranges, strict=True):
            row[row >= 0] += start
    assert torch.equal(indices, expected)


def assert_paged_topk(indices, call, k, max_length=None, as_slots=False):
    logits = anygemm.paged_indexer_logits(*call, max_length=max_length)
    expected = sorted_topk(logits, k, [(0, length) for length in paged_lengths(call, max_length)])
    if as_slots:
        for number, row in enumerate(expected):
            row[row >= 0] = slots_of(call, number // call.q.shape[1], row[row >= 0]).int()
    assert torch.equal(indices, expected)


def many_sms(device, count):
    """Under the interpreter, which otherwise plans for one SM, deal the work out as on a GPU."""
    return settings.scoped(target=Device("cpu", "CPU", sms=count)) if device.type == "cpu" else contextlib.nullcontext()
