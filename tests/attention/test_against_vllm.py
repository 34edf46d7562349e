"""Our results beside FlashMLA's, and our records beside those of vLLM's writers. They run where vLLM is installed."""

import pytest
import torch

import anygemm
from latents import BF16, SCALE, V4, V32, WIDTHS, blank_pages, record_fields
from oracle import assert_within, random_values, same_bits

pytestmark = pytest.mark.gpu
TOKENS, SLOTS = 6, 4096


@pytest.fixture
def flashmla():
    module = pytest.importorskip("vllm.v1.attention.ops.flashmla")
    is_supported, reason = module.is_flashmla_sparse_supported()
    if not is_supported:
        pytest.skip(reason)
    return module


def stored_cache(kind, page_size, device, seed=0):
    cache = blank_pages(kind, SLOTS // page_size, page_size, device, padded=kind == V4).cache
    rows, slots = random_values((SLOTS, WIDTHS[kind]), device, seed), torch.arange(SLOTS, device=device)
    anygemm.store_latent(rows, cache, slots, power_of_two=True)
    return cache[:, :, None]


def chosen(k, device):
    """Indices [tokens, 1, k] with some -1s, and lengths. No list is empty, as FlashMLA gives that an lse of +inf."""
    generator = torch.Generator(device).manual_seed(k)
    indices = torch.randint(SLOTS, (TOKENS, 1, k), generator=generator, device=device, dtype=torch.int32)
    indices[:, :, 3::7] = -1
    return indices, torch.randint(1, k + 1, (TOKENS,), generator=generator, device=device, dtype=torch.int32)


def assert_agree(ours, out, lse):
    """Each side rounds its weights and its result to BF16."""
    out = out.double()
    assert_within(ours.out, out, out.abs() / 64 + 0.04 * out.square().mean(2, keepdim=True).sqrt())
    assert_within(ours.lse, lse.double(), 2e-3)


def decode(flashmla, q, cache, indices, **options):
    schedule, _ = flashmla.get_mla_metadata()
    options |= {"softmax_scale": SCALE, "is_fp8_kvcache": True, "indices": indices}
    out, lse = flashmla.flash_mla_with_kvcache(q[:, None], cache, None, None, 512, schedule, **options)
    return out[:, 0], lse[:, :, 0]


@pytest.mark.parametrize("heads", [64, 128])
def test_flashmla_reads_the_same_656_byte_records(device, flashmla, heads):
    q, cache = random_values((TOKENS, heads, 576), device, 9), stored_cache(V32, 64, device)
    indices, _ = chosen(2048, device)
    assert_agree(anygemm.sparse_attention(q, cache, indices, SCALE), *decode(flashmla, q, cache, indices))


@pytest.mark.parametrize("page_size", [2, 64])
def test_flashmla_reads_the_same_two_lists_of_584_byte_records(device, flashmla, page_size):
    q, sinks = random_values((TOKENS, 64, 512), device, 9), random_values((64,), device, dtype=torch.float32) + 6
    window, selected = stored_cache(V4, 64, device), stored_cache(V4, page_size, device, seed=1)
    (indices, lengths), (extra_indices, extra_lengths) = chosen(128, device), chosen(512, device)
    extra = {"extra_latent": selected, "extra_indices": extra_indices, "extra_lengths": extra_lengths}
    ours = anygemm.sparse_attention(q, window, indices, SCALE, lengths=lengths, sinks=sinks, **extra)
    extra = {"extra_k_cache": selected, "extra_indices_in_kvcache": extra_indices, "extra_topk_length": extra_lengths}
    assert_agree(ours, *decode(flashmla, q, window, indices, topk_length=lengths, attn_sink=sinks, **extra))


@pytest.mark.parametrize("width", [512, 576])
def test_flashmla_gives_the_same_prefill_with_lengths_and_sinks(device, flashmla, width):
    q, latent = random_values((TOKENS, 64, width), device, 9), random_values((SLOTS, 1, width), device)
    (indices, lengths), sinks = chosen(640, device), random_values((64,), device, dtype=torch.float32) + 6
    out, _, lse = flashmla.flash_mla_sparse_fwd(q, latent, indices, SCALE, attn_sink=sinks, topk_length=lengths)
    assert_agree(anygemm.sparse_attention(q, latent, indices, SCALE, lengths=lengths, sinks=sinks), out, lse)


def rows_and_slots(kind, device):
    rows = random_values((1000, WIDTHS[kind]), device) * random_values((1000, 1), device, seed=1).mul(3).exp2()
    slots = torch.randperm(16 * 64, generator=torch.Generator(device).manual_seed(0), device=device)[:1000]
    rows[0], slots[5::9] = 0, -1
    return rows, slots


def test_vllm_writes_and_gathers_the_same_656_byte_records(device):
    ops = pytest.importorskip("vllm._custom_ops")
    (rows, slots), (ours, theirs) = rows_and_slots(V32, device), (blank_pages(V32, 16, 64, device, False) for _ in "ab")
    latent, rope, unused_scale = rows[:, :512].contiguous(), rows[:, 512:].contiguous(), torch.ones(1, device=device)
    ops.concat_and_cache_mla(latent, rope, theirs.cache, slots, "fp8_ds_mla", unused_scale)
    scales = record_fields(theirs.cache)[1].flatten(0, 1)[slots[slots >= 0]].view(torch.int32)
    rounds_up = not (scales & 0x7FFFFF).any()  # That depends on vLLM's release.
    anygemm.store_latent(latent, ours.cache, slots, rope=rope, power_of_two=rounds_up)
    assert torch.equal(ours.buffer, theirs.buffer)

    pages, gathered = torch.arange(16, device=device).int()[None], torch.empty(1024, 576, dtype=BF16, device=device)
    ops.cp_gather_and_upconvert_fp8_kv_cache(theirs.cache, gathered, pages, pages.new_zeros(1), 1)
    live = slots[slots >= 0]
    assert same_bits(anygemm.gather_latent(ours.cache, live), gathered[live])


def test_vllm_writes_the_same_584_byte_records(device):
    writers = pytest.importorskip("vllm.models.deepseek_v4.common.ops.cache_utils")
    if torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("vLLM's writer needs FP8 casts")
    (rows, slots), (ours, theirs) = rows_and_slots(V4, device), (blank_pages(V4, 16, 64, device) for _ in "ab")
    writers.quantize_and_insert_k_cache(rows, theirs.cache.flatten(1), slots, 64)
    anygemm.store_latent(rows, ours.cache, slots)
    assert torch.equal(ours.buffer, theirs.buffer)
