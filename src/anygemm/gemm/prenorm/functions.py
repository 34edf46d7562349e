"""The prenorm GEMM's checks and its plan."""

import torch

from anygemm.core.checks import check_count, check_dtype, check_lengths, check_output
from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.gemm.prenorm.backends import BACKENDS
from anygemm.runtime.plan import Plan


def plan_prenorm(plan: Plan, a: View, b: View, d: View, sqr_sum: View, num_splits: int | None) -> tuple[()]:
    name = plan.operation
    check_dtype(name, "a", a.dtype, (torch.bfloat16,))
    check_dtype(name, "b", b.dtype, (torch.float32,))
    if a.ndim != 2:
        raise bad_argument(name, "a", "have shape [M, K]", list(a.shape))
    m, k = a.shape
    if b.ndim != 2 or b.shape[1] != k:
        raise bad_argument(name, "b", f"have shape [N, {k}] for a of shape {list(a.shape)}", list(b.shape))
    check_lengths(name, "a", a.shape)
    check_lengths(name, "b", b.shape)
    slices = () if num_splits is None else (check_count(name, "num_splits", num_splits, least=1),)
    check_output(name, f"d, as num_splits is {num_splits},", d, (*slices, m, b.shape[0]), (torch.float32,))
    check_output(name, f"sqr_sum, as num_splits is {num_splits},", sqr_sum, (*slices, m), (torch.float32,))

    if m == 0:
        return ()
    if not slices:
        d, sqr_sum = _as_one_slice(d), _as_one_slice(sqr_sum)
    if k == 0:
        plan.compute("write the sum of no products", torch.Tensor.zero_, d)
        plan.compute("write the sum of no squares", torch.Tensor.zero_, sqr_sum)
    else:
        plan.choose(BACKENDS)(plan, a, b, d, sqr_sum)
    return ()


def _as_one_slice(view: View) -> View:
    return view._replace(shape=(1, *view.shape), strides=(0, *view.strides))
