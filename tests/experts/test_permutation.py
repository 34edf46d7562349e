"""`permute` and `unpermute`, on every back end."""

import pytest
import torch

import anygemm
from layers import assert_layer, local_experts, random_layer
from oracle import Guarded, assert_within, exact_values, random_pair, restride, same_bits


def random_ids(shape, low, high, device):
    return torch.randint(low, high, shape, generator=torch.Generator(device).manual_seed(0), device=device)


def assert_permuted(permuted, pair, ids, experts, expert_map=None, alignment=128):
    """`pair` holds the tokens, with a row of scales each."""
    members = [[] for _ in range(experts)]
    for token, choices in enumerate(local_experts(ids, expert_map, experts)):
        for choice, expert in enumerate(choices):
            if expert >= 0:
                members[expert].append((token, choice))
    slot_rows, row_experts, ends = [[-1] * ids.shape[1] for _ in ids], [], []
    for expert, slots in enumerate(members):
        for token, choice in slots:
            slot_rows[token][choice] = len(row_experts)
            row_experts.append(expert)
        ends.append(len(row_experts))
        row_experts += [-1] * (-len(row_experts) % alignment)
    rows = -(-(ids.numel() + min(ids.numel(), experts) * (alignment - 1)) // alignment) * alignment
    assert permuted.slot_rows.tolist() == slot_rows
    assert permuted.ends.tolist() == ends
    assert permuted.row_experts.tolist() == row_experts + [-1] * (rows - len(row_experts))
    assert {layout.dtype for layout in permuted[1:]} == {torch.int32}
    assert permuted.x.scales.is_contiguous()
    tokens, choices = (permuted.slot_rows >= 0).nonzero().T
    for copies, originals in zip(permuted.x, pair, strict=True):
        assert copies.shape == (rows, originals.shape[1])
        assert same_bits(copies.float()[permuted.slot_rows[tokens, choices]], originals.float()[tokens])


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "alignment"),
    [(1, 1, 1, 128), (13, 11, 5, 128), (32, 64, 128, 16), (33, 67, 7, 3), (9, 8, 1100, 1), (3, 700, 1100, 4)],
)
def test_slots_are_sorted_stably(device, tokens, top_k, experts, alignment):
    x, ids = random_pair((tokens, 144), (1, 128), device), random_ids((tokens, top_k), -1, experts + 1, device)
    assert_permuted(anygemm.permute(x, ids, experts, alignment=alignment), x, ids, experts, alignment=alignment)


@pytest.mark.parametrize("num_sms", [0, 3])
def test_runs_of_several_steps(device, num_sms, monkeypatch):
    monkeypatch.setattr("anygemm.experts.backends.portable.routing.MAX_RUNS", 5)
    x, ids = random_pair((7, 16), (1, 128), device), random_ids((7, 317), -1, 6, device)
    with anygemm.override(num_sms=num_sms):
        assert_permuted(anygemm.permute(x, ids, 6), x, ids, 6)


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "low", "high"), [(256, -1, 256), (256, 255, 256), (1100, 0, 1100)])
def test_a_long_prompt(device, experts, low, high):
    x, ids = random_pair((20_000, 144), (1, 128), device), random_ids((20_000, 8), low, high, device)
    assert_permuted(anygemm.permute(x, ids, experts), x, ids.cpu(), experts)


@pytest.mark.parametrize(("dtype", "hidden"), [(torch.bfloat16, 3584), (torch.float32, 200)])
def test_float_tokens_are_quantised_on_the_way(device, dtype, hidden):
    x, ids = random_layer(device, tokens=3, experts=0, hidden=hidden).x.to(dtype), random_ids((3, 2), 0, 4, device)
    with anygemm.override(backend="reference"):
        expected = anygemm.quantize(x)
    assert_permuted(anygemm.permute(x, ids, 4), expected, ids, 4)


def test_an_expert_map_garbage_and_strides(device):
    expert_map = torch.tensor([2, -1, 0, 2**32, 3, 1], device=device).repeat_interleave(2)[::2]
    ids = torch.tensor([[0, 5, 2], [-1, 6, 1], [3, 4, -(2**31)], [5, 5, 2**31 - 1]], dtype=torch.int32, device=device)
    x = random_pair((4, 144), (1, 128), device)
    strided = restride(x[0], "padded rows"), restride(x[1], "padded columns")
    permuted = anygemm.permute(strided, restride(ids, "columns"), 3, expert_map=expert_map)
    assert_permuted(permuted, x, ids, 3, expert_map)


def test_a_token_whose_only_live_slot_is_past_the_first_eight(device):
    x, ids = random_pair((3, 144), (1, 128), device), torch.full((3, 11), -1, device=device)
    ids[1, 10] = 2
    assert_permuted(anygemm.permute(x, ids, 4), x, ids, 4)


@pytest.mark.parametrize("block", [(1, 32), (4, 2048)])
def test_other_scale_blocks(device, block):
    x, ids = random_pair((8, 1056), block, device), random_ids((8, 2), 0, 3, device)
    assert_permuted(anygemm.permute(x, ids, 3), (x[0], x[1].repeat_interleave(block[0], 0)), ids, 3)


@pytest.mark.parametrize(("tokens", "top_k", "hidden"), [(0, 2, 144), (3, 0, 144), (3, 2, 0)])
def test_permuting_empty_axes(device, tokens, top_k, hidden):
    x, ids = random_pair((tokens, hidden), (1, 128), device), random_ids((tokens, top_k), 0, 3, device)
    assert_permuted(anygemm.permute(x, ids, 3), x, ids, 3)


