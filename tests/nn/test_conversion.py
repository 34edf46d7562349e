"""`nn.convert`."""

import copy

import pytest
import torch
from torch.nn import Linear, ModuleDict, Sequential

import anygemm
from anygemm import nn
from gradients import randn, relative_error
from oracle import FP8, same_bits


def small_model():
    torch.manual_seed(0)
    layers = [ModuleDict({"up_proj": Linear(32, 48), "gate": Linear(32, 4, bias=False)}) for _ in range(2)]
    return ModuleDict({"layers": torch.nn.ModuleList(layers), "lm_head": Linear(32, 10)})


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]


@pytest.mark.parametrize("trainable", [False, True])
def test_a_model_keeps_its_results_its_hooks_and_its_input_gradients(device, trainable):
    torch.manual_seed(0)
    original = Sequential(Linear(64, 48), torch.nn.Tanh(), Linear(48, 64)).to(device)
    model, calls = copy.deepcopy(original), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert nn.convert(model, trainable=trainable) is model
    x, grad = randn(15, 64, device=device).requires_grad_(), randn(15, 64, device=device, seed=1)
    results = [(y, *torch.autograd.grad(y, x, grad)) for y in (model(x), original(x))]
    assert all(0.01 < relative_error(*pair) < 0.1 for pair in zip(*results, strict=True))
    assert (converted(model), calls) == (["0", "2"], [1])


def test_training_keeps_the_parameters_and_a_second_call_freezes_them():
    model = small_model()
    parameters = list(model.parameters())
    nn.convert(model, trainable=True)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert model.state_dict().keys() == small_model().state_dict().keys()
    frozen = nn.convert(model).lm_head.weight
    assert same_bits(frozen, anygemm.quantize(parameters[-2], (128, 128)).data)
    assert nn.convert(nn.convert(model), trainable=True).lm_head.weight is frozen


