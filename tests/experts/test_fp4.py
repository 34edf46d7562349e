"""`moe` with MXFP4 experts."""

import pytest
import torch

import anygemm
from fp4 import FP4, fp4_values, random_fp4, stored, unscaled
from layers import Layer, assert_layer, random_layer
from oracle import random_values

MX = (1, 32)


def weights_of(experts, hidden, intermediate, device):
    """With scales that keep a product about as large as its input."""
    shapes = (experts, 2 * intermediate, hidden), (experts, hidden, intermediate)
    pairs = [random_fp4(shape, device, seed) for seed, shape in enumerate(shapes)]
    return [(data, scales.mul_(2.0 ** -(data.shape[-1].bit_length() // 2))) for data, scales in pairs]


def for_oracle(layer, w13, w2):
    return layer._replace(w13=(unscaled(w13[0]), w13[1]), w2=(unscaled(w2[0]), w2[1]))


@pytest.mark.parametrize(
    ("hidden", "intermediate", "form"),
    [(256, 128, "uint8"), (160, 96, "e8m0"), (144, 168, "words"), (144, 56, "e8m0"), (128, 64, "float32")],
)
def test_layers(device, hidden, intermediate, form):
    layer = random_layer(device, 7, experts=3, hidden=hidden, intermediate=intermediate)
    w13, w2 = weights_of(3, hidden, intermediate, device)
    out = anygemm.moe(layer.x, stored(w13, form, torch.int8), stored(w2, form, FP4), *layer[3:])
    assert_layer(out, for_oracle(layer, w13, w2), block=MX)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 60, 2000])
def test_decode_and_prefill(device, tokens):
    layer = random_layer(device, tokens, experts=8, hidden=1152, intermediate=768)
    w13, w2 = weights_of(8, 1152, 768, device)
    out = anygemm.moe(layer.x, stored(w13, "uint8"), stored(w2, "uint8"), *layer[3:])
    assert_layer(out, for_oracle(layer, w13, w2), block=MX)


def test_kimi_k3_scaled_down_and_split(device):
    layer = random_layer(device, 3, top_k=4, experts=7, hidden=224, intermediate=32)
    w13, w2 = weights_of(7, 224, 256, device)
    w13, w2 = anygemm.shard(w13, 5, 8, dim=-2, parts=2), anygemm.shard(w2, 5, 8, dim=-1)
    out = anygemm.moe(layer.x, stored(w13, "uint8"), stored(w2, "uint8"), *layer[3:], activation=anygemm.SiTU())
    assert_layer(out, for_oracle(layer, w13, w2), anygemm.SiTU(), MX)


@pytest.mark.parametrize("hidden", [128, 80])
def test_quantised_tokens(device, hidden):
    layer, (w13, w2) = random_layer(device, 4, experts=2, hidden=hidden), weights_of(2, hidden, 32, device)
    fp8, fp4 = anygemm.quantize(layer.x), random_fp4((4, hidden), device)
    for x, plain, block in ((fp8, fp8, (1, 128)), (stored(fp4, "e8m0"), (fp4_values(fp4), fp4[1] * 0 + 1), MX)):
        out = anygemm.moe(x, w13, w2, *layer[3:])
        assert_layer(out, for_oracle(layer, w13, w2)._replace(x=plain), block=MX, x_block=block)


def test_refusals():
    layer, (w13, w2) = random_layer("cpu", experts=2, hidden=128), weights_of(2, 128, 64, "cpu")
    with pytest.raises(anygemm.ArgumentError, match=r"w2 to have shape \[2, 128, 64\].* holds \[2, 128, 32\] FP4"):
        anygemm.moe(layer.x, w13, (w2[0][..., :16], w2[1]), *layer[3:])
    with pytest.raises(anygemm.ArgumentError, match="permute: expected the data of x to have dtype"):
        anygemm.permute(random_fp4((9, 128), "cpu"), layer.topk_ids, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("intermediate", [3072, 384], ids=["whole", "split 8 ways"])
def test_kimi_k3(device, intermediate):
    """The experts are 16 different ones over and over, so that the oracle needs only those. Whole, they take 16 GB."""
    experts, distinct, hidden, situ = 896, 16, 3584, anygemm.SiTU()
    is_slow = anygemm.explain(anygemm.quantize, torch.ones(1, device=device)).backend == "reference"
    if torch.cuda.get_device_properties(device).total_memory < 3 * experts * hidden * intermediate:
        pytest.skip("the experts do not fit this GPU")
    w13, w2 = weights_of(distinct, hidden, intermediate, device)
    pattern = torch.randint(distinct, (experts,), generator=torch.Generator().manual_seed(0)).to(device)
    held, samples = [[part[pattern] for part in stored(pair, "uint8")] for pair in (w13, w2)], []
    for tokens in (2,) if is_slow else (2, 600, 4096):
        ids = random_values((tokens, experts), device, dtype=torch.float32).topk(16).indices
        ids[0, 0], ids[-1, -1] = 0, experts - 1
        layer = random_layer(device, tokens, 16, 1, hidden, 32)
        out = anygemm.moe(layer.x, *held, ids, layer.topk_weights, activation=situ)
        assert out.isfinite().all()
        some = torch.linspace(0, tokens - 1, min(tokens, 64), device=device).long()
        samples.append((out[some], layer.x[some], pattern[ids[some]], layer.topk_weights[some]))
    del held
    torch.cuda.empty_cache()
    out, x, ids, weights = map(torch.cat, zip(*samples, strict=True))
    plain = [(torch.stack([unscaled(expert).half() for expert in data]), scales) for data, scales in (w13, w2)]
    assert_layer(out, Layer(x, *plain, ids, weights), situ, MX)
