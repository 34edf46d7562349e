"""Converted models under DDP, FSDP2 and tensor parallelism, on two processes, against the same model on one."""

import copy

import pytest
import torch
from torch.nn import GELU, Linear, ReLU, Sequential

import anygemm
from anygemm import nn
from anygemm.nn.fused import fused_experts
from gradients import randn, relative_error
from oracle import FP8
from ranks import Ranks

FP4 = torch.float4_e2m1fn_x2
FORMATS = {
    "fp8": {},
    "fp4": {"weight_dtype": FP4},
    "nvfp4": {"weight_dtype": FP4, "scale_dtype": FP8},
    "rows": {"block": (1, None)},
    "tensor": {"block": (None, None)},
}
each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=list(FORMATS))


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as started:
        yield started


def mlp(width=256, seed=0):
    torch.manual_seed(seed)
    return Sequential(Linear(128, width), GELU(), Linear(width, 128))


def mesh_of(group):
    return torch.distributed.DeviceMesh.from_group(group, "cpu")


def under_ddp(group, options):
    model, first = (nn.convert(mlp(seed=seed), **options) for seed in (group.rank(), 0))
    x = randn(8, 128)
    y = torch.nn.parallel.DistributedDataParallel(model, process_group=group)(x)
    y.sum().backward()
    first(x).sum().backward()
    assert torch.equal(y, first(x))
    assert torch.equal(model[0].bias.grad, first[0].bias.grad)


@each_format
def test_ddp_gives_every_rank_the_first_ones_frozen_weights(ranks, options):
    ranks.run(under_ddp, options)


def under_fsdp(group, options):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, x = nn.convert(mlp(384), **options), randn(8, 128, dtype=torch.bfloat16)
    whole = copy.deepcopy(model).bfloat16()
    fully_shard(model, mesh=mesh_of(group), mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    whole(x).sum().backward()
    for _ in range(2):
        model.zero_grad()
        y = model(x)
        y.sum().backward()
        assert torch.equal(y, whole(x))
        assert torch.equal(model[0].bias.grad.full_tensor().bfloat16(), whole[0].bias.grad)


@each_format
def test_fsdp_casts_neither_frozen_weights_nor_their_scales(ranks, options):
    if "weight_dtype" in options and torch.__version__ < "2.13":
        pytest.skip("this FSDP shards no integer parameter")
    ranks.run(under_fsdp, options)


class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w13, self.w2 = (torch.nn.Parameter(randn(2, *shape) / 16) for shape in [(256, 128), (128, 128)])

    def forward(self, x):
        return fused_experts(x, self.w13, self.w2, (x[:, :2] > 0).long(), x[:, 2:4], anygemm.SwiGLU())


def training_experts(group, is_sharded):
    from torch.distributed.fsdp import fully_shard

    model, whole, batches = Routed(), Routed(), [randn(8, 128, seed=rank) for rank in range(2)]
    if is_sharded:
        wrapped = fully_shard(model, mesh=mesh_of(group), reshard_after_forward=True)
    else:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    wrapped(batches[group.rank()]).sum().backward()
    for x in batches:
        whole(x).sum().backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert torch.equal(ours.grad.full_tensor() if is_sharded else ours.grad, theirs.grad / 2)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_fused_experts_train_under_ddp_and_fsdp(ranks, is_sharded):
    ranks.run(training_experts, is_sharded)


def after_fsdp(group):
    from torch.distributed.fsdp import fully_shard

    model, x = fully_shard(mlp(), mesh=mesh_of(group)), randn(8, 128)
    assert type(nn.convert(model)[0]) is Linear
    assert torch.equal(nn.convert(model, trainable=True)(x), nn.convert(mlp(), trainable=True)(x))


def test_after_fsdp_layers_become_trainable_but_are_not_frozen(ranks):
    ranks.run(after_fsdp)


def in_parallel(group, options, width, converts_first):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, whole = mlp(width), nn.convert(mlp(width), **options)
    if converts_first:
        nn.convert(model, **options)
    parallelize_module(model, mesh_of(group), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    nn.convert(model, **options)
    assert type(model[0]) is type(model[2]) is nn.Linear
    inputs = [randn(2, 8, 128).requires_grad_() for _ in range(2)]
    y, expected = model(inputs[0]), whole(inputs[1])
    for result in (y, expected):
        result.backward(randn(2, 8, 128, seed=1))
    pairs = zip(model.parameters(), whole.parameters(), strict=True)
    gradients = [(ours.grad.full_tensor(), theirs.grad) for ours, theirs in pairs if theirs.requires_grad]
    return max(relative_error(*pair) for pair in [(y, expected), (inputs[0].grad, inputs[1].grad), *gradients])


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("options", [{"trainable": True}, {}, {"weight_dtype": FP4}], ids=["float", "fp8", "fp4"])
def test_parallelize_module_before_or_after_convert(ranks, options, converts_first):
    """Shards of whole blocks round as one process does."""
    assert max(ranks.run(in_parallel, options, 512, converts_first)) < 1e-5


def uneven_values(group, options, converts_first):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for style, sizes in ((ColwiseParallel, (128, 320)), (RowwiseParallel, (320, 256))):
        layer = Linear(*sizes, bias=False)
        layer.weight.data = randn(*layer.weight.shape)
        whole, x = nn.convert(copy.deepcopy(layer), **options), torch.eye(sizes[0])
        if converts_first:
            nn.convert(layer, **options)
        parallelize_module(layer, mesh_of(group), style())
        nn.convert(layer, **options)
        y, expected = (
            (layer(x), whole(x).chunk(2, -1)[group.rank()])
            if style is ColwiseParallel
            else (layer(x.chunk(2, -1)[group.rank()]), whole(x))
        )
        torch.testing.assert_close(y + 0, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("converts_first", [False, True])
@each_format
def test_shards_that_end_inside_a_scale_block_keep_their_values(ranks, options, converts_first):
    ranks.run(uneven_values, options, converts_first)


def adding_in_place(group, shape):
    from torch.distributed.fsdp import fully_shard

    def gradients(is_sharded):
        torch.manual_seed(0)
        model = nn.convert(Sequential(Sequential(Linear(128, 128, False)), ReLU(inplace=True)), trainable=True)
        for module in (model[0], model) * is_sharded:
            fully_shard(module, mesh=mesh_of(group))
        x = randn(*shape).requires_grad_()
        model(x).sum().backward()
        grad = model[0][0].weight.grad
        return x.grad, grad.full_tensor() if is_sharded else grad

    assert all(map(torch.equal, gradients(True), gradients(False)))


@pytest.mark.parametrize("shape", [(8, 128), (2, 4, 128)])
def test_fsdp_keeps_the_gradients_of_a_result_that_is_changed_in_place(ranks, shape):
    ranks.run(adding_in_place, shape)


def loading_floats(group, options, converts_first):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, floats, x = mlp(512, seed=1), mlp(512), randn(8, 128)
    if converts_first:
        nn.convert(model, **options)
    for each in (model, floats):
        parallelize_module(each, mesh_of(group), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    nn.convert(model, **options).load_state_dict(floats.state_dict())
    assert torch.equal(model(x), nn.convert(floats, **options)(x))


@pytest.mark.parametrize("converts_first", [False, True])
@each_format
def test_frozen_shards_load_float_ones(ranks, options, converts_first):
    ranks.run(loading_floats, options, converts_first)
