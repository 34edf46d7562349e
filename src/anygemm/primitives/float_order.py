"""FP32 numbers as integers in the same order, for Triton and Gluon kernels alike."""

import triton
import triton.language as tl


@triton.jit
def to_ordered(value: tl.tensor) -> tl.tensor:
    """Both zeros give 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_ordered(ordered: tl.tensor) -> tl.tensor:
    return tl.where(ordered < 0, -ordered | -0x80000000, ordered).to(tl.float32, bitcast=True)
