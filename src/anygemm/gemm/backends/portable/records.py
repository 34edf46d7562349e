"""Arguments of the portable kernels. On the host their fields are kernel arguments, and in a kernel their values.

The main loop multiplies a `left` operand, whose rows are the accumulator's rows, by a `right` one, whose rows are
its columns.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from anygemm.core.device import Device
from anygemm.core.dtypes import FP4, FP8
from anygemm.core.integers import log2
from anygemm.core.views import View
from anygemm.formats.records import WHOLE_AXIS
from anygemm.gemm.backends.portable.tiling import BF16_DEPTH, PortableConfig
from anygemm.gemm.problem import CHECKPOINT_ORDER, K_BLOCK, MMA_DEPTH, GemmOperand, RowOrder, Unscaled
from anygemm.runtime.kernels import Hinted, Matrices, Pointer


class OperandArgs(NamedTuple):
    """One operand. Element (i, k) takes the scale at (i >> row_shift, k >> k_shift)."""

    data: Any
    row_stride: Any
    k_stride: Any  # 1, unless the data is BF16 and transposed.
    scales: Any  # None with BF16 data. FP32, or words of four along K: exponents, or NVFP4's E4M3.
    scale_row_stride: Any
    scale_k_stride: Any
    rows: Any
    row_shift: Any
    k_shift: Any
    sources: Any  # If not None, row i is stored as row `sources[i]`.
    expert_stride: Any
    scale_expert_stride: Any
    expert_shift: Any
    # The fields of a `RowOrder`, each None where it changes nothing:
    data_run: Any
    scale_run: Any
    shuffles_scales: Any
    global_k: Any  # For NVFP4, the place along K whose word is the row's global scale.

    @classmethod
    def of(
        cls, operand: GemmOperand, is_weight: bool, sources: View | None = None, order: RowOrder = CHECKPOINT_ORDER
    ) -> "OperandArgs":
        """Specialise on the row count only for weights and MN-major operands, so that a new M needs no new kernel."""
        (rows, k), data = operand.data.shape[-2:], Matrices.vectorised(operand.data)
        block: tuple[int, ...]
        global_k = None
        if isinstance(operand, Unscaled):
            scales, block = Matrices(None, None, None, None), (1, 1, 1)
        else:
            scales, block = Matrices.scattered(operand.scales), (1, *operand.block)[-3:]
            block = (*block[:2], block[2] * operand.format.scales_per_item)
            if operand.format.is_nvfp4:
                scales = Matrices.scattered(operand.scales._replace(dtype=torch.int32))
                global_k = (operand.scales.shape[-1] - 1) * block[2]
        return cls(
            data.pointer,
            Hinted(k) if rows == 1 else data.row_stride,
            data.column_stride,
            scales.pointer,
            scales.row_stride,
            scales.column_stride,
            Hinted(rows, wide=False) if is_weight or _is_transposed(operand) else rows,
            log2(block[1]),
            log2(block[2]),
            sources and Pointer(sources, hinted=False),
            data.batch_stride,
            scales.batch_stride,
            log2(block[0]),
            order.data_run or None,
            order.scale_run or None,
            Hinted(1) if order.shuffles_scales else None,
            global_k,
        )


class RowRange(NamedTuple):
    """A tile's rows of one operand, in a kernel."""

    expert: Any
    first: Any
    end: Any  # After the last live row.


class KRange(NamedTuple):
    """A tile's run of K, in a kernel. It counts from `start` in the data and from `scale_start` in the scales."""

    first: Any
    end: Any
    start: Any
    scale_start: Any
    length: Any  # K of each matrix, in a flat or a summed product.


@dataclass(frozen=True)
class LoopSpec:
    """The main loop's compile-time switches."""

    depth: int  # BLOCK_K.
    fine_scales: bool  # Scale blocks are shorter than an MMA's K.
    ragged_k: bool  # K is no multiple of BLOCK_K, and every step is masked.
    peels: bool  # Only a peeled last step is masked, as a mask that can end anywhere prevents vector loads.
    left_shares_scale: bool  # All rows of a tile have the same scale.
    right_shares_scale: bool
    left_transposed: bool
    right_transposed: bool
    widens: bool  # Multiply in FP32: Triton's interpreter cannot multiply BF16.
    slabs: int  # As in `PortableConfig`.
    stages: int
    flat: bool = False  # Each K group is a matrix of its own.
    summed: bool = False  # K runs through a batch of matrices, each rounded up to whole steps.
    left_fp4: bool = False
    right_fp4: bool = False
    folded_slabs: int = 0  # If any, the left operand is FP4 and is scaled before the MMA, in this many slabs of rows.
    left_scaled_once: bool = False  # A row has one scale for all of K, which is applied after the loop.
    right_scaled_once: bool = False

    @classmethod
    def of(cls, tiling: PortableConfig, a: GemmOperand, b: GemmOperand, scale_depth: int, device: Device) -> "LoopSpec":
        depth = BF16_DEPTH if isinstance(b, Unscaled) else max(scale_depth, MMA_DEPTH)
        left, right = (b, a) if tiling.swap_ab else (a, b)
        folds = tiling.swap_ab and _can_fold(a, b, device)
        if has_fp4(a, b):
            depth = K_BLOCK if folds else MMA_DEPTH
        weight_block = 1 if isinstance(b, Unscaled) else b.block[-2]
        sums_fp8_blocks = not (isinstance(b, Unscaled) or has_fp4(a, b) or scale_depth < MMA_DEPTH)
        is_ragged = b.shape[-1] % depth != 0
        return cls(
            depth=depth,
            fine_scales=scale_depth < MMA_DEPTH,
            ragged_k=is_ragged and not isinstance(b, Unscaled),
            peels=is_ragged and isinstance(b, Unscaled),
            left_shares_scale=tiling.swap_ab and weight_block >= tiling.rows,
            right_shares_scale=not tiling.swap_ab and weight_block >= tiling.columns,
            left_transposed=_is_transposed(left),
            right_transposed=_is_transposed(right),
            widens=not device.is_gpu,
            slabs=tiling.slabs,
            stages=tiling.stages,
            left_fp4=has_fp4(left),
            right_fp4=has_fp4(right),
            folded_slabs=folds * (2 if tiling.rows >= 64 * tiling.warps else 1),
            left_scaled_once=sums_fp8_blocks and left.format.block[-1] == WHOLE_AXIS,
            right_scaled_once=sums_fp8_blocks and right.format.block[-1] == WHOLE_AXIS,
        )


def has_fp4(*factors: GemmOperand) -> bool:
    """Such products have loops and tiles of their own."""
    return any(factor.format.element == FP4 for factor in factors)


def _can_fold(a: GemmOperand, b: GemmOperand, device: Device) -> bool:
    """Folding takes FP8 tokens in whole blocks, and BF16 subnormals, which some AMD GPUs flush."""
    if isinstance(a, Unscaled) or isinstance(b, Unscaled) or device.kind == "amd":
        return False
    has_coarse_scales = a.block[-1] >= K_BLOCK and (b.block[-1] >= MMA_DEPTH or b.format.is_nvfp4)
    return (a.format.element, b.format.element) == (FP8, FP4) and has_coarse_scales


def _is_transposed(operand: GemmOperand) -> bool:
    return isinstance(operand, Unscaled) and operand.is_transposed
