"""A frozen weight and its scales that arrive apart."""

import copy
import io
import itertools

import pytest
import torch
from torch.nn import Parameter, Sequential

import anygemm
from anygemm import nn
from gradients import randn
from oracle import FP8, same_bits

WEIGHT, SCALES = "weight", "weight_scale_inv"
FORMATS = [FP8, torch.float4_e2m1fn_x2]
ORDERS = [(WEIGHT, SCALES), (SCALES, WEIGHT)]
X = randn(3, 64)


def blank(weight_dtype=FP8, device="cpu"):
    return nn.Linear(64, 16, bias=False, device=device, weight_dtype=weight_dtype)


def trained(weight_dtype=FP8):
    layer = blank(weight_dtype)
    layer.load_state_dict({WEIGHT: randn(16, 64, seed=1)})
    return layer


def load(layer, name, tensor):
    layer.load_state_dict({name: tensor}, strict=False)


def assign(layer, name, tensor):
    layer.load_state_dict({name: tensor}, strict=False, assign=True)


def replace(layer, name, tensor):
    """As accelerate does."""
    layer._parameters[name] = Parameter(tensor, requires_grad=False)


def copy_into_parameter(layer, name, tensor):
    layer.get_parameter(name).copy_(tensor)


def copy_into_state_dict(layer, name, tensor):
    layer.state_dict()[name].copy_(tensor)


def copy_into_data(layer, name, tensor):
    """No version counter sees this."""
    layer.get_parameter(name).data.copy_(tensor)


def replace_data(layer, name, tensor):
    layer.get_parameter(name).data = tensor


def assert_lacks(layer, name):
    message = f"loaded without {name}, so the layer is half loaded"
    with pytest.raises(anygemm.ArgumentError, match=message):
        layer(X)
    with pytest.raises(anygemm.ArgumentError, match=message):
        torch.save(layer.state_dict(), io.BytesIO())


@pytest.mark.parametrize("weight_dtype", FORMATS)
@pytest.mark.parametrize(("first", "second"), ORDERS)
@pytest.mark.parametrize(
    ("write", "place"),
    [(load, "cpu"), (copy_into_parameter, "cpu"), (copy_into_state_dict, "cpu"), (copy_into_data, "cpu")]
    + [(write, place) for write in (assign, replace) for place in ("cpu", "meta")],
)
def test_a_layer_neither_runs_nor_is_saved_until_both_have_come(write, place, first, second, weight_dtype):
    source, layer = trained(weight_dtype), blank(weight_dtype, place)
    for _ in range(2):
        write(layer, first, source.state_dict()[first])
        assert_lacks(layer, second)
    write(layer, second, source.state_dict()[second])
    assert same_bits(layer(X), source(X))


@pytest.mark.parametrize(("first", "second"), ORDERS)
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_second_checkpoint_is_not_mixed_with_the_first(first, second, is_inference):
    with torch.inference_mode(is_inference):
        source, layer = blank(), trained()
        load(layer, first, source.state_dict()[first])
        assert_lacks(layer, second)
        load(layer, second, source.state_dict()[second])
        assert same_bits(layer(X), source(X))


@pytest.mark.parametrize("write", [load, replace])
def test_copies_and_moves_stay_half_loaded_and_can_be_completed(write):
    source, layer, file = trained(), blank(), io.BytesIO()
    write(layer, WEIGHT, source.weight)
    torch.save(layer, file)
    pickled, other = torch.load(io.BytesIO(file.getvalue()), weights_only=False), blank()
    assert other.load_state_dict(layer.state_dict(), strict=False).missing_keys == [SCALES]
    for twin in (copy.deepcopy(layer), pickled, other, layer.half()._apply(torch.clone)):
        assert_lacks(twin, SCALES)
        write(twin, SCALES, source.weight_scale_inv)
        assert same_bits(twin(X), source(X))


@pytest.mark.parametrize("weight_dtype", FORMATS)
@pytest.mark.parametrize("start", ["blank", "empty", "loaded"])
def test_each_half_may_come_in_its_own_way(start, weight_dtype):
    source, writes = trained(weight_dtype), (load, replace, copy_into_parameter, copy_into_data, replace_data)
    expected = source(X)
    for ways, order, settles in itertools.product(itertools.product(writes, writes), ORDERS, (False, True)):
        layer = blank(weight_dtype, "meta").to_empty(device="cpu") if start == "empty" else blank(weight_dtype)
        if start == "loaded":
            load(layer, WEIGHT, 4 * randn(16, 64, seed=2))
        for write, name in zip(ways, order, strict=True):
            write(layer, name, source.get_parameter(name).detach().clone())
            if settles:
                layer.eval()
        assert same_bits(layer(X), expected)


