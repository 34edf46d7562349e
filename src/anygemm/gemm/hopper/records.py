"""What the host and the Hopper kernel agree on: the tile, the shared-memory map and the arguments.

The kernel multiplies a `left` operand, whose rows are the accumulator's rows, by a `right` one, whose rows are its
columns. On the host the fields of the named tuples are kernel arguments, and in the kernel their values.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from anygemm.core.formats import MX_BLOCK
from anygemm.core.integers import align, lowest_bit
from anygemm.gemm.problem import K_BLOCK, DepthKind, LayoutKind

ROW_BYTES = 128  # Of a row of an operand in a stage. A stage's depth is called a K block.
SQUARE = 64  # A transposed BF16 operand is loaded in squares with this side.
MAP_BYTES = 128
FP4_COLUMNS = 128  # Of a tile: a row of weights for each thread of an expanding warpgroup.
FP4_BYTES = FP4_COLUMNS * K_BLOCK // 2  # Of a stage, as loaded.
MX_BLOCKS = K_BLOCK // MX_BLOCK
MAX_STAGES = 16
QUEUE_SLOTS = 8
SLOT_BYTES = 48  # Two barriers and a place.
LOADER_WARPS = 4
EXPANDER_WARPS = 8  # Two warpgroups, which take the K blocks of FP4 weights in turn.
BAND_ROWS = 2048  # About the side of the square that one wave of the largest tiles covers.

# Byte offsets in shared memory. The regions after the scales are placed by `Memory`.
FULL_BARRIERS = 0
EMPTY_BARRIERS = FULL_BARRIERS + 8 * MAX_STAGES
SPLIT_BARRIERS = EMPTY_BARRIERS + 8 * MAX_STAGES
QUEUE = SPLIT_BARRIERS + 8 * 4  # For grouped tiles only. The scales follow.
MAP_DRAFTS = align(QUEUE + QUEUE_SLOTS * SLOT_BYTES, MAP_BYTES)  # For K-grouped tiles only: one for each operand.
FP4_FULL_BARRIERS = MAP_DRAFTS  # For FP4 tiles only.
FP4_EMPTY_BARRIERS = FP4_FULL_BARRIERS + 8 * MAX_STAGES

Fp4Scales = Literal["words", "floats"]  # Four exponents in a word, or FP32.


class Registers(NamedTuple):
    """Of each thread: at launch, and in each role once the others have given up their spare ones."""

    launch: int
    consumer: int
    loader: int
    expander: int = 0


@dataclass(frozen=True)
class Tile:
    """The compile-time shape of a block's work."""

    rows: int  # 64 for each consumer warpgroup.
    width: int  # Columns of one MMA, a multiple of 16.
    passes: int = 1  # MMAs side by side. They use one left tile, and in turn one bank of registers.
    banks: int = 1  # With 2, a warpgroup starts an MMA before it scales the last one's result.
    unroll: int = 1  # K blocks in a turn of the loop. MMAs overlap only within one.
    swapped: bool = False  # The weights are the left operand, which suits few tokens.
    scale_depth: int = K_BLOCK  # How far along K a pair of scales holds.
    scale_span: int = 1  # Columns that share a scale: 1, or a power of two from 16 that divides `width`.
    scales_in_turn: bool = False  # Apply the tokens' scales and then the weights', rather than their product.
    layout: LayoutKind | None = None  # Of a grouped GEMM.
    gathers: bool = False  # The left operand's rows are picked by `Side.sources`.
    gating: str | None = None  # The activation's form. The two passes are then gates and their ups.
    depths: DepthKind | None = None  # Of a K-grouped GEMM.
    is_scaled: bool = True  # Else BF16: one MMA spans all passes, which only divide the stores.
    left_transposed: bool = False  # K is not the contiguous axis. Only in BF16.
    right_transposed: bool = False
    fp4: Fp4Scales | None = None  # The right operand is FP4 with such scales, and is expanded to FP8 on its way.

    @property
    def itemsize(self) -> int:
        return 1 if self.is_scaled else 2

    @property
    def weight_size(self) -> float:
        return 0.5 if self.fp4 else self.itemsize

    @property
    def depth(self) -> int:
        """Of a stage."""
        return ROW_BYTES // self.itemsize

    @property
    def columns(self) -> int:
        return self.width * self.passes

    @property
    def result_columns(self) -> int:
        return self.width if self.gating else self.columns

    @property
    def is_grouped(self) -> bool:
        return self.layout is not None or self.depths is not None

    @property
    def scales_start(self) -> int:
        if self.fp4:
            return FP4_EMPTY_BARRIERS + 8 * MAX_STAGES
        return MAP_DRAFTS + 2 * MAP_BYTES if self.depths else QUEUE + QUEUE_SLOTS * SLOT_BYTES * self.is_grouped

    @property
    def warps(self) -> int:
        return self.rows // 16

    @property
    def loading_warps(self) -> int:
        """Those that follow the tiles, besides the consumers."""
        return (3 if self.is_scaled else 1) + EXPANDER_WARPS * bool(self.fp4)

    @property
    def extra_warps(self) -> int:
        return LOADER_WARPS + EXPANDER_WARPS * bool(self.fp4)

    @property
    def arrivals(self) -> int:
        """On a stage's full barrier: the TMA warp's, each copying lane's, and each expanding warp's."""
        if not self.is_scaled:
            return 1
        right = 4 if self.fp4 else 32 if self.gathers else min(self.column_scales, 32)
        return 1 + 32 + right + 32 * self.gathers

    @property
    def registers(self) -> Registers:
        """With one consumer warpgroup and no expanders, two blocks fit an SM."""
        if self.fp4:
            return Registers(128, 232, 56, 112) if self.rows == 64 else Registers(96, 168, 48, 48)
        return Registers(128, 216, 40) if self.rows == 64 else Registers(168, 232, 40)

    @property
    def groups(self) -> int:
        """Pairs of scales in a stage."""
        return K_BLOCK // self.scale_depth if self.is_scaled else 0

    @property
    def column_scales(self) -> int:
        return self.columns // self.scale_span

    @property
    def operand_bytes(self) -> int:
        """Of one stage: the left tile, then the right."""
        return (self.rows + self.columns) * ROW_BYTES

    @property
    def group_scale_bytes(self) -> int:
        """Of one group in a stage: the row scales, then the column scales."""
        return align(4 * (self.rows + self.column_scales), 16)

    @property
    def scale_bytes(self) -> int:
        """In FP4, the groups are followed by room for the scale of each column in each block of 32."""
        return self.groups * self.group_scale_bytes + (4 * MX_BLOCKS * FP4_COLUMNS if self.fp4 else 0)

    @property
    def fp4_scale_words(self) -> int:
        """Of a column in a stage, as loaded."""
        return 1 if self.fp4 == "words" else MX_BLOCKS

    @property
    def fp4_stage_bytes(self) -> int:
        return FP4_BYTES + 4 * self.fp4_scale_words * FP4_COLUMNS if self.fp4 else 0

    @property
    def fp4_stages(self) -> int:
        """Even, so that each belongs to one expanding warpgroup, which then sees all of its barriers' phases."""
        return 8 if self.rows == 64 else 6

    @property
    def takes_turns(self) -> bool:
        """Two warpgroups with one bank each would fall into step, and leave the tensor cores idle together.

        With two scales to apply, the tensor cores are not the bound.
        """
        return self.is_scaled and self.warps == 8 and self.banks == 1 and not self.scales_in_turn

    @property
    def can_split(self) -> bool:
        """Whether the kernel holds the code to split K. Larger tiles would spend the gain on the exchange."""
        return self.passes == 1 and self.width <= 160 and not self.is_grouped

    def strip(self, itemsize: int) -> int:
        """Columns of one TMA store."""
        return min(lowest_bit(self.width), 128 // itemsize)


class Memory(NamedTuple):
    """The number of stages, and byte offsets in shared memory, which the kernel turns into addresses."""

    stages: Any
    base: Any
    operands: Any
    staging: Any
    exchange: Any
    fp4: Any


class Side(NamedTuple):
    """One operand. The scale of element (i, k) is at (i >> row_shift) * row_stride + (k >> k_shift) * k_stride."""

    map: Any
    policy: Any  # For L2.
    box_rows: Any  # Of one load. A grouped tile loads only as many boxes as its live rows need.
    by_expert: Any  # 1 with a matrix for each expert, else None.
    # In FP8:
    scales: Any = None
    row_stride: Any = None
    k_stride: Any = None
    row_shift: Any = None
    k_shift: Any = None
    has_runs: Any = None  # 1 where each tile's scales for one depth are a run of aligned vectors, else 0.
    expert_stride: Any = None
    expert_shift: Any = None
    # In place of `map`, where live row i is row `sources[i]` of `data`:
    sources: Any = None
    data: Any = None
    data_stride: Any = None  # Bytes. In a K-grouped GEMM, a group lies `start * data_stride` after `data`.
    flat_size: Any = None  # Bytes of an element, where each group has its own row stride.


class Work(NamedTuple):
    """How the blocks of a cluster share a tile. At most one of `splits` and `sharers` is above 1."""

    k: Any
    splits: Any  # Blocks that each sum a run of K blocks for one tile.
    blocks_per_split: Any
    longer_splits: Any  # The first splits take one K block more.
    sharers: Any  # 2 when blocks with tiles one above the other each load half of their common right tile.
    # In a K-grouped GEMM:
    maps: Any = None  # Global memory for `QUEUE_SLOTS` pairs of tensor maps for each block.
    least_size: Any = None  # Of a group that is stored. 1 where an empty one would change nothing.


class DenseSchedule(NamedTuple):
    rows: Any
    columns: Any
    tiles: Any  # A cluster's tiles count as one.
    band: Any  # Tiles are walked down the columns of bands this high, so that those in flight share operands in L2.
    band_tiles: Any
    full_bands: Any
    last_band: Any  # The height of what remains.
    by_band_tiles: Any  # Reciprocals, from `core.integers.reciprocal`.
    by_band: Any
    by_last_band: Any


class Place(NamedTuple):
    """A tile's first row and column in the result, and the ends of the live ones."""

    row: Any
    column: Any
    row_end: Any
    column_end: Any
    reach: Any  # The rows from `row_end` to here are written as zeros.
    expert: Any
    busy_end: Any  # A warpgroup whose rows start here or later stands by.
    k: Any  # Of this tile's product.
    scale_start: Any  # Where along K its scales start.
    maps: Any  # In a K-grouped GEMM, which pair of `Work.maps` describes its operands.


class State(NamedTuple):
    """What the main loop carries."""

    totals: Any  # For each pass, its chunks.
    banks: Any
    stage: Any
    phase: Any


class Seat(NamedTuple):
    """A thread's place among the consumers."""

    warp: Any
    releases: Any  # The first of the empty barriers that it arrives on, if it `is_releaser`.
    is_releaser: Any


class Output(NamedTuple):
    """Strides are in the accumulator's orientation. Unused fields are None."""

    map: Any  # For staged stores.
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
    # Of `Gaps`, for staged stores:
    gap_period: Any
    gap_start: Any
    gap_width: Any


class GatedOutput(NamedTuple):
    map: Any
    scales: Any
    row_stride: Any
    column_stride: Any
    floor: Any  # Of a block's largest magnitude.
    alpha: Any
    beta: Any
    clamp: Any
