"""Every BF16 and K-grouped tile of the Hopper kernel, whichever the cost model would choose."""

import itertools

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.core import settings
from anygemm.gemm.backends.hopper.heuristics.candidates import kernel_specs
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig, ProblemTraits
from anygemm.gemm.backends.hopper.heuristics.dense import cluster_configs
from anygemm.gemm.backends.hopper.spec.operands import BF16_WEIGHTS, MXFP4_WEIGHTS
from depths import Runs, assert_products_of_runs, pair_in_runs
from fp4 import fp4_values, random_fp4
from layers import random_layer, run_guarded
from oracle import (
    Guarded,
    aligned,
    assert_plain_product,
    assert_product,
    exact_values,
    pack_scales,
    random_pair,
    random_values,
    same_bits,
)

pytestmark = pytest.mark.gpu
BF16 = [ProblemTraits(BF16_WEIGHTS), ProblemTraits(BF16_WEIGHTS, tma_store_itemsize=4, mn_major=(True, True))]
FP32_OUT = ProblemTraits(tma_store_itemsize=4, allow_swap_ab=False)
GRADIENT_SPECS = kernel_specs(FP32_OUT._replace(weight_scale_rows=1))
(STACKED,) = (spec for spec in GRADIENT_SPECS if spec.tile.stacked)


@pytest.mark.parametrize(("traits", "spec"), [(traits, spec) for traits in BF16 for spec in kernel_specs(traits)])
def test_every_bf16_config(card, traits, spec):
    few_tiles, many_waves = (13 if spec.tile.swap_ab else 150, 328, 1203), (13 if spec.tile.swap_ab else 500, 9000, 331)
    for (m, n, k), sms in itertools.product((few_tiles, many_waves), (card.sms, 6)):
        a, b = (aligned(random_values((rows, k), "cuda", rows), traits.mn_major[0]) for rows in (m, n))
        for config in cluster_configs(spec, m, n, k, traits, card, sms):
            out = Guarded((m, n), torch.float32 if traits.tma_store_itemsize == 4 else torch.bfloat16, "cuda")
            with settings.scoped(tiling=config, num_sms=sms):
                compat.bf16_gemm_nt(a, b, out.tensor)
            out.check()
            assert_plain_product(out.tensor, a, b)


@pytest.mark.parametrize(
    ("block", "spec"),
    [(block, spec) for block in (1, 128) for spec in kernel_specs(FP32_OUT._replace(weight_scale_rows=block))],
)
def test_every_k_grouped_tile_as_its_tensor_maps_are_reused(card, block, spec):
    runs = Runs([group * 53 % 300 * (group % 5 > 0) for group in range(40)])
    (x, a), (weight, b) = pair_in_runs(runs, 200, (1, 128), "cuda", 1), pair_in_runs(runs, 264, (block, 128), "cuda", 2)
    results = []
    for sms, multicast in ((card.sms, 1), (1, 1), (2, 2 if spec.schedule.can_multicast else 1)):
        out = Guarded((len(runs.sizes), 200, 264), torch.float32, "cuda")
        with settings.scoped(tiling=HopperConfig(spec, multicast=multicast), num_sms=sms):
            anygemm.k_grouped_linear(x, weight, ends=runs.layout("ends", "cuda"), out=out.tensor)
        out.check()
        results.append(out.tensor)
    assert_products_of_runs(results[0], runs, a, b, None)
    assert all(same_bits(results[0], other) for other in results[1:])


@pytest.mark.parametrize("spec", [spec for spec in GRADIENT_SPECS if spec.tile.block_m > 64])
@pytest.mark.parametrize(("m", "k"), [(20, 128), (129, 400), (700, 128), (1100, 2576)])
def test_large_tiles_add_gradients_with_the_bits_of_a_small_one(card, spec, m, k):
    x, weight = random_pair((m, k), (1, 128), "cuda", 1), random_pair((1000, k), (1, 128), "cuda", 2)
    before, results = random_values((m, 1000), "cuda", 3, torch.float32), []
    for config, sms in (
        (HopperConfig(GRADIENT_SPECS[0]), card.sms),
        (HopperConfig(spec), card.sms),
        (HopperConfig(spec), 3),
    ):
        out = Guarded((m, 1000), torch.float32, "cuda")
        with settings.scoped(tiling=config, num_sms=sms):
            results.append(anygemm.linear(x, weight, out=out.tensor.copy_(before), accumulate=True))
        out.check()
    assert_product(results[0], x, weight, (1, 128), (1, 128), before)
    assert all(same_bits(results[0], other) for other in results[1:])


