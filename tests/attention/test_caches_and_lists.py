"""`sparse_attention` on paged caches and FP8 records, with lengths, sinks and a second list, against FP64."""

import math

import pytest
import torch

import anygemm
from anygemm.attention.backends import reference
from anygemm.attention.backends.portable.config import AttentionConfig
from anygemm.core.device import TARGETS
from anygemm.core.settings import scoped
from latents import (
    BF16,
    SCALE,
    V4,
    V32,
    WIDTHS,
    assert_attention,
    joined,
    list_arguments,
    random_list,
    random_sinks,
)
from oracle import random_values, restride, same_bits
from planning import empty, plan

KINDS = [576, V32, V4]


def queries(kind, tokens, heads, device):
    return random_values((tokens, heads, WIDTHS[kind]), device, seed=99)


def attend(q, *lists, **options):
    return anygemm.sparse_attention(q, **list_arguments(*lists), scale=SCALE, **options)


def check(q, *lists, key_error=0.0, **options):
    result = attend(q, *lists, **options)
    assert_attention(result, q, *joined(*lists), key_error=key_error, **options)
    return result


def ragged(tokens, k, device, seed):
    """Lengths from 0 to k, with both ends among them where there is room."""
    lengths = torch.randint(k + 1, (tokens,), generator=torch.Generator(device).manual_seed(seed), device=device)
    lengths[1::7], lengths[2::5] = 0, k
    return lengths


