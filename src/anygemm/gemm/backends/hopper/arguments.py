"""The kernel's run-time arguments. On the host a field is a kernel argument, and in the kernel its value.

A field that is None is compiled out. The records are flat because Triton 3.6 loses the constants of a nested one.
"""

from typing import Any, NamedTuple

INTERLEAVED_ROWS = 8  # Where weights alternate between gates and ups, the rows in each run.


class OperandArgs(NamedTuple):
    """The MMA's A or B operand."""

    tensor_map: Any
    cache_policy: Any  # For L2.
    box_rows: Any  # Rows in one TMA load. A grouped tile loads only as many boxes as its live rows need.
    is_batched: Any  # 1 with a matrix for each expert, else None.

    # Element (i, k) has the scale at (i >> scale_row_shift) * scale_row_stride + (k >> scale_k_shift) * scale_k_stride.
    scales: Any = None
    scale_row_stride: Any = None
    scale_k_stride: Any = None
    scale_row_shift: Any = None
    scale_k_shift: Any = None
    bulk_scales: Any = (
        None  # 1 where a tile's scales for one k are contiguous and aligned, as a bulk copy needs, else 0.
    )
    scale_expert_stride: Any = None
    scale_expert_shift: Any = None

    # To gather tokens without a tensor map, or to build a tensor map for each group along K:
    gather_rows: Any = None  # Live row i is row `gather_rows[i]` of `data`.
    data: Any = None
    data_stride: Any = None  # Bytes from row to row. In a K-grouped GEMM, a group starts at `k * data_stride`.
    flat_itemsize: Any = None  # Bytes of an element, where each group along K has a row stride of its own.

    # For A's last, partly filled tile in a dense GEMM. TMA zero-fills a row in the time that it takes to load five.
    tail_map: Any = None
    tail_rows: Any = None

    # For a dense GEMM's weights, to prefetch the start of each CTA's first tile:
    prefetch_data: Any = None
    prefetch_stride: Any = None  # Bytes from row to row. 0 turns the prefetch off.

    # For weights with a `RowOrder`:
    gate_rows: Any = None
    interleaved_box_rows: Any = None  # Rows in one box of a tensor map that reads only gates or only ups.
    scale_run: Any = None
    shuffles_scales: Any = None

    data_expert_stride: Any = None  # For `loads.token_words`, with a matrix of tokens for each expert.


class StreamedWeightArgs(NamedTuple):
    """The weights of the streaming kernel. Their scales are addressed as in `OperandArgs`."""

    data: Any
    stride: Any
    scales: Any
    scale_row_stride: Any
    scale_k_stride: Any
    scale_row_shift: Any
    scale_k_shift: Any


class OutputArgs(NamedTuple):
    """Rows and columns are the accumulator's, so the strides are exchanged with swap-AB."""

    tensor_map: Any  # For TMA stores.
    pointer: Any  # For direct stores.
    row_stride: Any
    column_stride: Any

    addend: Any
    addend_row_stride: Any
    addend_column_stride: Any
    bias: Any
    bias_stride: Any

    # With a matrix for each expert:
    expert_stride: Any
    addend_expert_stride: Any

    alpha: Any
    accumulates: Any  # 1 where TMA stores add to what the output holds, by reduction or by loading it as `addend`.

    # With `HeadSplits`, TMA stores skip `gap_width` columns after the first `gap_start` of every `gap_period`.
    gap_period: Any
    gap_start: Any
    gap_width: Any

    # With `OperandSpec.channel_scales`, the weights' scales:
    channel_scales: Any = None
    channel_stride: Any = None
    channel_expert_stride: Any = None
    channel_expert_shift: Any = None


class GatedOutputArgs(NamedTuple):
    """The FP8 output of a fused activation."""

    tensor_map: Any
    scales: Any
    scale_row_stride: Any
    scale_column_stride: Any
    min_amax: Any  # A block's scale is computed from at least this magnitude.
    alpha: Any  # These three are the activation's.
    beta: Any
    clamp: Any
    accumulates: None = None


class WeightOnlyOutputArgs(NamedTuple):
    """A 16-bit result with aligned rows, each a multiple of four long."""

    pointer: Any
    stride: Any  # Bytes from token to token.
    bias: Any
    bias_stride: Any
    global_scales: Any  # NVFP4's, one for each row of weights, or None.
    scale_stride: Any
    scale_expert_stride: Any
    alpha: Any = None  # These three are a fused activation's.
    beta: Any = None
    clamp: Any = None
    tensor_map: None = None
    accumulates: None = None


class MainloopArgs(NamedTuple):
    """K, and how the CTAs of a cluster share the work. See `HopperConfig`."""

    k: Any
    split_k: Any
    k_blocks_per_split: Any
    longer_splits: Any  # This many of the first splits take one more K block.
    multicast: Any
    early_stages: Any = None  # Stages whose weights are loaded before the previous kernel ends. See `loads.early`.
    zeroes_padding: Any = None  # 1 or 0, in a grouped GEMM with swap-AB. Padding may be most of its output.
    # In a K-grouped GEMM:
    tensor_maps: Any = None  # Global memory for `QUEUE_SLOTS` pairs of tensor maps for each CTA.
    min_group_k: Any = None  # A shorter group is skipped: 1 where an empty one would leave the output as it is, else 0.


class SmemArgs(NamedTuple):
    """The number of stages, and where the regions of `spec.smem` start. The kernel turns offsets into addresses."""

    stages: Any
    base: Any
    operands: Any
    staging: Any
    split_k: Any
    packed: Any


class DenseScheduleArgs(NamedTuple):
    """Tiles are rasterised along M within bands, so that those in flight share operands in L2.

    The two tiles of a multicast pair count as one.
    """

    rows: Any
    columns: Any
    tiles: Any
    band_height: Any  # In tiles.
    band_tiles: Any
    full_bands: Any
    last_band_height: Any
    # From `core.integers.reciprocal`:
    band_tiles_reciprocal: Any
    band_height_reciprocal: Any
    last_band_reciprocal: Any
