"""`store_latent` and `gather_latent`, byte for byte against the records' definitions."""

import math

import pytest
import torch

import anygemm
from latents import BF16, V4, V32, WIDTHS, blank_pages, decode_records, fill_slots, record_fields
from oracle import FP8, Guarded, random_values, restride, same_bits

KINDS = [V32, V4]


def random_rows(kind, tokens, device, dtype=BF16):
    """Magnitudes differ from block to block. The first rows have blocks of zeros, tiny values and exact scales."""
    exponents = random_values((tokens, WIDTHS[kind] // 64, 1), device, seed=1, dtype=torch.float32) * 3
    rows = random_values((tokens, WIDTHS[kind] // 64, 64), device, dtype=torch.float32) * exponents.clamp(-9, 9).exp2()
    rows = rows.flatten(1)
    rows[:1, :128], rows[:1, 128:256], rows[1:2, :128], rows[1:2, 0] = 0, 3e-6, 1, -3.5
    return rows.to(dtype)


def write_expected(cache, rows, slots, power_of_two=False):
    """On the CPU. A quotient in FP64 that is rounded to FP32 is the FP32 quotient."""
    kind, is_live = cache.shape[2], (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    rows, slots = rows[is_live], slots[is_live].long()
    blocks = rows[:, :-64].double().unflatten(1, (4 if kind == V32 else 7, -1))
    largest = blocks.abs().amax(2, keepdim=True)
    if kind == V4:
        scales = (largest.clamp(min=1e-4) / 448).log2().ceil().exp2()
    elif power_of_two:
        scales = (largest / 448).clamp(min=1e-4).log2().ceil().exp2()
    else:
        scales = (largest / 448).float().clamp(min=2.0**-126).double()
    index, (codes, stored_scales, tail) = (slots // cache.shape[1], slots % cache.shape[1]), record_fields(cache)
    codes[index] = (blocks / scales).float().to(FP8).flatten(1).view(torch.uint8)
    tail[index] = rows[:, -64:].to(BF16).contiguous().view(torch.uint8)
    if kind == V32:
        stored_scales[index] = scales.float().flatten(1).view(torch.uint8)
    else:
        stored_scales[index] = torch.nn.functional.pad(scales.flatten(1).log2().round() + 127, (0, 1)).to(torch.uint8)


def check_store(kind, rows, slots, pages=3, page_size=6, padded=True, split=False, **options):
    """Every byte of the buffer is compared, so that one written outside a slot shows."""
    found, expected = (blank_pages(kind, pages, page_size, place, padded) for place in (rows.device, "cpu"))
    if split:
        anygemm.store_latent(rows[:, :-64].clone(), found.cache, slots, rope=rows[:, -64:].clone(), **options)
    else:
        anygemm.store_latent(rows, found.cache, slots, **options)
    write_expected(expected.cache, rows.cpu(), slots.cpu(), **options)
    assert torch.equal(found.buffer.cpu(), expected.buffer)
    return found.cache


def same_values(x, y):
    return ((x == y) | (x.isnan() & y.isnan())).all()


def shuffled(count, device):
    return torch.randperm(count, generator=torch.Generator().manual_seed(count)).to(device)


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize(("kind", "padded"), [(V32, False), (V32, True), (V4, True)])
def test_the_bytes_of_stored_records(device, kind, padded, power_of_two):
    check_store(kind, random_rows(kind, 7, device), shuffled(18, device)[:7], padded=padded, power_of_two=power_of_two)


@pytest.mark.parametrize(("dtype", "layout"), [(torch.float16, "columns"), (torch.float32, "stepped")])
def test_rows_of_other_types_and_strides(device, dtype, layout):
    check_store(V32, restride(random_rows(V32, 3, device, dtype), layout), shuffled(18, device).int()[::6])


@pytest.mark.parametrize("kind", KINDS)
def test_the_rope_columns_may_come_apart(device, kind):
    check_store(kind, random_rows(kind, 3, device), shuffled(18, device)[:3], split=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slots_outside_the_cache_are_skipped_and_gathered_as_zeros(device, dtype):
    limits = torch.iinfo(dtype)
    slots = torch.tensor([17, -1, 18, -7, limits.max, limits.min, limits.max // 2 + 2], dtype=dtype, device=device)
    cache = check_store(V4, random_rows(V4, 7, device), slots)
    rows = anygemm.gather_latent(cache, slots)
    assert same_bits(rows[0], decode_records(cache)[17].to(BF16))
    assert same_bits(rows[1:], rows.new_zeros(6, 512))


@pytest.mark.parametrize(("kind", "padded"), [(V32, False), (V32, True), (V4, True)])
def test_gathered_rows_are_the_records_rounded_once(device, kind, padded):
    cache, slots = blank_pages(kind, 5, 6, device, padded).cache, shuffled(30, device)[:19]
    exact = fill_slots(cache, slots, torch.Generator(device).manual_seed(0), power_of_two=False)
    out = Guarded((19, WIDTHS[kind]), BF16, device, strides=(WIDTHS[kind] + 16, 1))
    assert anygemm.gather_latent(cache, slots, out=out.tensor) is out.tensor
    assert same_bits(out.tensor, exact[slots].float().to(BF16))
    out.check()


def test_every_code_is_decoded(device):
    cache = blank_pages(V4, 1, 2, device).cache
    codes, scales, tail = record_fields(cache)
    codes[:], scales[:], tail[:] = torch.arange(448) % 256, torch.tensor([127, 1, 200, 120, 255, 130, 20, 0]), 0
    found, exact = anygemm.gather_latent(cache, torch.tensor([1], device=device)), decode_records(cache)[1:]
    assert same_values(found, exact.to(BF16))


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_stays_where_it_was_and_extreme_values_survive(device, kind):
    rows, slots = torch.ones(1, WIDTHS[kind], dtype=BF16, device=device), torch.zeros(1, device=device).int()
    rows[0, 3], rows[0, -1], rows[0, 128:256] = math.nan, math.nan, 1.75 * 2.0**127
    cache = blank_pages(kind, 1, 2, device).cache
    anygemm.store_latent(rows, cache, slots)
    assert same_values(anygemm.gather_latent(cache, slots), rows)


@pytest.mark.parametrize(("tokens", "pages"), [(0, 2), (3, 0)])
def test_empty_tensors(device, tokens, pages):
    slots, cache = torch.arange(tokens, device=device), torch.zeros(pages, 4, V32, dtype=torch.uint8, device=device)
    anygemm.store_latent(random_rows(V32, tokens, device), cache, slots)
    assert not cache.any()
    assert same_bits(anygemm.gather_latent(cache, slots), torch.zeros(tokens, 576, dtype=BF16, device=device))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("latent", lambda rows: rows[:, :512], r"latent to have shape \[3, 576\], a row for each slot, .* 656 bytes"),
        ("latent", lambda rows: rows.double(), "latent to have dtype"),
        ("rope", lambda _: torch.zeros(3, 64), r"latent to have shape \[3, 512\]"),
        ("cache", lambda cache: cache.view(BF16), "cache to have dtype torch.uint8"),
        ("cache", lambda cache: cache[:, :, :132], "cache to have records of 656 or 584 bytes"),
        ("cache", lambda cache: cache[:1].expand(2, -1, -1), "cache to have its own memory"),
        ("cache", lambda cache: cache.flatten(), "cache to have shape"),
        ("slots", lambda slots: slots[:2], r"latent to have shape \[2, 576\]"),
        ("slots", lambda slots: slots[None], "slots to have one axis"),
        ("slots", lambda slots: slots.float(), "slots to have dtype"),
        ("power_of_two", lambda _: "yes", "power_of_two to be True or False"),
    ],
)
def test_a_refused_store_writes_nothing(name, spoil, message):
    cache = torch.zeros(2, 4, V32, dtype=torch.uint8)
    arguments = {"latent": random_rows(V32, 3, "cpu"), "cache": cache, "slots": torch.arange(3)}
    with pytest.raises(anygemm.ArgumentError, match=f"store_latent: expected {message}"):
        anygemm.store_latent(**{**arguments, name: spoil(arguments.get(name))})
    assert not cache.any()


@pytest.mark.parametrize(
    ("out", "message"), [(torch.zeros(3, 576), "dtype torch.bfloat16"), (torch.zeros(3, 512).to(BF16), "shape")]
)
def test_a_gather_refuses_a_wrong_output(out, message):
    with pytest.raises(anygemm.ArgumentError, match=f"gather_latent: expected out to have {message}"):
        anygemm.gather_latent(torch.zeros(2, 4, V32, dtype=torch.uint8), torch.arange(3), out=out)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_prompt(device, kind):
    slots = shuffled(128 * 64, device)[:5003]
    cache = check_store(kind, random_rows(kind, 5003, device), slots, pages=128, page_size=64)
    assert same_bits(anygemm.gather_latent(cache, slots), decode_records(cache)[slots].float().to(BF16))
