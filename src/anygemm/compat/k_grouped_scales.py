"""Packing the scales of a K-grouped operand, where each group starts a new word."""

from collections.abc import Sequence

import torch

from anygemm.compat.checks import check_tensor
from anygemm.compat.recipes import check_granularity
from anygemm.compat.runs import lay_out_runs
from anygemm.compat.settings import get_mk_alignment_for_contiguous_layout
from anygemm.compat.ue8m0 import can_check, check_powers, pack_exponents
from anygemm.core.checks import check_count, check_flag
from anygemm.core.dtypes import INDEX_DTYPES, PACKED_UE8M0, SCALES_PER_WORD
from anygemm.core.errors import bad_argument
from anygemm.core.integers import ceil_div
from anygemm.gemm.grouped import check_alignment

_NAME = "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor"


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: torch.Tensor,
    grouped_layout: torch.Tensor,
    ks_cpu: Sequence[int] | None = None,
    gran_k: int = 128,
    k_alignment: int | None = None,
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
) -> torch.Tensor:
    """Pack the exponents of each group's rows of FP32 powers of two, four rows to one of int32. The rest is zeros.

    Other numbers in a group's rows fare as in `pack_ue8m0_to_int`.

    Args:
        sf: [rows, mn], where the groups follow each other with a row for each `gran_k` of their K.
        grouped_layout: Each group's K, on the device; or its end, with `use_psum_layout`.
        ks_cpu: Each group's K, or a bound on it, which sizes the result. Without it, each group gets room for three
            rows of padding.
        gran_k: The length of a scale's block.
        k_alignment: The multiple on which groups start; by default that of the contiguous layouts.
        use_psum_layout: See `grouped_layout`.
        use_padded_sf_layout: Each group has rows for its K rounded up to `k_alignment`.
        ks: Another name for `ks_cpu`.
    """
    check_tensor(_NAME, "sf", sf, (torch.float32,))
    check_tensor(_NAME, "grouped_layout", grouped_layout, INDEX_DTYPES)
    if sf.ndim != 2:
        raise bad_argument(_NAME, "sf", "have 2 dimensions", f"shape {list(sf.shape)}")
    if grouped_layout.ndim != 1 or grouped_layout.device != sf.device:
        actual = f"shape {list(grouped_layout.shape)} on {grouped_layout.device}"
        raise bad_argument(_NAME, "grouped_layout", f"be a vector on {sf.device}", actual)
    if ks is not None and ks_cpu is not None:
        raise bad_argument(_NAME, "ks", "be None when ks_cpu is given", ks)
    block = check_granularity(_NAME, "gran_k", gran_k)
    alignment = check_alignment(_NAME, get_mk_alignment_for_contiguous_layout() if k_alignment is None else k_alignment)
    is_psum = check_flag(_NAME, "use_psum_layout", use_psum_layout)
    padding = alignment if check_flag(_NAME, "use_padded_sf_layout", use_padded_sf_layout) else 1
    words = _count_words(sf, grouped_layout.shape[0], ks_cpu if ks is None else ks, block, padding, is_psum)
    if sf.shape[0] == 0 or grouped_layout.shape[0] == 0:
        return sf.new_zeros((words, sf.shape[1]), dtype=PACKED_UE8M0)

    sizes = grouped_layout.long()
    if is_psum:
        sizes = sizes - torch.cat([sizes.new_zeros(1), (sizes[:-1] + alignment - 1) // alignment * alignment])
    counts = ((sizes.clamp(min=0) + padding - 1) // padding * padding + block - 1) // block
    firsts = counts.cumsum(0) - counts
    rows, is_live, _ = lay_out_runs(firsts, counts, SCALES_PER_WORD, words * SCALES_PER_WORD, sf.shape[0])
    spread = sf.detach()[rows].where(is_live[:, None], 0.0)
    if can_check(spread):
        check_powers(_NAME, "sf", spread)
    return pack_exponents(spread.T).T.contiguous()


def _count_words(
    sf: torch.Tensor, groups: int, sizes: Sequence[int] | None, block: int, padding: int, is_psum: bool
) -> int:
    if sizes is None or (isinstance(sizes, (tuple, list)) and len(sizes) == 0):
        return (sf.shape[0] + groups * (SCALES_PER_WORD - 1)) // SCALES_PER_WORD
    if not isinstance(sizes, (tuple, list)) or len(sizes) != groups:
        raise bad_argument(_NAME, "ks_cpu", f"be a list of {groups} sizes like grouped_layout", repr(sizes))
    counts = [ceil_div(ceil_div(check_count(_NAME, "each of ks_cpu", k), padding) * padding, block) for k in sizes]
    if sf.shape[0] != sum(counts) and not is_psum:
        expected = f"have {sum(counts)} rows for groups of {list(sizes)} in blocks of {block}"
        raise bad_argument(_NAME, "sf", expected, f"shape {list(sf.shape)}")
    return sum(ceil_div(count, SCALES_PER_WORD) for count in counts)
