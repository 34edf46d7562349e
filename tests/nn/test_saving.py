"""A converted model that is saved, and read back by one that is not."""

import copy
import io
import sys
import types

import pytest
import torch
from torch.nn import Linear, Sequential

import anygemm
from anygemm import nn
from gradients import randn, relative_error
from oracle import FP8, same_bits

FP4 = torch.float4_e2m1fn_x2


@pytest.fixture
def library(monkeypatch):
    """What matters of transformers: it builds a model from its configuration, and casts in the keys that it knows."""

    class PreTrainedModel(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.config = config
            self.layers = Sequential(Linear(64, 48), torch.nn.Tanh(), Linear(48, 32)).bfloat16()
            if config == "frozen":
                nn.convert(self)

        def forward(self, x):
            return self.layers(x)

        def save_pretrained(self, folder, state_dict=None):
            folder.mkdir()
            torch.save(self.config, folder / "config")
            torch.save(state_dict or self.state_dict(), folder / "weights")

        @classmethod
        def from_pretrained(cls, folder, output_loading_info=False):
            model, state = cls(torch.load(folder / "config")), torch.load(folder / "weights")
            for name, tensor in model.state_dict().items():
                tensor.copy_(state[name])
            report = {"unexpected_keys": state.keys() - model.state_dict().keys()}
            return (model, report) if output_loading_info else model

    module = types.SimpleNamespace(PreTrainedModel=PreTrainedModel)
    monkeypatch.setitem(sys.modules, "transformers.modeling_utils", module)
    torch.manual_seed(0)
    return PreTrainedModel


def values(layer):
    return anygemm.dequantize((layer.weight, layer.weight_scale_inv)).bfloat16()


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("weight_dtype", [FP8, FP4])
@pytest.mark.parametrize("part", ["", "layers.2"])
@pytest.mark.parametrize("gives_state", [False, True])
def test_save_pretrained_writes_the_values_of_frozen_weights(library, tmp_path, part, weight_dtype, gives_state):
    model, x = library("plain"), randn(8, 64, dtype=torch.bfloat16)
    nn.convert(model.get_submodule(part), weight_dtype=weight_dtype)
    before = model(x).detach()
    model.save_pretrained(tmp_path / "saved", model.state_dict() if gives_state else None)
    reloaded = library.from_pretrained(tmp_path / "saved")
    assert same_bits(reloaded.layers[2].weight.detach(), values(model.layers[2]))
    assert relative_error(reloaded(x), before) < 0.05  # Its activations are not quantised.
    assert same_bits(model(x).detach(), before)
    nn.convert(reloaded.get_submodule(part), weight_dtype=weight_dtype)
    assert same_bits(reloaded(x).detach(), before)


def test_from_pretrained_refuses_a_file_of_frozen_weights(library, tmp_path):
    model, folder = nn.convert(library("plain")), tmp_path / "saved"
    model.save_pretrained(folder)
    torch.save(model.state_dict() | torch.load(folder / "weights"), folder / "weights")
    assert len(library.from_pretrained(folder, output_loading_info=True)[1]["unexpected_keys"]) == 2
    torch.save(model.state_dict(), folder / "weights")
    with pytest.raises(anygemm.ArgumentError, match=r"would drop layers\.0\.weight_scale_inv"):
        library.from_pretrained(folder)


def test_a_model_on_any_device_is_saved(library, tmp_path, device):
    model = nn.convert(library("plain").to(device))
    model.save_pretrained(tmp_path / "saved")
    reloaded = library.from_pretrained(tmp_path / "saved")
    assert same_bits(reloaded.layers[0].weight.detach(), values(model.layers[0]).cpu())


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
def test_layers_that_were_frozen_before_the_library_was_imported(request, tmp_path, clone):
    layers = clone(nn.convert(Sequential(Linear(64, 48), torch.nn.Tanh(), Linear(48, 32)).bfloat16()))
    model = request.getfixturevalue("library")("plain")
    model.layers = layers
    model.save_pretrained(tmp_path / "saved")
    assert same_bits(model.from_pretrained(tmp_path / "saved").layers[0].weight.detach(), values(layers[0]))


def test_a_class_that_builds_frozen_layers_saves_them_as_they_are(library, tmp_path):
    model, x = library("frozen"), randn(8, 64)
    model.save_pretrained(tmp_path / "saved")
    assert same_bits(library.from_pretrained(tmp_path / "saved")(x).detach(), model(x).detach())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda layer: layer.load_state_dict({"weight": layer.weight}, strict=False), "without layers.2.weight_scale"),
        (lambda layer: layer.to("meta"), "layers.2.weight to be in memory"),
    ],
)
def test_nothing_is_written_of_a_model_that_is_not_whole(library, tmp_path, spoil, message):
    model = nn.convert(library("plain"))
    spoil(model.layers[2])
    with pytest.raises(anygemm.ArgumentError, match=message):
        model.save_pretrained(tmp_path / "saved")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("weight_dtype", [FP8, FP4])
