"""Mega MoE in NVFP4 on real processes, with tokens and weights laid out as vLLM writes them."""

import inspect

import pytest
import torch

import anygemm
from anygemm import compat
from calls import DEVICE
from fp4 import fp4_values, random_fp4
from oracle import FP8, exact_values, random_pair, random_values, same_bits
from orders import in_columns, interleaved, shuffled, words
from ranks import four_ranks

TOP_K, LOCAL, HIDDEN, INTERMEDIATE, ACTIVATION_SCALE = 2, 2, 256, 128, 0.03
BF16 = torch.bfloat16


@pytest.fixture(scope="module")
def ranks():
    with four_ranks() as started:
        yield started


def checkpoint_nvfp4(shape, seed, gain):
    """Data, words of E4M3 scales, a global scale for each first index, and values of about `gain`."""
    data, scales = random_fp4(shape, DEVICE, seed, "fractions", (1, 16))
    scales = (scales * 256).to(FP8)
    factors = torch.linspace(0.5, 1.5, shape[0], device=DEVICE) * gain / 300
    values = fp4_values((data, scales), (1, 16)) * factors.view(-1, *[1] * (len(shape) - 1))
    return data.view(torch.int8), scales.view(torch.int32), factors, values


def laid_out(data, scale_words, is_l1):
    arrange = interleaved if is_l1 else torch.clone
    return arrange(data), in_columns(shuffled(arrange(scale_words)))


def shared_matrix(dtype, shape, seed, gain):
    """Data, its MX words or None, and its values."""
    if dtype == BF16:
        values = random_values(shape, DEVICE, seed) * gain
        return values, None, values.double()
    data, scales = random_pair(shape, (1, 32), DEVICE, seed, power_of_two=True)
    return data, words(scales * gain), exact_values((data, scales * gain), (1, 32))


def expert(x, w13, w2):
    gate, up = (x @ w13.T).chunk(2, -1)
    return (torch.nn.functional.silu(gate.clamp(max=2)) * up.clamp(-2, 2)) @ w2.T


