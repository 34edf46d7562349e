"""The arguments that DeepGEMM's functions share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import torch

from anygemm.compat.recipes import Block, Recipe, stored_block
from anygemm.core.checks import check_dtype
from anygemm.core.dtypes import FP4_DTYPES, FP4_PAIRS, FP8
from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.formats import e2m1
from anygemm.formats.operands import describe_operand
from anygemm.gemm.problem import GemmOperand, Unscaled
from anygemm.runtime.definition import Planner
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

# What c has in common with d. A plan cannot see this, as it knows no addresses.
Sharing = Literal["nothing", "storage", "address"]

_SCALES = ("the scales of a", "the scales of b")


def define(
    name: str,
    more_tensors: Sequence[str],
    planner: Planner,
    adapt: Callable[..., tuple[Hashable, ...]],
    is_scaled: bool = True,
) -> Operation:
    """A GEMM whose tensors are a, its scales, b, its scales, d and `more_tensors`. BF16 operands' scales are None."""
    a, b = ("the data of a", "the data of b") if is_scaled else ("a", "b")
    names, optional = (a, _SCALES[0], b, _SCALES[1], "d", *more_tensors), ("c",) if is_scaled else ("c", *_SCALES)
    return Operation(name, names, planner, optional, writes=("d",), adapt=adapt)


def refuse_given(operation: str, **unsupported: object) -> None:
    for name, value in unsupported.items():
        if value is not None:
            raise bad_argument(operation, name, "be None, as anygemm does not support it", repr(value))


def refuse_fp4(operation: str, name: str, data: View) -> None:
    if data.dtype in FP4_DTYPES:
        raise bad_argument(operation, name, f"be {FP8}, as this function does not support FP4", data.dtype)


def paired_along_k(plan: Plan, name: str, data: View, k_first: bool = False) -> View:
    """DeepGEMM pairs FP4 codes along whichever axis is contiguous. Kernels need them paired along K."""
    if data.dtype not in FP4_DTYPES or data.ndim < 2:
        return data
    k_last = data.transposed() if k_first else data
    (*groups, pairs, k), (*_, row_stride, k_stride) = k_last.shape, k_last.strides
    if k_stride == 1 or row_stride != 1 or k < 2:
        return data
    if k % 2:
        raise bad_argument(plan.operation, f"the data of {name}", "have an even K in FP4", f"shape {list(data.shape)}")
    plan.miss_tuned_path(f"{name} is FP4 that is not contiguous along K, so each call repacks it", "Store it K-major")
    copy = plan.allocate((*groups, 2 * pairs, k // 2), FP4_PAIRS)
    plan.compute(f"pair the codes of {name} along K in PyTorch", _transpose_codes, copy, k_last.transposed())
    return copy.transposed() if k_first else copy


def _transpose_codes(out: torch.Tensor, pairs: torch.Tensor) -> None:
    out.copy_(e2m1.transpose(pairs))


def hashable_recipes(recipe: Recipe | None, recipe_a: Recipe | None, recipe_b: Recipe | None) -> tuple[Any, ...]:
    return (
        tuple(recipe) if type(recipe) is list else recipe,
        tuple(recipe_a) if type(recipe_a) is list else recipe_a,
        tuple(recipe_b) if type(recipe_b) is list else recipe_b,
    )


def describe_matrices(
    operation: str,
    name: str,
    data: View,
    scales: View | None,
    block: Block | None,
    k_first: bool = False,
    rank: int = 2,
) -> tuple[str, GemmOperand]:
    """A matrix, or one for each group, with K last; and what messages call it in that form."""
    data_name = name if scales is None else f"the data of {name}"
    if scales is None:
        check_dtype(operation, name, data.dtype, (torch.bfloat16,))
    if data.ndim != rank:
        raise bad_argument(operation, data_name, f"have {rank} dimensions", f"shape {list(data.shape)}")
    if k_first:
        name = f"{name}.T" if rank == 2 else f"{name}.mT"
        data, scales = data.transposed(), scales.transposed() if scales and scales.ndim == rank else scales
    if scales is None:
        return name, Unscaled(data)
    if block is None:
        return name, describe_operand(operation, name, data, scales)
    block = stored_block(block, data.shape[-2], scales.shape, scales.dtype)
    return name, describe_operand(operation, name, data, scales, (1,) * (rank - 2) + block)


def sharing(tensors: Sequence[Any]) -> Sharing:
    """For the tensors of an operation from `define`, in which c follows d."""
    d, c = tensors[4], tensors[5]
    if c is None:
        return "nothing"
    try:
        if c is d or (c.data_ptr() == d.data_ptr() and not c.is_neg()):  # A lazily negated c has other values.
            return "address"
        return "storage" if c.untyped_storage().data_ptr() == d.untyped_storage().data_ptr() else "nothing"
    except (AttributeError, RuntimeError):
        return "nothing"  # One is no dense tensor, and the operation's checks say which.


def with_sharing(tensors: Sequence[Any], *options: Hashable) -> tuple[Hashable, ...]:
    return ("nothing" if tensors[5] is None else sharing(tensors),) + options  # noqa: RUF005 - unpacking is slower.


def check_addend(operation: str, c: View, d: View) -> None:
    check_dtype(operation, "c, like d,", c.dtype, (d.dtype,))
    if c.shape != d.shape:
        raise bad_argument(operation, "c", f"have shape {list(d.shape)} like d", list(c.shape))


def describe_addend(plan: Plan, c: View | None, d: View, shared: Sharing) -> View | None:
    if c is None:
        return None
    check_addend(plan.operation, c, d)
    if shared == "nothing":
        return c
    if shared == "address" and c.strides == d.strides:
        return d
    copy = plan.allocate(c.shape, c.dtype)
    plan.copy("copy c, which writing d could change", copy, c)
    return copy
