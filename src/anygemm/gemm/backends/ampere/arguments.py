"""The kernel's run-time arguments. On the host a field is a kernel argument, and in the kernel its value."""

from typing import Any, NamedTuple


class TokenArgs(NamedTuple):
    data: Any  # As bytes.
    stride: Any
    sources: Any  # If not None, row i is row `sources[i]` of `data`.


class WeightArgs(NamedTuple):
    """Along each axis, index i has the scales at `(i >> shift) * stride`."""

    data: Any
    stride: Any
    expert_stride: Any
    scales: Any  # Words: an FP32 number, or four scales of MXFP4 or NVFP4.
    scale_row_stride: Any
    scale_k_stride: Any
    scale_expert_stride: Any
    scale_row_shift: Any
    scale_k_shift: Any
    scale_expert_shift: Any
    columns: Any  # Of the result. With gating, the weight has that many gates and then as many ups.
    channel_scales: Any  # If not None, an FP32 factor for each row, with the strides of `scales`.


class GroupArgs(NamedTuple):
    """The "ends" layout as `moe`'s own sort writes it, so that it needs no clamps."""

    ends: Any
    experts: Any
    alignment: Any  # A power of two.


class GatingArgs(NamedTuple):
    alpha: Any
    beta: Any
    clamp: Any


class WorkTile(NamedTuple):
    """It exists only inside the kernel."""

    expert: Any
    first_token: Any
    tokens: Any  # The live ones.
    first_column: Any
    split: Any
    k_start: Any
    k_end: Any


class Sources(NamedTuple):
    """What one thread copies for a tile. It exists only inside the kernel."""

    weights: Any  # Its first row.
    weight_stride: Any
    rows_left: Any  # From there to the end of the weight, or of the gates.
    gate_rows: Any
    tokens: Any
    token_stride: Any
    token_rows: Any  # One for each of its passes, or -1.
    scale_rows: Any  # Likewise, pointers.
    scale_k_stride: Any
    scale_k_shift: Any
    k_end: Any


class Step(NamedTuple):
    """One turn of the main loop. It exists only inside the kernel."""

    stage: Any  # The address of the one to multiply.
    free_slot: Any  # The offset of the one to refill.
    position: Any  # Along K.
