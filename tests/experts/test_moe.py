"""The whole layer, on every back end."""

import pytest
import torch

import anygemm
import planning
from anygemm.core.activations import kernel_form
from anygemm.experts.workspace import quantised_workspace_size
from anygemm.runtime.kernels import KernelCall
from layers import ACTIVATIONS, assert_layer, random_layer, run_guarded, showing_the_activation, workspace_size
from oracle import FP8, Guarded, random_pair, restride, same_bits
from planning import empty, plan


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_each_activation(device, activation):
    run_guarded(showing_the_activation(random_layer(device, tokens=5, top_k=1, experts=2)), activation)


def test_the_oracle_tells_the_activations_apart():
    layer = random_layer("cpu")
    out = anygemm.moe(*layer)
    for activation in list(ACTIVATIONS.values())[1:]:
        with pytest.raises(AssertionError, match="elements are wrong"):
            assert_layer(out, layer, activation)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_result_has_the_dtype_of_x_and_repeats(device, dtype):
    layer = random_layer(device, tokens=4)
    layer = layer._replace(x=layer.x.to(dtype))
    assert same_bits(anygemm.moe(*layer), run_guarded(layer, dtype=dtype))


@pytest.mark.parametrize("x_block", [(1, 128), (4, 128)])
def test_quantised_tokens_in_chunks(device, x_block):
    layer = random_layer(device, tokens=8, experts=2)._replace(x=random_pair((8, 160), x_block, device, 5))
    run_guarded(layer, chunk=3, x_block=x_block)
    assert plan(anygemm.moe, *layer).results[0].dtype == torch.bfloat16


@pytest.mark.parametrize(("hidden", "intermediate"), [(96, 200), (200, 96), (3584, 128)])
def test_odd_widths(device, hidden, intermediate):
    run_guarded(random_layer(device, tokens=3, experts=1, hidden=hidden, intermediate=intermediate))


def test_fine_scale_blocks_at_odd_widths(device):
    run_guarded(random_layer(device, tokens=3, experts=2, hidden=24, intermediate=24, block=(1, 8)), block=(1, 8))


def test_dead_repeated_and_garbage_ids(device):
    ids = [[-1, -1, -1], [2, 2, 2], [0, -1, 3], [4, -2, 2**32 + 1], [-(2**63), 2**63 - 1, 0]]
    layer = random_layer(device, tokens=5, top_k=3)._replace(topk_ids=torch.tensor(ids, device=device))
    layer.topk_weights[(layer.topk_ids < 0) | (layer.topk_ids > 3)] = torch.nan
    layer.x[0] = 0
    assert (run_guarded(layer)[[0, 3]] == 0).all()


def test_a_nan_token_stays_in_its_row(device):
    layer = random_layer(device, tokens=4, experts=1)
    clean = anygemm.moe(*layer)
    layer.x[1, 7] = torch.nan
    out = anygemm.moe(*layer)
    assert out[1].isnan().all()
    assert same_bits(out[[0, 2, 3]], clean[[0, 2, 3]])


def test_an_expert_map_with_garbage(device):
    expert_map = torch.tensor([-1, 2, -1, 0, 3, 2**31 - 1, -7, 1], dtype=torch.int32, device=device)
    ids = torch.tensor([[1, 3], [0, 2], [7, -1], [4, 5], [6, 8], [7, 1]], dtype=torch.int32, device=device)
    run_guarded(random_layer(device, tokens=6, experts=3)._replace(topk_ids=ids, expert_map=expert_map))


@pytest.mark.parametrize(("top_k", "hidden"), [(3, 160), (11, 2064)])
def test_a_rank_with_few_of_the_experts(device, top_k, hidden):
    """The first token has no slot here, and the second only its last."""
    layer = random_layer(device, tokens=5, top_k=top_k, experts=2, hidden=hidden, intermediate=32)
    expert_map = torch.tensor([-1, -1, -1, 1, -1, -1, 0, -1], dtype=torch.int32, device=device)
    ids = torch.arange(5 * top_k, device=device).view(5, top_k) % 8
    ids[:2], ids[1, -1] = 4, 6
    run_guarded(layer._replace(topk_ids=ids, expert_map=expert_map))


