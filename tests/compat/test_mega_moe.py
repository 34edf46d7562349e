"""Mega MoE on real processes, called as vLLM and SGLang call it, with weights that are laid out as they do."""

import inspect
from typing import NamedTuple

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.compat.mega import functions
from anygemm.experts.layer import run_layer
from anygemm.gemm.backends.hopper.arguments import OperandArgs
from fp4 import fp4_values, random_fp4
from oracle import FP8, assert_within, exact_values, random_pair, random_values, same_bits
from orders import in_columns, interleaved, shuffled, words
from planning import empty, plan
from ranks import four_ranks

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
TOP_K, LOCAL, HIDDEN, INTERMEDIATE, SHARED = 3, 2, 256, 256, 2
COUNTS = (9, 0, 21, 1)  # Each rank's tokens.
# The layouts of the routed and of the shared experts.
FORMS = {
    "sglang": ("checkpoint blocks", None),
    "vllm fp8": ("alternating blocks", "alternating blocks"),
    "vllm mxfp4": ("mxfp4", "mxfp8"),
    "mxfp8": ("mxfp8", None),
    "bf16": ("bf16", "bf16"),
}


def silu(gate, alpha=1):
    return gate * (alpha * gate).sigmoid()


def soft_cap(x, cap):
    return cap * (x / cap).tanh()


ACTIVATIONS = {
    "plain": ({}, lambda gate, up: silu(gate) * up),
    "clamp": ({"activation_clamp": 0.7}, lambda gate, up: silu(gate.clamp(max=0.7)) * up.clamp(-0.7, 0.7)),
    "alpha and beta": (
        {"activation_alpha": 1.7, "activation_beta": 1.0},
        lambda gate, up: silu(gate, 1.7) * (up + 1),
    ),
    "step": (
        {"activation": "swiglustep", "activation_clamp": 0.7},
        lambda gate, up: silu(gate).clamp(max=0.7) * up.clamp(-0.7, 0.7),
    ),
    "situ": ({"activation": "situ"}, lambda gate, up: soft_cap(gate, 4) * gate.sigmoid() * soft_cap(up, 25)),
    "situ with only an alpha": (
        {"activation": "situ", "activation_alpha": 0.8},
        lambda gate, up: soft_cap(gate, 0.8) * gate.sigmoid() * up,
    ),
}


@pytest.fixture(scope="module")
def ranks():
    with four_ranks() as started:
        yield started


class Weight(NamedTuple):
    stored: object
    values: torch.Tensor


