"""Latent caches built byte by byte, and the FP64 attention that each element is held to."""

import math
from typing import NamedTuple

import torch

from oracle import FP8, assert_within

BF16 = torch.bfloat16
SCALE = 0.07
V32, V4 = 656, 584  # The bytes of a record. A kind of cache is one of these, or the width of its BF16 rows.
WIDTHS = {V32: 576, V4: 512, 576: 576, 512: 512}
MARGIN = 4096


class Pages(NamedTuple):
    """A cache inside a buffer whose other bytes, between its pages too, are 0xFF: NaN in every type that it holds."""

    cache: torch.Tensor
    buffer: torch.Tensor


def blank_pages(kind, pages, page_size, device, padded=True):
    """Padded as vLLM pads V4's pages, to multiples of 576 bytes. Here there is always some padding."""
    page_bytes = page_size * (kind if kind in (V32, V4) else 2 * kind)
    stride = (page_bytes // 576 + 1) * 576 if padded else page_bytes
    buffer = torch.full((pages * stride + 2 * MARGIN,), 0xFF, dtype=torch.uint8, device=device)
    cache = buffer[MARGIN:-MARGIN].view(pages, stride)[:, :page_bytes]
    return Pages((cache if kind in (V32, V4) else cache.view(BF16)).unflatten(1, (page_size, kind)), buffer)


def record_fields(cache):
    """The bytes of the codes, the scales and the tail, each as [pages, page size, bytes]."""
    if cache.shape[2] == V32:
        return cache.split([512, 16, 128], 2)
    page_size = cache.shape[1]
    rows, scales = (part.unflatten(1, (page_size, -1)) for part in cache.flatten(1).split(page_size * 576, 1))
    return rows[:, :, :448], scales, rows[:, :, 448:]


def decode_records(cache):
    """[slots, width] in FP64, which is exact."""
    codes, scales, tail = (field.flatten(0, 1).contiguous() for field in record_fields(cache))
    scales = scales.view(torch.float32) if cache.shape[2] == V32 else scales[:, :7].view(torch.float8_e8m0fnu).float()
    values = codes.view(FP8).double().unflatten(1, (scales.shape[1], -1)) * scales.double()[:, :, None]
    return torch.cat([values.flatten(1), tail.view(BF16).double()], 1)


def fill_slots(cache, slots, generator, power_of_two=True):
    """Write random values of about 1, with scales that differ from block to block, and return every row in FP64."""

    def normal(columns):
        return torch.randn(len(slots), columns, generator=generator, device=cache.device)

    index, kind = (slots // cache.shape[1], slots % cache.shape[1]), cache.shape[2]
    if cache.dtype == BF16:
        cache[index] = normal(kind).to(BF16)
        return cache.flatten(0, 1).double()
    codes, scales, tail = record_fields(cache)
    codes[index] = (normal(codes.shape[2]) * 64).clamp(-448, 448).to(FP8).view(torch.uint8)
    tail[index] = normal(64).to(BF16).view(torch.uint8)
    exponents = normal(4 if kind == V32 else 7).clamp(-1.5, 1.5) - 6.5
    if kind == V32:
        scales[index] = (exponents.round() if power_of_two else exponents).double().exp2().float().view(torch.uint8)
    else:
        scales[:, :, :7][index] = (exponents.round() + 127).to(torch.uint8)
    return decode_records(cache)


class KeyList(NamedTuple):
    cache: torch.Tensor
    rows: torch.Tensor  # What the cache holds, in FP64.
    indices: torch.Tensor
    lengths: torch.Tensor | None

    @property
    def live_indices(self):
        """With -1 for each that does not count."""
        is_live = (self.indices >= 0) & (self.indices < len(self.rows))
        if self.lengths is not None:
            is_live &= torch.arange(self.indices.shape[1], device=is_live.device) < self.lengths[:, None]
        return self.indices.long().where(is_live, -1)


def random_list(kind, tokens, k, device, lengths=None, pages=5, page_size=8, padded=True, seed=0, **options):
    """A fifth of the indices are -1. The first slot holds NaN, as do all that no index within a length names."""
    generator = torch.Generator(device).manual_seed(seed)
    cache, slots = blank_pages(kind, pages, page_size, device, padded).cache, pages * page_size
    indices = torch.randint(1, slots, (tokens, k), generator=generator, device=device, dtype=torch.int32)
    indices[torch.rand(tokens, k, generator=generator, device=device) < 0.2] = -1
    if lengths is not None:
        lengths = torch.as_tensor(lengths, dtype=torch.int32, device=device)
        indices[:, 1::2].masked_fill_(torch.arange(1, k, 2, device=device) >= lengths[:, None], 0)
    live = KeyList(cache, range(slots), indices, lengths).live_indices
    return KeyList(cache, fill_slots(cache, live[live >= 0].unique(), generator, **options), indices, lengths)


def list_arguments(first, extra=None):
    arguments = {"latent": first.cache, "indices": first.indices, "lengths": first.lengths}
    if extra is not None:
        arguments |= {"extra_latent": extra.cache, "extra_indices": extra.indices, "extra_lengths": extra.lengths}
    return arguments


def joined(*lists):
    """The rows and indices of one list that has the keys of them all."""
    indices, first = [], 0
    for each in lists:
        live = each.live_indices
        indices.append(live.where(live < 0, live + first))
        first += len(each.rows)
    return torch.cat([each.rows for each in lists]), torch.cat(indices, 1)


def assert_attention(result, q, latent, indices, scale=SCALE, value_size=512, sinks=None, key_error=0.0):
    """Weights are rounded to q's dtype, each by 2^-8 at worst. Their errors add like noise, within 7 deviations.

    `key_error` allows each value of `latent` that share of noise too, for keys that BF16 cannot hold exactly.
    """
    out, lse = result
    assert (out.shape, out.dtype) == ((*q.shape[:2], value_size), q.dtype)
    assert (lse.shape, lse.dtype) == (q.shape[:2], torch.float32)
    for token, row in enumerate(indices.long()):
        slots, repeats = row[(row >= 0) & (row < len(latent))].unique(return_counts=True)
        keys, queries = latent[slots].double(), q[token].double() * scale
        if len(keys) == 0:
            assert (out[token] == 0).all()
            assert lse[token].isneginf().all()
            continue
        scores = queries @ keys.T + repeats.double().log()  # Repeats share their rounding error.
        weights, values, log_sum = scores.softmax(1), keys[:, :value_size], scores.logsumexp(1)
        if sinks is not None:
            weights = weights / (1 + (sinks - log_sum).exp())[:, None]
        exact = weights @ values
        spread = (weights.square() @ values.square()).sqrt()
        allowed, allowed_in_lse = exact.abs() / 128 + 0.012 * spread + 2.0**-24, 2e-5 * (1 + scores.abs().amax(1))
        if key_error:
            score_error = key_error * (queries.square() @ keys.square().T).sqrt().amax(1)
            allowed += key_error * spread + score_error[:, None] * (spread + exact.abs())
            allowed_in_lse += score_error
        assert_within(out[token], exact, allowed)
        assert_within(lse[token], log_sum, allowed_in_lse)


def random_sinks(heads, device):
    """About as large as a log-sum-exp, so that each changes its head's result. Two of them are infinite."""
    sinks = torch.randn(heads, generator=torch.Generator(device).manual_seed(heads), device=device) * 2 + 5
    sinks[1:2], sinks[2:3] = -math.inf, math.inf
    return sinks
