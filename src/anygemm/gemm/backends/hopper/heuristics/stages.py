"""Choose the number of pipeline stages, and place the regions of shared memory that depend on it."""

import functools

from anygemm.core.integers import align, ceil_div
from anygemm.gemm.backends.hopper.arguments import SmemArgs
from anygemm.gemm.backends.hopper.spec.kernel import KernelSpec
from anygemm.gemm.backends.hopper.spec.mainloop import ROW_BYTES
from anygemm.gemm.backends.hopper.spec.smem import MAX_STAGES, TRANSPOSED_BYTES

MIN_STAGES = 3  # A consumer holds up to two stages while it waits for the next.
_BYTES_IN_FLIGHT = 1 << 16  # Weights requested by each SM. Asking for more only scatters the reads over DRAM pages.


@functools.lru_cache(maxsize=1024)
def lay_out_smem(spec: KernelSpec, split_k: int, tma_store_itemsize: int, capacity: int) -> tuple[SmemArgs, int]:
    """The layout with as many stages as fit and help, and its size in bytes."""
    tile, smem = spec.tile, spec.smem
    staging = tile.subtile_m * tile.subtile_n * tma_store_itemsize
    if tile.swap_ab:
        staging = spec.warps.consumers * TRANSPOSED_BYTES if spec.operands.weights.family == "fp4" else 0
    after_stages = staging + split_k_bytes(spec, split_k)
    weight_bytes = smem.a_bytes if tile.swap_ab else tile.block_n * ROW_BYTES
    stages = min(MAX_STAGES, max(_BYTES_IN_FLIGHT // weight_bytes, 8))
    if spec.warps.ctas > 1:
        stages = MIN_STAGES  # A fourth would leave too little L1 for the 4-byte copies of both.
    while True:
        operands = align(smem.scales_start + stages * smem.scale_bytes, 1024)
        packed = operands + stages * smem.operand_bytes
        end = packed + smem.packed.stages * smem.packed.stage_bytes
        if end + after_stages <= capacity:
            return SmemArgs(stages, 0, operands, end, end + staging, packed), end + after_stages
        stages -= 1


def split_k_bytes(spec: KernelSpec, split_k: int) -> int:
    """The most that one CTA receives: from each other CTA, 16 FP32 rows for each warp whose rows it reduces."""
    return ceil_div(spec.warps.consumers, split_k) * (split_k - 1) * 16 * spec.tile.subtile_n * 4
