"""The records that every back end takes."""

from typing import Literal, NamedTuple

from anygemm.core.activations import Activation
from anygemm.core.formats import Operand
from anygemm.core.integers import ceil_div
from anygemm.core.views import View

K_BLOCK = 128  # Products are summed at most this deep before they are scaled and added in FP32.
MMA_DEPTH = 32  # The K of one FP8 tensor-core instruction.
GATED_BLOCK = 128  # Columns that share a scale in the result of a `Gating`.

LayoutKind = Literal["row_experts", "ends", "counts"]


class Problem(NamedTuple):
    """`out = a @ b.T + addend + bias`, with no empty axis and FP32 scales."""

    shape: tuple[int, int, int]  # M, N and K. The data of an operand may be padded with zeros along K.
    a: Operand  # [M, K]
    b: Operand  # [N, K]
    out: View  # [M, N]
    addend: View | None = None  # [M, N]; may be `out`.
    bias: View | None = None  # [N]

    @property
    def scale_depth(self) -> int:
        """How far along K both operands keep their scales."""
        return min(self.a.block[1], self.b.block[1], K_BLOCK)


class Groups(NamedTuple):
    """Which rows belong to which expert. `layout` is an int32 vector on the device, and may hold anything.

    "row_experts": each row's expert. Each block of `alignment` rows takes that of its first row, and is dead if that
    is none. Dead rows at the end of a live block are negative, and their results are zero.
    "ends": expert g has the rows from `align(layout[g - 1], alignment)` to `layout[g]`. The results of the rest of
    its last block are zero.
    "counts": expert g has the first `layout[g]` rows of its own matrix. `alignment` is 1.
    """

    kind: LayoutKind
    layout: View
    alignment: int
    expected_rows: float  # Of an expert, on average. It only picks the tiles.

    def segments(self, rows: int) -> int:
        """The runs of rows that a kernel looks at: blocks with "row_experts", else experts."""
        return ceil_div(rows, self.alignment) if self.kind == "row_experts" else self.layout.shape[0]


class Gating(NamedTuple):
    """The product's columns are gates, then as many ups. Join them, and quantise each row in blocks of 128."""

    activation: Activation
    scales: View  # FP32 [M, N / 256]; `out` is then FP8 [M, N / 2].


class GroupedProblem(NamedTuple):
    """`out[rows of g] = a[rows of g] @ b[g].T`, with no empty axis and FP32 scales."""

    shape: tuple[int, ...]  # M, N and K. With "counts", M is one expert's capacity.
    a: Operand  # [M, K], or [G, M, K] with "counts".
    b: Operand  # [G, N, K]
    out: View  # [M, N], or [G, M, N] with "counts".
    groups: Groups
    sources: View | None = None  # Contiguous int32 [M]: live row r is row `sources[r]` of `a`, of any height.
    gating: Gating | None = None

    @property
    def scale_depth(self) -> int:
        return min(self.a.block[-1], self.b.block[-1], K_BLOCK)

    def most_tiles_down(self, tile_rows: int) -> int:
        rows = self.shape[0]
        segments = self.groups.segments(rows)
        return ceil_div(rows, tile_rows) * segments if self.groups.kind == "counts" else rows // tile_rows + segments
