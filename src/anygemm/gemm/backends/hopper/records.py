"""What the host and the Hopper kernel agree on: the tile, the shared-memory map and the arguments.

The kernel multiplies a `left` operand, whose rows are the accumulator's rows, by a `right` one, whose rows are its
columns. On the host the fields of the named tuples are kernel arguments, and in the kernel their values.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from anygemm.core.integers import align, lowest_bit
from anygemm.formats.records import MX_BLOCK
from anygemm.gemm.problem import K_BLOCK, DepthKind, LayoutKind

ROW_BYTES = 128  # Of a row of an operand in a stage. A stage's depth is called a K block.
SQUARE = 64  # A transposed BF16 operand is loaded in squares with this side.
MAP_BYTES = 128
RUN_ROWS = 8  # Of gates or ups, where weights have them in turn.
FP4_COLUMNS = 128  # Of a tile: a row of weights for each thread of an expanding warpgroup.
FP4_BYTES = FP4_COLUMNS * K_BLOCK // 2  # Of a stage, as loaded.
MX_BLOCKS = K_BLOCK // MX_BLOCK
MAX_STAGES = 16
QUEUE_SLOTS = 8
SLOT_BYTES = 48  # Two barriers and a place.
LOADER_WARPS = 4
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
    stacked: bool = False  # The passes lie one above the other instead, and use one right tile.
    banks: int = 1  # With 2, a warpgroup starts an MMA before it scales the last one's result.
    unroll: int = 1  # K blocks in a turn of the loop. MMAs overlap only within one.
    swapped: bool = False  # The weights are the left operand, which suits few tokens.
    scale_depth: int = K_BLOCK  # How far along K a pair of scales holds.
    scale_span: int = 1  # Columns that share a scale: 1, or a power of two from 16 that divides `width`.
    scales_in_turn: bool = False  # Apply the tokens' scales and then the weights', rather than their product.
    layout: LayoutKind | None = None  # Of a grouped GEMM.
    gathers: bool = False  # The tokens are picked by `Side.sources`.
    gating: str | None = None  # The activation's form. The two passes are then gates and their ups.
    depths: DepthKind | None = None  # Of a K-grouped GEMM.
    is_scaled: bool = True  # Else BF16: one MMA spans all passes, which only divide the stores.
    left_transposed: bool = False  # K is not the contiguous axis. Only in BF16.
    right_transposed: bool = False
    fp4: Fp4Scales | None = None  # The weights are FP4 with such scales.

    @property
    def expanders(self) -> int:
        """Warps that expand FP4 weights on the right. Two warpgroups take the K blocks in turn."""
        return 0 if not self.fp4 or self.swapped else 4 if self.stacked else 8

    @property
    def has_fp4_left(self) -> bool:
        """The consumers then expand the weights in their own registers."""
        return self.swapped and self.fp4 is not None

    @property
    def itemsize(self) -> int:
        return 1 if self.is_scaled else 2

    @property
    def weight_size(self) -> float:
        return 0.5 if self.fp4 else self.itemsize

    @property
    def depth(self) -> int:
        """Of a stage."""
        return self.right_tiles * ROW_BYTES // self.itemsize

    @property
    def right_tiles(self) -> int:
        """In a stage, one after the other along K."""
        return 2 if self.has_fp4_left else 1

    @property
    def height(self) -> int:
        return self.rows * (self.passes if self.stacked else 1)

    @property
    def columns(self) -> int:
        return self.width * (1 if self.stacked else self.passes)

    @property
    def tokens(self) -> int:
        return self.columns if self.swapped else self.height

    @property
    def features(self) -> int:
        """Results for each token."""
        return self.rows if self.swapped else self.width if self.gating else self.columns

    @property
    def pass_rows(self) -> int:
        """From one pass to the next."""
        return self.rows * self.stacked

    @property
    def pass_columns(self) -> int:
        return 0 if self.stacked else self.width

    @property
    def is_grouped(self) -> bool:
        return self.layout is not None or self.depths is not None

    @property
    def scales_start(self) -> int:
        if self.expanders:
            return FP4_EMPTY_BARRIERS + 8 * MAX_STAGES
        return MAP_DRAFTS + 2 * MAP_BYTES if self.depths else QUEUE + QUEUE_SLOTS * SLOT_BYTES * self.is_grouped

    @property
    def warps(self) -> int:
        return self.rows // 16

    @property
    def loading_warps(self) -> int:
        """Those that follow the tiles, besides the consumers."""
        return (3 if self.is_scaled else 1) + self.expanders

    @property
    def extra_warps(self) -> int:
        return LOADER_WARPS + self.expanders

    @property
    def arrivals(self) -> int:
        """On a stage's full barrier: the TMA warp's, each copying lane's, and each expanding warp's."""
        if not self.is_scaled:
            return 1
        right = 4 if self.expanders else 32 if self.gathers else min(self.column_scales, 32)
        return 1 + 32 + right + 32 * self.gathers_left

    @property
    def gathers_left(self) -> bool:
        return self.gathers and not self.swapped

    @property
    def registers(self) -> Registers:
        """With one consumer warpgroup and no expanders, two blocks fit an SM."""
        if self.expanders == 4:
            return Registers(128, 216, 40, 40)
        if self.expanders:
            return Registers(128, 232, 56, 112) if self.rows == 64 else Registers(96, 168, 48, 48)
        return Registers(128, 216, 40) if self.rows == 64 else Registers(168, 232, 40)

    @property
    def groups(self) -> int:
        """Pairs of scales in a stage."""
        return self.depth // self.scale_depth if self.is_scaled else 0

    @property
    def column_scales(self) -> int:
        return self.columns // self.scale_span

    @property
    def operand_bytes(self) -> int:
        """Of one stage: the left tile, then the right."""
        return (self.height + self.right_tiles * self.columns) * ROW_BYTES

    @property
    def row_scales(self) -> int:
        """In a group. Those of FP4 weights follow the groups."""
        return 0 if self.has_fp4_left else self.height

    @property
    def group_scale_bytes(self) -> int:
        """Of one group in a stage: the row scales, then the column scales."""
        return align(4 * (self.row_scales + self.column_scales), 16)

    @property
    def scale_bytes(self) -> int:
        """In FP4, the groups are followed by sets of fine scales, with a word for each row of weights."""
        sets = self.fp4_scale_words if self.has_fp4_left else MX_BLOCKS if self.fp4 else 0
        return self.groups * self.group_scale_bytes + 4 * sets * FP4_COLUMNS

    @property
    def fp4_scale_words(self) -> int:
        """Of a row of weights in a stage, as loaded."""
        return self.depth // (K_BLOCK if self.fp4 == "words" else MX_BLOCK)

    @property
    def fp4_stage_bytes(self) -> int:
        return FP4_BYTES + 4 * self.fp4_scale_words * FP4_COLUMNS if self.expanders else 0

    @property
    def fp4_stages(self) -> int:
        """Even, so that each belongs to one expanding warpgroup, which then sees all of its barriers' phases."""
        return {64: 8, 128: 6, 256: 4}[self.height]

    @property
    def takes_turns(self) -> bool:
        """Two warpgroups with one bank each would fall into step, and leave the tensor cores idle together.

        With two scales to load for each product, the tensor cores are not the bound.
        """
        return self.is_scaled and self.warps == 8 and self.banks == 1 and (self.stacked or not self.scales_in_turn)

    @property
    def keeps_column_scales(self) -> bool:
        """A scale for each column costs a third of shared memory's bandwidth, so stacked passes load them once."""
        return self.stacked and self.scale_span == 1

    @property
    def stores_apart(self) -> bool:
        """A tile is stored before the next one's first MMA and not under it, to save registers or code."""
        return self.fp4 is not None and (self.stacked or self.swapped)

    @property
    def can_pair(self) -> bool:
        """Whether a grouped kernel holds the code for two blocks to share weights."""
        return self.columns == 256

    @property
    def can_split(self) -> bool:
        """Whether the kernel holds the code to split K. Larger tiles would spend the gain on the exchange."""
        return self.passes == 1 and self.width <= 160 and not self.is_grouped

    @property
    def keeps_corner(self) -> bool:
        """Small dense tiles have two registers to spare, so their last store need not wait to be located."""
        return self.can_split and self.fp4 is None and self.rows * self.width <= 64 * 128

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
    # On the left of a dense GEMM, for the last tile down. TMA fills a row past the end in the time of five loaded ones.
    last_map: Any = None
    last_rows: Any = None
    # Of a dense GEMM's weights, as bytes, for a block to prefetch its first:
    early_data: Any = None
    early_stride: Any = None  # 0 turns that off.
    # Of weights with a `RowOrder`:
    half: Any = None  # Rows of gates.
    run_box_rows: Any = None  # Where gates and ups lie in turn, the rows of one box of `map`, which skips the others.
    scale_run: Any = None
    shuffles_scales: Any = None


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
    reach: Any  # The tokens from the last live one to here are written as zeros.
    expert: Any
    busy_end: Any  # A warpgroup skips the passes whose rows start here or later.
    sharers: Any  # 2 if the other block of the pair has the same right tile, else 1.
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
    is_addend: Any  # 1 where staged stores add to what the output holds, in L2 or through `addend`.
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
    is_addend: None = None
