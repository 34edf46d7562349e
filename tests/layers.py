"""Random MoE layers whose gates are near 1, and the FP64 result that each element is held to."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn.functional import pad

import anygemm
from anygemm import GeGLU, SiTU, SwiGLU, Ungated
from anygemm.experts.workspace import quantised_workspace_size
from anygemm.gemm.backends import BACKENDS
from anygemm.runtime import operation
from oracle import FP8, Guarded, assert_within, exact_values, random_pair, random_values

MARGIN = 4096
# Each of these parameters changes the result markedly for gates and ups near 1.
ACTIVATIONS = {
    "silu": SwiGLU(),
    "clamp": SwiGLU(clamp=0.7),
    "alpha and beta": SwiGLU(clamp=1.5, alpha=1.7, beta=1.0),
    "situ": SiTU(alpha=0.8, beta=1.2),
    "situ with a plain up": SiTU(alpha=0.8, beta=0.0),
}
GEGLUS = [GeGLU(), GeGLU("tanh")]
UNGATED = [Ungated(name) for name in ("relu2", "gelu", "gelu_tanh", "silu")]
_FUNCTIONS = {
    "relu2": lambda x: x.clamp(min=0) ** 2,
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + torch.exp(-x)),
}


class Layer(NamedTuple):
    """The arguments of `moe`."""

    x: torch.Tensor | tuple
    w13: tuple
    w2: tuple
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    expert_map: torch.Tensor | None = None


def random_layer(device, tokens=9, top_k=2, experts=4, hidden=160, intermediate=128, block=(128, 128), seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    magnitudes = 0.5 + torch.rand(tokens, 1, generator=generator, device=device)
    x = (torch.randn(tokens, hidden, generator=generator, device=device) * magnitudes).bfloat16()
    ids = torch.randint(max(experts, 1), (tokens, top_k), generator=generator, device=device)
    weights = 0.25 + torch.rand(tokens, top_k, generator=generator, device=device)
    w13, w2 = (
        _unit_gain(random_pair((experts, n, k), block, device, seed + offset))
        for offset, (n, k) in enumerate([(2 * intermediate, hidden), (hidden, intermediate)], 1)
    )
    return Layer(x, w13, w2, ids, weights)


def with_counts(layer, counts):
    """Each token has one slot, and the experts get these many."""
    ids = torch.tensor(counts).cumsum(0).le(torch.arange(sum(counts))[:, None]).sum(1, keepdim=True)
    return layer._replace(
        topk_ids=ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].to(layer.x.device)
    )


def without_gate(layer):
    """Its `w13` is half as high. Its scales must be one block of rows, or whole blocks in each half."""
    return layer._replace(w13=tuple(part[:, : -(-part.shape[1] // 2)] for part in layer.w13))


def random_biases(layer, dtype=torch.bfloat16):
    """As keywords of `moe`."""
    shapes = {"w13_bias": layer.w13[0].shape[:2], "w2_bias": layer.w2[0].shape[:2]}
    device = layer.topk_ids.device
    return {name: random_values(shape, device, seed, dtype) for seed, (name, shape) in enumerate(shapes.items(), 7)}


def workspace_size(layer, tokens=None):
    """With `tokens`, it has room for chunks of just so many."""
    all_tokens, top_k = layer.topk_ids.shape
    size = quantised_workspace_size if tokens else anygemm.moe_workspace_size
    return size(tokens or all_tokens, top_k, *layer.w2[0].shape)


def run_guarded(layer, activation=ACTIVATIONS["silu"], chunk=None, dtype=torch.bfloat16, extras=None, **blocks):
    """Check a call whose output and workspace are full of NaN and lie between guard bands. `extras` are keywords."""
    device = layer.topk_ids.device
    out = Guarded((len(layer.topk_ids), layer.w2[0].shape[1]), dtype, device)
    memory = torch.full((workspace_size(layer, chunk) + 2 * MARGIN,), 0xFF, dtype=torch.uint8, device=device)
    options = {"activation": activation, "workspace": memory[MARGIN:-MARGIN], **(extras or {})}
    assert anygemm.moe(*layer, **options, out=out.tensor) is out.tensor
    out.check()
    assert (memory[:MARGIN] == 0xFF).all()
    assert (memory[-MARGIN:] == 0xFF).all()
    assert_layer(out.tensor, layer, activation, **blocks, **extras or {})
    return out.tensor


def showing_the_activation(layer):
    """The layer with a `w2` that copies columns, so that no sum hides the error of one."""
    data, scales = layer.w2
    _, hidden, intermediate = data.shape
    one_hot = torch.eye(intermediate, device=data.device)[torch.arange(hidden) % intermediate]
    return layer._replace(w2=(one_hot.expand(data.shape).contiguous().to(FP8), scales))


@contextlib.contextmanager
def never_gathering():
    """Every GEMM back end asks for permuted rows, as Hopper does for wide, busy experts."""
    with contextlib.ExitStack() as stack:
        for backend in BACKENDS.values():
            stack.enter_context(mock.patch.object(backend, "gathers", return_value=False))
        stack.enter_context(mock.patch.object(operation, "_programs", type(operation._programs)()))
        yield


def gates_and_ups(values, activation, interleaved=False):
    """With no gate, both are all the values."""
    if isinstance(activation, Ungated):
        return values, values
    return (values[..., ::2], values[..., 1::2]) if interleaved else values.chunk(2, -1)


def exact_activation(gate, up, activation):
    if isinstance(activation, Ungated):
        return _FUNCTIONS[activation.function](up)
    if isinstance(activation, GeGLU):
        return _FUNCTIONS["gelu" if activation.approximate == "none" else "gelu_tanh"](gate) * up
    alpha, beta = activation.alpha, activation.beta
    if isinstance(activation, SiTU):
        return (
            alpha * torch.tanh(gate / alpha) / (1 + torch.exp(-gate)) * (beta * torch.tanh(up / beta) if beta else up)
        )
    limit = activation.clamp or torch.inf
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate / (1 + torch.exp(-alpha * gate)) * (up + beta)


def block_maxima(values, block=128):
    """The largest magnitude in each element's block."""
    largest = pad(values.abs(), (0, -values.shape[-1] % block)).unflatten(-1, (-1, block)).amax(-1)
    return largest.repeat_interleave(block, -1)[..., : values.shape[-1]]