@pytest.mark.parametrize("options", [{}, {"strict": False}, {"strict": False, "assign": True}])
def test_a_plain_linear_refuses_a_frozen_layers_state_dict(weight_dtype, options):
    plain = Linear(64, 16)
    state, before = pickled(nn.Linear(64, 16, weight_dtype=weight_dtype).state_dict()), copy.deepcopy(plain)
    with pytest.raises(anygemm.ArgumentError, match=r"Call anygemm\.nn\.convert on the model first"):
        plain.load_state_dict(state, **options)
    assert all(map(torch.equal, plain.parameters(), before.parameters()))


def test_a_linear_that_convert_left_takes_the_product_or_nothing():
    source, model = (Sequential(Linear(64, 48), Linear(48, 32)).bfloat16() for _ in range(2))
    state, model = nn.convert(source).state_dict(), pickled(nn.convert(model, skip="1"))
    with pytest.raises(anygemm.ArgumentError, match="come together"):
        model.load_state_dict({name: state[name] for name in ("0.bias", "1.weight")}, strict=False)
    assert not torch.equal(model[0].bias, source[0].bias)
    model.load_state_dict(state)
    assert same_bits(model[1].weight.detach(), values(source[1]))


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).bfloat16().eval()


@pytest.mark.parametrize(("part", "weight_dtype"), [("", FP8), ("model.layers.0.mlp", FP8), ("", FP4)])
def test_transformers_reloads_a_converted_model(llama, tmp_path, part, weight_dtype):
    nn.convert(llama.get_submodule(part), weight_dtype=weight_dtype)
    llama.save_pretrained(tmp_path)
    reloaded, tokens = type(llama).from_pretrained(tmp_path), torch.arange(20)[None]
    assert relative_error(reloaded(tokens).logits, llama(tokens).logits) < 0.05
    assert same_bits(reloaded.model.layers[0].mlp.up_proj.weight.detach(), values(llama.model.layers[0].mlp.up_proj))


def test_transformers_cannot_cast_a_float_checkpoint_into_frozen_layers(llama, tmp_path):
    class Frozen(type(llama)):
        def __init__(self, config):
            super().__init__(config)
            nn.convert(self)

    llama.save_pretrained(tmp_path)
    with pytest.raises(anygemm.ArgumentError, match="without weight_scale_inv"):
        Frozen.from_pretrained(tmp_path)(torch.arange(20)[None])


@pytest.mark.parametrize("part", ["", "model"])
def test_transformers_cannot_cast_frozen_weights_into_plain_linears(llama, tmp_path, part):
    llama.config.save_pretrained(tmp_path)
    pytest.importorskip("safetensors.torch").save_model(nn.convert(llama), tmp_path / "model.safetensors")
    with pytest.raises(anygemm.ArgumentError, match="cannot hold the quantised"):
        type(llama.get_submodule(part)).from_pretrained(tmp_path)
