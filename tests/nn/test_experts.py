"""`convert` on a stand-in for transformers' experts. tests/hugging_face has the real ones."""

import copy
import io
import logging
import types

import pytest
import torch
from torch.nn import Linear, Module, Parameter
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import anygemm
from anygemm import nn
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.runtime.operation import record_plans
from gradients import randn, relative_error
from oracle import FP8, same_bits

FP4 = torch.float4_e2m1fn_x2
INTERFACE = types.SimpleNamespace(get_interface=lambda default: default)
MODES = {"trainable": {"trainable": True}, "fp8": {}, "fp4": {"weight_dtype": FP4}}
MODES |= {"nvfp4": {"weight_dtype": FP4, "scale_dtype": FP8}, "rows": {"block": (1, None)}}
HIDDEN = 160
WIDTHS = [96, 128]  # The first is composed of `grouped_linear`s, and the second fused.
PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]  # For tests that the interpreter would add little to.


class Stack(Module):
    has_gate, has_bias, is_transposed, is_concatenated, limit = True, False, False, True, None

    def __init__(self, width, seed):
        super().__init__()
        self.gate_up_proj = Parameter(randn(3, 2 * width, HIDDEN, seed=seed) / HIDDEN**0.5)
        self.down_proj = Parameter(randn(3, HIDDEN, width, seed=seed + 1) / width**0.5)
        self.act_fn = torch.nn.SiLU()

    def _apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, -1)
        if self.limit:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return self.act_fn(gate) * up

    def forward(self, *arguments):
        return INTERFACE.get_interface(self._dense)(*arguments)

    def _dense(self, x, ids, weights):
        each = self._apply_gate(x @ self.gate_up_proj.mT) @ self.down_proj.mT
        shares = ((ids == torch.arange(3, device=x.device)[:, None, None]) * weights).sum(-1)
        return (each * shares[..., None]).sum(0)


class Biased(Stack):
    """As gpt-oss's are."""

    has_bias, is_transposed, is_concatenated = True, True, False

    def __init__(self, width, seed):
        super().__init__(width, seed)
        for name, weight in list(self.named_parameters()):
            setattr(self, f"{name}_bias", Parameter(randn(*weight.shape[:2], seed=seed + 2)))
            weight.data = weight.data.mT.contiguous()

    def _apply_gate(self, gate_up):
        return self.act_fn(gate_up[..., ::2]) * gate_up[..., 1::2]

    def _dense(self, x, ids, weights):
        each = self._apply_gate(x @ self.gate_up_proj + self.gate_up_proj_bias[:, None]) @ self.down_proj
        shares = ((ids == torch.arange(3, device=x.device)[:, None, None]) * weights).sum(-1)
        return ((each + self.down_proj_bias[:, None]) * shares[..., None]).sum(0)


class Block(Module):
    def __init__(self, width=96, seed=0, kind=Stack):
        super().__init__()
        self.router, self.experts = Parameter(randn(2, HIDDEN, seed=seed) / 16), kind(width, seed)

    def forward(self, x):
        # Expert 1 gets no token, 3 and -1 are other ranks', and some tokens choose one expert twice.
        ids = torch.tensor([[0, 2], [2, 2], [3, 0], [2, -1], [2, 0]], device=x.device).repeat(4, 1)
        return self.experts(x, ids, (x @ self.router.T).sigmoid())


def tokens(device="cpu"):
    return randn(20, HIDDEN, device=device, seed=9)