def local_experts(ids, expert_map, experts):
    """As nested lists, with -1 for a dead slot."""
    table = dict(enumerate(range(experts) if expert_map is None else expert_map.tolist()))
    return [[table[i] if table.get(i) in range(experts) else -1 for i in row] for row in ids.tolist()]


def assert_layer(
    out,
    layer,
    activation=ACTIVATIONS["silu"],
    block=(128, 128),
    x_block=(1, 128),
    weight_only=False,
    interleaved=False,
    w13_bias=None,
    w2_bias=None,
):
    """At most x is quantised here. Each rounding after it widens the bound by what it can do to that element."""
    is_bf16 = isinstance(layer.w13, torch.Tensor)
    if weight_only:
        x = layer.x.double()
    else:
        x = _rounded_to_fp8(layer.x) if isinstance(layer.x, torch.Tensor) else exact_values(layer.x, x_block)
    chosen = local_experts(layer.topk_ids, layer.expert_map, len(layer.w13 if is_bf16 else layer.w13[0]))
    chosen = torch.tensor(chosen, device=x.device).view(layer.topk_ids.shape)
    exact, allowed = torch.zeros_like(x), torch.zeros_like(x)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, slots = (chosen == expert).nonzero().T
        w13, w2 = (
            w[expert].double() if is_bf16 else exact_values([part[expert] for part in w], block) for w in layer[1:3]
        )
        if weight_only and not (interleaved or w13_bias is not None or isinstance(activation, Ungated) or is_bf16):
            y, error = _weight_only_expert(x[tokens], w13, w2, activation)
        else:
            bias = 0 if w13_bias is None else w13_bias[expert].double()
            y, error = _expert(x[tokens], w13, w2, activation, interleaved, bias, 256 if weight_only else 16)
        y += 0 if w2_bias is None else w2_bias[expert].double()
        weights = layer.topk_weights[tokens, slots, None].double()
        exact.index_add_(0, tokens, weights * y)
        allowed.index_add_(0, tokens, weights.abs() * error)
    assert_within(out, exact, allowed + exact.abs() / 128)


def _weight_only_expert(x, w13, w2, activation):
    """The activation and the result are rounded to BF16, by a 256th at most. Nothing else is."""
    h = exact_activation(*(x @ w13.T).chunk(2, -1), activation)
    y = h @ w2.T
    return y, torch.minimum(h.abs() @ w2.abs().T / 256, 0.012 * _root_sum_square(h, w2)) + y.abs() / 256 + 1e-5


def _expert(x, w13, w2, activation, interleaved, bias, steps):
    """The activation is rounded by one in `steps` at most: 16 in FP8, and 256 in BF16."""
    products = x @ w13.T
    slack = products.abs() / 128 + 0.005 * _root_sum_square(x, w13)
    (gate, up), (gate_slack, up_slack) = (
        gates_and_ups(each, activation, interleaved) for each in (products + bias, slack)
    )
    h = exact_activation(gate, up, activation)
    corners = [exact_activation(gate + i * gate_slack, up + j * up_slack, activation) for i in (-1, 1) for j in (-1, 1)]
    drift = (torch.stack(corners) - h).abs().amax(0) + block_maxima(h) / 448 / 1024
    # FP8 rounds by a sixteenth at most, with a deviation of 2.7%: a long sum stays within six deviations.
    spread = _root_sum_square(h, w2)
    rounding = torch.minimum((h.abs() + drift) @ w2.abs().T / steps, 6 * 0.027 * 16 / steps * spread)
    y = h @ w2.T
    return y, rounding + _root_sum_square(drift, w2) + y.abs() / 128 + 0.005 * spread


def _root_sum_square(a, b):
    return (a.square() @ b.square().T).sqrt()


def _rounded_to_fp8(x):
    largest = block_maxima(x.float()).clamp(min=1e-30)
    scales = largest / torch.full_like(largest, 448)
    return (x.float() * scales.reciprocal()).clamp(-448, 448).to(FP8).double() * scales.double()


def _unit_gain(pair):
    """`random_pair`'s values are near 1, so this keeps a product as large as its input."""
    data, scales = pair
    return data, scales / max(data.shape[-1], 1) ** 0.5
