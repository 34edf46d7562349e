"""The names of `deep_gemm.legacy`: its BF16 grouped GEMMs for the A100, over the ones that we have for every GPU.

The `fused` forms gather an operand's rows by an index, where -1 gives zeros. Here that takes a copy.
"""

from collections.abc import Sequence

import torch

from anygemm.compat.checks import check_tensor
from anygemm.compat.grouped import m_grouped_bf16_gemm_nn_contiguous, m_grouped_bf16_gemm_nt_contiguous
from anygemm.compat.k_grouped import k_grouped_bf16_gemm_tn_contiguous
from anygemm.compat.runs import lay_out_runs
from anygemm.compat.settings import get_mk_alignment_for_contiguous_layout
from anygemm.core.checks import check_flag
from anygemm.core.dtypes import INDEX_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.integers import align
from anygemm.runtime.operation import is_dry_run

__all__ = [
    "a_fused_k_grouped_bf16_gemm_tn_contiguous_tl",
    "a_fused_m_grouped_bf16_gemm_nn_contiguous_tl",
    "a_fused_m_grouped_bf16_gemm_nt_contiguous_tl",
    "b_fused_k_grouped_bf16_gemm_tn_contiguous_tl",
    "m_grouped_bf16_gemm_nn_contiguous_tl",
    "m_grouped_bf16_gemm_nt_contiguous_tl",
]

Vectors = Sequence[torch.Tensor]


def m_grouped_bf16_gemm_nt_contiguous_tl(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, m_indices: torch.Tensor
) -> None:
    """`m_grouped_bf16_gemm_nt_contiguous` with a per-row layout, except that every row of no group is zero in `d`."""
    m_grouped_bf16_gemm_nt_contiguous(a, b, d, m_indices)
    _clear_rows_of_no_group(d, m_indices)


def m_grouped_bf16_gemm_nn_contiguous_tl(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, m_indices: torch.Tensor
) -> None:
    """The same for `b` of shape [G, K, N]."""
    m_grouped_bf16_gemm_nn_contiguous(a, b, d, m_indices)
    _clear_rows_of_no_group(d, m_indices)


def a_fused_m_grouped_bf16_gemm_nt_contiguous_tl(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, mappings: Vectors
) -> None:
    """`mappings` is `(m_indices, m_row_indices)`: for each row of `d`, its group and its row of `a`."""
    rows, m_indices = _map_rows("a_fused_m_grouped_bf16_gemm_nt_contiguous_tl", a, mappings)
    m_grouped_bf16_gemm_nt_contiguous_tl(rows, b, d, m_indices)


def a_fused_m_grouped_bf16_gemm_nn_contiguous_tl(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, mappings: Vectors
) -> None:
    """The same for `b` of shape [G, K, N]."""
    rows, m_indices = _map_rows("a_fused_m_grouped_bf16_gemm_nn_contiguous_tl", a, mappings)
    m_grouped_bf16_gemm_nn_contiguous_tl(rows, b, d, m_indices)


def a_fused_k_grouped_bf16_gemm_tn_contiguous_tl(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, handle: Vectors, acc: bool
) -> None:
    """Write, or with `acc` add, `a[k_indices[run]].T @ b[run]` into `d[g]`.

    `handle` is `(k_indices, k_start, k_end)`, and group g's run is `k_start[g] : k_end[g]`. Runs must not overlap.
    """
    _multiply_runs("a_fused_k_grouped_bf16_gemm_tn_contiguous_tl", a, b, d, handle, acc, indexed="a")


def b_fused_k_grouped_bf16_gemm_tn_contiguous_tl(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, handle: Vectors, acc: bool
) -> None:
    """The same for `a[run].T @ b[k_indices[run]]`."""
    _multiply_runs("b_fused_k_grouped_bf16_gemm_tn_contiguous_tl", a, b, d, handle, acc, indexed="b")


def _clear_rows_of_no_group(d: torch.Tensor, m_indices: torch.Tensor) -> None:
    if not is_dry_run():
        d.detach().masked_fill_(m_indices[:, None] < 0, 0)


def _map_rows(operation: str, a: torch.Tensor, mappings: Vectors) -> tuple[torch.Tensor, torch.Tensor]:
    _check_matrix(operation, "a", a)
    m_indices, m_row_indices = _check_vectors(operation, "mappings", mappings, ("m_indices", "m_row_indices"), a.device)
    return _take_rows(a, m_row_indices), m_indices


def _multiply_runs(
    operation: str, a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, handle: Vectors, acc: bool, indexed: str
) -> None:
    """Runs may start anywhere, so both operands are gathered into the layout of prefix sums."""
    _check_matrix(operation, "a", a)
    _check_matrix(operation, "b", b)
    k_indices, k_start, k_end = _check_vectors(operation, "handle", handle, ("k_indices", "k_start", "k_end"), a.device)
    addend = d if check_flag(operation, "acc", acc) else None
    groups, depth = k_start.shape[0], (b if indexed == "a" else a).shape[0]
    alignment = get_mk_alignment_for_contiguous_layout()
    if k_indices.shape[0] != depth:
        raise bad_argument(operation, "k_indices", f"have {depth} rows like the other operand", k_indices.shape[0])
    if groups == 0 or depth == 0:
        direct, chosen, ends = k_indices[:0], k_indices[:0], torch.zeros_like(k_end)
    else:
        first, end = k_start.long().clamp(0, depth), k_end.long().clamp(0, depth)
        places = align(depth + groups * (alignment - 1), alignment)
        direct, is_live, ends = lay_out_runs(first, (end - first).clamp(min=0), alignment, places, depth)
        chosen = k_indices[direct].where(is_live, -1)
    a_rows, b_rows = (chosen, direct) if indexed == "a" else (direct, chosen)
    operands = _take_rows(a, a_rows), _take_rows(b, b_rows)
    k_grouped_bf16_gemm_tn_contiguous(*operands, d, None, ends.int(), addend, use_psum_layout=True)


def _take_rows(matrix: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if matrix.shape[0] == 0:
        return matrix.new_zeros(rows.shape[0], matrix.shape[1])
    exists = (rows >= 0) & (rows < matrix.shape[0])
    return matrix.index_select(0, rows.where(exists, 0)).masked_fill_(~exists[:, None], 0)


def _check_matrix(operation: str, name: str, matrix: torch.Tensor) -> None:
    check_tensor(operation, name, matrix, (torch.bfloat16,))
    if matrix.ndim != 2:
        raise bad_argument(operation, name, "have 2 dimensions", f"shape {list(matrix.shape)}")


def _check_vectors(operation: str, name: str, vectors: Vectors, fields: Sequence[str], device: torch.device) -> Vectors:
    """The last two vectors must have the same length."""
    if not isinstance(vectors, (tuple, list)) or len(vectors) != len(fields):
        raise bad_argument(operation, name, f"be ({', '.join(fields)})", type(vectors).__name__)
    for field, vector in zip(fields, vectors, strict=True):
        check_tensor(operation, field, vector, INDEX_DTYPES)
        if vector.ndim != 1 or vector.device != device:
            raise bad_argument(operation, field, f"be a vector on {device}", f"{list(vector.shape)} on {vector.device}")
    if vectors[-1].shape != vectors[-2].shape:
        raise bad_argument(operation, fields[-1], f"be as long as {fields[-2]}", vectors[-1].shape[0])
    return vectors