def with_values_of(converted):
    """A float model with the weights that a converted one multiplies by."""
    plain = Block(converted.experts.gate_up_proj.shape[1] // 2).to(converted.router.device)
    for name in ("gate_up_proj", "down_proj"):
        data, scales = getattr(converted.experts, name), getattr(converted.experts, f"{name}_scale_inv")
        pair = anygemm.quantize(data.detach(), (128, 128)) if scales is None else (data, scales)
        getattr(plain.experts, name).data = anygemm.dequantize(pair)
    return plain


def gradients(model, call=None):
    x = tokens(model.router.device).requires_grad_()
    model.zero_grad()
    y = (model if call is None else call)(x)
    y.backward(randn(20, HIDDEN, device=x.device, seed=5))
    return {"y": y.detach(), "x": x.grad} | {
        name: each.grad for name, each in model.named_parameters() if each.requires_grad
    }


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("place", PLACES)
def test_results_and_every_gradient(place, width, mode):
    model = nn.convert(Block(width).to(place), **MODES[mode])
    assert isinstance(model.experts, nn.Experts)
    assert isinstance(model.experts, Stack)
    with anygemm.override(strict=mode != "nvfp4"):  # On Hopper, its FP8 tokens leave the tuned path.
        ours, exact = gradients(model), gradients(with_values_of(model))
    assert len(ours) == (5 if mode == "trainable" else 3)
    errors = {name: relative_error(ours[name], exact[name]) for name in ours}
    assert max(errors.values()) < 0.08, errors  # Each of up to five roundings to FP8 adds 2.7% in quadrature.
    if mode == "trainable":
        assert not ours["experts.down_proj"][1].any()
    with torch.no_grad():
        assert relative_error(model(tokens(place)), exact["y"]) < 0.06


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_biases_interleaved_gates_and_transposed_weights(place, trainable):
    model, plain = nn.convert(Block(kind=Biased).to(place), trainable=trainable), Block(kind=Biased).to(place)
    frozen = nn.convert(copy.deepcopy(model))
    assert frozen.experts.down_proj.shape == (3, HIDDEN, 96)
    assert frozen.experts.down_proj.is_contiguous()
    nn.convert(plain, skip="experts").load_state_dict(frozen.state_dict())
    ours, exact = gradients(model), gradients(plain)
    errors = {name: relative_error(ours[name], exact[name]) for name in ours}
    assert len(errors) == (7 if trainable else 5)
    assert max(errors.values()) < 0.08, errors
    with torch.no_grad():
        assert relative_error(model(tokens(place)), exact["y"]) < 0.06


@pytest.mark.parametrize(("target", "kind"), [("sm90", Stack), ("sm80", Stack), ("sm90", Biased)])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", WIDTHS)
def test_both_passes_stay_on_a_gpus_tuned_path_and_read_no_data(width, target, kind, mode):
    model = nn.convert(Block(width, kind=kind).to("meta"), **MODES[mode])
    with settings.scoped(target=TARGETS[target], backend=None, arch=None), record_plans() as plans:
        if mode != "nvfp4":  # Only `moe` has a tuned kernel for its experts.
            gradients(model)
        with torch.no_grad():
            model(tokens("meta"))
    assert [warning for plan in plans for warning in plan.slow_paths] == []
    assert sum(plan.operation == "moe" for plan in plans) == (mode != "trainable")


def test_frozen_experts_are_one_moe_call():
    experts, x, ids = nn.convert(Block()).experts, tokens(), torch.tensor([[0, 2]] * 20)
    w13, w2 = (anygemm.quantize(each.detach(), (128, 128)) for each in Block().experts.parameters())
    assert same_bits(experts(x, ids, x[:, :2]), anygemm.moe(x, w13, w2, ids, x[:, :2]))


@pytest.mark.parametrize("trainable", [False, True])
def test_a_clamp_is_kept(trainable):
    model = Block()
    model.experts.limit = 2
    plain, unclamped = (with_values_of(nn.convert(model, trainable=trainable)) for _ in range(2))
    plain.experts.limit = 2
    with torch.no_grad():
        assert relative_error(model(tokens()), plain(tokens())) < 0.06
        assert relative_error(unclamped(tokens()), plain(tokens())) > 0.2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"has_post_expert_norm": True}, "a norm of their own"),
        ({"is_concatenated": False}, "these experts' activation"),
        ({"act_fn": torch.nn.Mish()}, "these experts' activation"),
        ({"forward": print}, "a forward of their own"),
        ({"gain": Parameter(torch.ones(3))}, "not plain parameters"),
    ],
)
def test_other_experts_are_left_with_the_reason(caplog, change, reason):
    model = torch.nn.ModuleDict({"block": Block(), "out": Linear(160, 866, bias=False)})
    for name, value in change.items():
        setattr(model.block.experts, name, value)
    nn.convert(model)
    assert type(model.block.experts) is Stack
    assert f"{reason}: block.experts" in caplog.text
    assert "50.0% of the model's 277,1" in caplog.text


