"""Records that exist only inside the kernel."""

from typing import Any, NamedTuple


class WorkTile(NamedTuple):
    """One tile of the output, as a scheduler hands it out. Rows and columns are the accumulator's."""

    row: Any
    column: Any
    row_end: Any  # The end of the live rows, which may lie beyond the tile.
    column_end: Any
    padded_end: Any  # The tokens from the last live one up to here are padding, and are stored as zeros.
    expert: Any
    mma_end: Any  # A warpgroup skips the MMAs of a subtile whose rows start here or later.
    multicast: Any  # 2 if the cluster's other CTA needs the same B for its tile, else 1.
    k: Any  # The K of this tile's product.
    scale_start: Any  # Where along K its scales start.
    map_index: Any  # In a K-grouped GEMM, which pair of `MainloopArgs.tensor_maps` describes its operands.


class ConsumerState(NamedTuple):
    """What the consumers' main loop carries from one K block to the next."""

    accumulators: Any  # For each subtile, a tuple of `wgmma` chunks.
    partials: Any  # The partial accumulators, into which FP8 MMAs write.
    stage: Any
    phase: Any


class ConsumerThread(NamedTuple):
    """What a consumer thread works out once."""

    warp: Any
    empty_barriers: Any  # The address of stage 0's empty barrier, in the CTA that this thread signals.
    signals: Any  # Whether it is one of the lanes that release stages for its warp.
