"""The unscaled products that DeepGEMM leaves to cuBLASLt, which we reach through PyTorch."""

import functools
from collections.abc import Callable

import torch

from anygemm.compat.arguments import check_addend
from anygemm.core.checks import check_dtype, check_output
from anygemm.core.dtypes import FLOAT_DTYPES, FP8
from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

_LEFT_TO_CUBLAS = "DeepGEMM leaves it to cuBLASLt too"


def _define(order: str) -> Callable[..., None]:
    """`order` has a letter for a and one for b. "nt" is K last in both."""
    name = f"cublaslt_gemm_{order}"
    planner = functools.partial(plan_gemm, order)
    operation = Operation(name, ("a", "b", "d", "c"), planner, optional=("c",), writes=("d",))

    def gemm(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, c: torch.Tensor | None = None) -> None:
        """Write `c + a @ b` into `d`.

        Args:
            a: [M, K] for nt and nn, [K, M] for tn and tt, in BF16, FP16, FP32, or FP8 with no scales.
            b: [N, K] for nt and tt, [K, N] for nn and tn, of a's dtype.
            d: [M, N], in BF16, FP16 or FP32.
            c: Like `d`, and may be `d` or overlap it.
        """
        operation((a, b, d, c))

    gemm.__name__ = gemm.__qualname__ = name
    return gemm


def batched_syrk(a: torch.Tensor, d: torch.Tensor) -> None:
    """Write `a @ a.mT` into `d`, for a matrix or a batch of them."""
    _syrk((a, d))


def batched_symm(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor) -> None:
    """Write `a @ b` into `d`, for a symmetric matrix `a` or a batch of them. Both of its triangles are read."""
    _symm((a, b, d))


def plan_gemm(order: str, plan: Plan, a: View, b: View, d: View, c: View | None) -> tuple[()]:
    name = plan.operation
    plan.choose_pytorch(_LEFT_TO_CUBLAS)
    check_dtype(name, "a", a.dtype, (*FLOAT_DTYPES, FP8))
    check_dtype(name, "b, like a,", b.dtype, (a.dtype,))
    for argument, matrix in (("a", a), ("b", b)):
        if matrix.ndim != 2:
            raise bad_argument(name, argument, "have 2 dimensions", f"shape {list(matrix.shape)}")
    left, right = a.transposed() if order[0] == "t" else a, b.transposed() if order[1] == "t" else b
    (m, k), n = left.shape, right.shape[1]
    if right.shape[0] != k:
        raise bad_argument(name, "b", f"have K = {k} like a of shape {list(a.shape)}", f"shape {list(b.shape)}")
    check_output(name, "d", d, (m, n))
    if c is not None:
        check_addend(name, c, d)

    if a.dtype == d.dtype:
        plan.compute("multiply in PyTorch", _multiply_alike, left, right, d, c)
        return ()
    in_fp8 = a.dtype == FP8 and _suits_fp8_cores(plan, left, right)
    is_direct = c is None and d.aligned and d.strides == (n, 1) and (in_fp8 or d.dtype == torch.float32)
    product = d if is_direct else plan.allocate(d.shape, torch.float32)
    if in_fp8:
        plan.compute("multiply FP8 in PyTorch", _multiply_fp8, left, right, product)
    else:
        plan.compute("multiply into FP32 in PyTorch", _multiply_into_fp32, left, right, product)
    if c is not None:
        plan.compute("add c", torch.Tensor.add_, product, c)
    if product is not d:
        plan.copy("copy the result into d", d, product)
    return ()


def _suits_fp8_cores(plan: Plan, left: View, right: View) -> bool:
    """What `torch._scaled_mm` asks for."""
    (m, k), n = left.shape, right.shape[1]
    is_whole = min(m, n, k) > 0 and k % 16 == 0 and n % 16 == 0
    is_dense = left.strides == (k, 1) and right.strides == (1, k) and left.aligned and right.aligned
    return plan.device.capability >= 89 and is_whole and is_dense


def _multiply_alike(left: torch.Tensor, right: torch.Tensor, d: torch.Tensor, c: torch.Tensor | None) -> None:
    if c is None:
        torch.mm(left, right, out=d)
    elif c.is_set_to(d):
        torch.addmm(d, left, right, out=d)
    else:
        shares_memory = c.untyped_storage().data_ptr() == d.untyped_storage().data_ptr()
        torch.addmm(c.clone() if shares_memory else c, left, right, out=d)


def _multiply_fp8(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    one = left.new_ones((), dtype=torch.float32)
    torch._scaled_mm(left, right, one, one, out_dtype=out.dtype, out=out)


def _multiply_into_fp32(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    """With `out` given, autocast leaves a product alone."""
    if left.is_cuda and left.dtype != torch.float32 and left.numel() and right.numel():
        narrow = torch.bfloat16 if left.dtype == FP8 else left.dtype  # It holds every FP8 value.
        torch.mm(left.to(narrow), right.to(narrow), out_dtype=torch.float32, out=out)
    else:
        torch.mm(left.float(), right.float(), out=out)


def _plan_syrk(plan: Plan, a: View, d: View) -> tuple[()]:
    plan.choose_pytorch(_LEFT_TO_CUBLAS)
    _check_batch(plan.operation, a)
    return _plan_batch(plan, a, a.transposed(), d)


def _plan_symm(plan: Plan, a: View, b: View, d: View) -> tuple[()]:
    plan.choose_pytorch(_LEFT_TO_CUBLAS)
    name = plan.operation
    _check_batch(name, a)
    check_dtype(name, "b, like a,", b.dtype, (a.dtype,))
    if a.shape[-2] != a.shape[-1]:
        raise bad_argument(name, "a", "be square", f"shape {list(a.shape)}")
    if b.shape[:-1] != a.shape[:-1]:
        raise bad_argument(name, "b", f"differ from a's shape {list(a.shape)} only in its columns", list(b.shape))
    return _plan_batch(plan, a, b, d)


def _check_batch(operation: str, a: View) -> None:
    check_dtype(operation, "a", a.dtype, FLOAT_DTYPES)
    if a.ndim not in (2, 3):
        raise bad_argument(operation, "a", "have 2 or 3 dimensions", f"shape {list(a.shape)}")


def _plan_batch(plan: Plan, left: View, right: View, d: View) -> tuple[()]:
    check_output(plan.operation, "d", d, (*left.shape[:-1], right.shape[-1]), (left.dtype,))
    plan.compute("multiply in PyTorch", _multiply_batch, left, right, d)
    return ()


def _multiply_batch(left: torch.Tensor, right: torch.Tensor, d: torch.Tensor) -> None:
    (torch.mm if d.ndim == 2 else torch.bmm)(left, right, out=d)


cublaslt_gemm_nt, cublaslt_gemm_nn, cublaslt_gemm_tn, cublaslt_gemm_tt = map(_define, ("nt", "nn", "tn", "tt"))
_syrk = Operation("batched_syrk", ("a", "d"), _plan_syrk, writes=("d",))
_symm = Operation("batched_symm", ("a", "b", "d"), _plan_symm, writes=("d",))
