"""The main loops for FP4. Each load holds several codes, so both operands see K in the same permuted order."""

import triton
import triton.language as tl

from anygemm.gemm.backends.portable.device.addresses import load_data, load_scales, row_offsets, scales_at, stored_rows
from anygemm.gemm.backends.portable.records import KRange, OperandArgs, RowRange
from anygemm.primitives.fp4 import (
    NVFP4_PRODUCT_FACTOR,
    decode_fp4,
    expand_fp8_quads,
    expand_quads,
    fold_factor,
    fold_nvfp4_factor,
)
from anygemm.primitives.fp8 import decode_fp8, split_pairs, to_mma_operand

_BLOCK = tl.constexpr(32)  # Values along K that share an MX scale.
_WORD = tl.constexpr(128)  # Values along K that a word of four MX scales covers.
_NVFP4_BLOCK, _NVFP4_WORD = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def multiply_fp4(
    left: OperandArgs,
    right: OperandArgs,
    down: RowRange,
    across: RowRange,
    span: KRange,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Try folding the scales into the weights. One that is too large makes its row infinite, and the tile is redone.

    NVFP4's always fit.
    """
    if MODE.folded_slabs and left.global_k is not None:
        total = _multiply_folded(left, right, down, across, span, ROWS, COLUMNS, MODE, ARCH) * NVFP4_PRODUCT_FACTOR
    elif MODE.folded_slabs:
        total = _multiply_folded(left, right, down, across, span, ROWS, COLUMNS, MODE, ARCH)
        # One token's NaN must not change how the others are summed.
        has_finite = tl.max((tl.abs(total) < float("inf")).to(tl.int32), axis=1)
        if tl.min(has_finite) == 0:
            total = _multiply_by_block(left, right, down, across, span, ROWS, COLUMNS, MODE, ARCH)
    else:
        total = _multiply_by_block(left, right, down, across, span, ROWS, COLUMNS, MODE, ARCH)
    if left.global_k is not None or right.global_k is not None:
        if span.first < span.end:  # A tile with no live rows has no scales either.
            rows, columns = stored_rows(left, down, ROWS)[:, None], stored_rows(right, across, COLUMNS)[None, :]
            total *= _global_scales(left, down, rows) * _global_scales(right, across, columns)
    return total


@triton.jit
def _global_scales(side: OperandArgs, run: RowRange, rows: tl.tensor) -> tl.tensor:
    if side.global_k is not None:
        scales = tl.load(scales_at(side, run, rows, side.global_k)).to(tl.float32, bitcast=True)
    else:
        scales = 1.0
    return scales


@triton.jit
def _multiply_folded(
    weights: OperandArgs,
    tokens: OperandArgs,
    down: RowRange,
    across: RowRange,
    span: KRange,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Weights are scaled as they are decoded to BF16, so the MMAs can sum 128 of K before the tokens' scales apply.

    A tall tile is summed in two slabs of rows, as the partial sums of both would not fit the registers.
    """
    SLABS: tl.constexpr = MODE.folded_slabs
    SLAB: tl.constexpr = ROWS // SLABS
    QUADS: tl.constexpr = _WORD // 4
    first, depth = tl.multiple_of(tl.cast(span.first, tl.int32), _WORD), span.end - span.first
    columns, quads = stored_rows(tokens, across, COLUMNS)[None, :], tl.arange(0, QUADS)
    token_rows = (tokens.data + row_offsets(tokens, across, columns) + first).to(tl.pointer_type(tl.int32))
    totals = (tl.zeros((SLAB, COLUMNS), tl.float32),) * SLABS
    for step in tl.range(0, tl.cdiv(depth, _WORD), num_stages=MODE.stages):
        k, along = first + step * _WORD, quads + step * QUADS
        inside = along < depth // _BLOCK * (_BLOCK // 4)
        token_scales = tl.load(scales_at(tokens, across, columns, k))
        rights = expand_fp8_quads(load_data(token_rows + along[:, None], inside[:, None], None, MODE.ragged_k), ARCH)
        promoted = ()
        for slab in tl.static_range(SLABS):
            rows = stored_rows(weights, RowRange(0, down.first + slab * SLAB, down.end), SLAB)[:, None]
            starts = (weights.data + row_offsets(weights, down, rows) + first // 2).to(tl.pointer_type(tl.uint16))
            if weights.global_k is not None:
                factors = _nvfp4_factors(weights, down, rows, k, span.end, MODE.ragged_k, ARCH)
            else:
                factors = _fold_factors(weights, down, rows, k, span.end, MODE.ragged_k)
            codes = load_data(starts + along[None, :], inside[None, :], None, MODE.ragged_k)
            lefts = expand_quads(codes, factors, ARCH)
            partial = tl.dot(lefts[0], rights[0])
            for place in tl.static_range(1, 4):
                partial = tl.dot(lefts[place], rights[place], partial)
            promoted += (totals[slab] + partial * token_scales,)
        totals = promoted
    return totals[0] if SLABS == 1 else tl.join(totals[0], totals[1]).permute(2, 0, 1).reshape(ROWS, COLUMNS)


@triton.jit
def _fold_factors(
    side: OperandArgs, run: RowRange, rows: tl.tensor, k: tl.tensor, end: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    """The BF16 factor of every four codes. It is a broadcast load, as an `arange` would go through shared memory."""
    ROWS: tl.constexpr = rows.shape[0]
    BLOCKS: tl.constexpr = _WORD // _BLOCK
    blocks = tl.arange(0, BLOCKS)[None, :]
    if side.scales.dtype.element_ty == tl.int32:
        addresses = scales_at(side, run, rows, k).to(tl.pointer_type(tl.uint8)) + blocks
        exponents = tl.load(tl.multiple_of(addresses, (1, BLOCKS))).to(tl.int32)
    else:
        along = k + (tl.minimum(blocks * _BLOCK, end - 1 - k) if MASKED else blocks * _BLOCK)
        bits = tl.load(scales_at(side, run, rows, along)).to(tl.int32, bitcast=True)
        exponents = tl.where((bits > 0) & ((bits & 0x7FFFFF) == 0), bits >> 23, 255)
    return fold_factor(exponents)[:, :, None].broadcast_to(ROWS, BLOCKS, _BLOCK // 4).reshape(ROWS, _WORD // 4)


@triton.jit
def _nvfp4_factors(
    side: OperandArgs,
    run: RowRange,
    rows: tl.tensor,
    k: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """As `_fold_factors`, from two words. A row's last word is filled with zeros."""
    ROWS: tl.constexpr = rows.shape[0]
    words = tl.arange(0, 2)[None, :, None] * _NVFP4_WORD
    along = k + (tl.minimum(words, end - 1 - k) if MASKED else words)
    addresses = (
        scales_at(side, run, rows[:, :, None], along).to(tl.pointer_type(tl.uint8)) + tl.arange(0, 4)[None, None, :]
    )
    factors = fold_nvfp4_factor(decode_fp8(tl.load(tl.multiple_of(addresses, (1, 1, 4))), ARCH))
    return factors[:, :, :, None].broadcast_to(ROWS, 2, 4, _NVFP4_BLOCK // 4).reshape(ROWS, _WORD // 4)


@triton.jit
def _multiply_by_block(
    left: OperandArgs,
    right: OperandArgs,
    down: RowRange,
    across: RowRange,
    span: KRange,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """For any scales: tensor cores sum 32 products, which are then scaled and added in FP32."""
    STAGES: tl.constexpr = 1 if MODE.folded_slabs else MODE.stages
    rows, columns = stored_rows(left, down, ROWS)[:, None], stored_rows(right, across, COLUMNS)[None, :]
    pairs = tl.arange(0, _BLOCK // 2)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in tl.range(span.first // _BLOCK, tl.cdiv(span.end, _BLOCK), num_stages=STAGES):
        k, along = span.scale_start + step * _BLOCK, pairs + step * (_BLOCK // 2)
        left_scales = load_scales(left, down, rows, k, None) if left.global_k is None else 1.0
        scales = left_scales * (load_scales(right, across, columns, k, None) if right.global_k is None else 1.0)
        lefts = _load_pairs(left, down, rows, span, along[None, :], MODE.left_fp4, MODE.peels, ARCH)
        rights = _load_pairs(right, across, columns, span, along[:, None], MODE.right_fp4, MODE.peels, ARCH)
        if left.global_k is not None:
            lefts = _with_nvfp4_scales(lefts, left, down, rows, k, pairs[None, :], ARCH)
        if right.global_k is not None:
            rights = _with_nvfp4_scales(rights, right, across, columns, k, pairs[:, None], ARCH)
        total += tl.dot(lefts[1], rights[1], tl.dot(lefts[0], rights[0])) * scales
    return total


@triton.jit
def _with_nvfp4_scales(
    values: tl.tuple,
    side: OperandArgs,
    run: RowRange,
    rows: tl.tensor,
    k: tl.tensor,
    pairs: tl.tensor,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A step has two blocks. Their products with E4M3 scales are exact in FP16."""
    word = tl.load(scales_at(side, run, rows, k)) >> (k % _NVFP4_WORD // _NVFP4_BLOCK * 8)
    first, second = decode_fp8(word.to(tl.uint8), ARCH), decode_fp8((word >> 8).to(tl.uint8), ARCH)
    factors = tl.where(pairs < _NVFP4_BLOCK // 2, first.to(tl.float16), second.to(tl.float16))
    return values[0] * factors, values[1] * factors


@triton.jit
def _load_pairs(
    side: OperandArgs,
    run: RowRange,
    rows: tl.tensor,
    span: KRange,
    pairs: tl.tensor,
    FP4: tl.constexpr,
    MASKED: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd values in FP16. Rows are whole blocks long, but a MASKED span may end anywhere."""
    starts = side.data + row_offsets(side, run, rows)
    addresses = (starts if FP4 else starts.to(tl.pointer_type(tl.uint16))) + span.start // 2 + pairs
    codes = load_data(addresses, 2 * pairs < span.end, None, MASKED)
    if FP4:
        even, odd = decode_fp4(codes), decode_fp4(codes >> 4)
    else:
        if ARCH >= 80:
            even, odd = split_pairs(codes)
        else:
            even, odd = to_mma_operand(codes & 0xFF, ARCH), to_mma_operand(codes >> 8, ARCH)
        even, odd = even * 256.0, odd * 256.0
    if MASKED:
        odd = tl.where(2 * pairs + 1 < span.end, odd, 0.0)
    return even, odd
