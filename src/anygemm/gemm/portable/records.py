"""Arguments of the portable kernel. On the host their fields are kernel arguments, and in the kernel their values.

The kernel multiplies a `left` operand, whose rows are the accumulator's rows, by a `right` one, whose rows are its
columns.
"""

from typing import Any, NamedTuple


class Side(NamedTuple):
    """One operand, contiguous along K. Element (i, k) takes the scale at (i >> row_shift, k >> k_shift)."""

    data: Any
    row_stride: Any
    scales: Any
    scale_row_stride: Any
    scale_k_stride: Any
    rows: Any
    row_shift: Any
    k_shift: Any
