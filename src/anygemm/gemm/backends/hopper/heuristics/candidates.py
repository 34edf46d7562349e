"""The kernels that suit a problem's operands and fit the registers.

Shared memory's bandwidth bounds the main loop, so large tiles win wherever they fill the GPU. Widths of 96, 160 and 192
even out the last wave; widths that are not multiples of 32 gain nothing. Each list goes from small tiles to large.
"""

import functools
from collections.abc import Iterator

from anygemm.core.integers import lowest_bit
from anygemm.gemm.backends.hopper.heuristics.config import ProblemTraits
from anygemm.gemm.backends.hopper.spec.kernel import KernelSpec
from anygemm.gemm.backends.hopper.spec.operands import MXFP4_WEIGHTS, OperandSpec
from anygemm.gemm.backends.hopper.spec.smem import MN_MAJOR_BOX, PACKED_ROWS
from anygemm.gemm.backends.hopper.spec.tile import TileShape
from anygemm.gemm.problem import K_BLOCK

# Each tile with its partial accumulators and its unrolling in FP8.
_TILES = (
    (TileShape(64, 16, swap_ab=True), 2, 2),
    (TileShape(64, 32, swap_ab=True), 2, 2),
    (TileShape(64, 32), 2, 2),
    (TileShape(64, 64), 2, 2),
    (TileShape(64, 96), 2, 2),
    (TileShape(64, 128), 1, 1),
    (TileShape(128, 64), 2, 4),
    (TileShape(128, 96), 2, 4),
    (TileShape(128, 128), 1, 1),
    (TileShape(128, 160), 1, 1),
    (TileShape(128, 192), 1, 1),
    (TileShape(128, 128, subtiles=2), 1, 1),
)
# 128x224 evens out a wave of 7168 columns. Block scales would need a load for each 16, which costs what that gains.
_CHANNEL_TILES = (*_TILES[:-1], (TileShape(128, 112, subtiles=2), 1, 1), _TILES[-1])
# It pays where B is costly: with a scale for each column, or expanded in shared memory. With block-scaled FP8 it
# leaves room for only three stages, and loses to 128x256.
_STACKED = TileShape(128, 128, subtiles=2, stacked=True)
# The main loop ignores channel scales. It still copies one from each sector, so that the epilogue finds them in L1.
_SECTOR_SCALES = 8
FOLDING_SPEC = KernelSpec(TileShape(PACKED_ROWS, 32, swap_ab=True), operands=OperandSpec(MXFP4_WEIGHTS))
_ACCUMULATOR_REGISTERS = {64: 152, 128: 192}  # By a subtile's rows. Addresses and the epilogue need the others.


@functools.cache
def kernel_specs(traits: ProblemTraits) -> tuple[KernelSpec, ...]:
    specs = _FAMILIES[traits.weights.family](traits)
    return tuple(spec for spec in specs if traits.allow_swap_ab or not spec.tile.swap_ab)


def _fp8_specs(traits: ProblemTraits) -> Iterator[KernelSpec]:
    # A scale for each column doubles the FP32 work. Applying the two scales one after the other then reads fewer
    # registers than forming their product, but with finer blocks along K it spills.
    separate_scales = traits.weight_scale_rows < 16 and traits.scale_k == K_BLOCK and not traits.channel_scales
    for tile, buffers, unroll in _CHANNEL_TILES if traits.channel_scales else _TILES:
        scale_n = _scale_n(tile, traits)
        buffer_registers = tile.subtile_n // 2 + (tile.subtile_n // 4 if scale_n == 1 else 0)
        fits = tile.block_n // 2 + buffers * buffer_registers <= _ACCUMULATOR_REGISTERS[tile.subtile_m]
        if fits and not (traits.heavy_epilogue and tile.block_n > 128):
            operands = OperandSpec(
                traits.weights, traits.scale_k, scale_n, separate_scales, channel_scales=traits.channel_scales
            )
            yield KernelSpec(tile, buffers, max(unroll * traits.scale_k // K_BLOCK, 1), operands)
    if separate_scales and not (traits.epilogue_loads or traits.heavy_epilogue):
        yield KernelSpec(_STACKED, operands=OperandSpec(traits.weights, separate_scales=True))


def _scale_n(tile: TileShape, traits: ProblemTraits) -> int:
    if tile.swap_ab:
        return 1
    if traits.channel_scales:
        return _SECTOR_SCALES
    shared = min(lowest_bit(tile.subtile_n), traits.weight_scale_rows)
    return shared if shared >= 16 else 1


def _bf16_specs(traits: ProblemTraits) -> Iterator[KernelSpec]:
    """One MMA spans all subtiles, which only divide the epilogue's work."""
    for tile, _, _ in _TILES:
        a_mn_major, b_mn_major = traits.mn_major[::-1] if tile.swap_ab else traits.mn_major
        if b_mn_major and tile.block_n % MN_MAJOR_BOX:
            continue
        # Narrower subtiles halve the staging buffer of an FP32 output, which leaves room for four stages.
        parts = 2 if tile.subtiles > 1 and traits.tma_store_itemsize == 4 else 1
        shape = tile._replace(subtile_n=tile.subtile_n // parts, subtiles=tile.subtiles * parts)
        yield KernelSpec(shape, operands=OperandSpec(traits.weights, a_mn_major=a_mn_major, b_mn_major=b_mn_major))


def _fp4_specs(traits: ProblemTraits) -> Iterator[KernelSpec]:
    operands = OperandSpec(traits.weights, traits.scale_k)
    yield KernelSpec(TileShape(PACKED_ROWS, 48, swap_ab=True), partial_buffers=3, operands=operands)
    operands = operands._replace(scale_n=32)  # An expanding warp leaves one scale for its 32 rows.
    yield KernelSpec(TileShape(64, PACKED_ROWS), operands=operands)
    yield KernelSpec(TileShape(128, PACKED_ROWS), operands=operands)
    # The stacked tile has the registers only for UE8M0 scales, 128-long token scales and a plain 16-bit output.
    is_plain = traits.weights.scales_per_word > 1 and traits.scale_k == K_BLOCK and traits.tma_store_itemsize == 2
    if is_plain and not traits.heavy_epilogue:
        yield KernelSpec(_STACKED, operands=operands)


def _weight_only_specs(traits: ProblemTraits) -> Iterator[KernelSpec]:
    """Fewer than 64 tokens would gain nothing, as decoding the weights then bounds the loop."""
    for subtiles, tokens in ((1, 64), (1, 128), (2, 64), (2, 128), (1, 256)):
        tile = TileShape(128, tokens, subtiles, stacked=subtiles > 1, swap_ab=True)
        yield KernelSpec(tile, operands=OperandSpec(traits.weights))


_FAMILIES = {"fp8": _fp8_specs, "bf16": _bf16_specs, "fp4": _fp4_specs, "weight-only": _weight_only_specs}
