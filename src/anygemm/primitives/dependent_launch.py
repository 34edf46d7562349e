"""Programmatic dependent launch, for plain Triton kernels.

No kernel ends before the previous one, so to wait for that one is to wait for all. Most kernels wait first, and only
then let the next one start. That one may therefore read at once whatever its predecessor does not write.
"""

import triton
import triton.language as tl


@triton.jit
def wait_for_previous_grid(ARCH: tl.constexpr) -> None:
    """Call before touching global memory. It does nothing without programmatic dependent launch."""
    if ARCH >= 90:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def start_next_grid(ARCH: tl.constexpr) -> None:
    """Let the next kernel start before this one has waited. It may then read less before its own wait."""
    if ARCH >= 90:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
