"""DeepGEMM's few Einstein sums: a product for each attention head, or the sum of a batch of products."""

import torch

from anygemm.compat.arguments import (
    Sharing,
    define,
    describe_addend,
    describe_matrices,
    refuse_fp4,
    refuse_given,
    with_sharing,
)
from anygemm.compat.recipes import Recipe, operand_blocks
from anygemm.core.checks import check_flag, check_output
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.core.views import View
from anygemm.gemm.functions import plan_summed
from anygemm.gemm.grouped import plan_batched
from anygemm.gemm.problem import permuted
from anygemm.runtime.plan import Plan

# The letters of each expression's batch, M, N and K.
_PER_HEAD = {"bhr,hdr->bhd": "hbdr", "bhd,hdr->bhr": "hbrd", "bhd,bhr->hdr": "hdrb"}
_EXPRESSIONS = {**_PER_HEAD, "bmk,bnk->mn": "bmnk"}


def einsum(
    expr: str,
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    c: torch.Tensor | None = None,
    use_cublaslt: bool = False,
    epilogue: None = None,
) -> None:
    """Write `c + torch.einsum(expr, a, b)` into `d`, for BF16 operands.

    Args:
        expr: "bhr,hdr->bhd", "bhd,hdr->bhr", "bhd,bhr->hdr" or "bmk,bnk->mn".
        d: In BF16, FP16 or FP32.
        c: Like `d`, and may be `d`.
        use_cublaslt: Let PyTorch multiply, except in deterministic mode.
        epilogue: Must be None.
    """
    refuse_given("einsum", epilogue=epilogue)
    _bf16((a, None, b, None, d, c), expr, None, use_cublaslt)


def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: torch.Tensor,
    c: torch.Tensor | None = None,
    recipe: Recipe | None = None,
    epilogue: None = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """`einsum` for pairs `(data, scales)`, whose scales have the axes of their data.

    Args:
        expr: "bhr,hdr->bhd", "bhd,hdr->bhr" or "bhd,bhr->hdr". Only the first needs no transposing copy.
        d: A tensor. A pair, which asks for a quantised result, is refused.
        recipe: The scale blocks along a's own axis, b's own axis and the summed one. By default as in `fp8_gemm_nt`.
        use_128x4_sfd_layout: Must be False.
    """
    name = "fp8_einsum"
    refuse_given(name, epilogue=epilogue)
    if isinstance(d, (tuple, list)):
        raise bad_argument(name, "d", "be a tensor, as anygemm does not support an FP8 result here", "a pair")
    if use_128x4_sfd_layout is not False and check_flag(name, "use_128x4_sfd_layout", use_128x4_sfd_layout):
        raise bad_argument(name, "use_128x4_sfd_layout", "be False, as anygemm does not support it", True)
    tensors = (*split_pair(name, "a", a), *split_pair(name, "b", b), d, c)
    _fp8(tensors, expr, tuple(recipe) if isinstance(recipe, list) else recipe, False)


def _plan(
    plan: Plan,
    a_data: View,
    a_scales: View | None,
    b_data: View,
    b_scales: View | None,
    d: View,
    c: View | None,
    shared: Sharing,
    expr: str,
    recipe: Recipe | None,
    use_cublaslt: bool,
) -> tuple[()]:
    name, known = plan.operation, _EXPRESSIONS if a_scales is None else _PER_HEAD
    if not isinstance(expr, str) or expr not in known:
        raise bad_argument(name, "expr", f"be one of {', '.join(map(repr, known))}", repr(expr))
    (batch, m, n, k), (a_axes, b_axes, d_axes) = list(known[expr]), expr.replace("->", ",").split(",")
    if a_scales is not None:
        refuse_fp4(name, "the data of a", a_data)
        refuse_fp4(name, "the data of b", b_data)
    sizes = _sizes(name, {"a": (a_axes, a_data), "b": (b_axes, b_data)})
    check_output(name, "d", d, tuple(sizes[axis] for axis in d_axes))
    a_block, b_block = operand_blocks(name, recipe, None, None)
    names, operands = [], []
    for operand, axes, wanted, data, scales, block in (
        ("a", a_axes, batch + m + k, a_data, a_scales, a_block),
        ("b", b_axes, batch + n + k, b_data, b_scales, b_block),
    ):
        names.append(operand if axes == wanted else f"{operand} as {wanted}")
        if scales and scales.ndim != len(axes) and scales.numel != 1 and axes != wanted:  # They cannot be permuted.
            raise bad_argument(name, f"the scales of {names[-1]}", "have 3 dimensions", f"shape {list(scales.shape)}")
        views = _arranged(data, axes, wanted), scales and _arranged(scales, axes, wanted)
        operands.append(describe_matrices(name, names[-1], *views, block, rank=3)[1])
    (a, b), addend = operands, describe_addend(plan, c, d, shared)
    if check_flag(name, "use_cublaslt", use_cublaslt) and not plan.settings.deterministic:
        plan.choose_pytorch("use_cublaslt asks for PyTorch")
        plan.compute("multiply in PyTorch", _multiply_in_torch, expr, a_data, b_data, d, addend)
    elif expr in _PER_HEAD:
        addend = addend and _arranged(addend, d_axes, batch + m + n)
        plan_batched(plan, (names[0], names[1]), a, b, _arranged(d, d_axes, batch + m + n), addend)
    else:
        plan_summed(plan, ("a", "b"), a.data, b.data, d, addend)
    return ()


def _sizes(operation: str, operands: dict[str, tuple[str, View]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, (axes, data) in operands.items():
        expected = ", ".join(f"{axis} = {sizes[axis]}" if axis in sizes else axis for axis in axes)
        lengths = zip(axes, data.shape, strict=True)
        if data.ndim != len(axes) or any(sizes.setdefault(axis, length) != length for axis, length in lengths):
            raise bad_argument(operation, name, f"have shape [{expected}]", list(data.shape))
    return sizes


def _arranged(view: View, axes: str, wanted: str) -> View:
    """Permute the axes. A view with another number of them is returned as it is."""
    return permuted(view, [axes.index(axis) for axis in wanted]) if view.ndim == len(axes) else view


def _multiply_in_torch(expr: str, a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, c: torch.Tensor | None) -> None:
    dtype = torch.bfloat16 if d.dtype == torch.bfloat16 and c is None else torch.float32  # Round only once.
    with torch.autocast(d.device.type, enabled=False):
        product = torch.einsum(expr, a.to(dtype), b.to(dtype))
    d.copy_(product if c is None else product + c)


_bf16 = define("einsum", ("c",), _plan, with_sharing, is_scaled=False)
_fp8 = define("fp8_einsum", ("c",), _plan, with_sharing)