def assert_summed(out, y, slot_rows, weights, scale=1.0):
    is_live = ((slot_rows >= 0) & (slot_rows < len(y)))[..., None]
    terms = (y[slot_rows.clamp(0, len(y) - 1)].double() * weights[..., None].double() * scale).where(is_live, 0)
    exact = terms.sum(-2)
    assert_within(out, exact, exact.abs() * torch.finfo(out.dtype).eps + terms.abs().sum(-2) * 2**-20 + 2**-24)


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "hidden", "top_k"),
    [
        (torch.bfloat16, torch.bfloat16, 3584, 16),
        (torch.bfloat16, torch.bfloat16, 96, 1),
        (torch.float16, torch.float32, 33, 11),
    ],
)
def test_unpermute_skips_dead_slots(device, dtype, out_dtype, hidden, top_k):
    y = exact_values(random_pair((40, hidden), (1, 128), device), (1, 128)).to(dtype)
    y[0] = y[-1] = torch.nan
    slot_rows = random_ids((4, top_k), 1, 39, device).int()
    weights = random_ids((4, top_k), -99, 99, device) / 77
    slot_rows[1], slot_rows[2, ::2], slot_rows[3, 1::3], slot_rows[3, 2::3] = -1, 40, 2**31 - 1, -(2**31)
    weights[(slot_rows < 0) | (slot_rows >= 40)] = torch.nan
    out = Guarded((4, hidden), out_dtype, device)
    assert anygemm.unpermute(y, slot_rows, weights, scale=2.5, out=out.tensor) is out.tensor
    out.check()
    assert_summed(out.tensor, y, slot_rows, weights, 2.5)
    assert (out.tensor[1] == 0).all()


def test_unpermute_adds_in_slot_order_with_any_strides(device):
    y = restride(torch.tensor([[2.0**24], [1.0], [-(2.0**24)]], device=device).expand(3, 5), "columns")
    slot_rows = restride(torch.tensor([[0, 1, 2], [0, 2, 1]], dtype=torch.int32, device=device), "stepped")
    out = anygemm.unpermute(y, slot_rows[None], torch.ones((), dtype=torch.bfloat16, device=device).expand(1, 2, 3))
    assert out.dtype == torch.float32
    assert out.tolist() == [[[0.0] * 5, [1.0] * 5]]


@pytest.mark.parametrize(("rows", "tokens", "top_k"), [(0, 3, 2), (4, 0, 2), (4, 3, 0)])
def test_unpermuting_empty_axes(device, rows, tokens, top_k):
    weights = torch.ones(tokens, top_k, device=device)
    out = anygemm.unpermute(torch.ones(rows, 16, device=device), weights.int(), weights)
    assert same_bits(out, torch.zeros(tokens, 16, device=device))


@pytest.mark.gpu
def test_unpermute_past_32_bit_offsets():
    y = torch.empty(524_416, 4096, dtype=torch.bfloat16, device="cuda")
    y[-100:].normal_()
    slot_rows = random_ids((524_416, 2), len(y) - 100, len(y), "cuda").int()
    weights = torch.rand(slot_rows.shape, device="cuda")
    out = anygemm.unpermute(y, slot_rows, weights)
    for tokens in (slice(500), slice(-500, None)):
        assert_summed(out[tokens], y, slot_rows[tokens], weights[tokens])


@pytest.mark.parametrize("kind", ["ends", "row_experts"])
def test_the_steps_make_a_layer(device, kind):
    layer = random_layer(device, tokens=4, experts=2)
    permuted = anygemm.permute(layer.x, layer.topk_ids, 2, alignment=16)
    layout = {kind: getattr(permuted, kind), "alignment": 16}
    activated = anygemm.activate(anygemm.grouped_linear(permuted.x, layer.w13, **layout), **layout)
    y = anygemm.grouped_linear(activated, layer.w2, **layout)
    assert_layer(anygemm.unpermute(y, permuted.slot_rows, layer.topk_weights), layer)


X, IDS, WEIGHTS = torch.ones(3, 16), torch.zeros(3, 2, dtype=torch.int32), torch.ones(3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: anygemm.permute(X, IDS, 0), "num_experts to be an integer from 1 to 4096"),
        (lambda: anygemm.permute(X, IDS, 4097), "num_experts to be an integer from 1 to 4096"),
        (lambda: anygemm.permute(X, IDS, 4, alignment=0), "alignment"),
        (lambda: anygemm.permute(X, IDS[0], 4), r"topk_ids to have shape \[3, top-k\]"),
        (lambda: anygemm.permute(X, IDS, 4, expert_map=X[0]), "expert_map to have dtype"),
        (lambda: anygemm.permute(X, IDS[:, :1].expand(3, 2**30), 4), "at most"),
        (lambda: anygemm.unpermute(X[0], IDS, WEIGHTS), "y to have 2 dimensions"),
        (lambda: anygemm.unpermute(X, IDS.long(), WEIGHTS), "slot_rows to have dtype torch.int32"),
        (lambda: anygemm.unpermute(X, IDS, WEIGHTS.T), r"topk_weights to have shape \[3, 2\] like slot_rows"),
        (lambda: anygemm.unpermute(X, IDS, WEIGHTS, scale=X[0, 0]), "scale to be a number"),
        (lambda: anygemm.unpermute(X, IDS, WEIGHTS, out=WEIGHTS), r"out to have shape \[3, 16\]"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        call()
