"""cuBLASLt's NVFP4 product. An E2M1 value times an E4M3 scale is exact in BF16, so any GPU can multiply those."""

import torch

from anygemm.compat.cublaslt import plan_gemm
from anygemm.core.checks import check_dtype
from anygemm.core.dtypes import FP4_DTYPES, FP8
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.formats import e2m1
from anygemm.formats.records import NVFP4_BLOCK
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

_TILE_ROWS, _TILE_SCALES = 128, 4


def cublaslt_nvfp4_gemm_nt(a: Pair, b: Pair, d: torch.Tensor, c: torch.Tensor | None = None) -> None:
    """Write `c + a @ b.T` into `d`. Each call decodes both operands to BF16, without loss.

    Args:
        a: FP4 data of shape [M, K], and the bytes of an E4M3 scale for every 16 values, in cuBLASLt's tiles:
            [M / 128, K / 64, 32, 4, 4], rounded up, in that shape or any other. Row 32j + i of a tile is at [i, j].
        b: Likewise [N, K].
        d: [M, N], in BF16, FP16 or FP32.
        c: Like `d`, and may be `d` or overlap it.
    """
    _gemm((*split_pair(_gemm.name, "a", a), *split_pair(_gemm.name, "b", b), d, c))


def _plan(plan: Plan, a: View, a_scales: View, b: View, b_scales: View, d: View, c: View | None) -> tuple[()]:
    return plan_gemm("nt", plan, _plan_decode(plan, "a", a, a_scales), _plan_decode(plan, "b", b, b_scales), d, c)


def _plan_decode(plan: Plan, name: str, data: View, scales: View) -> View:
    check_dtype(plan.operation, f"the data of {name}", data.dtype, FP4_DTYPES)
    check_dtype(plan.operation, f"the scales of {name}", scales.dtype, (torch.uint8, torch.int8, FP8))
    if data.ndim != 2:
        raise bad_argument(plan.operation, f"the data of {name}", "have 2 dimensions", f"shape {list(data.shape)}")
    rows, k = data.shape[0], 2 * data.shape[1]
    down, across = ceil_div(rows, _TILE_ROWS), ceil_div(k, NVFP4_BLOCK * _TILE_SCALES)
    if scales.numel != (size := down * across * _TILE_ROWS * _TILE_SCALES):
        expected = f"have {size} bytes, in cuBLASLt's tiles for values of shape {[rows, k]}"
        raise bad_argument(plan.operation, f"the scales of {name}", expected, f"shape {list(scales.shape)}")
    values = plan.allocate((rows, k), torch.bfloat16)
    if values.numel:
        plan.compute(f"decode {name} to BF16 in PyTorch", _decode, values, data.as_bytes(), scales.as_bytes(), down)
    return values


def _decode(out: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, down: int) -> None:
    rows, k = out.shape
    by_row = scales.reshape(down, -1, 32, 4, _TILE_SCALES).transpose(1, 3).reshape(down * _TILE_ROWS, -1)
    factors = by_row[:rows].view(FP8).half().repeat_interleave(NVFP4_BLOCK, 1)
    out.copy_(e2m1.decode(data) * factors[:, :k])


_gemm = Operation(
    "cublaslt_nvfp4_gemm_nt",
    ("the data of a", "the scales of a", "the data of b", "the scales of b", "d", "c"),
    _plan,
    optional=("c",),
    writes=("d",),
)
