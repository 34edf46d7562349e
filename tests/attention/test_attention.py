"""`sparse_attention`, each element against FP64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm
from anygemm.attention.backend import AttentionBackend
from anygemm.attention.backends import BACKENDS, reference
from anygemm.attention.backends.portable.config import AttentionConfig
from anygemm.bench.attention import _CALLS, SparseAttention
from anygemm.bench.libraries import Library
from anygemm.core.device import TARGETS
from anygemm.core.settings import scoped
from anygemm.runtime.plan import Refusal
from latents import BF16, SCALE, assert_attention
from oracle import restride, same_bits
from planning import empty, plan

on_cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="each variant would cost a GPU one more kernel")


def operands(tokens, heads, k, device, slots=300, width=576, dtype=BF16, seed=0):
    """A fifth of the indices are -1, and the slots that none of them names hold NaN, the first among them."""
    generator = torch.Generator(device).manual_seed(seed)
    q, latent = (
        torch.randn(shape, generator=generator, device=device).to(dtype)
        for shape in ((tokens, heads, width), (slots, width))
    )
    indices = torch.randint(1, slots, (tokens, k), generator=generator, device=device, dtype=torch.int32)
    indices[torch.rand(tokens, k, generator=generator, device=device) < 0.2] = -1
    latent[~torch.isin(torch.arange(slots, device=device), indices)] = math.nan
    return q, latent, indices


def check(q, latent, indices, scale=SCALE, value_size=512):
    result = anygemm.sparse_attention(q, latent, indices, scale, value_size=value_size)
    assert_attention(result, q, latent, indices, scale, value_size)
    return result


def plan_attention(tokens, heads, k=2048, width=576, value_size=512, target="sm90", **changes):
    tensors = (
        empty(tokens, heads, width, dtype=BF16),
        empty(999, width, dtype=BF16),
        empty(tokens, k, dtype=torch.int32),
    )
    return plan(anygemm.sparse_attention, *tensors, SCALE, value_size=value_size, target=target, changes=changes)


@pytest.mark.parametrize(("tokens", "heads", "k"), [(3, 16, 100), (2, 5, 1), (1, 70, 65)])
def test_the_shape_of_deepseek_models(device, tokens, heads, k):
    check(*operands(tokens, heads, k, device))


@settings(max_examples=12)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 70)),
    st.integers(1, 150).filter(lambda width: width % 16),
    st.floats(0, 1),
    st.sampled_from(["rows", "columns", "odd rows", "shifted", "stepped"]),
    st.sampled_from([SCALE, -0.3, 0]),
)
def test_any_shape_and_strides(device, shape, width, value_share, layout, scale):
    q, latent, indices = operands(*shape, device, slots=40, width=width, dtype=torch.float16)
    q = restride(q.flatten(0, 1), layout).unflatten(0, shape[:2])
    check(q, restride(latent, layout), restride(indices.long(), layout), scale, round(value_share * width))


@on_cpu_only
@pytest.mark.parametrize(("width", "value_size"), [(16, 16), (80, 0), (176, 100), (512, 512), (592, 130)])
def test_other_widths(device, width, value_size):
    check(*operands(1, 3, 40, device, width=width), value_size=value_size)


@on_cpu_only
@pytest.mark.parametrize("width", [80, 150])
@pytest.mark.parametrize(
    "tiling",
    [
        AttentionConfig(16, 16, splits=11),
        AttentionConfig(16, 64, 8, splits=2),
        AttentionConfig(64, 64, 8, loads_early=True, splits_scores=True),
    ],
    ids=str,
)
def test_every_form_of_tiling(tiling, width):
    q, latent, indices = operands(2, 3, 170, "cpu", width=width)
    indices[1] = -1
    with scoped(backend="portable", tiling=tiling):
        check(q, latent, indices, value_size=width - 16)


@pytest.mark.parametrize("splits", [1, 5])
def test_rows_that_are_empty_short_or_start_late(device, splits):
    q, latent, indices = operands(4, 16, 320, device)
    indices[0], indices[1, 3:], indices[2, :-2], indices[3, 10:300] = -1, -1, -1, -1
    with scoped(tiling=AttentionConfig(16, 64, splits=splits)):
        check(q, latent, indices)


@pytest.mark.parametrize(("heads", "splits"), [(3, 2), (35, 3), (35, 9)])
def test_splits_are_combined_for_odd_numbers_of_heads(device, heads, splits):
    q, latent, indices = operands(2, heads, 16 * splits, device, width=160)
    with scoped(tiling=AttentionConfig(16, 16, splits=splits)):
        check(q, latent, indices, value_size=144)


def test_partial_results_that_cancel_keep_their_last_bits(device):
    q, latent = torch.zeros(1, 16, 64, dtype=BF16, device=device), torch.ones(32, 64, dtype=BF16, device=device)
    latent[:8], latent[16:] = 1 + 2**-7, -1  # The first split's mean lies between two BF16 values.
    indices = torch.arange(32, dtype=torch.int32, device=device)[None]
    with scoped(tiling=AttentionConfig(16, 16, splits=2)):
        out, _ = anygemm.sparse_attention(q, latent, indices, SCALE, value_size=64)
    assert (out == 2**-9).all()


def test_keys_that_follow_a_whole_scan_of_skipped_ones(device):
    q, latent, indices = operands(1, 1, 2070, device)
    indices[0, :2060] = -1
    with scoped(tiling=AttentionConfig(16, 64)):
        check(q, latent, indices)


def test_indices_out_of_range_are_skipped(device):
    q, latent, indices = operands(2, 16, 20, device)
    indices[:, :4] = torch.tensor([len(latent), -2, 2**31 - 1, -(2**31)])
    check(q, latent, indices)


def test_long_indices_do_not_wrap_into_range(device):
    q, latent, indices = operands(2, 3, 20, device, width=20, dtype=torch.float16)
    indices = indices.long()
    indices[:, :4] = torch.tensor([2**32, -(2**32), 2**63 - 1, -(2**63)])
    check(q, latent, indices, value_size=20)


def test_scores_far_beyond_the_range_of_exp(device):
    q, latent, indices = operands(1, 16, 130, device)
    latent[:, -1], q[:, :8, -1], q[:, 8:, -1] = 64, 32, -32
    check(q, latent, indices)


def test_the_axis_that_engines_keep_for_the_key_head(device):
    q, latent, indices = operands(2, 16, 20, device)
    result = anygemm.sparse_attention(q, latent[:, None], indices[:, None], SCALE)
    assert_attention((result.out, result.lse), q, latent, indices)


@pytest.mark.parametrize(("tokens", "heads", "k", "slots"), [(0, 4, 8, 9), (2, 0, 8, 9), (2, 4, 0, 9), (2, 4, 8, 0)])
def test_empty_tensors(device, tokens, heads, k, slots):
    q, latent, indices = operands(tokens, heads, k, device)
    result = anygemm.sparse_attention(q, latent[:slots], indices, SCALE)
    assert same_bits(result.out, q.new_zeros(tokens, heads, 512))
    assert same_bits(result.lse, torch.full((tokens, heads), -math.inf, device=device))


def test_slots_of_no_width_are_still_counted(device):
    check(*operands(2, 3, 9, device, width=0, dtype=torch.float16), value_size=0)


def test_one_sm_gives_the_same_bits(device):
    inputs = operands(3, 16, 40, device)
    with anygemm.override(num_sms=1):
        alone = check(*inputs)
    assert all(map(same_bits, alone, anygemm.sparse_attention(*inputs, SCALE)))


def test_the_reference_joins_its_chunks(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_ELEMENTS", 4000)
    q, latent, indices = operands(3, 4, 50, "cpu")
    indices[0], indices[1, :30] = -1, -1
    with anygemm.override(backend="reference"):
        check(q, latent, indices)


@pytest.mark.parametrize("target", TARGETS)
def test_keys_are_split_only_for_few_tokens(target):
    def kernels(tokens, **changes):
        return [step.name for step in plan_attention(tokens, 128, target=target, backend="portable", **changes).steps]

    assert kernels(2) == ["attend_to_slots", "combine_splits"]
    assert kernels(2048) == kernels(2, deterministic=True) == ["attend_to_slots"]
    assert {step.grid for step in plan_attention(2, 128, target=target, backend="portable", num_sms=3).steps} == {3}


def test_a_tuned_back_end_serves_what_it_does_not_refuse(monkeypatch):
    class Tuned(AttentionBackend):
        def refusal(self, problem):
            return Refusal("it has too many heads", "Use 16") if problem.q.shape[1] > 16 else None

        def plan_attention(self, plan, problem):
            plan.compute("tuned", torch.Tensor.zero_, problem.out)

    monkeypatch.setitem(BACKENDS, "hopper", Tuned())
    taken, refused = (plan_attention(2048, heads, target="sm90") for heads in (16, 32))
    assert (taken.backend, [step.summary for step in taken.steps], taken.slow_paths) == ("hopper", ["tuned"], [])
    assert (refused.backend, refused.slow_paths) == ("portable", ["it has too many heads. Use 16."])


def test_a_slow_layout_is_reported():
    assert not plan_attention(8, 16).slow_paths
    assert "too wide" in plan_attention(8, 16, width=1024).slow_paths[-1]
    assert "one element at a time" in plan_attention(8, 16, width=570).slow_paths[-1]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda q: q.float(), "q to have dtype"),
        ("q", lambda q: q[0], r"q to have shape \[tokens, heads, width\]"),
        ("latent", lambda latent: latent.half(), "latent to have dtype torch.bfloat16"),
        ("latent", lambda latent: latent[:, :512], r"latent to have shape \[slots, 576\].*got \[300, 512\]"),
        ("latent", lambda latent: latent.view(-1, 3, 2, 576), "latent to have shape"),
        ("latent", lambda latent: latent[:1].expand(2**31, -1), "latent to have at most"),
        ("indices", lambda indices: indices.short(), "indices to have dtype"),
        ("indices", lambda indices: indices[:1], r"indices to have shape \[2, k\]"),
        ("indices", lambda indices: indices.tolist(), "indices to be a tensor"),
        ("scale", lambda _: math.nan, "scale to be a number"),
        ("scale", torch.tensor, "scale to be a number"),
        ("value_size", lambda _: 577, "value_size to be an integer from 0 to the width of 576, got 577"),
        ("value_size", lambda _: -1, "value_size to be an integer"),
        ("value_size", lambda _: 1.5, "value_size to be an integer"),
    ],
)
def test_refusals(name, spoil, message):
    q, latent, indices = operands(2, 4, 8, "cpu")
    arguments = {"q": q, "latent": latent, "indices": indices, "scale": SCALE, "value_size": 512}
    with pytest.raises(anygemm.ArgumentError, match=f"sparse_attention: expected {message}"):
        anygemm.sparse_attention(**{**arguments, name: spoil(arguments[name])})


def test_the_benchmark_checks_what_it_timed(monkeypatch):
    case, libraries = SparseAttention(2, 4, 32, 100), [Library("anygemm"), Library("bf16"), Library("fp32")]
    assert [result.problem for result in case.measure(libraries, torch.device("cpu")).values()] == [None] * 3
    monkeypatch.setitem(_CALLS, "anygemm", lambda q, *rest: anygemm.sparse_attention(q, *rest, 0.04))
    assert "wrong result" in case.measure(libraries[:1], torch.device("cpu"))[libraries[0]].problem


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("tokens", [8, 600])
def test_real_sizes_are_right_and_repeatable(device, tokens, heads):
    inputs = operands(tokens, heads, 2048, device, slots=65536)
    first = check(*inputs)
    for _ in range(5):
        assert all(map(same_bits, first, anygemm.sparse_attention(*inputs, SCALE)))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
def test_a_deterministic_row_does_not_depend_on_its_batch(device, heads):
    q, latent, indices = operands(300, heads, 1024, device)
    with anygemm.override(deterministic=True):
        batch = anygemm.sparse_attention(q, latent, indices, SCALE)
        alone = anygemm.sparse_attention(q[7:8], latent, indices[7:8], SCALE)
    assert all(same_bits(whole[7:8], part) for whole, part in zip(batch, alone, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("pdl", [False, True])
def test_a_graph_replays_on_new_contents(device, pdl):
    inputs, graph = operands(4, 128, 1024, device), torch.cuda.CUDAGraph()
    check(*inputs)  # The reference back end's cuBLAS cannot start inside a capture.
    with anygemm.override(pdl=pdl), torch.cuda.graph(graph):
        result = anygemm.sparse_attention(*inputs, SCALE)
    for seed, length in enumerate((1024, 70, 0), 1):
        for tensor, fresh in zip(inputs, operands(4, 128, 1024, device, seed=seed), strict=True):
            tensor.copy_(fresh)
        inputs[2][:, length:] = -1
        graph.replay()
        assert_attention(result, *inputs)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(device):
    if torch.cuda.mem_get_info(device)[1] < 24 << 30:
        pytest.skip("needs 24 GB")
    tokens, slots = 2**31 // (128 * 512) + 2, 2**31 // 576 + 300
    q, latent, indices = operands(2, 128, 16, device)
    all_q, all_latent = q.new_zeros(tokens, 128, 576), latent.new_empty(slots, 576)
    all_indices = indices.new_full((tokens, 16), -1)
    all_q[-2:], all_latent[-300:], all_indices[-2:] = q, latent, indices.where(indices < 0, indices + slots - 300)
    out, lse = anygemm.sparse_attention(all_q, all_latent, all_indices, SCALE)
    assert_attention((out[-2:], lse[-2:]), q, latent, indices)
    assert lse[:-2].isneginf().all()


@pytest.mark.parametrize(("split", "shift"), [(512, 0), (512, 1), (100, 0)])
def test_queries_in_two_parts_as_mla_leaves_them(device, split, shift):
    q, latent, indices = operands(3, 5, 20, device)
    first = q[..., :split].transpose(0, 1).contiguous().transpose(0, 1)
    tail = torch.nn.functional.pad(q[..., split:], (128 + shift, 0), value=math.nan)[..., 128 + shift :]
    assert_attention(anygemm.sparse_attention((first, tail), latent, indices, SCALE), q, latent, indices)
    with pytest.raises(ValueError, match=r"the second part of q to have shape \[3, 5, columns\]"):
        anygemm.sparse_attention((first, tail[:2]), latent, indices, SCALE)
