"""Tensors past 2^31 elements, for the operations whose own tests have none. Only their far ends hold data."""

import math

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.core import settings
from fp4 import fp4_values, random_fp4, stored
from gemm.test_prenorm import assert_right
from groups import assert_grouped_product, grouped_operands
from indexer.test_cache import quantized
from indexing import nan_cache
from layers import assert_layer, random_layer
from oracle import assert_plain_product, exact_values, random_pair, random_values, same_bits

TOKENS = (1, 128)
# Each group goes to one worker, which bounds the memory that the tests take at once.
GROUPED, LAYERS, OTHERS = map(pytest.mark.xdist_group, ("grouped", "layers", "others"))


@pytest.fixture
def limit(device, is_full):
    """The elements to get past. The sample shows only that the tests still work."""
    if (settings.current().backend == "reference") == is_full:
        pytest.skip("at full size only kernels matter, as PyTorch addresses for the reference")
    if is_full and device.type == "cuda" and torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    return 1 << (31 if is_full else 20)


def lead_of(tensor, limit, multiple=1):
    """The length along the first axis that holds `limit` elements."""
    return math.ceil(limit / tensor[0].numel() / multiple) * multiple


def behind(lead, tensor):
    """`tensor`, after `lead` rows or matrices of zeros."""
    shape = lead + len(tensor), *tensor.shape[1:-1], tensor.shape[-1] * tensor.element_size()
    whole = torch.zeros(shape, dtype=torch.uint8, device=tensor.device)
    whole[lead:] = tensor.contiguous().view(torch.uint8)
    return whole.view(tensor.dtype)


def all_behind(lead, tensors):
    return tuple(behind(lead, tensor) for tensor in tensors)


@pytest.mark.parametrize("kind", ["row_experts", "ends", "counts"])
@GROUPED
def test_grouped_weights_and_masked_rows(device, limit, kind):
    """With `counts`, the rows and the result are as large as the weights."""
    case = grouped_operands(kind, [130, 7], 1024, 1024, device, spare=894)
    lead = lead_of(case.weight[0], limit)
    x = all_behind(lead, case.x) if kind == "counts" else case.x
    layout = case.layout.where(case.layout < 0, case.layout + lead) if kind == "row_experts" else None
    options = {kind: behind(lead, case.layout[:, None])[:, 0] if layout is None else layout}
    out = torch.full((*x[0].shape[:-1], 1024), math.nan, dtype=torch.bfloat16, device=device)
    anygemm.grouped_linear(x, all_behind(lead, case.weight), **options, out=out)
    assert_grouped_product(out[lead:] if kind == "counts" else out, case)


@pytest.mark.parametrize("kind", ["row_experts", "ends"])
@OTHERS
def test_contiguous_rows(device, limit, kind):
    """The first expert has all the rows before the case's own."""
    case = grouped_operands(kind, [130, 7], 1024, 1024, device)
    lead = lead_of(case.x[0], limit, 128)
    layout = case.layout + lead if kind == "ends" else behind(lead, case.layout[:, None])[:, 0]
    out = anygemm.grouped_linear(all_behind(lead, case.x), case.weight, **{kind: layout})
    assert_grouped_product(out[lead:], case)


@LAYERS
def test_the_weights_of_a_layer(device, limit):
    layer = random_layer(device, hidden=1024, intermediate=1024)
    lead = lead_of(layer.w2[0], limit)
    w13, w2 = all_behind(lead, layer.w13), all_behind(lead, layer.w2)
    assert_layer(anygemm.moe(layer.x, w13, w2, layer.topk_ids + lead, layer.topk_weights), layer)


@LAYERS
def test_the_tokens_of_a_layer(device, limit):
    layer = random_layer(device, hidden=4096)
    lead = lead_of(layer.x, limit)
    x, ids, weights = all_behind(lead, (layer.x, layer.topk_ids, layer.topk_weights))
    assert_layer(anygemm.moe(x, layer.w13, layer.w2, ids, weights)[lead:], layer)


@LAYERS
def test_permuted_tokens(device, limit):
    x = random_pair((9, 4096), TOKENS, device)
    lead = lead_of(x[0], limit)
    permuted = anygemm.permute(all_behind(lead, x), behind(lead, torch.ones(9, 1, dtype=torch.int32, device=device)), 2)
    assert permuted.slot_rows[lead:, 0].tolist() == list(range(-(-lead // 128) * 128, permuted.ends[1]))
    assert all(same_bits(rows[permuted.ends[1] - 9 :][:9], own) for rows, own in zip(permuted.x, x, strict=True))


@OTHERS
def test_fp4_weights(device, limit):
    x, weight = random_pair((5, 4096), TOKENS, device), random_fp4((128, 4096), device)
    lead = lead_of(weight[0], limit, 128)
    out = anygemm.linear(x, all_behind(lead, stored(weight, "uint8")))
    assert_plain_product(out[:, lead:], exact_values(x, TOKENS), fp4_values(weight))


@OTHERS
def test_bf16_rows(device, limit):
    a, b, fine = (random_values((rows, 4096), device, rows) for rows in (70, 128, 24))
    lead = lead_of(a, limit)
    whole = behind(lead, a)
    d, narrow, squares = (
        torch.empty(len(whole), *columns, dtype=dtype, device=device)
        for columns, dtype in (((128,), a.dtype), ((24,), torch.float32), ((), torch.float32))
    )
    compat.bf16_gemm_nt(whole, b, d)
    assert_plain_product(d[lead:], a, b)
    compat.tf32_hc_prenorm_gemm(whole, fine.float(), narrow, squares)
    assert_right(a, fine, narrow[lead:], squares[lead:])


@OTHERS
def test_the_key_cache(device, limit):
    keys, last_pages = random_values((128, 128), device), nan_cache(2, 64, 128, device)
    lead = lead_of(last_pages, limit)
    cache, slots = behind(lead, last_pages), torch.arange(128, dtype=torch.int32, device=device) + 64 * lead
    anygemm.store_keys(keys, cache, slots)
    gathered = anygemm.gather_keys(cache, slots[None, ::64] // 64, slots.new_tensor([0, 128]), total=128)
    assert all(map(same_bits, gathered, quantized(keys)))
