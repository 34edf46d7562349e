"""Hold a built rank's linear layers and experts against float64, and their kernels against those compiled ahead."""

import functools

import torch

from anygemm import SwiGLU, Ungated
from anygemm.engines.vllm import warmup, workloads
from anygemm.models.planning import kernels_of
from layers import Layer, assert_layer
from oracle import FP8, assert_plain_product, random_values
from servers.building import HIDDEN
from servers.ranks import DEVICE

TOP_K, TOKENS = 4, (1, 70)


def tokens(count, width, dtype=torch.bfloat16, seed=0):
    """Values that FP8 holds exactly in blocks of any size from 32, so that no rounding of them need be modelled."""
    values = (random_values((count, width), DEVICE, seed, torch.float32) * 128).clamp(-448, 448).to(FP8).float()
    values[:, ::32] = 448 * values[:, ::32].sign().add(0.5).sign()
    return (values / 128).to(dtype)


def routing(count, experts, seed=0):
    weights, ids = random_values((count, experts), DEVICE, seed + 1, torch.float32).sigmoid().topk(TOP_K)
    return weights, ids.int()


def layer_workloads(built):
    """Without the routers', which a checkpoint does not describe."""
    return {each for each in built.workloads if not isinstance(each, (workloads.Gate, workloads.Route))}


def assert_compiled_ahead(built, call, count):
    """The real call needs only kernels that the plug-in has asked for."""
    ahead = {variant for each in set(built.workloads) for variant in warmup.kernels_at(each, [count], built.gpu)}
    needed = kernels_of([call], built.gpu)
    assert needed
    assert [kernel.name for variant, (kernel, _) in needed.items() if variant not in ahead] == []


def assert_linear(built, layer, weight, bias=None):
    for count in TOKENS:
        x = tokens(count, weight.shape[1], built.dtype)
        out, _ = layer(x)
        assert out.dtype == built.dtype
        assert_plain_product(out, x, weight.to(DEVICE), None if bias is None else bias.to(DEVICE, built.dtype))
        assert_compiled_ahead(built, functools.partial(layer, x), count)


def share(built, tensor, dim=0, most=None):
    """The rank's part. With more ranks than `most` parts, neighbours hold the same one."""
    parts = min(built.tp, most or built.tp)
    return tensor.chunk(parts, dim)[built.rank * parts // built.tp]


def assert_mlp(built, mlp, name):
    gate, up, down = (built.checkpoint.exact(f"{name}.{part}_proj") for part in ("gate", "up", "down"))
    assert_linear(built, mlp.gate_up_proj, torch.cat([share(built, gate), share(built, up)]))
    assert_linear(built, mlp.down_proj, share(built, down, 1))


def assert_qwen_linears(built):
    assert built.left["linear"] == set(), built.left
    layer, name, checkpoint = built.layers[0], "model.layers.0.self_attn", built.checkpoint
    heads = {f"{name}.q_proj": 16, f"{name}.k_proj": 4, f"{name}.v_proj": 4}
    weight = torch.cat([share(built, checkpoint.exact(part), 0, most) for part, most in heads.items()])
    bias = torch.cat([share(built, checkpoint.tensors[f"{part}.bias"], 0, most) for part, most in heads.items()])
    assert_linear(built, layer.self_attn.qkv_proj, weight, bias)
    assert_linear(built, layer.self_attn.o_proj, share(built, checkpoint.exact(f"{name}.o_proj"), 1))
    assert_mlp(built, layer.mlp, "model.layers.0.mlp")


def experts_of(built):
    return built.layers[1].mlp.experts.routed_experts


def assert_routed(built, out, x, weights, ids, activation=SwiGLU()):  # noqa: B008
    """Against the checkpoint's own values, of which a rank has whole experts or a part of each."""
    total, (parts, part) = experts_of(built).global_num_experts, (1, 0) if built.ep else (built.size, built.rank)
    own = torch.arange(total).chunk(built.size)[built.rank] if built.ep else torch.arange(total)
    expert_map = torch.full((total,), -1).index_put((own,), torch.arange(len(own)))

    def stacked(name, dim):
        names = (f"model.layers.1.mlp.experts.{each}.{name}_proj" for each in own.tolist())
        return torch.stack(list(map(built.checkpoint.exact, names))).chunk(parts, dim)[part].to(DEVICE)

    w13 = torch.cat([stacked(name, 1) for name in (["gate"] if isinstance(activation, Ungated) else ["gate", "up"])], 1)
    ones = torch.ones(len(own), 1, 1, device=DEVICE)
    layer = Layer(x, (w13, ones), (stacked("down", 2), ones), ids, weights, expert_map)
    assert_layer(out, layer, activation, block=(1 << 20, 1 << 20))


def assert_experts(built, activation=SwiGLU()):  # noqa: B008
    assert built.left["MoE"] == set(), built.left
    experts = experts_of(built)
    for count in TOKENS:
        arguments = tokens(count, HIDDEN, built.dtype), *routing(count, experts.global_num_experts)
        out = experts.forward_modular(*arguments)
        assert out.dtype == built.dtype
        assert_routed(built, out, *arguments, activation)
        assert_compiled_ahead(built, functools.partial(experts.forward_modular, *arguments), count)
