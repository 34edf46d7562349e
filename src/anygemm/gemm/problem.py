"""The records that every back end takes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from anygemm.core.activations import Activation
from anygemm.core.integers import ceil_div, lowest_bit
from anygemm.core.views import MAX_LENGTH, View
from anygemm.formats.operands import Operand
from anygemm.formats.records import BF16, Format

K_BLOCK = 128  # Products are summed at most this deep before they are scaled and added in FP32.
MMA_DEPTH = 32  # The K of one FP8 tensor-core instruction.
GATED_BLOCK = 128  # Columns that share a scale in the result of a `GatedEpilogue`.

LayoutKind = Literal["row_experts", "ends", "counts"]
KGroupKind = Literal["sizes", "ends"]


class Unscaled(NamedTuple):
    """BF16 matrices, or float tokens. A GPU back end gets them with aligned rows or aligned columns."""

    data: View

    @property
    def is_transposed(self) -> bool:
        """Whether it is MN-major: K is not the contiguous axis."""
        return not self.data.has_aligned_rows

    @property
    def format(self) -> Format:
        return BF16

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape


GemmOperand = Operand | Unscaled  # Both quantised or both BF16, unless a back end takes float tokens.


class HeadSplits(NamedTuple):
    """Each `left + right` columns of a product are stored with `middle` untouched ones between the two parts."""

    left: int
    middle: int
    right: int

    def parts(self, out: View) -> tuple[View, View]:
        """The left and the right parts of a matrix's columns, each as [rows, heads, width]."""
        (rows, columns), (row_stride, stride), head = out.shape, out.strides, sum(self)
        by_column = out._replace(shape=(head, rows, columns // head), strides=(stride, row_stride, head * stride))
        left, right = by_column.rows(0, self.left), by_column.rows(head - self.right, self.right)
        return permuted(left, (1, 2, 0)), permuted(right, (1, 2, 0))


class Problem(NamedTuple):
    """`out = alpha * a @ b.T + addend + bias`, with no empty axis.

    Scales are FP32, or for FP4 in blocks of 1x32 they may be packed words. In a "summed" product, the `Unscaled`
    operands are batches of matrices, whose products are added up.
    """

    shape: tuple[int, int, int]  # M, N and K. The data of an operand may be padded with zeros along K.
    a: GemmOperand  # [M, K]
    b: GemmOperand  # [N, K]
    out: View  # [M, N], or wider with `gaps`.
    addend: View | None = None  # [M, N]; may be `out`.
    bias: View | None = None  # [N]
    alpha: float | None = None
    gaps: HeadSplits | None = None  # Never with an addend or a bias.

    @property
    def scale_depth(self) -> int:
        return scale_depth(self.a, self.b)


class Groups(NamedTuple):
    """Which rows belong to which expert. `layout` is an int32 vector on the device, and may hold anything.

    "row_experts": each row's expert. Each block of `alignment` rows takes that of its first row, and is dead if that
    is none. Dead rows at the end of a live block are negative, and their results are zero.
    "ends": expert g has the rows from `align(layout[g - 1], alignment)` to `layout[g]`. The results of the rest of
    its last block are zero.
    "counts": expert g has the first `layout[g]` rows of its own matrix. `alignment` is 1. With no layout, all
    rows are live: a batched product.
    """

    kind: LayoutKind
    layout: View | None
    alignment: int
    expected_rows: float  # The mean live rows of an expert. It only picks the tiles.
    is_guess: bool = False  # Other ranks may send many times `expected_rows`.
    is_capacity: bool = False  # Nobody gave a hint, so `expected_rows` is an expert's share of the buffer.
    zeroes_padding: bool = True  # Else the results of dead rows may be left unwritten.

    def segments(self, rows: int, experts: int) -> int:
        """How many runs of rows the tile scheduler walks: blocks with "row_experts", else experts."""
        if self.layout is None:
            return experts
        return ceil_div(rows, self.alignment) if self.kind == "row_experts" else self.layout.shape[0]


class GatedEpilogue(NamedTuple):
    """The product's columns are gates, then as many ups. Join them, and quantise rows in blocks of 128."""

    activation: Activation
    scales: View | None  # FP32 [M, N / 256]; `out` is then FP8 [M, N / 2]. With None, it is BF16.


class RowOrder(NamedTuple):
    """How Mega MoE's weights permute their rows. In checkpoint order all gate rows come first, then all up rows.

    A run of r interleaves them: r gate rows, r up rows, and so on. Each half is then a multiple of 128 rows.
    `gemm.device.row_order` has the maps for kernels.
    """

    data_run: int = 0  # Of the data's rows: 0 or 8.
    scale_run: int = 0  # Of the scales, in rows of data: 0, 8 for scales by row, or 128 for blocks of 128 rows.
    shuffles_scales: bool = False  # For scales by row: after that, row `32j + i` of each 128 lies at `4i + j`.


CHECKPOINT_ORDER = RowOrder()


class GroupedProblem(NamedTuple):
    """`out[rows of g] = a[rows of g] @ b[g].T`, with no empty axis, and scales as in a `Problem`."""

    shape: tuple[int, ...]  # M, N and K. With "counts", M is one expert's capacity.
    a: GemmOperand  # [M, K], or [G, M, K] with "counts".
    b: GemmOperand  # [G, N, K]
    out: View  # [M, N], or [G, M, N] with "counts".
    groups: Groups
    sources: View | None = None  # Contiguous int32 [M]: live row r is row `sources[r]` of `a`, of any height.
    gating: GatedEpilogue | None = None
    addend: View | None = None  # Like `out`, and may be it. Only with "counts".
    order: RowOrder = CHECKPOINT_ORDER  # Of the rows of `b`. Interleaved matrices are K-major.
    awaits_only_a: bool = False  # All else that it reads was complete before the previous kernel started.

    @property
    def scale_depth(self) -> int:
        return scale_depth(self.a, self.b)

    def most_tiles_down(self, tile_rows: int) -> int:
        rows = self.shape[0]
        segments = self.groups.segments(rows, self.b.data.shape[0])
        return ceil_div(rows, tile_rows) * segments if self.groups.kind == "counts" else rows // tile_rows + segments


class KGroups(NamedTuple):
    """Which run of K belongs to which group. `layout` is an int32 vector on the device, and may hold anything.

    "sizes": group g is `layout[g]` deep, and starts where the one before it ends, rounded up to `alignment`.
    "ends": group g runs from `align(layout[g - 1], alignment)` to `layout[g]`.
    What lies between two groups may hold anything.
    """

    kind: KGroupKind
    layout: View
    alignment: int
    # If not 0, the scales have no room for what lies between groups: a group's own begin where those of the one
    # before it end, rounded up to this length of K. With 0, they are those of the operand as a whole.
    scale_alignment: int = 0
    # Each group's data is a contiguous [rows, align(size, alignment)] matrix, `start * rows` elements into the operand.
    is_flat: bool = False
    pads_scales: bool = False  # With a `scale_alignment`: a group's scales first run on to its next `alignment`.


class KGroupedProblem(NamedTuple):
    """`out[g] = a[:, K of g] @ b[:, K of g].T + addend[g]`, with no empty axis and FP32 scales."""

    shape: tuple[int, int, int]  # M, N, and the K of all groups.
    a: GemmOperand  # [M, K]
    b: GemmOperand  # [N, K]
    out: View  # [G, M, N]
    depths: KGroups
    addend: View | None = None  # Like `out`, and may be it. An empty group then costs nothing.

    @property
    def scale_depth(self) -> int:
        """A group that starts inside a scale block must not sum across that block's end."""
        starts = self.depths.scale_alignment or self.depths.alignment
        return K_BLOCK if isinstance(self.a, Unscaled) else min(scale_depth(self.a, self.b), lowest_bit(starts))

    @property
    def scaled_depth(self) -> int:
        """The length of K for which both operands have scales."""
        reaches = [x.scales.shape[1] * x.block[1] for x in (self.a, self.b) if isinstance(x, Operand)]
        return min([MAX_LENGTH, *reaches])


def permuted(view: View, order: Sequence[int]) -> View:
    return view._replace(shape=tuple(view.shape[i] for i in order), strides=tuple(view.strides[i] for i in order))


def scale_depth(a: GemmOperand, b: GemmOperand) -> int:
    """How far along K both operands keep their scales."""
    return min(K_BLOCK, a.format.block[-1], b.format.block[-1])


def unfolded_depth(a: Format, b: Format) -> int:
    """Likewise for kernels that multiply NVFP4's values by their scales as they decode them."""
    return min([K_BLOCK, *(each.block[-1] for each in (a, b) if not each.is_nvfp4)])


def quantises_only_weights(tokens: Format, weight: Format) -> bool:
    return tokens == BF16 and weight != BF16
