"""Programmatic dependent launch, for plain Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def wait_for_previous_grid(ARCH: tl.constexpr) -> None:
    """Call before touching global memory. It does nothing without programmatic dependent launch."""
    if ARCH >= 90:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1
        )