def staged(group, tokens, shared_dtype=None, base=None):
    """The arguments of a call whose buffer has been filled, and its result in FP64."""
    experts, own = LOCAL * group.size(), slice(group.rank() * LOCAL, (group.rank() + 1) * LOCAL)
    sizes = experts, 200, TOP_K, HIDDEN, INTERMEDIATE, int(shared_dtype is not None)
    buffer = compat.NVFP4SymmBuffer(group, *sizes, base=base, shared_dtype=shared_dtype or FP8)
    buffer.buffer.fill_(-1)  # Stale rows may hold anything.
    shapes = (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    l1, l2 = (checkpoint_nvfp4((experts, *shape), seed, 1 / 16) for seed, shape in enumerate(shapes))
    *stored, x = (part[:tokens] for part in checkpoint_nvfp4((200, HIDDEN), 2 + group.rank(), 1))
    ids = (torch.arange(tokens, device=DEVICE)[:, None] + torch.arange(TOP_K, device=DEVICE)) % (experts + 1) - 1
    weights = 0.25 + random_values((tokens, TOP_K), DEVICE).float().sigmoid()
    buffer.x[:tokens], buffer.x_sf[:tokens], buffer.x_scales[:tokens] = stored
    buffer.topk_idx[:tokens], buffer.topk_weights[:tokens] = ids, weights
    exact = sum((weights * (ids == e)).sum(1, True) * expert(x, l1[3][e], l2[3][e]) for e in range(experts))
    call = {
        "y": torch.full((tokens, HIDDEN), torch.nan, dtype=BF16, device=DEVICE),
        "l1_weights": laid_out(l1[0][own], l1[1][own], True),
        "l2_weights": laid_out(l2[0][own], l2[1][own], False),
        "sym_buffer": buffer,
        "l1_alpha": l1[2][own],
        "l2_alpha": l2[2][own] * ACTIVATION_SCALE,
        "l2_activation_scale": ACTIVATION_SCALE,
        "use_x_scales": True,
        "activation_clamp": 2.0,
    }
    if shared_dtype:
        buffer.shared_l1_acts[:256], x_words, x = shared_matrix(shared_dtype, (256, HIDDEN), 7, 1)
        if shared_dtype == FP8:
            buffer.shared_l1_acts_sf[:256] = shuffled(x_words)
        l1, l2 = (shared_matrix(shared_dtype, shape, 8 + seed, 1 / 16) for seed, shape in enumerate(shapes))
        call["shared_l1_weights"] = interleaved(l1[0]) if shared_dtype == BF16 else laid_out(*l1[:2], True)
        call["shared_l2_weights"] = l2[0] if shared_dtype == BF16 else laid_out(*l2[:2], False)
        exact = exact + expert(x[:tokens], l1[2], l2[2])
    return call, exact


def assert_right(y, exact):
    """Rounding to FP8 moves the gates, the ups and the activation by 2.7% each, and so a token by about 5%."""
    assert ((y - exact).norm(dim=1) <= 0.1 * exact.norm(dim=1)).all()


def serve(group, counts, shared_dtype, settings):
    with anygemm.override(**settings), torch.inference_mode():
        call, exact = staged(group, counts[group.rank()], shared_dtype)
        compat.nvfp4_mega_moe(**call)
        assert_right(call["y"], exact)


@pytest.mark.parametrize(("counts", "shared_dtype"), [((9, 0), None), ((0, 5), BF16), ((0, 150), FP8)], ids=str)
def test_the_result(ranks, counts, shared_dtype):
    ranks.run(serve, counts, shared_dtype, {}, size=2)


def test_the_portable_kernels(ranks):
    ranks.run(serve, (5,), None, {"backend": "portable"}, size=1)


def serve_with_static_scales(group):
    """As Step 5: layers of several formats share one buffer's memory, and the tokens' scale is in `l1_alpha`."""
    sizes = LOCAL, 200, TOP_K, HIDDEN, INTERMEDIATE
    wide = compat.SymmBuffer(group, *sizes, mma_type="bf16xbf16")
    size = compat._C.get_symm_buffer_size_for_nvfp4_mega_moe(1, *sizes, 0, False)[0]
    assert size == compat.NVFP4SymmBuffer(group, *sizes).buffer.nbytes < wide.buffer.nbytes
    call, exact = staged(group, 1, base=wide)
    token_scale = call["sym_buffer"].x_scales[0].clone()
    call["sym_buffer"].x_scales.fill_(torch.nan)
    compat.nvfp4_mega_moe(**call | {"use_x_scales": False, "l1_alpha": call["l1_alpha"] * token_scale})
    assert_right(call["y"], exact)


def test_tokens_with_one_global_scale_in_a_shared_buffer(ranks):
    ranks.run(serve_with_static_scales, size=1)


def serve_compiled(group):
    call, exact = staged(group, 9, FP8)
    torch.compile(lambda: compat.nvfp4_mega_moe(**call), backend="aot_eager", fullgraph=True)()
    assert_right(call["y"], exact)


def test_torch_compile_traces_a_call(ranks):
    ranks.run(serve_compiled, size=1)


def replay(group):
    call, exact = staged(group, 9, FP8)
    compat.nvfp4_mega_moe(**call)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        compat.nvfp4_mega_moe(**call)
    call["y"].fill_(torch.nan)
    graph.replay()
    assert_right(call["y"], exact)


@pytest.mark.gpu
def test_a_graph_replays(ranks):
    torch.cuda.CUDAGraph()  # Skips the test where no capture can allocate, which the ranks would not notice.
    ranks.run(replay, size=1)


def refuse(group):
    call, _ = staged(group, 3)
    plain, (data, scales) = compat.SymmBuffer(group, LOCAL, 8, TOP_K, HIDDEN, INTERMEDIATE), call["l1_weights"]
    for message, change in {
        "mma_type of sym_buffer": {"sym_buffer": plain},
        r"scales of l1_weights to have shape \[2, 256, 4\]": {"l1_weights": (data, scales[..., :2])},
        r"l2_alpha to have shape \[2\]": {"l2_alpha": call["l2_alpha"][:1]},
        "l2_activation_scale to be a positive": {"l2_activation_scale": 0.0},
        "sym_buffer to have shared experts": {"shared_l1_weights": data, "shared_l2_weights": data},
    }.items():
        with pytest.raises(anygemm.ArgumentError, match=f"nvfp4_mega_moe: .*{message}"):
            compat.nvfp4_mega_moe(**call | change)
    with pytest.raises(anygemm.ArgumentError, match="scales of l1_weights to have shape"):  # They are no exponents.
        compat.fp8_fp4_mega_moe(call["y"], call["l1_weights"], call["l2_weights"], plain)
    assert call["y"].isnan().all()


def test_bad_arguments_are_refused_before_anything_is_written(ranks):
    ranks.run(refuse, size=1)


def test_the_transform_gives_vllms_layout():
    l1, l2 = (checkpoint_nvfp4(shape, 0, 1)[:2] for shape in ((2, 256, 384), (2, 384, 128)))
    for ours, theirs in zip(
        compat.transform_weights_for_mega_moe(l1, l2), (laid_out(*l1, True), laid_out(*l2, False)), strict=True
    ):
        assert all(map(same_bits, ours, theirs))


def test_vllm_finds_the_names_by_which_it_fuses_shared_experts():
    found = {
        *inspect.signature(compat.NVFP4SymmBuffer).parameters,
        *inspect.signature(compat.nvfp4_mega_moe).parameters,
    }
    assert {"num_shared_experts", "shared_l1_weights", "shared_l2_weights"} <= found
    assert compat.get_block_m_for_nvfp4_mega_moe(2, 4, 384, 9, TOP_K) == 128