def random_weight(layout, shape, is_l1, seed):
    """Its products are about as large as its inputs."""
    gain = 2.0 ** -(shape[-1].bit_length() // 2)
    if layout == "bf16":
        values = random_values(shape, DEVICE, seed) * gain
        return Weight(interleaved(values) if is_l1 else values, values.double())
    if layout == "mxfp4":
        data, scales = random_fp4(shape, DEVICE, seed)
        data, scales = data.view(torch.int8), scales * gain
        values = fp4_values((data, scales))
    else:
        block = (1, 32) if layout == "mxfp8" else (128, 128)
        data, scales = random_pair(shape, block, DEVICE, seed, power_of_two=layout == "mxfp8")
        scales = scales * gain
        values = exact_values((data, scales), block)
    if layout == "alternating blocks":
        scales = in_columns(interleaved(scales, 1) if is_l1 else scales)
    elif layout != "checkpoint blocks":
        scales = in_columns(shuffled(words(interleaved(scales) if is_l1 else scales)))
    return Weight((interleaved(data) if is_l1 else data, scales), values)


class Client:
    """One rank of an engine. Every rank draws all the weights, and keeps its own run of them."""

    def __init__(self, group, form, intermediate=INTERMEDIATE, activation="plain", buffer=None):
        self.form, self.rank, self.experts = form, group.rank(), LOCAL * group.size()
        (routed, shared), (self.options, self.activate) = FORMS[form], ACTIVATIONS[activation]
        self.routed = self._draw(routed, (self.experts,), intermediate)
        self.shared = shared and self._draw(shared, (), SHARED * intermediate)
        self.statistics = torch.full((LOCAL,), 5, dtype=torch.int32, device=DEVICE)
        sizes = self.experts, 100, TOP_K, HIDDEN, intermediate, SHARED if shared else 0
        mma_type = {"bf16": "bf16xbf16", "mxfp4": "fp8xfp4"}.get(routed, "fp8xfp8")
        self.buffer = buffer or compat.get_symm_buffer_for_mega_moe(group, *sizes, mma_type=mma_type)
        self.buffer.x.view(torch.uint8).fill_(0xFF)  # Stale rows may hold anything.
        self.buffer.topk_idx.fill_(0)

    @staticmethod
    def _draw(layout, experts, width):
        seed = 2 * len(experts)
        l1 = random_weight(layout, (*experts, 2 * width, HIDDEN), True, seed)
        return l1, random_weight(layout, (*experts, HIDDEN, width), False, seed + 1)

    def batch(self, tokens, seed):
        """The first token has no expert, and some other slots are dead."""
        generator = torch.Generator(DEVICE).manual_seed(seed)
        ids = torch.randint(-1, self.experts, (tokens, TOP_K), generator=generator, device=DEVICE, dtype=torch.int32)
        ids[: min(tokens - 1, 1)] = -1
        weights = 0.25 + torch.rand(tokens, TOP_K, generator=generator, device=DEVICE)
        return random_values((tokens, HIDDEN), DEVICE, seed + 100), ids, weights

    def weights(self):
        own = slice(self.rank * LOCAL, (self.rank + 1) * LOCAL)
        return [w.stored[own] if self.form == "bf16" else tuple(part[own] for part in w.stored) for w in self.routed]

    def forward(self, x, ids, weights):
        buffer, tokens = self.buffer, len(x)
        options = {**self.options, "cumulative_local_expert_recv_stats": self.statistics, "fast_math": True}
        if self.form == "sglang":
            staged = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
            compat.mega_moe_pre_dispatch_sm90(x, ids, weights / 2, *staged, num_tokens=tokens, routed_scaling_factor=2)
            y = x.new_full((max(tokens, 1), HIDDEN), torch.nan)
            compat.fp8_mega_moe(y, *self.weights(), buffer, recipe=(128, 128, 128), **options)
            return y[:tokens]
        buffer.topk_idx[:tokens], buffer.topk_weights[:tokens] = ids, weights
        if self.form == "bf16":
            buffer.x[:tokens] = x
        else:
            is_mx = buffer.x_sf.dtype == torch.int32
            cast = compat.per_token_cast_to_fp8(x, is_mx, 32 if is_mx else 128, is_mx)
            buffer.x[:tokens], buffer.x_sf[:tokens] = cast
        if self.shared:
            options |= {"shared_l1_weights": self.shared[0].stored, "shared_l2_weights": self.shared[1].stored}
        y = torch.full_like(x, torch.nan)
        call = compat.bf16_mega_moe if self.form == "bf16" else compat.fp8_fp4_mega_moe
        call(y, *self.weights(), buffer, **options)
        return y

    def assert_right(self, y, x, ids, weights):
        """Against FP64, from the tokens as the buffer holds them."""
        if self.form != "bf16" and len(x):
            quantised = anygemm.dequantize((self.buffer.x[: len(x)], self.buffer.x_sf[: len(x)])).double()
            assert_within(quantised, x.double(), x.double().abs() / 15 + 1e-4)
            x = quantised
        terms = [
            ((weights * (ids == e)).sum(1, True), *(w.values[e] for w in self.routed)) for e in range(self.experts)
        ]
        terms += [(1, *(w.values for w in self.shared))] if self.shared else []
        exact = allowed = torch.zeros_like(y, dtype=torch.float64)
        for factor, w13, w2 in terms:
            h = self.activate(*(x.double() @ w13.T).chunk(2, -1))
            result, spread = h @ w2.T, (h.square() @ w2.square().T).sqrt()
            # Six deviations of the rounding of h: 2.8% in FP8, and 0.5% with that of gate and up in BF16.
            error = spread * (0.03 if self.form == "bf16" else 0.17) + result.abs() / 64
            exact, allowed = exact + factor * result, allowed + factor * error
        assert_within(y, exact, allowed)

    def assert_counted(self, batches):
        """`batches` are those of all ranks."""
        ids = torch.cat([ids.flatten() for _, ids, _ in batches])
        own = range(self.rank * LOCAL, (self.rank + 1) * LOCAL)
        assert self.statistics.tolist() == [5 + int((ids == expert).sum()) for expert in own]


def serve(group, form, settings, options, steps=2):
    with anygemm.override(**settings), torch.inference_mode():
        client, seen = Client(group, form, **options), []
        for step in range(steps):
            counts = COUNTS[step:] + COUNTS[:step]
            batches = [client.batch(counts[rank], 10 * step + rank) for rank in range(group.size())]
            batch = batches[client.rank]
            client.assert_right(client.forward(*batch), *batch)
            seen += batches
        client.assert_counted(seen)
        client.buffer.destroy()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_the_result_and_the_statistics(ranks, form, size):
    ranks.run(serve, form, {"strict": True}, {}, size=size)


@pytest.mark.parametrize("form", ["vllm fp8", "vllm mxfp4", "mxfp8"])
def test_the_narrowest_experts(ranks, form):
    ranks.run(serve, form, {}, {"intermediate": 128}, size=2)


@pytest.mark.parametrize("is_fp4", [False, True])
def test_hopper_reads_single_words_in_their_shuffled_rows(is_fp4):
    dtype, pairs = (torch.int8, 2) if is_fp4 else (FP8, 1)
    given = [(empty(2, n, 128 // pairs, dtype=dtype), empty(2, n, 4, dtype=torch.uint8)) for n in (256, 128)]
    laid_out = compat.transform_weights_for_mega_moe(*given)
    w13, w2, orders = functions._read_experts("test", "", laid_out, functions.FP8_FP4_LAYOUTS, (2,), 128, 128)
    x, routing = empty(9, 128, dtype=torch.bfloat16), (empty(9, 2, dtype=torch.int64), empty(9, 2))
    planned = plan(run_layer, x, w13, w2, *routing, orders=orders)
    arguments = [each for step in planned.steps for each in getattr(step, "arguments", {}).values()]
    weights = [each for each in arguments if isinstance(each, OperandArgs) and each.shuffles_scales is not None]
    assert (planned.backend, list(planned.slow_paths)) == ("hopper", [])
    assert [side.scale_run for side in weights] == [8, None]
    assert [side.scales.view.dtype for side in weights] == [torch.int32 if is_fp4 else torch.float32] * 2


@pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:])
def test_each_activation(ranks, activation):
    ranks.run(serve, "bf16", {}, {"activation": activation}, size=1)


@pytest.mark.parametrize(
    ("form", "activation"),
    [("sglang", "clamp"), ("bf16", "step"), pytest.param("vllm mxfp4", "situ", marks=pytest.mark.gpu)],
)
def test_the_portable_kernels(ranks, form, activation):
    ranks.run(serve, form, {"backend": "portable"}, {"intermediate": 128, "activation": activation}, 1, size=1)


@pytest.mark.parametrize("form", ["sglang", "vllm fp8"])
def test_deterministic_mode_which_fuses_the_activation_on_hopper(ranks, form):
    ranks.run(serve, form, {"deterministic": True}, {"activation": "step"}, size=1)


def serve_compiled(group, form):
    client = Client(group, form)
    forward, batch = torch.compile(client.forward, backend="aot_eager", fullgraph=True), client.batch(9, 0)
    client.assert_right(forward(*batch), *batch)
    client.assert_counted([batch])


@pytest.mark.parametrize("form", ["sglang", "vllm mxfp4"])
def test_torch_compile_traces_a_call(ranks, form):
    ranks.run(serve_compiled, form, size=1)


def serve_packed_scales(group):
    class OnBlackwell(compat.SymmBuffer):
        _scale_dtype = staticmethod(lambda _: torch.int32)

    buffer = OnBlackwell(group, LOCAL * group.size(), 100, TOP_K, HIDDEN, INTERMEDIATE, SHARED)
    client = Client(group, "vllm mxfp4", buffer=buffer)
    client.options = {"recipe": (1, 1, 32), "global_num_tokens": 9}
    batch = client.batch(COUNTS[client.rank], client.rank)
    client.assert_right(client.forward(*batch), *batch)


def test_tokens_with_packed_scales(ranks):
    ranks.run(serve_packed_scales, size=2)


def replay(group, form):
    client, seen = Client(group, form), []
    inputs = client.batch(COUNTS[client.rank], 0)
    client.forward(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = client.forward(*inputs)
    client.statistics.fill_(5)
    for step in range(1, 4):
        batches = [client.batch(COUNTS[rank], 10 * step + rank) for rank in range(group.size())]
        for static, new in zip(inputs, batches[client.rank], strict=True):
            static.copy_(new)
        graph.replay()
        client.assert_right(y, *inputs)
        seen += batches
    client.assert_counted(seen)
    replayed = y.clone()
    assert same_bits(client.forward(*inputs), replayed)
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "size"), [("sglang", 4), ("vllm fp8", 1), ("vllm mxfp4", 2), ("bf16", 2)])
def test_a_graph_replays_with_new_tokens_and_routing(ranks, form, size):
    torch.cuda.CUDAGraph()  # Skips the test where no capture can allocate, which the ranks would not notice.
    ranks.run(replay, form, size=size)


def describe_buffers(group):
    sizes = 2 * LOCAL, 385, TOP_K, HIDDEN, INTERMEDIATE
    wide = compat.SymmBuffer(group, *sizes, mma_type="bf16xbf16")
    assert (wide.x.dtype, wide.x_sf, wide.x.device, wide.group) == (torch.bfloat16, None, DEVICE, group)
    assert (wide.topk_idx == -1).all()
    assert wide.handle.buffer_ptrs[group.rank()] == wide.buffer.data_ptr()
    assert compat._C.get_symm_buffer_size_for_mega_moe(2, *sizes, "bf16xbf16", "swiglu", 0)[0] == wide.buffer.nbytes

    buffer = compat.mega.SymmBuffer(group, *sizes, SHARED, base=wide)
    rows = buffer.num_max_tokens_per_rank
    assert rows == 2 * compat._C.get_token_alignment_for_mega_moe()
    assert buffer.buffer is wide.buffer
    assert buffer.x.data_ptr() == wide.x.data_ptr() == wide.buffer.data_ptr()
    parts = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
    assert [(part.shape, part.dtype, part.is_contiguous()) for part in parts] == [
        ((rows, columns), dtype, True)
        for columns, dtype in ((HIDDEN, FP8), (2, torch.float32), (TOP_K, torch.int64), (TOP_K, torch.float32))
    ]
    block_m = compat.get_block_m_for_mega_moe(2, 2 * LOCAL, rows, rows, TOP_K, "fp8xfp4")
    assert buffer.shared_l1_acts_sf.shape == (-(-rows // block_m) * compat.align(block_m, 128), 2)
    with pytest.raises(anygemm.ArgumentError, match=r"base to have at least \d+ bytes"):
        compat.SymmBuffer(group, 2 * LOCAL, 4 * rows, *sizes[2:], base=wide)

    again = compat.SymmBuffer(group, *sizes, base=buffer)
    assert again._expert_group is buffer._expert_group
    wide.destroy()
    buffer.destroy()
    for survivor in (again, compat.get_symm_buffer_for_sm90_mega_moe(group, *sizes)):
        client = Client(group, "sglang", buffer=survivor)
        batch = client.batch(COUNTS[client.rank], client.rank)
        client.assert_right(client.forward(*batch), *batch)


def test_buffers_share_memory_and_outlive_their_base(ranks):
    ranks.run(describe_buffers, size=2)


def refuse(group):
    sizes = {"num_experts": LOCAL, "num_max_tokens_per_rank": 8, "num_topk": 1, "hidden": 128}
    for message, change in {
        "hidden to be a positive multiple of 128": {"hidden": 192},
        "num_topk to be an integer of 1 or more": {"num_topk": 0},
        "mma_type to be 'fp8xfp4' or": {"mma_type": "nvfp4xnvfp4"},
        "activation to be 'swiglu' or": {"activation": "swigluoai"},
        "use_fp8_dispatch": {"use_fp8_dispatch": False},
    }.items():
        with pytest.raises(anygemm.ArgumentError, match=message):
            compat.get_symm_buffer_for_mega_moe(group, **sizes | change, intermediate_hidden=128)

    client, plain, destroyed = Client(group, "vllm fp8"), Client(group, "bf16"), Client(group, "sglang").buffer
    (l1, l2), shared = client.weights(), [weight.stored for weight in client.shared]
    y = torch.ones(4, HIDDEN, dtype=torch.bfloat16, device=DEVICE)
    good = {"y": y, "l1_weights": l1, "l2_weights": l2, "sym_buffer": client.buffer}
    good |= {"shared_l1_weights": shared[0], "shared_l2_weights": shared[1]}
    good["cumulative_local_expert_recv_stats"] = client.statistics
    with pytest.raises(anygemm.ArgumentError, match="sym_buffer to have shared experts"):
        compat.fp8_fp4_mega_moe(**good | {"sym_buffer": destroyed})
    destroyed.destroy()
    for message, change in {
        "y to have at most 384 rows": {"y": y.new_ones(385, HIDDEN)},
        "y to have dtype": {"y": y.float()},
        "a destroyed one": {"sym_buffer": destroyed},
        "mma_type of sym_buffer": {"sym_buffer": plain.buffer},
        "l1_weights to be a pair": {"l1_weights": l1[0]},
        r"data of l1_weights to have shape \[2, 512, 256\]": {"l1_weights": (l1[0][:1], l1[1][:1])},
        r"scales of l2_weights to have shape \[2, 2, 2\]": {"l2_weights": (l2[0], l2[1][:, :1])},
        "scales of l2_weights to have dtype": {"l2_weights": (l2[0], l2[1].half())},
        "shared_l2_weights to be a pair": {"shared_l2_weights": None},
        r"recv_stats to have shape \[2\]": {"cumulative_local_expert_recv_stats": client.statistics[:1]},
        "x_sf is FP32": {"recipe": (1, 1, 32)},
        "activation_clamp to be None": {"activation": "situ", "activation_clamp": 1.0},
    }.items():
        with pytest.raises(anygemm.ArgumentError, match=f"fp8_fp4_mega_moe: .*{message}"):
            compat.fp8_fp4_mega_moe(**good | change)
    for option, value in (("weight_layout", "trtllm"), ("post_expert_norm_gamma", y[0])):
        with pytest.raises(anygemm.ArgumentError, match=option):
            compat.bf16_mega_moe(y, *plain.weights(), plain.buffer, **{option: value})
    assert (y == 1).all()
    assert (client.statistics == 5).all()


def test_bad_arguments_are_refused_before_anything_is_written(ranks):
    ranks.run(refuse, size=1)


def disagree(group):
    with pytest.raises(anygemm.ArgumentError, match="hidden to be the same on all ranks"):
        compat.SymmBuffer(group, 2 * LOCAL, 8, TOP_K, 128 * (1 + group.rank()), INTERMEDIATE)


def test_ranks_that_disagree_are_told(ranks):
    ranks.run(disagree, size=2)


def test_vllm_finds_the_names_by_which_it_fuses_shared_experts():
    for call in (compat.fp8_fp4_mega_moe, compat.bf16_mega_moe):
        assert {"shared_l1_weights", "shared_l2_weights"} <= set(inspect.signature(call).parameters)
    assert "num_shared_experts" in inspect.signature(compat.get_symm_buffer_for_mega_moe).parameters