def test_all_slots_on_one_expert_with_a_large_top_k(device):
    layer = random_layer(device, tokens=4, top_k=19)
    run_guarded(layer._replace(topk_ids=torch.full_like(layer.topk_ids, 3)))


def test_routing_in_two_launches(device, monkeypatch):
    monkeypatch.setattr("anygemm.experts.backends.portable.routing.ONE_LAUNCH_SLOTS", 128)
    run_guarded(random_layer(device, tokens=3, top_k=43))


def test_more_than_a_thousand_experts(device):
    layer = random_layer(device, tokens=3, experts=1100, hidden=32, intermediate=16)
    run_guarded(layer._replace(topk_ids=torch.tensor([[1099, 0], [1024, 1099], [1100, 513]], device=device)))


@pytest.mark.parametrize("axis", ["tokens", "top_k", "experts", "hidden", "intermediate"])
def test_empty_axes(device, axis):
    layer = random_layer(device, **{axis: 0})
    out = anygemm.moe(*layer, workspace=torch.empty(workspace_size(layer), dtype=torch.uint8, device=device))
    assert same_bits(out, torch.zeros_like(layer.x))


def test_leading_axes_and_strides(device):
    layer = random_layer(device, tokens=6, experts=2)
    x, ids, weights = restride(layer.x, "padded rows"), *(restride(part, "columns") for part in layer[3:5])
    out = Guarded((2, 3, 160), torch.bfloat16, device, (160, 320, 1))
    x, ids, weights = (part.unflatten(0, (2, 3)) for part in (x, ids, weights.double()))
    anygemm.moe(x, layer.w13, layer.w2, ids, weights, out=out.tensor)
    out.check()
    assert_layer(out.tensor.flatten(0, 1), layer)


def test_deterministic_bits_do_not_depend_on_chunks_batch_or_sms(device):
    layer = random_layer(device, tokens=7, experts=2)
    with anygemm.override(deterministic=True):
        whole = run_guarded(layer)
        with anygemm.override(num_sms=1):
            assert same_bits(run_guarded(layer, chunk=3), whole)
        alone = anygemm.moe(layer.x[4], layer.w13, layer.w2, layer.topk_ids[4], layer.topk_weights[4])
    assert same_bits(alone, whole[4])


