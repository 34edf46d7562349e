"""`nn.Linear` and its checkpoints."""

import copy
import io
from pathlib import Path

import pytest
import torch

import anygemm
from anygemm import nn
from anygemm.core import settings
from gradients import randn
from oracle import FP8, exact_values, random_pair, same_bits

N, K = 200, 144
# Layers of 4 rows as release 0.1.0 saved them, each with an input and the result that it gave on the CPU.
RELEASED = torch.load(Path(__file__).with_name("checkpoints_0.1.0.pt"))


def checkpoint(block=(128, 128), scale_dtype=torch.float32, device="cpu"):
    data, scales = random_pair((N, K), block, device, power_of_two=scale_dtype == torch.float8_e8m0fnu)
    bias = randn(N, device=device, dtype=torch.bfloat16)
    return {"weight": data, "weight_scale_inv": scales.to(scale_dtype), "bias": bias}


def loaded(state, **options):
    layer = nn.Linear(K, N, dtype=torch.bfloat16, **options)
    layer.load_state_dict(state)
    return layer


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(same_bits(actual[name], expected[name]) for name in expected)


def test_a_checkpoint_gives_what_linear_gives(device):
    state, x = checkpoint(device=device), randn(2, 3, K, device=device, dtype=torch.bfloat16)
    layer = loaded({name: tensor.cpu() for name, tensor in state.items()}).to(device, torch.bfloat16)
    assert same_bits(layer(x).detach(), anygemm.linear(x, (state["weight"], state["weight_scale_inv"]), state["bias"]))


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_a_model_is_built_and_loaded_on_the_cpu_whichever_back_end_is_forced(backend, monkeypatch):
    state, plain = checkpoint(), torch.nn.Linear(K, N)
    pair = anygemm.quantize(plain.weight, (128, 128))
    values = anygemm.dequantize((state["weight"], state["weight_scale_inv"]), torch.bfloat16)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("ANYGEMM_BACKEND", backend)
    assert same_bits(loaded(plain.state_dict()).weight, pair.data)
    assert same_bits(loaded(state, trainable=True).weight.detach(), values)
    assert same_bits(nn.convert(plain).weight, pair.data)
    assert nn.Linear(K, N, weight_dtype=torch.float4_e2m1fn_x2).weight.shape == (N, K // 2)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("block", [(128, 128), (32, 64)])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_a_checkpoint_is_saved_as_it_was_loaded(assign, block, scale_dtype):
    state = checkpoint(block, scale_dtype)
    layer = nn.Linear(K, N, device="meta" if assign else "cpu", dtype=torch.bfloat16, block=block)
    layer.load_state_dict(state, assign=assign)
    assert same_bits(layer.weight_scale_inv, state["weight_scale_inv"].float())
    assert [parameter.requires_grad for parameter in layer.parameters()] == [False, True, False]
    assert_same_state(layer.state_dict(), checkpoint(block, scale_dtype))


@pytest.mark.parametrize("case", RELEASED.values(), ids=RELEASED)
def test_a_checkpoint_of_an_earlier_release_gives_the_same_numbers(case):
    layer = nn.Linear(case["in_features"], 4, **case["options"])
    layer.load_state_dict(case["state"])
    torch.testing.assert_close(layer(case["x"].float()), case["y"])
    assert_same_state(layer.state_dict(), case["state"])


def test_scales_that_no_longer_fit_their_checkpoints_dtype_are_saved_in_fp32():
    layer = loaded(checkpoint(scale_dtype=torch.bfloat16))
    layer.weight_scale_inv.mul_(1.001)
    assert same_bits(layer.state_dict()["weight_scale_inv"], layer.weight_scale_inv)


def test_shards_may_part_a_weight_from_its_scales():
    state, layer = checkpoint(), nn.Linear(K, N, device="meta", dtype=torch.bfloat16).to_empty(device="cpu")
    for name in state:
        assert set(layer.load_state_dict({name: state[name]}, strict=False).missing_keys) == state.keys() - {name}
    assert_same_state(layer.state_dict(), state)


@pytest.mark.parametrize("assign", [False, True])
def test_a_float_checkpoint_is_quantised_and_a_trainable_layer_dequantises(assign):
    weight, frozen = randn(N, K), nn.Linear(K, N, bias=False)
    frozen.load_state_dict({"weight": weight}, assign=assign)
    pair = anygemm.quantize(weight, (128, 128))
    assert_same_state(frozen.state_dict(), {"weight": pair.data, "weight_scale_inv": pair.scales})
    trainable = nn.Linear(K, N, bias=False, device="meta" if assign else "cpu", trainable=True)
    trainable.load_state_dict(frozen.state_dict(), assign=assign)
    assert_same_state(trainable.state_dict(), {"weight": exact_values(pair, (128, 128)).float()})
    assert trainable.weight.requires_grad


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda model: model.half(), torch.float16),
        (lambda model: model.float().bfloat16(), torch.bfloat16),
        (lambda model: model.to("cpu", torch.float16), torch.float16),
        (lambda model: model.type(torch.float32), torch.float32),
    ],
)
def test_a_cast_changes_only_the_bias(cast, dtype):
    state = checkpoint()
    layer = cast(torch.nn.Sequential(loaded(state)))[0]
    assert_same_state(layer.state_dict(), state | {"bias": state["bias"].to(dtype)})
    assert layer.to("meta", dtype).weight.is_meta
    assert (layer.weight.dtype, layer.weight_scale_inv.dtype) == (FP8, torch.float32)


