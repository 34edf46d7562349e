"""`route` against float64, on every back end."""

import math

import pytest
import torch

import anygemm
from oracle import assert_within, random_values, restride, same_bits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DEEPSEEK = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "renormalize": True, "scale": 2.5}
# The experts, top-k, the logits' dtype, the bias's, and the other options.
ROUTERS = {
    "Qwen3": (128, 8, BF16, None, {"renormalize": True}),
    "DeepSeek-V3": (256, 8, FP32, FP32, DEEPSEEK),
    "DeepSeek-V2": (160, 6, BF16, None, {"groups": 8, "top_groups": 3, "scale": 16}),
    "Kimi K2": (384, 8, BF16, BF16, DEEPSEEK | {"groups": 1, "top_groups": 1}),
    "softmax in FP32": (60, 4, FP32, None, {}),
    "softmax with a bias": (35, 10, FP16, FP32, {"groups": 7, "top_groups": 2, "renormalize": True}),
    "every expert": (5, 5, FP16, None, {"scoring": "sigmoid"}),
    "groups of one": (3, 2, FP32, FP32, {"groups": 3, "top_groups": 2}),
    "one expert": (1, 1, BF16, None, {}),
    "several warps": (1100, 3, BF16, None, {"renormalize": True}),
}
routers = pytest.mark.parametrize(("experts", "top_k", "dtype", "bias_dtype", "options"), ROUTERS.values(), ids=ROUTERS)


def best(values, among, count):
    return sorted(among, key=lambda i: (0, 0, i) if math.isnan(values[i]) else (1, -values[i], i))[:count]


def assert_routes(logits, top_k, **options):
    ids, weights = anygemm.route(logits, top_k, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, FP32)
    values, bias, groups = logits.double(), options.get("bias"), options.get("groups", 1)
    scores = values.sigmoid() if options.get("scoring") == "sigmoid" else values.softmax(-1)
    expected, size = [], logits.shape[1] // groups
    for row in (values if bias is None else scores + bias).tolist():
        members = [range(group * size, (group + 1) * size) for group in range(groups)]
        merits = [sum(row[i] for i in best(row, each, 1 if bias is None else 2)) for each in members]
        kept = best(merits, range(groups), options.get("top_groups", 1))
        expected.append(best(row, [i for group in kept for i in members[group]], top_k))
    assert ids.tolist() == expected
    exact = scores.gather(1, ids.long())
    if options.get("renormalize"):
        exact /= exact.sum(1, keepdim=True) + 1e-20
    exact *= options.get("scale", 1)
    assert torch.equal(weights.isnan(), exact.isnan())
    assert_within(weights.nan_to_num(), exact.nan_to_num(), exact.nan_to_num().abs() * 1e-5 + 1e-30)


def random_logits(shape, device, dtype=FP32, seed=0):
    """The same on every device, so that no GPU meets a near tie that the CPU has not."""
    return random_values(shape, "cpu", seed, FP32).to(device, dtype)


@routers
def test_routers_of_real_models_and_odd_ones(device, experts, top_k, dtype, bias_dtype, options):
    logits, bias = random_logits((9, experts), device, dtype), random_logits((experts,), device, seed=1) / 20
    logits[0] -= 5  # Negative numbers order differently as bits.
    logits[1] *= 4
    assert_routes(logits, top_k, bias=bias_dtype and bias.to(bias_dtype), **options)


@routers
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, from NumPy.
def test_ties_and_logits_that_are_not_finite(device, experts, top_k, dtype, bias_dtype, options):
    logits = random_logits((11, experts), device, dtype).round().clamp(-1, 1)  # It has both zeros.
    for row, value in enumerate((0.0, math.nan, math.inf, -math.inf)):
        logits[row], logits[4 + row, experts // 2 :: 7] = value, value
    logits[8, 1::2] = 0
    logits[8] *= 0
    logits[9, -1:].view(torch.int32 if dtype == FP32 else torch.int16).fill_(-1)  # A NaN with its sign set.
    bias = bias_dtype and torch.zeros(experts, dtype=bias_dtype, device=device)
    assert_routes(logits, top_k, bias=bias, **options)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_the_last_bit_of_a_logit_decides(device, dtype):
    logits = torch.tensor([[1.0], [-2.0]], dtype=dtype, device=device).repeat(1, 128)
    logits[:, -1] += torch.finfo(dtype).eps
    assert anygemm.route(logits, 2)[0].tolist() == [[127, 0]] * 2


def test_padding_gets_no_expert(device):
    logits, is_padding = random_logits((2, 3, 16), device), torch.arange(12, device=device).view(2, 6)[:, ::2] % 4 == 0
    ids, weights = anygemm.route(logits, 3)
    found = anygemm.route(logits.masked_fill(is_padding[..., None], math.nan), 3, is_padding=is_padding)
    assert same_bits(found[0], ids.masked_fill(is_padding[..., None], -1))
    assert same_bits(found[1], weights.masked_fill(is_padding[..., None], 0))


def test_any_strides_and_number_of_tokens(device):
    logits, bias = random_logits((5, 24), device), random_logits((48,), device, seed=1)[::2]
    with anygemm.override(num_sms=2):  # So that a CTA takes several tokens.
        assert_routes(restride(logits, "columns"), 3, bias=bias)
    ids = anygemm.route(logits, 3)[0]
    assert torch.equal(anygemm.route(logits[2], 3, is_padding=torch.tensor(False, device=device))[0], ids[2])
    assert [result.shape for result in anygemm.route(logits[:0], 3)] == [(0, 3)] * 2


@pytest.mark.gpu
def test_a_prompt_and_the_most_experts():
    assert_routes(random_logits((5000, 128), "cuda", BF16), 8, renormalize=True)
    assert_routes(random_logits((3, 16384), "cuda", BF16), 40)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"logits": torch.ones(2, 8, dtype=torch.int32)}, "logits to have dtype"),
        ({"logits": torch.ones(())}, "logits to have from 1 to 16384 experts"),
        ({"logits": torch.ones(2, 16385)}, "logits to have from 1 to 16384 experts"),
        ({"top_k": 0}, "top_k to be an integer of 1 or more"),
        ({"top_k": 9}, "top_k to be at most the 8 experts"),
        ({"top_k": 3, "groups": 4, "top_groups": 1}, "top_k to be at most the 2 experts"),
        ({"scoring": "tanh"}, "scoring to be 'softmax' or 'sigmoid'"),
        ({"bias": torch.ones(7)}, r"bias to have shape \[8\]"),
        ({"groups": 3, "top_groups": 1}, "groups to divide the 8 experts"),
        ({"groups": 2}, "top_groups to be an integer"),
        ({"groups": 2, "top_groups": 3}, "top_groups to be at most groups"),
        ({"renormalize": "no"}, "renormalize to be True or False"),
        ({"scale": math.inf}, "scale to be a number that is finite"),
        ({"is_padding": torch.ones(2)}, "is_padding to have dtype torch.bool"),
        ({"is_padding": torch.ones(3, dtype=torch.bool)}, r"is_padding to have shape \[2\]"),
    ],
)
def test_bad_arguments_are_named(change, words):
    with pytest.raises(anygemm.ArgumentError, match=words):
        anygemm.route(**{"logits": torch.ones(2, 8), "top_k": 2} | change)
