"""The native functions on the very tensors that compressed-tensors stores, for weights and for tokens."""

import pytest
import torch

import anygemm
from compressed import compress
from gradients import relative_error
from oracle import FP8, assert_plain_product, random_values

FP4, UE8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
PRESETS = ["FP8", "FP8_DYNAMIC", "MXFP8", "NVFP4", "MXFP4"]  # The first two are per-tensor and per-channel.
EXPERTS, HIDDEN, INTERMEDIATE = 3, 320, 192


def stored(preset, shape, device, seed=0, gain=1 / 16):
    """An operand and its values. Matrices are quantised one by one, and stacked as an engine's loader would."""
    matrices = random_values(shape, "cpu", seed).view(-1, *shape[-2:]) * gain
    values, tensors, _ = compress({f"{e}.weight": each * (1 + e / 4) for e, each in enumerate(matrices)}, preset)

    def joined(end):
        parts = [each for name, each in tensors.items() if name.endswith(end)]
        return (torch.stack(parts) if len(shape) == 3 else parts[0]).to(device)

    pair = joined(("weight", "weight_packed")), joined("weight_scale")
    if preset == "NVFP4":
        pair = anygemm.prepare(pair, anygemm.Format(FP4, FP8, (1, 16), 1 / joined("weight_global_scale")))
    return pair, torch.stack(list(values.values())).view(shape).to(device)


def assert_same_values(pair, values):
    torch.testing.assert_close(anygemm.dequantize(pair), values, rtol=2**-21, atol=0)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("shape", [(72, HIDDEN), (EXPERTS, 72, HIDDEN)], ids=str)
def test_dequantize_prepare_and_shard(device, preset, shape):
    weight, values = stored(preset, shape, device)
    for pair in (weight, anygemm.prepare(weight)):
        assert_same_values(pair, values)
        assert_same_values(anygemm.shard(pair, 1, 2, dim=-1), values[..., HIDDEN // 2 :])
        assert_same_values(anygemm.shard(pair, 1, 3, dim=-2, parts=2), values[..., [*range(12, 24), *range(48, 60)], :])
    if len(shape) == 3:
        assert_same_values(anygemm.shard(weight, 2, 3, dim=0), values[2:])


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("tokens", ["own", "FP8_DYNAMIC", "float"])
def test_linear(device, preset, tokens):
    weight, values = stored(preset, (72, HIDDEN), device)
    x, x_values = stored(preset if tokens == "own" else "FP8_DYNAMIC", (20, HIDDEN), device, 1, 1)
    if tokens == "float":
        assert relative_error(anygemm.linear(x_values.bfloat16(), weight), x_values @ values.T) < 0.04
    else:
        assert_plain_product(anygemm.linear(x, weight), x_values, values)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("tokens", ["own", "FP8_DYNAMIC"])
def test_grouped_linear(device, preset, tokens):
    weight, values = stored(preset, (EXPERTS, 72, HIDDEN), device)
    preset, counts = preset if tokens == "own" else tokens, torch.full((EXPERTS,), 16, device=device).int()
    x, x_values = stored(preset, (EXPERTS, 16, HIDDEN), device, 1, 1)
    assert_plain_product(anygemm.grouped_linear(x, weight, counts=counts), x_values, values)
    x, x_values = stored(preset, (EXPERTS * 16, HIDDEN), device, 1, 1)
    out = anygemm.grouped_linear(x, weight, ends=counts.cumsum(0).int(), alignment=16)
    assert_plain_product(out.view(EXPERTS, 16, -1), x_values.view(EXPERTS, 16, -1), values)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(("tokens", "count"), [("own", 20), ("float", 20), ("float", 1)])
def test_moe(device, preset, tokens, count):
    w13, up = stored(preset, (EXPERTS, 2 * INTERMEDIATE, HIDDEN), device)
    w2, down = stored(preset, (EXPERTS, HIDDEN, INTERMEDIATE), device, 1)
    x, x_values = stored(preset, (count, HIDDEN), device, 2, 1)
    ids = (torch.arange(count, device=device)[:, None] + torch.arange(2, device=device)) % EXPERTS
    weights = random_values((count, 2), device).float().sigmoid()
    gates, ups = torch.einsum("th,tsnh->tsn", x_values, up[ids]).chunk(2, -1)
    exact = torch.einsum("ts,tsi,tshi->th", weights, torch.nn.functional.silu(gates) * ups, down[ids])
    out = anygemm.moe(x if tokens == "own" else x_values.bfloat16(), w13, w2, ids, weights)
    assert relative_error(out, exact) < 0.07  # Rounding the tokens and the activation to FP8 gives about 0.05.


@pytest.mark.parametrize(
    ("preset", "options"), [("MXFP8", {"block": (1, 32), "scale_dtype": UE8M0}), ("MXFP4", {"dtype": FP4})]
)
def test_quantize_loses_about_as_much_in_mx_formats(device, preset, options):
    """compressed-tensors gives some MXFP4 blocks half our scale and clips them, which loses 3% less."""
    weight = random_values((96, 512), device).float() / 16
    theirs, ours = stored(preset, (96, 512), device)[1], anygemm.dequantize(anygemm.quantize(weight, **options))
    assert relative_error(ours, weight) < 1.05 * relative_error(theirs, weight)
