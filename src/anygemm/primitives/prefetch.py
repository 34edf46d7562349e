"""Prefetching in plain Triton kernels, on NVIDIA GPUs."""

import triton
import triton.language as tl


@triton.jit
def prefetch_lines(pointers: tl.tensor, mask: tl.tensor) -> None:
    """To L2. That reads no value, so it may come before the wait for the kernel that writes them."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0",
        "=r,l,r",
        [pointers.to(tl.int64), mask.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