@pytest.mark.parametrize("weight_dtype", FORMATS)
@pytest.mark.parametrize("write", [copy_into_parameter, copy_into_data])
def test_a_new_layer_takes_another_that_has_the_same_scales(write, weight_dtype):
    torch.manual_seed(0)
    source, layer = (nn.Linear(256, 16, False, dtype=torch.bfloat16, weight_dtype=weight_dtype) for _ in range(2))
    assert torch.equal(source.weight_scale_inv, layer.weight_scale_inv)
    write(layer, WEIGHT, source.weight)
    copy_into_data(layer, SCALES, source.weight_scale_inv)
    assert same_bits(layer(X.repeat(1, 4)), source(X.repeat(1, 4)))


def test_slices_of_one_weight_can_be_loaded_again():
    model, fused = Sequential(blank(), blank()), torch.cat([trained().weight] * 2)
    state = {f"{i}.{WEIGHT}": part for i, part in enumerate(fused.chunk(2))}
    state |= {f"{i}.{SCALES}": torch.ones(1, 1, dtype=torch.bfloat16) for i in range(2)}
    model.load_state_dict(state, assign=True)
    expected = model[0](X)
    model.load_state_dict(copy.deepcopy(state))
    assert same_bits(model[0](X), expected)


def test_a_layer_reads_no_values_after_its_first_call(monkeypatch):
    layers = blank(), trained()
    layers[0](X)
    monkeypatch.setattr("anygemm.nn.pairing._sample", None)
    for layer in layers:
        layer(X)


def test_a_loader_can_inspect_the_state_dict_between_shards():
    layer = blank()
    load(layer, WEIGHT, trained().weight)
    described = {name: (list(tensor.shape), tensor.dtype) for name, tensor in layer.state_dict().items()}
    assert described == {WEIGHT: ([16, 64], FP8), SCALES: ([1, 1], torch.float32)}


def test_a_float_weight_makes_a_layer_whole():
    layer = blank()
    load(layer, SCALES, torch.ones(1, 1))
    load(layer, WEIGHT, randn(16, 64, seed=1))
    assert same_bits(layer(X), trained()(X))


@pytest.mark.parametrize(("first", "second"), ORDERS)
def test_layers_that_share_a_weight_are_half_loaded_together(first, second):
    source, model = trained(), Sequential(*(torch.nn.Linear(64, 16, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    nn.convert(model)
    load(model[0], first, source.state_dict()[first])
    assert_lacks(model[1], second)
    load(model[0], second, source.state_dict()[second])
    assert same_bits(model[1](X), source(X))


def test_offloading_and_rescaling_leave_a_layer_whole():
    layer = trained()
    expected = layer(X)
    for name in (WEIGHT, SCALES):
        replace(layer, name, layer.get_parameter(name).clone())
    assert same_bits(layer(X), expected)
    layer.weight_scale_inv.mul_(2)
    assert same_bits(layer.eval()(X), 2 * expected)
    load(layer, WEIGHT, blank().weight)
    assert_lacks(layer, SCALES)


@pytest.mark.parametrize("weight_dtype", FORMATS)
def test_empty_memory_does_not_pass_for_scales(weight_dtype):
    layer = blank(weight_dtype, "meta").to_empty(device="cpu")
    assert not layer(X).isfinite().any()
    copy_into_data(layer, WEIGHT, trained(weight_dtype).weight)
    assert not layer(X).isfinite().any()


@pytest.mark.parametrize("write", [load, replace])
def test_a_compiled_layer_refuses_too(write):
    torch.compiler.reset()
    source, layer = trained(), blank()
    compiled = torch.compile(layer, backend="eager")
    compiled(X)
    write(layer, WEIGHT, source.weight)
    with pytest.raises(anygemm.ArgumentError, match="half loaded"):
        compiled.eval()(X)
    write(layer, SCALES, source.weight_scale_inv)
    assert same_bits(compiled.eval()(X), source(X))