@pytest.mark.parametrize("mode", MODES)
def test_the_share_counts_values(caplog, mode):
    with caplog.at_level(logging.INFO, "anygemm"):
        nn.convert(Block(), **MODES[mode])
    assert caplog.messages == ["nn.convert: 99.8% of the model's 138,560 parameters are converted."]


@pytest.mark.parametrize("skip", ["experts", lambda name, linear: linear.in_features == 96])
def test_skip(skip):
    assert type(nn.convert(Block(), skip=skip).experts) is Stack


@pytest.mark.parametrize("mode", MODES)
def test_copies_files_and_casts_keep_the_bits(mode):
    model, file = nn.convert(Block(), **MODES[mode]), io.BytesIO()
    torch.save(model, file)
    blank = nn.convert(Block().to("meta"), **MODES[mode])
    blank.load_state_dict(model.state_dict(), assign=True)
    from_floats = nn.convert(Block(seed=3), **MODES[mode])
    from_floats.load_state_dict(Block().state_dict())
    cast = copy.deepcopy(model)
    cast.experts.to(torch.float32 if mode == "trainable" else torch.bfloat16)
    for other in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), blank, from_floats, cast):
        assert same_bits(other(tokens()).detach(), model(tokens()).detach())


@pytest.mark.parametrize("options", [{"trainable": True}, {"skip": "experts"}])
def test_float_experts_load_the_values_of_frozen_ones(options):
    frozen, model = nn.convert(Block()), nn.convert(Block(seed=3), **options)
    model.load_state_dict(frozen.state_dict())
    assert torch.equal(model.experts.down_proj, with_values_of(frozen).experts.down_proj)


def test_half_loaded_experts_raise_until_the_other_half_comes():
    source, model = nn.convert(Block()), nn.convert(Block(seed=3))
    rest = source.state_dict()
    late = {"experts.down_proj_scale_inv": rest.pop("experts.down_proj_scale_inv")}
    model.load_state_dict(rest, strict=False)
    with pytest.raises(anygemm.ArgumentError, match="down_proj was loaded without down_proj_scale_inv"):
        model(tokens())
    model.load_state_dict(late, strict=False)
    assert torch.equal(model(tokens()), source(tokens()))


def test_a_checkpoint_in_another_format_changes_nothing():
    model = nn.convert(Block())
    before = copy.deepcopy(model.experts.state_dict())
    for options in ({"block": (64, 64)}, {"weight_dtype": FP4}):
        with pytest.raises(RuntimeError, match="gate_up_proj"):
            model.load_state_dict(nn.convert(Block(seed=3), **options).state_dict())
    assert all(map(same_bits, model.experts.state_dict().values(), before.values()))
    assert model.experts.down_proj.dtype == FP8


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("width", WIDTHS)
def test_it_compiles_as_one_graph(width, place):
    model = nn.convert(Block(width).to(place), trainable=True)
    compiled, eager = gradients(model, torch.compile(model, fullgraph=True, backend="aot_eager")), gradients(model)
    assert all(relative_error(compiled[name], eager[name]) < 1e-5 for name in eager)


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("width", "name"), [(96, "grouped_linear"), (128, "experts")])
def test_selective_checkpointing_sees_each_product_as_one_operation(width, name, place, policy, trainable):
    def choose(_, operation, *args, **kwargs):
        seen.add(operation)
        return policy

    def call(x):
        return checkpoint(
            whole, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(choose)
        )

    model, seen = Block(width), set()
    model.after = Linear(HIDDEN, HIDDEN)
    nn.convert(model.to(place), trainable=trainable)
    whole = torch.nn.Sequential(model, model.after)
    ours, expected = gradients(model, call), gradients(model, whole)
    assert all(same_bits(ours[name], expected[name]) for name in expected)
    assert {torch.ops.anygemm.linear.default, getattr(torch.ops.anygemm, name).default} <= seen
