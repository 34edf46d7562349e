"""How plain Triton kernels are given a cache: its memory as `Matrices`, and a `Layout` at compile time."""

from dataclasses import dataclass

import torch

from anygemm.attention.caches import Cache
from anygemm.core.dtypes import UE8M0
from anygemm.runtime.kernels import Hinted, Matrices, Pointer


@dataclass(frozen=True)
class Layout:
    """With a constant page size and slot stride, a gathered row's address takes a few instructions and no division."""

    page_size: int | None  # None for a single page.
    slot_stride: int | None  # In items of the cache's pointer. None leaves it to run time.
    # For FP8 records, in bytes. A record starts with its codes, and its tail is at a fixed distance from them.
    code_columns: int = 0
    scale_block: int = 0
    scale_offset: int = 0
    scale_stride: int = 0
    has_ue8m0_scales: bool = False
    tail_offset: int = 0


def record_arguments(cache: Cache) -> tuple[Matrices, Layout]:
    """For a quantised cache."""
    codes, scales, page_size = cache.codes, cache.scales, cache.page_size if cache.is_paged else None
    pages = Matrices(Pointer(cache.memory), Hinted(cache.page_stride), codes.slot_stride, Hinted(1))
    layout = Layout(
        page_size,
        codes.slot_stride,
        code_columns=codes.items,
        scale_block=cache.scale_block,
        scale_offset=scales.offset,
        scale_stride=scales.slot_stride,
        has_ue8m0_scales=cache.scale_dtype == UE8M0,
        tail_offset=cache.tail.offset,
    )
    return pages, layout


def row_arguments(cache: Cache, dtype: torch.dtype, is_vectorised: bool) -> tuple[Matrices, Layout]:
    """For a cache of 16-bit rows. Where nothing can be loaded as vectors, one kernel serves every stride."""
    rows, page_size = cache.view(cache.tail, dtype), cache.page_size if cache.is_paged else None
    if not is_vectorised:
        return Matrices.scattered(rows), Layout(page_size, None)
    return Matrices.vectorised(rows), Layout(page_size, rows.strides[1] if cache.slots > 1 else cache.width)
