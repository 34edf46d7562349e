"""What only the Hopper kernel does: tokens that share a tile, and a softmax that rescales lazily."""

import math

import pytest
import torch

import anygemm
from anygemm.attention.backends.hopper.backend import TileConfig
from anygemm.core.settings import scoped
from latents import BF16, SCALE, V4, V32, WIDTHS, assert_attention, joined, list_arguments, random_list, random_sinks
from oracle import random_values, same_bits
from planning import empty, plan

SHARED = ["hopper_key_union", "hopper_attention", "hopper_attention"]


def steps(tokens, heads, slots=4096, k=2048, **changes):
    q = empty(tokens, heads, 512, dtype=BF16), empty(tokens, heads, 64, dtype=BF16)
    rest = empty(slots, 576, dtype=BF16), empty(tokens, k, dtype=torch.int32), SCALE
    return plan(anygemm.sparse_attention, q, *rest, changes=changes).steps


def names(*args, **options):
    return [step.name for step in steps(*args, **options)]


def test_only_a_prompt_with_few_heads_shares_tiles():
    assert [steps(8192, heads)[0].constants["GROUP"] for heads in (1, 8, 9, 16, 32)] == [8, 8, 4, 4, 2]
    assert steps(8192, 8, k=4097)[0].constants["GROUP"] == 2
    assert names(8192, 16) == SHARED
    assert names(8192, 33) == names(256, 16) == names(8192, 16, deterministic=True) == ["hopper_attention"]
    assert names(8192, 16, slots=1 << 23) == ["hopper_attention"]  # An entry of a union has no room for such a slot.
    assert names(1, 16) == ["hopper_attention", "combine_splits"]


def distinct_indices(tokens, k, slots):
    indices = torch.rand(tokens, slots, device="cuda", generator=torch.Generator("cuda").manual_seed(k)).topk(k).indices
    return indices.int()


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "heads"), [(2, 32), (2, 17), (4, 16), (4, 3), (8, 8), (8, 1)])
@pytest.mark.parametrize(("k", "slots"), [(1, 3), (70, 100), (2048, 2100), (2048, 50000)])
def test_tokens_that_share_a_tile(card, group, heads, k, slots):
    tokens = 5 * group + 1
    q, latent = random_values((tokens, heads, 576), "cuda"), random_values((slots, 576), "cuda", 1)
    indices = distinct_indices(tokens, k, slots)
    indices[1], indices[2, k // 2 :], indices[4 * group : 5 * group] = -1, slots, -1
    indices[2 * group + 1, -1] = indices[2 * group + 1, 0]  # It counts twice.
    with scoped(tiling=TileConfig(group=group)):
        result = anygemm.sparse_attention(q, latent, indices, SCALE)
        with anygemm.override(num_sms=2):
            again = anygemm.sparse_attention(q, latent, indices, SCALE)
    assert_attention(result, q, latent, indices)
    assert all(map(same_bits, result, again))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [576, V32, V4])
def test_shared_tiles_with_two_lists_lengths_and_sinks(card, kind):
    lengths = torch.arange(-3, 120, 4, device="cuda")
    lists = [
        random_list(kind, len(lengths), k, "cuda", lengths // (seed + 1), 200, seed=seed)
        for seed, k in enumerate((100, 9))
    ]
    q, sinks = random_values((len(lengths), 12, WIDTHS[kind]), "cuda"), random_sinks(12, "cuda")
    with scoped(tiling=TileConfig(group=4)):
        result = anygemm.sparse_attention(q, **list_arguments(*lists), scale=SCALE, sinks=sinks)
    assert_attention(result, q, *joined(*lists), sinks=sinks)


@pytest.mark.gpu
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("column", [3, 500, 570])
def test_a_neighbours_key_that_is_not_finite_spoils_only_that_neighbour(card, poison, column):
    q, latent = random_values((12, 16, 576), "cuda"), random_values((301, 576), "cuda", 1)
    indices, others = distinct_indices(12, 200, 300), [token for token in range(12) if token != 5]
    indices[5, 77], latent[300, column] = 300, poison
    with scoped(tiling=TileConfig(group=4)):
        out, lse = anygemm.sparse_attention(q, latent, indices, SCALE)
    assert out[5].isnan().any()
    assert_attention(anygemm.Attended(out[others], lse[others]), q[others], latent[:300], indices[others])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("growth", [-30, 0.5, 5.4, 30])
def test_scores_that_rise_or_fall_from_block_to_block(card, dtype, growth):
    """Growth of 5.4 is just under the factor of 256 at which the reference score moves."""
    q, latent = random_values((2, 70, 576), "cuda", dtype=dtype), random_values((640, 576), "cuda", 1, dtype)
    q[..., 575], latent[:, 575] = growth / SCALE, torch.arange(640, device="cuda") // 64
    indices = torch.arange(640, device="cuda").repeat(2, 1)
    with scoped(tiling=TileConfig()):
        assert_attention(anygemm.sparse_attention(q, latent, indices, SCALE), q, latent, indices)


@pytest.mark.gpu
def test_a_padding_token_of_nan_changes_no_other_bits(card):
    q, latent = random_values((12, 16, 576), "cuda"), random_values((300, 576), "cuda", 1)
    indices = distinct_indices(12, 200, 300)
    with scoped(tiling=TileConfig(group=4)):
        clean = anygemm.sparse_attention(q, latent, indices, SCALE).out
        q[11] = math.nan
        assert same_bits(anygemm.sparse_attention(q, latent, indices, SCALE).out[:11], clean[:11])