def plan_layer(tokens, scale_dtype=torch.float32, hidden=7168, intermediate=2048, **options):
    w13, w2 = (
        (empty(32, n, k, dtype=FP8), empty(32, -(-n // 128), -(-k // 128), dtype=scale_dtype))
        for n, k in [(2 * intermediate, hidden), (hidden, intermediate)]
    )
    x, ids = empty(tokens, hidden, dtype=torch.bfloat16), empty(tokens, 8, dtype=torch.int64)
    return plan(anygemm.moe, x, w13, w2, ids, empty(tokens, 8), empty(256, dtype=torch.int32), **options)


def kernels(planned):
    return [step.name for step in planned.steps if isinstance(step, KernelCall)]


@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_a_long_prompt_stays_within_the_bound_and_prepares_weights_once(target):
    planned = plan_layer(100_000, torch.float8_e8m0fnu, target=target)
    (memory,) = [view for view in planned.buffers if view.dtype == torch.uint8]
    assert memory.numel <= anygemm.moe_workspace_size(100_000, 8, 32, 7168, 2048) == 2**31
    assert len(planned.buffers) == 4  # With the result, and the widened scales of both weights.
    assert kernels(planned).count("widen_ue8m0") == 2
    assert kernels(planned).count("sum_slots") > 1


def test_odd_weights_are_copied_once_and_the_activation_never():
    workspace = empty(quantised_workspace_size(5, 8, 32, 256, 200), dtype=torch.uint8)
    names = kernels(plan_layer(20, hidden=256, intermediate=200, workspace=workspace, target="sm120"))
    assert (names.count("copy_matrix"), names.count("sum_slots")) == (1, 4)


def test_decode_takes_five_launches_when_fused():
    assert len(plan_layer(8, changes={"deterministic": True}).steps) == 5


def test_the_workspace_grows_with_the_tokens_and_always_fits_one():
    sizes = [anygemm.moe_workspace_size(tokens, 8, 64, 2048, 768) for tokens in (0, 1, 2, 256, 257, 10**4, 10**9)]
    assert sizes == sorted(set(sizes))
    assert (sizes[0], sizes[-1]) == (0, 2**31)
    assert anygemm.moe_workspace_size(9, 8, 64, 2**24, 768) == anygemm.moe_workspace_size(1, 8, 64, 2**24, 768) > 2**31
    with pytest.raises(anygemm.ArgumentError, match="top_k to be an integer"):
        anygemm.moe_workspace_size(1, -8, 64, 2048, 768)


def scratch(size):
    return torch.empty(size, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: {"group": object()}, "group to be None or an ExpertGroup"),
        (lambda layer: {"activation": "silu"}, "activation to be a SwiGLU, SiTU, GeGLU or Ungated"),
        (lambda layer: {"activation": ["silu"]}, "activation to be a SwiGLU, SiTU, GeGLU or Ungated"),
        (lambda layer: {"x": layer.x[:, :128]}, "x to have 160 columns"),
        (lambda layer: {"x": layer.x.to(FP8)}, "x, unless it is a pair"),
        (lambda layer: {"w13": layer.w13[0]}, "w13 to be a pair"),
        (lambda layer: {"w13": [part[0] for part in layer.w13]}, r"w13 to have shape \[local experts, 2I, H\]"),
        (lambda layer: {"w2": [part[:2] for part in layer.w2]}, r"w2 to have shape \[4, 160, 128\].*got shape \[2, "),
        (lambda layer: {"topk_ids": layer.topk_ids[:3]}, r"topk_ids to have shape \[9, top-k\]"),
        (lambda layer: {"topk_ids": layer.topk_weights}, "topk_ids to have dtype"),
        (lambda layer: {"topk_weights": layer.topk_weights[:, :1]}, r"topk_weights to have shape \[9, 2\]"),
        (lambda layer: {"topk_weights": layer.topk_ids}, "topk_weights to have dtype"),
        (lambda layer: {"expert_map": layer.topk_ids}, "expert_map to have 1 dimension"),
        (lambda layer: {"out": torch.empty(9, 128)}, r"out to have shape \[9, 160\]"),
        (lambda layer: {"workspace": scratch(workspace_size(layer, 1) - 1)}, r"workspace to have at least \d+ bytes"),
        (lambda layer: {"workspace": scratch(10**6)[1:]}, "workspace to start on a multiple of 16"),
        (lambda layer: {"workspace": scratch(10**6)[::2]}, "workspace to be contiguous"),
        (lambda layer: {"workspace": torch.empty(10**6)}, "workspace to have dtype torch.uint8"),
        (lambda layer: random_layer("cpu", experts=4097, hidden=1, intermediate=1)._asdict(), "at most 4096"),
    ],
)
def test_refusals(change, message):
    layer = random_layer("cpu")
    with pytest.raises(anygemm.ArgumentError, match=message):
        anygemm.moe(**layer._asdict() | change(layer))


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_many_rows_an_expert(device, activation):
    layer = random_layer(device, tokens=600, experts=8, hidden=400, intermediate=256)
    with anygemm.override(deterministic=True):  # On Hopper, this always fuses the activation into the first GEMM.
        assert same_bits(run_guarded(layer, activation), run_guarded(layer, activation, chunk=250))
        run_guarded(showing_the_activation(layer), activation)


@pytest.mark.gpu
@pytest.mark.parametrize("x_block", [None, (1, 128), (4, 128)])
def test_wide_busy_experts_get_the_same_bits_from_sorted_rows_as_from_gathered_ones(card, x_block):
    layer = random_layer("cuda", tokens=1000, experts=3, hidden=2064, intermediate=768)
    layer = layer._replace(expert_map=torch.tensor([2, -1, 0], device="cuda"))
    blocks = {"x_block": x_block} if x_block else {}
    if x_block:
        layer = layer._replace(x=random_pair((1000, 2064), x_block, "cuda", 5))
    assert ("spread_tokens" in kernels(plan(anygemm.moe, *layer))) == (x_block != (4, 128))
    with anygemm.override(deterministic=True):
        whole = run_guarded(layer, **blocks)
        assert same_bits(whole, run_guarded(layer, chunk=400, **blocks))
        assert same_bits(whole, run_guarded(layer, chunk=60, **blocks))  # With so few rows, they are gathered.


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 150])
def test_few_rows_an_expert(device, tokens):
    run_guarded(random_layer(device, tokens=tokens, experts=24, hidden=1040, intermediate=144))