def test_the_scales_that_a_stacked_tile_reads_last_are_not_replaced_first(card):
    pairs = [random_pair((2048, 1024), (1, 128), "cuda", seed) for seed in (1, 2)]
    x, weight = ((data, scales.T.contiguous().T) for data, scales in pairs)
    with settings.scoped(tiling=HopperConfig(STACKED), num_sms=32):
        first = anygemm.linear(x, weight, out_dtype=torch.float32)
        assert_product(first, x, weight, (1, 128), (1, 128))
        for _ in range(300):
            assert torch.equal(anygemm.linear(x, weight, out_dtype=torch.float32), first)


@pytest.mark.parametrize("m", [60, 100, 150, 256, 330, 420])
@pytest.mark.parametrize("accumulate", [False, True])
def test_k_grouped_stacked_tiles_skip_only_dead_rows(card, m, accumulate):
    runs = Runs([700, 0, 128, 1, 1300])
    (x, a), (weight, b) = pair_in_runs(runs, m, (1, 128), "cuda", 1), pair_in_runs(runs, 264, (1, 128), "cuda", 2)
    out = Guarded((len(runs.sizes), m, 264), torch.float32, "cuda")
    before = out.tensor.copy_(random_values(out.tensor.shape, "cuda", 3, torch.float32)).clone()
    with settings.scoped(tiling=HopperConfig(STACKED), num_sms=4):
        anygemm.k_grouped_linear(x, weight, ends=runs.layout("ends", "cuda"), out=out.tensor, accumulate=accumulate)
    out.check()
    assert_products_of_runs(out.tensor, runs, a, b, before if accumulate else None)


@pytest.mark.parametrize("block", [(1, 128), (1, 32), (128, 128)])
@pytest.mark.parametrize(("m", "n"), [(4, 200), (132, 36), (1000, 4100)])
def test_column_major_scales_give_the_bits_of_row_major_ones(card, block, m, n):
    x, weight = random_pair((m, 1200), (1, block[1]), "cuda", 1), random_pair((n, 1200), block, "cuda", 2)
    by_words = anygemm.linear(*[(data, scales.contiguous()) for data, scales in (x, weight)])
    assert_product(by_words, x, weight, (1, block[1]), block)
    assert same_bits(anygemm.linear(*[(data, scales.T.contiguous().T) for data, scales in (x, weight)]), by_words)


@pytest.mark.parametrize("spec", kernel_specs(FP32_OUT._replace(weights=MXFP4_WEIGHTS)))
@pytest.mark.parametrize("n", [40, 1152])
def test_blocks_of_zeros_fold_whatever_their_scales(card, spec, n):
    """Folded and unfolded products round differently, so the bits tell which was taken."""
    x, (codes, scales) = random_pair((140, 1024), (1, 128), "cuda", 1), random_fp4((n, 1024), "cuda", 2, "close")
    is_zero = random_values(scales.shape, "cuda") > 1.5
    codes = codes.masked_fill(is_zero.repeat_interleave(16, 1), 0x80)
    with settings.scoped(tiling=HopperConfig(spec), num_sms=5):
        close, tiny = (
            anygemm.linear(x, (codes, pack_scales(scales.masked_fill(is_zero, scale))), out_dtype=torch.float32)
            for scale in (float(scales.min()), 2.0**-100)
        )
    assert_plain_product(tiny, exact_values(x, (1, 128)), fp4_values((codes, scales)))
    assert same_bits(close, tiny)


CHANNEL = ProblemTraits(weight_scale_rows=1, channel_scales=True)


@pytest.mark.parametrize("spec", kernel_specs(CHANNEL), ids=lambda spec: spec.name)
def test_every_config_with_channel_scales_gives_the_bits_of_a_small_one(card, spec):
    m, n, k = 13 if spec.tile.swap_ab else 500, 1000, 1424
    x, weight = random_pair((m, k), (1, 128), "cuda", 1), random_pair((n, k), (1, k), "cuda", 2)
    bias = random_values((n,), "cuda", 3) if spec.tile.block_n in (16, 96, 256) else None
    with settings.scoped(tiling=HopperConfig(kernel_specs(CHANNEL)[2])):
        first = anygemm.linear(x, weight, bias)
    for sms in (card.sms, 6):
        for config in cluster_configs(spec, m, n, k, CHANNEL, card, sms):
            out = Guarded((m, n), torch.bfloat16, "cuda")
            with settings.scoped(tiling=config, num_sms=sms):
                anygemm.linear(x, weight, bias, out=out.tensor)
            out.check()
            assert_product(out.tensor, x, weight, (1, 128), (1, k), bias)
            assert config.split_k > 1 or same_bits(out.tensor, first)


@pytest.mark.parametrize("tokens", [20, 200, 3000])
def test_experts_with_channel_scales(card, tokens):
    run_guarded(random_layer("cuda", tokens, 2, 8, 400, 272, block=(1, 4096)), block=(1, 4096))
