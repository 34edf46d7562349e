"""Turn a prenorm GEMM into launches."""

import torch

from anygemm.core.checks import check_lengths
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.gemm.prenorm.backends.portable.tiling import COLUMNS, SCATTERED, PrenormTile, choose_tiling, count_tiles
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices
from anygemm.runtime.plan import Plan

_FEWEST_OWN_SPLITS = 3  # Fewer would not pay for the launches that sum them.
_SHORTEST_OWN_SLICE = 512


def plan_projection(plan: Plan, a: View, b: View, d: View, squares: View) -> None:
    """`d` is [splits, M, N] and `squares` [splits, M]. With one slice and few rows, K is split behind the scenes."""
    splits, m, n = d.shape
    own_splits = min(plan.device.sms // count_tiles(m, n, 64), a.shape[1] // _SHORTEST_OWN_SLICE)
    if splits > 1 or own_splits < _FEWEST_OWN_SPLITS or plan.settings.deterministic:
        _launch(plan, a, b, d, squares)
        return
    parts = [plan.allocate((own_splits, *result.shape[1:]), torch.float32) for result in (d, squares)]
    _launch(plan, a, b, *parts)
    plan.compute(f"sum {own_splits} partial products", _sum_slices, parts[0], d)
    plan.compute(f"sum {own_splits} partial sums of squares", _sum_slices, parts[1], squares)


def _launch(plan: Plan, a: View, b: View, d: View, squares: View) -> None:
    (splits, m, n), k = d.shape, a.shape[1]
    is_vectorised = _has_vector_rows(a) and _has_vector_rows(b)
    tiling = plan.settings.tiling
    if not is_vectorised:
        remedy = "Give both contiguous, aligned rows whose length and stride are multiples of 16"
        plan.miss_tuned_path("a and b are loaded one element at a time", remedy)
        tiling = SCATTERED
    elif not isinstance(tiling, PrenormTile):
        tiling = choose_tiling(m, n, splits, plan.device, plan.settings.deterministic)
    tiles = splits * count_tiles(m, n, tiling.rows)
    check_lengths(plan.operation, "the tiles of the result", (tiles + ceil_div(k, tiling.depth),))

    matrices = Matrices.vectorised if is_vectorised else Matrices.scattered
    arguments = {
        "a": matrices(a),
        "b": matrices(b),
        "d": Matrices.scattered(d),
        "squares": Matrices.scattered(squares),
        "m": m,
        "n": n,
        "k": Hinted(k, wide=False) if is_vectorised else k,
        "steps": ceil_div(k, tiling.depth * splits),
        "tiles": tiles,
    }
    constants = {
        "ROWS": tiling.rows,
        "COLUMNS": COLUMNS,
        "DEPTH": tiling.depth,
        "WIDEN": not plan.device.is_gpu,  # Triton's interpreter cannot multiply BF16.
        "ARCH": plan.device.capability,
    }
    call = KernelCall(
        "anygemm.gemm.prenorm.backends.portable.device.kernels:project_and_sum_squares",
        arguments,
        constants,
        grid=plan.grid(tiles),
        warps=tiling.warps,
        stages=tiling.stages,
        summary=str(tiling) + (f", split-K {splits}" if splits > 1 else ""),
    )
    plan.launch(call)


def _has_vector_rows(matrix: View) -> bool:
    """Triton knows only whether a size or a stride is a multiple of 16."""
    (rows, length), (row_stride, column_stride) = matrix.shape, matrix.strides
    return matrix.aligned and column_stride == 1 and length % 16 == 0 and (rows == 1 or row_stride % 16 == 0)


def _sum_slices(parts: torch.Tensor, out: torch.Tensor) -> None:
    torch.sum(parts, 0, keepdim=True, out=out)