def test_copies_and_pickles_keep_everything():
    state, file = checkpoint((64, 64), torch.bfloat16), io.BytesIO()
    layer = loaded(state, block=(64, 64))
    torch.save(layer, file)
    for twin in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same_state(twin.state_dict(), state)
        assert "block=(64, 64), trainable=False" in repr(twin)


@pytest.mark.parametrize("trainable", [False, True])
def test_layers_start_and_reset_as_torchs_do(trainable):
    def seeded(function):
        torch.manual_seed(0)
        return function()

    expected, layer = nn.Linear(K, N, trainable=trainable), nn.Linear(K, N, trainable=trainable)
    expected.load_state_dict(seeded(lambda: torch.nn.Linear(K, N)).state_dict())
    assert_same_state(seeded(lambda: nn.Linear(K, N, trainable=trainable)).state_dict(), expected.state_dict())
    seeded(layer.reset_parameters)
    assert_same_state(layer.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("changes", "trainable", "message"),
    [
        ({"weight_scale_inv": torch.ones(4, 3)}, False, r"shape \[2, 2\] for block=\(128, 128\), got \[4, 3\]"),
        ({"weight_scale_inv": torch.ones(2, 2, dtype=torch.int8)}, False, "weight_scale_inv to have dtype"),
        ({"weight": torch.ones(N, K).to(torch.float8_e5m2)}, False, "weight to have dtype torch.float8_e4m3fn"),
        ({"weight": torch.ones(N, K)}, False, "weight to have dtype torch.float8_e4m3fn"),
        ({"weight": torch.ones(K, N).to(FP8)}, False, r"weight to have shape \[200, 144\]"),
        ({"weight_scale_inv": None}, True, "come together"),
        ({"weight": None}, True, "come together"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(changes, trainable, message):
    layer = nn.Linear(K, N, trainable=trainable)
    before = copy.deepcopy(layer.state_dict())
    state = {name: tensor for name, tensor in (checkpoint() | changes).items() if tensor is not None}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_same_state(layer.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"block": (100, 128)}, "block"), ({"dtype": FP8}, "dtype"), ({"in_features": -1}, "in_features")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        nn.Linear(**{"in_features": K, "out_features": N} | options)


@pytest.mark.parametrize("trainable", [False, True])
def test_a_bad_bias_leaves_the_weight_as_it_was(trainable):
    layer = nn.Linear(K, N, trainable=trainable)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=rf"bias to have shape \[{N}\]"):
        layer.load_state_dict(checkpoint() | {"bias": torch.zeros(N + 1)})
    assert all(same_bits(tensor, before[name]) for name, tensor in layer.state_dict().items())


@pytest.mark.parametrize("trainable", [False, True])
def test_compile_mode_does_not_reach_the_weights(trainable):
    state = torch.nn.Linear(K, N).state_dict() if not trainable else checkpoint()
    with settings.scoped(compile_only=True):
        layer = loaded(state, trainable=trainable)
    assert same_bits(layer.weight, loaded(state, trainable=trainable).weight)


@pytest.mark.parametrize("autocasts", [False, True])
def test_inference_takes_a_shortcut_to_the_same_bits(autocasts):
    layer, x = nn.Linear(64, 48), torch.randn(3, 5, 64)
    for tokens in (x, x.transpose(0, 1), x[0, 0], x[:0]):
        with torch.autocast("cpu", enabled=autocasts):
            expected = layer(tokens).detach()
            with torch.no_grad():
                assert same_bits(layer(tokens), expected)
    with torch.no_grad(), pytest.raises(anygemm.ArgumentError, match="x to have 64 columns"):
        layer(x[..., :32].contiguous())


def test_a_property_that_a_subclass_puts_before_a_parameter_is_used():
    """As torchtitan's SimpleFSDP gathers its shards."""
    layer, x = nn.Linear(K, N, trainable=True), randn(4, K)
    expected = nn.linear(x, 2 * layer.weight, layer.bias)
    doubled = property(lambda self: 2 * self._parameters["weight"])
    layer.__class__ = type("Doubled", (nn.Linear,), {"weight": doubled})
    assert same_bits(layer(x).detach(), expected.detach())