def v4_lists(kind, tokens, k, device, seed=0, slots=4096):
    """A window in pages of 64, and selected keys in pages of 2."""
    return (
        random_list(kind, tokens, 128, device, ragged(tokens, 128, device, seed), slots // 64, 64, seed=seed),
        random_list(kind, tokens, k, device, ragged(tokens, k, device, seed + 1), slots // 2, 2, seed=seed + 1),
    )


@pytest.mark.parametrize(("kind", "padded"), [(576, True), (V32, False), (V32, True), (V4, False), (V4, True)])
def test_each_kind_of_paged_cache(device, kind, padded):
    check(queries(kind, 2, 3, device), random_list(kind, 2, 37, device, page_size=6, padded=padded))


def test_scales_that_are_no_powers_of_two(device):
    """The keys then round to BF16, each by 2^-8 at worst. The allowance is 7 deviations of that noise."""
    check(queries(V32, 1, 16, device), random_list(V32, 1, 60, device, power_of_two=False), key_error=0.016)


@pytest.mark.parametrize(("kind", "value_size"), [(V32, 576), (V4, 100)])
def test_other_value_sizes_of_records(device, kind, value_size):
    check(queries(kind, 1, 2, device), random_list(kind, 1, 9, device), value_size=value_size)


def test_the_axis_that_flashmla_keeps_for_the_key_head(device):
    q, keys = queries(V4, 1, 2, device), random_list(V4, 1, 9, device)
    assert all(map(same_bits, check(q, keys), attend(q, keys._replace(cache=keys.cache[:, :, None]))))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_two_lists_with_lengths_and_sinks(device, kind, deterministic):
    """Without deterministic mode so few tokens split their keys, and the sinks are applied after that."""
    window = random_list(kind, 4, 20, device, [20, 0, 7, 0])
    selected = random_list(kind, 4, 250, device, [70, 5, 0, 0], pages=30, page_size=2, seed=1)
    with anygemm.override(deterministic=deterministic):
        check(queries(kind, 4, 5, device), window, selected, sinks=random_sinks(5, device))


def test_sinks_on_one_list(device):
    check(queries(576, 1, 4, device), random_list(576, 1, 9, device), sinks=random_sinks(4, device))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_bad_indices_and_lengths_read_nothing_else(device, dtype):
    """An index past the first cache must not reach the second, nor a negative one in the second reach the first."""
    limits, lists = torch.iinfo(dtype), []
    for seed, lengths in enumerate(([limits.max, limits.min, 13], [-1, limits.max, limits.max // 2 + 1])):
        keys = random_list(V4, 3, 12, device, seed=seed)
        indices = keys.indices.to(dtype)
        indices[:, :7] = torch.tensor([40, 45, -2, -39, limits.max, limits.min, limits.max // 2 + 2], dtype=dtype)
        lists.append(keys._replace(indices=indices, lengths=torch.tensor(lengths, dtype=dtype, device=device)))
    check(queries(V4, 3, 2, device), *lists)


def test_lists_of_any_strides_and_mixed_types(device):
    first, extra = (random_list(576, 2, 9, device, [5, 9], seed=seed) for seed in range(2))
    first = first._replace(
        cache=restride(first.cache.flatten(0, 1), "columns"), lengths=first.lengths.long().repeat_interleave(3)[::3]
    )
    extra = extra._replace(indices=restride(extra.indices.long(), "stepped"), lengths=extra.lengths[:1].expand(2))
    sinks = random_sinks(4, device).repeat_interleave(2)[::2]
    check(queries(576, 2, 4, device), first, extra, sinks=sinks, value_size=100)


@pytest.mark.parametrize("emptied", [{0}, {1}, {0, 1}])
def test_a_list_with_no_indices_or_no_slots_is_left_out(device, emptied):
    first, extra = (random_list(V4, 1, 9, device, seed=seed) for seed in range(2))
    if 0 in emptied:
        first = first._replace(indices=first.indices[:, :0])
    if 1 in emptied:
        extra = extra._replace(cache=extra.cache[:0], rows=extra.rows[:0])
    check(queries(V4, 1, 3, device), first, extra, sinks=random_sinks(3, device))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's own tiles are tested at real sizes")
@pytest.mark.parametrize(
    "tiling", [AttentionConfig(16, 16, splits=5), AttentionConfig(64, 64, 8, 2, True, True)], ids=str
)
def test_other_tilings_of_two_lists(tiling):
    lists = random_list(V4, 2, 20, "cpu", [17, 0]), random_list(V4, 2, 60, "cpu", [60, 1], seed=1)
    with scoped(backend="portable", tiling=tiling):
        check(queries(V4, 2, 3, "cpu"), *lists, sinks=random_sinks(3, "cpu"))


def test_the_reference_applies_lengths_across_its_chunks(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_ELEMENTS", 4000)
    with anygemm.override(backend="reference"):
        check(queries(V4, 3, 4, "cpu"), *v4_lists(V4, 3, 30, "cpu", slots=64), sinks=random_sinks(4, "cpu"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_million_slots_are_read_in_place_with_no_warning(target, kind):
    cache = empty(16384, 66, kind, dtype=BF16 if kind == 576 else torch.uint8)[:, :64]
    q, indices = empty(4096, 16, WIDTHS[kind], dtype=BF16), empty(4096, 2048, dtype=torch.int32)
    planned = plan(anygemm.sparse_attention, q, cache, indices, SCALE, target=target)
    scratch = sum(view.numel * view.dtype.itemsize for view in planned.buffers if view not in planned.results)
    assert scratch <= (indices.nbytes + 4 * len(q) if target == "sm90" else 0)  # Hopper merges neighbours' lists.
    assert planned.slow_paths == []


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda q: q.half(), "q to have dtype torch.bfloat16 and a width of 512 for records of 584 bytes"),
        ("q", lambda q: q[:, :, :448], r"q to have .* a width of 512 .*got torch.bfloat16 of shape \[2, 4, 448\]"),
        ("latent", lambda cache: cache[:, :, :576], "latent to have records of 656 or 584 bytes"),
        ("latent", lambda cache: cache.view(torch.int8), "latent to have dtype torch.bfloat16 or torch.uint8"),
        ("latent", lambda cache: cache[:, ::2], "latent to be contiguous within each page"),
        ("latent", lambda cache: cache[0], "latent to have pages that start on .* got a page stride of 584"),
        ("latent", lambda cache: cache[:, 1:], "latent to have pages that start on multiples of 16 bytes"),
        ("lengths", lambda lengths: lengths.float(), "lengths to have dtype"),
        ("lengths", lambda lengths: lengths[:, None], r"lengths to have shape \[2\], one for each token"),
        ("sinks", lambda sinks: sinks.bfloat16(), "sinks to have dtype torch.float32"),
        ("sinks", lambda sinks: sinks[:3], r"sinks to have shape \[4\], one for each head"),
        ("extra_latent", lambda _: None, "extra_latent to be given for a second list"),
        ("extra_latent", lambda _: torch.zeros(9, 512, dtype=BF16), "extra_latent to have dtype torch.uint8"),
        ("extra_latent", lambda _: torch.zeros(9, V32, dtype=torch.uint8), "q to have .* a width of 576"),
        ("extra_indices", lambda _: None, "extra_indices to be given for a second list"),
        ("extra_indices", lambda indices: indices[:1], r"extra_indices to have shape \[2, k\]"),
        (
            "extra_indices",
            lambda indices: indices[:, :1].expand(2, 2**31 - 2**16),
            "indices and extra_indices together",
        ),
        ("extra_lengths", lambda lengths: lengths[:1], r"extra_lengths to have shape \[2\]"),
    ],
)
def test_refusals(name, spoil, message):
    keys = random_list(V4, 2, 8, "cpu", [1, 2])
    arguments = {"q": queries(V4, 2, 4, "cpu"), **list_arguments(keys, keys), "sinks": torch.zeros(4)}
    with pytest.raises(anygemm.ArgumentError, match=f"sparse_attention: expected {message}"):
        anygemm.sparse_attention(**{**arguments, name: spoil(arguments[name])}, scale=SCALE)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [1, 8, 16, 20, 32, 40, 64, 100, 128])
@pytest.mark.parametrize(("tokens", "k"), [(1, 2048), (5, 333), (280, 517)])
@pytest.mark.parametrize("kind", [576, V32])
def test_one_list_at_real_sizes(device, kind, tokens, k, heads):
    keys = random_list(kind, tokens, k, device, pages=128, page_size=64, padded=kind == 576)
    check(queries(kind, tokens, heads, device), keys)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 32, 64, 128])
@pytest.mark.parametrize(("tokens", "k"), [(3, 1024), (280, 203)])
@pytest.mark.parametrize("kind", [512, V4])
def test_two_lists_at_real_sizes_are_right_and_repeatable(device, kind, tokens, k, heads):
    q, lists = queries(kind, tokens, heads, device), v4_lists(kind, tokens, k, device)
    sinks = random_sinks(heads, device)
    first = check(q, *lists, sinks=sinks)
    for _ in range(3):
        assert all(map(same_bits, first, attend(q, *lists, sinks=sinks)))


@pytest.mark.gpu
def test_a_deterministic_row_of_two_lists_does_not_depend_on_its_batch(device):
    q, lists, sinks = queries(V4, 280, 64, device), v4_lists(V4, 280, 512, device), random_sinks(64, device)
    row = [each._replace(indices=each.indices[7:8], lengths=each.lengths[7:8]) for each in lists]
    with anygemm.override(deterministic=True):
        batch, alone = attend(q, *lists, sinks=sinks), attend(q[7:8], *row, sinks=sinks)
    assert all(same_bits(whole[7:8], part) for whole, part in zip(batch, alone, strict=True))


@pytest.mark.gpu
def test_a_graph_replays_on_new_caches_and_lengths(device):
    q, lists, sinks = queries(V4, 4, 64, device), v4_lists(V4, 4, 1024, device), random_sinks(64, device)
    graph = torch.cuda.CUDAGraph()
    check(q, *lists, sinks=sinks)  # The reference back end's cuBLAS cannot start inside a capture.
    with torch.cuda.graph(graph):
        result = attend(q, *lists, sinks=sinks)
    for seed in (2, 4):
        for captured, fresh in zip(lists, v4_lists(V4, 4, 1024, device, seed), strict=True):
            for tensor, contents in zip(captured, fresh, strict=True):
                tensor.copy_(contents)
        graph.replay()
        assert_attention(result, q, *joined(*lists), sinks=sinks)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "padded"), [(576, True), (V32, False), (V4, True)])
def test_pages_past_four_gigabytes(device, kind, padded):
    if torch.cuda.mem_get_info(device)[1] < 24 << 30:
        pytest.skip("needs 24 GB")
    q, keys = queries(kind, 2, 16, device), random_list(kind, 2, 99, device, page_size=64, padded=padded)
    skipped = math.ceil(2**32 / (keys.cache.stride(0) * keys.cache.element_size()))
    cache = keys.cache.new_empty_strided((skipped + len(keys.cache), 64, kind), keys.cache.stride())
    cache[skipped:] = keys.cache
    indices = keys.indices.where(keys.indices < 0, keys.indices + 64 * skipped)
    assert_attention(anygemm.sparse_attention(q, cache, indices, SCALE), q, *joined(keys))
