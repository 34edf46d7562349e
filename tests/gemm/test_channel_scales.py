"""FP8 with one scale for each row or matrix, which the kernels apply once."""

import pytest
import torch

import anygemm
from anygemm.core import settings
from anygemm.gemm.backends.portable import tiling as portable
from groups import KINDS, assert_grouped_product, grouped_operands
from oracle import Guarded, assert_product, random_pair
from planning import pair, plan

WHOLE = 1 << 20
BLOCKS, ROW, MATRIX = (1, 128), (1, WHOLE), (WHOLE, WHOLE)
PAIRINGS = [(ROW, ROW), (MATRIX, ROW), (BLOCKS, ROW), (BLOCKS, MATRIX), (ROW, (128, 128)), ((1, 32), ROW)]


def check_linear(shape, blocks, device):
    m, n, k = shape
    a, b = random_pair((m, k), blocks[0], device, 1), random_pair((n, k), blocks[1], device, 2)
    out, bias = Guarded((m, n), torch.bfloat16, device), torch.arange(n, device=device).float()
    anygemm.linear(a, b, bias, out=out.tensor)
    out.check()
    assert_product(out.tensor, a, b, *blocks, bias)


@pytest.mark.parametrize("shape", [(5, 70, 1040), (70, 136, 272)], ids=["split-K", "whole K"])
@pytest.mark.parametrize("blocks", PAIRINGS, ids=str)
def test_either_operand_or_both(device, shape, blocks):
    check_linear(shape, blocks, device)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("block", "hint"), [(ROW, 4), (MATRIX, 200)])
def test_experts_whose_dead_rows_have_nan_scales(device, kind, block, hint):
    case = grouped_operands(kind, [70, 0, 3], 72, 272, device, block, spare=5)
    out = Guarded(case.out_shape, torch.bfloat16, device)
    anygemm.grouped_linear(case.x, case.weight, **case.options, expected_rows=hint, out=out.tensor)
    out.check()
    assert_grouped_product(out.tensor, case)


@pytest.mark.parametrize(
    ("x_block", "block", "once"),
    [(ROW, ROW, [True, True]), (BLOCKS, MATRIX, [False, True]), (ROW, (1, 8), [False] * 2)],
)
def test_the_portable_loop_leaves_such_scales_out(x_block, block, once):
    (call,) = plan(anygemm.linear, pair(4096, 512, x_block), pair(4096, 512, block), target="sm120").steps
    assert [call.constants["MODE"].left_scaled_once, call.constants["MODE"].right_scaled_once] == once


@pytest.mark.gpu
@pytest.mark.parametrize("m", [8, 200])
def test_a_long_sum_of_positive_terms_is_still_promoted(device, m):
    pairs = [random_pair((rows, 32768), ROW, device, rows) for rows in (m, 256)]
    a, b = (((data.view(torch.uint8) & 0x7F).view(data.dtype), scales) for data, scales in pairs)
    with anygemm.override(deterministic=True):  # It does not split K.
        assert_product(anygemm.linear(a, b, out_dtype=torch.float32), a, b, ROW, ROW)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [(ROW, ROW), (BLOCKS, MATRIX), (ROW, (128, 128))], ids=str)
@pytest.mark.parametrize("tile", [tile for tile in portable.PRODUCT_TIMES if tile.slabs], ids=str)
def test_with_an_operand_decoded_first(blocks, tile):
    with settings.scoped(tiling=tile._replace(splits=2), backend="portable", arch=80):
        check_linear((150, 328, 656), blocks, torch.device("cuda", 0))