@pytest.mark.gpu
@pytest.mark.parametrize("pdl", [False, True])
@pytest.mark.parametrize("tokens", [9, 1200])
def test_a_graph_follows_new_routing(kernel_device, tokens, pdl):
    layer = random_layer(kernel_device, tokens)
    graph = torch.cuda.CUDAGraph()
    with anygemm.override(pdl=pdl):
        out = run_guarded(layer)
        with torch.cuda.graph(graph):
            anygemm.moe(*layer, out=out)
    for ids in (layer.topk_ids - 1, torch.full_like(layer.topk_ids, 2), torch.full_like(layer.topk_ids, -1)):
        layer.topk_ids.copy_(ids)
        layer.x.copy_(layer.x.roll(1, 0))
        out.fill_(torch.nan)
        graph.replay()
        assert_layer(out, layer)


@pytest.mark.gpu
@pytest.mark.parametrize("pdl", [None, True])
@pytest.mark.parametrize(("tokens", "chunk"), [(12, 12), (40, 40), (40, 14), (300, 300), (1200, 1200)])
def test_overlapping_kernels_give_the_bits_of_serial_ones(kernel_device, tokens, chunk, pdl):
    """Each layer has other routing in the same workspace, and every third has no live slot."""
    layer = random_layer(kernel_device, tokens, top_k=4, experts=64, hidden=1024, intermediate=384)
    workspace = torch.empty(workspace_size(layer, chunk), dtype=torch.uint8, device=kernel_device)
    routings = [layer.topk_ids * (step + 1) % (64 - step) - 64 * (step % 3 == 2) for step in range(12)]

    def chain():
        x, results = layer.x, []
        for ids in routings:
            results.append(anygemm.moe(x, layer.w13, layer.w2, ids, layer.topk_weights, workspace=workspace))
            x = results[-1] if len(results) % 3 == 1 else layer.x
        return torch.stack(results)

    with anygemm.override(pdl=False):
        expected, graph = chain(), torch.cuda.CUDAGraph()
    with anygemm.override(pdl=pdl):
        assert same_bits(chain(), expected)
        with torch.cuda.graph(graph):
            actual = chain()
    for _ in range(100):
        graph.replay()
        assert same_bits(actual, expected)


@pytest.mark.parametrize(
    ("pdl", "target", "first", "others"),
    [
        (None, "sm90", False, True),
        (True, "sm90", True, True),
        (False, "sm90", False, False),
        (True, "sm89", False, False),
    ],
)
def test_which_kernels_start_early(pdl, target, first, others):
    layer = random_layer("cpu", tokens=40)
    starts = [step.starts_early for step in plan(anygemm.moe, *layer, target=target, changes={"pdl": pdl}).steps]
    assert len(starts) >= 4
    assert starts == [first] + [others] * (len(starts) - 1)


@pytest.mark.parametrize("target", ["sm90", "sm80"])
@pytest.mark.parametrize("block", [128, 8])
def test_chunks_do_not_repeat_the_copies_of_odd_operands(target, block):
    w13, w2 = (
        [part.repeat(8, 1, 1) for part in planning.pair(*shape, (128, block))] for shape in ((512, 2052), (2052, 256))
    )
    x, routing = (
        planning.pair(4096, 2052, (1, 128)),
        (planning.empty(4096, 2, dtype=torch.int32), planning.empty(4096, 2)),
    )

    def buffers(workspace_bytes):
        workspace = planning.empty(workspace_bytes, dtype=torch.uint8)
        plan = planning.plan(anygemm.moe, x, w13, w2, *routing, workspace=workspace, target=target)
        return [view.shape for view in plan.buffers]

    assert buffers(1 << 22) == buffers(1 << 30)


def test_activation_values_must_fit_fp32_and_a_larger_clamp_is_none():
    with pytest.raises(anygemm.ArgumentError, match="alpha to be a number that is finite in FP32"):
        anygemm.SwiGLU(alpha=1e39)
    assert kernel_form(anygemm.SwiGLU(clamp=1e300))[3] == torch.inf
