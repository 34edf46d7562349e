"""The shape of a CTA's output tile.

M and N are those of the MMA: the rows of its A operand and of its B operand. A holds the tokens and B the weights,
or the reverse with swap-AB.
"""

from typing import NamedTuple

from anygemm.core.integers import lowest_bit


class TileShape(NamedTuple):
    """A tile is one or more subtiles. Each has its own accumulator, and in FP8 its own MMAs."""

    subtile_m: int  # 64 for each consumer warpgroup.
    subtile_n: int  # A multiple of 16.
    subtiles: int = 1
    stacked: bool = False  # The subtiles lie along M and share B. Otherwise they lie along N and share A.
    swap_ab: bool = False  # An MMA has at least 64 rows but may have 8 columns, so a few tokens do better as B.

    @property
    def block_m(self) -> int:
        return self.subtile_m * (self.subtiles if self.stacked else 1)

    @property
    def block_n(self) -> int:
        return self.subtile_n * (1 if self.stacked else self.subtiles)

    @property
    def tokens(self) -> int:
        return self.block_n if self.swap_ab else self.block_m

    @property
    def step_m(self) -> int:
        """Rows from one subtile to the next."""
        return self.subtile_m * self.stacked

    @property
    def step_n(self) -> int:
        """Columns from one subtile to the next."""
        return 0 if self.stacked else self.subtile_n

    def store_box_n(self, itemsize: int) -> int:
        """Columns of one TMA store, whose rows are at most the 128 bytes of the swizzle."""
        return min(lowest_bit(self.subtile_n), 128 // itemsize)
