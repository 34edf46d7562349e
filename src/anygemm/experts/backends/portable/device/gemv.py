"""An MoE layer for a few tokens, as two kernels of matrix-vector products on the FP32 cores.

Each slot streams its own expert, so nothing is sorted. Each CTA may quantise the vector that it multiplies by.
A step along K covers BLOCKS scale blocks. A thread sums its 16-byte vectors alone, and threads meet only at the end.
The sizes are compiled in, as divisions and masks would take more instructions than the products.
"""

import triton
import triton.language as tl

from anygemm.experts.backends.portable.device.routing import local_expert
from anygemm.experts.backends.portable.records import RoutingParams
from anygemm.formats.backends.portable.device.kernels import quantize_tile
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.fp8 import decode_fp8, encode_fp8, mma_pointer, to_mma_operand
from anygemm.primitives.gating import gated
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_BLOCK = tl.constexpr(128)
_VECTORS = tl.constexpr(8)  # In a block.


@triton.jit
def gate_up_gemv(
    x: Matrices,
    w13: Matrices,
    scales: Matrices,
    activated: Matrices,
    routing: RoutingParams,
    alpha: tl.tensor,
    beta: tl.tensor,
    clamp: tl.tensor,
    floor: tl.tensor,
    FORM: tl.constexpr,
    HIDDEN: tl.constexpr,
    INTERMEDIATE: tl.constexpr,
    TOP_K: tl.constexpr,
    QUANTISES: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A CTA activates ROWS columns of one slot. Its rows of gates, and of ups, each share their scales."""
    wait_for_previous_grid(ARCH)
    tiles: tl.constexpr = INTERMEDIATE // ROWS
    slot, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS
    token = slot // TOP_K
    expert = local_expert(routing, token, slot % TOP_K, True)
    if expert >= 0:
        row = first + tl.arange(0, ROWS)
        gate = tl.zeros((BLOCKS, _VECTORS, ROWS), tl.float32)
        up = tl.zeros((BLOCKS, _VECTORS, ROWS), tl.float32)
        for start in range(0, (HIDDEN + _BLOCK - 1) // _BLOCK, BLOCKS):
            block = start + tl.arange(0, BLOCKS)[:, None]
            column = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
            has_block, mask = block * _BLOCK < HIDDEN, column < HIDDEN
            gate_codes = _load_rows(w13, expert, first, column, mask, ROWS, ARCH)
            up_codes = _load_rows(w13, expert, INTERMEDIATE + first, column, mask, ROWS, ARCH)
            gate_scale = tl.load(address(scales, expert, first // SCALE_ROWS, block), has_block, other=0.0)
            up_scale = tl.load(address(scales, expert, (INTERMEDIATE + first) // SCALE_ROWS, block), has_block, 0.0)
            values = tl.load(address(x, 0, token, column), mask, other=0.0).to(tl.float32)
            if QUANTISES:
                token_codes, scale = quantize_tile(values, floor, 1, _BLOCK, False, ARCH)
                values, gate_scale, up_scale = decode_fp8(token_codes, ARCH), gate_scale * scale, up_scale * scale
            gate += _partial_sums(gate_codes, values, ARCH) * gate_scale[:, :, None]
            up += _partial_sums(up_codes, values, ARCH) * up_scale[:, :, None]
        tl.store(address(activated, 0, slot, row), gated(_total(gate), _total(up), alpha, beta, clamp, FORM))


@triton.jit
def down_gemv(
    activated: Matrices,
    w2: Matrices,
    scales: Matrices,
    weights: Matrices,
    out: Matrices,
    routing: RoutingParams,
    floor: tl.tensor,
    HIDDEN: tl.constexpr,
    INTERMEDIATE: tl.constexpr,
    TOP_K: tl.constexpr,
    QUANTISES: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A CTA sums ROWS columns of one token. K runs over the blocks of all its slots, one slot after another.

    It must follow `gate_up_gemv`, which has waited for all inputs but the activation: the rest are read early.
    """
    tiles: tl.constexpr = HIDDEN // ROWS
    slot_blocks: tl.constexpr = (INTERMEDIATE + _BLOCK - 1) // _BLOCK
    token, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS
    row = first + tl.arange(0, ROWS)
    total = tl.zeros((BLOCKS, _VECTORS, ROWS), tl.float32)
    for start in range(0, TOP_K * slot_blocks, BLOCKS):
        index = start + tl.arange(0, BLOCKS)[:, None]
        choice, block = index // slot_blocks, index % slot_blocks
        slot = token * TOP_K + choice
        expert = local_expert(routing, token, choice, choice < TOP_K)
        column = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
        is_live = expert >= 0
        mask = is_live & (column < INTERMEDIATE)
        codes = _load_rows(w2, expert, first, column, mask, ROWS, ARCH)
        factor = tl.load(address(scales, expert, first // SCALE_ROWS, block), is_live, other=0.0)
        factor *= tl.load(address(weights, 0, token, choice), is_live, other=0.0).to(tl.float32)
        wait_for_previous_grid(ARCH)
        values = tl.load(address(activated, 0, slot, column), mask, other=0.0)
        if QUANTISES:  # Nothing else sees these codes, so they do without the quantiser's two exact divisions.
            scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), floor) * (1 / 448)
            values, factor = decode_fp8(encode_fp8(values * (1 / scale), ARCH), ARCH), factor * scale
        total += _partial_sums(codes, values, ARCH) * factor[:, :, None]
    tl.store(address(out, 0, token, row), _total(total))


@triton.jit
def _load_rows(
    weight: Matrices,
    expert: tl.tensor,
    first: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """A tensor for each row, so that every thread has a part of all rows, and reuses its part of the vector."""
    pointers, rows = mma_pointer(address(weight, expert, first, column), ARCH), ()
    for row in tl.static_range(ROWS):
        rows += (tl.load(pointers + row * weight.row_stride, mask, other=0.0, eviction_policy="evict_first"),)
    return rows


@triton.jit
def _partial_sums(rows: tl.tuple, vector: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """[blocks, vectors, rows]: the products of the rows with the vector, summed within each thread.

    The sum is a chain of FMAs. From Triton 3.9, `tl.sum` would be a tree, which fuses only half of the products.
    """
    SHAPE: tl.constexpr = (vector.shape[0], _VECTORS, _BLOCK // _VECTORS)
    values, sums = _unstack((vector * (1.0 if ARCH >= 89 else 256.0)).reshape(SHAPE)), ()  # See `to_mma_operand`.
    for row in tl.static_range(len(rows)):
        weights = _unstack(to_mma_operand(rows[row], ARCH).to(tl.float32).reshape(SHAPE))
        total = weights[0] * values[0]
        for index in tl.static_range(1, len(values)):
            total = tl.fma(weights[index], values[index], total)
        sums += (total,)
    return _stack(sums).reshape(vector.shape[0], _VECTORS, len(rows))


@triton.jit
def _unstack(tile: tl.tensor) -> tl.tuple:
    """The slices along the last of three axes."""
    if tile.shape[2] == 2:
        parts = tl.split(tile)
    else:
        even, odd = tl.split(tile.reshape(tile.shape[0], tile.shape[1], tile.shape[2] // 2, 2))
        evens, odds, parts = _unstack(even), _unstack(odd), ()
        for index in tl.static_range(len(evens)):
            parts += (evens[index], odds[index])
    return parts


@triton.jit
def _stack(parts: tl.tuple) -> tl.tensor:
    """Join a power of two of tensors along new last axes of 2, in order."""
    if len(parts) == 1:
        stacked = parts[0]
    else:
        pairs = ()
        for index in tl.static_range(len(parts) // 2):
            pairs += (tl.join(parts[index], parts[index + len(parts) // 2]),)
        stacked = _stack(pairs)
    return stacked


@triton.jit
def _total(partial_sums: tl.tensor) -> tl.tensor:
    return tl.sum(partial_sums.reshape(partial_sums.shape[0] * _VECTORS, partial_sums.shape[2]), 0)