def test_a_model_on_the_meta_device_takes_a_checkpoint():
    state = nn.convert(small_model(), block=(32, 32)).state_dict()
    with torch.device("meta"):
        model = nn.convert(small_model(), block=(32, 32))
    model.load_state_dict(state, assign=True)
    assert all(same_bits(tensor, state[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ("layers", ["lm_head"]),
        (["lm_head", "gate", "layers.1"], ["layers.0.up_proj"]),
        (("*_proj", "head", "0"), ["layers.1.gate", "lm_head"]),
        (lambda name, layer: layer.out_features < 16 or "0" in name, ["layers.1.up_proj"]),
    ],
)
def test_skipping(skip, expected, caplog):
    assert converted(nn.convert(small_model(), skip=skip)) == expected
    assert not caplog.records


def test_a_bare_linear_is_converted():
    assert nn.convert(Linear(32, 16)).weight.dtype == FP8


def test_shared_modules_and_weights_stay_shared():
    model = ModuleDict({name: Linear(32, 32) for name in "abc"})
    model["again"], model.b.weight, model["skipped"] = model.a, model.a.weight, model.c
    nn.convert(model, skip="skipped").half()
    assert converted(model) == ["a", "b"]
    assert model.again is model.a
    assert model.a.weight is model.b.weight
    assert model.a.weight_scale_inv is model.b.weight_scale_inv


@pytest.mark.parametrize("trainable", [False, True])
def test_a_head_stays_tied_to_its_embedding(trainable, caplog):
    model = ModuleDict({"embedding": torch.nn.Embedding(10, 32), "head": Linear(32, 10)})
    model.head.weight = model.embedding.weight
    nn.convert(model, trainable=trainable)
    assert model.head.weight is model.embedding.weight
    assert converted(model) == ["head"] * trainable
    assert ("tied to modules that stay in floating point: head." in caplog.text) != trainable


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("absent", ["embedding.weight", "head.weight", None])
def test_a_model_on_the_meta_device_keeps_its_tied_head_whichever_name_a_checkpoint_has(absent, trainable):
    def build():
        model = ModuleDict({"embedding": torch.nn.Embedding(10, 32), "up": Linear(32, 32), "head": Linear(32, 10)})
        model.head.weight = model.embedding.weight
        return nn.convert(model, trainable=trainable)

    state = build().state_dict()
    with torch.device("meta"):
        model = copy.deepcopy(build())
    model.load_state_dict({name: tensor for name, tensor in state.items() if name != absent}, assign=True)
    assert model.head.weight is model.embedding.weight
    assert model.head.weight.requires_grad
    assert all(same_bits(tensor, state[name]) for name, tensor in model.state_dict().items())


def test_linears_that_do_more_are_left_and_named(caplog):
    class Doubled(Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = Sequential(Doubled(8, 8), Linear(8, 8), torch.nn.utils.spectral_norm(Linear(8, 8)), Linear(8, 8))
    model[1].forward = torch.relu
    assert converted(nn.convert(model, trainable=True)) == ["3"]
    assert "a forward of their own: 0, 1." in caplog.text
    assert "not plain parameters: 2." in caplog.text


def test_a_weight_that_an_ancestor_reads_stays_in_floating_point(caplog):
    class Reader(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.called = ModuleDict({"read": Linear(32, 32)}), Linear(32, 32)
            torch.nn.init.eye_(self.called.weight)

        @torch.no_grad()
        def project(self, x):
            return x @ self.inner.read.weight.T

        def forward(self, x):
            return self.called(self.project(x))

    assert converted(nn.convert(Reader())) == ["called"]
    assert "their parents read their weights: inner.read." in caplog.text


def project(x, layer):
    return x @ layer.weight.to(x.dtype).T


def through_a_variable(self, x):
    layer = self.read
    return self.called(x @ layer.weight.to(x.dtype).T)


def with_the_scales(self, x):
    layer = self.read
    return nn.linear(x, (layer.weight, layer.weight_scale_inv))


@pytest.mark.parametrize(
    ("forward", "left"),
    [
        (through_a_variable, ["read"]),
        (lambda self, x: self.called(project(x, self.read)), ["read"]),
        (lambda self, x: self.called(x @ self.listed[0].weight.T), ["listed.0"]),
        (lambda self, x: self.called(sum(x @ each.weight.T for each in self.listed)), ["listed.0"]),
        (lambda self, x: [x @ getattr(self, name).weight.T for name in ["read"]], ["read", "called", "listed.0"]),
        (lambda self, x: [each(x.to(each.weight.device)) for each in self.listed], []),
        (with_the_scales, []),
    ],
)
def test_a_weight_that_is_read_indirectly_stays_in_floating_point(forward, left):
    model = type("Reader", (torch.nn.Module,), {"forward": forward})()
    model.read, model.called, model.listed = Linear(32, 32), Linear(32, 32), torch.nn.ModuleList([Linear(32, 32)])
    assert converted(nn.convert(model)) == [name for name in ("read", "called", "listed.0") if name not in left]


@pytest.mark.parametrize("trainable", [False, True])
def test_torchs_transformer_works_on_its_fused_path_and_off_it(trainable):
    torch.manual_seed(0)
    original = torch.nn.Transformer(32, 2, 1, 1, 64, dropout=0, batch_first=True).eval()
    model, x = nn.convert(copy.deepcopy(original), trainable=trainable), randn(2, 5, 32)
    assert converted(model.decoder) == ["layers.0.linear1", "layers.0.linear2"]
    for grad_mode in (torch.enable_grad, torch.no_grad):
        with grad_mode():
            assert 0 < relative_error(model(x, x), original(x, x)) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "lm_head.weight to have dtype"),
        ({"trainable": True}, "lm_head.weight to have dtype"),
        ({"skip": Linear}, "skip to be names or a function"),
        ({"skip": "lm_head", "block": 128}, "block to be"),
    ],
)
def test_an_error_converts_nothing(options, message):
    model = small_model()
    model.lm_head.double()
    with pytest.raises(anygemm.ArgumentError, match=message):
        nn.convert(model, **options)
    assert converted(model) == []


def test_a_failure_to_quantise_converts_nothing():
    model = small_model()
    model.lm_head.weight.untyped_storage().resize_(0)
    with pytest.raises(anygemm.ArgumentError, match="memory of its own"):
        nn.convert(model)
    assert converted(model) == []


@pytest.mark.parametrize(("given", "block"), [(None, (64, 64)), ((32, 32), (32, 32))])
def test_freezing_our_own_layer_keeps_its_block_unless_one_is_given(given, block):
    layer = nn.convert(nn.Linear(128, 128, block=(64, 64), trainable=True), block=given)
    assert (layer.block, layer.weight_scale_inv.shape) == (block, (128 // block[0], 128 // block[1]))
