"""The arguments that DeepGEMM's functions share."""

from typing import Any

import torch

from anygemm.compat.recipes import Block, Recipe, stored_block
from anygemm.core.errors import bad_argument
from anygemm.core.formats import FP8, Operand, describe_operand
from anygemm.core.views import View

TENSOR_NAMES = ("the data of a", "the scales of a", "the data of b", "the scales of b", "d")
_FP4_DTYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)


def refuse_given(operation: str, **unsupported: object) -> None:
    for name, value in unsupported.items():
        if value is not None:
            raise bad_argument(operation, name, "be None, as anygemm does not support it", repr(value))


def refuse_fp4(operation: str, name: str, data: View) -> None:
    if data.dtype in _FP4_DTYPES:
        raise bad_argument(operation, name, f"be {FP8}, as anygemm does not support FP4", data.dtype)


def hashable_recipes(recipe: Recipe | None, recipe_a: Recipe | None, recipe_b: Recipe | None) -> tuple[Any, ...]:
    return (
        tuple(recipe) if type(recipe) is list else recipe,
        tuple(recipe_a) if type(recipe_a) is list else recipe_a,
        tuple(recipe_b) if type(recipe_b) is list else recipe_b,
    )


def describe_matrices(
    operation: str, name: str, data: View, scales: View, block: Block | None, k_first: bool = False, rank: int = 2
) -> tuple[str, Operand]:
    """A matrix, or one for each group, with K last; and what messages call it in that form."""
    refuse_fp4(operation, f"the data of {name}", data)
    if data.ndim != rank:
        raise bad_argument(operation, f"the data of {name}", f"have {rank} dimensions", f"shape {list(data.shape)}")
    if k_first:
        name = f"{name}.T" if rank == 2 else f"{name}.mT"
        data, scales = data.transposed(), scales.transposed() if scales.ndim == rank else scales
    if block is None:
        return name, describe_operand(operation, name, data, scales)
    block = stored_block(block, data.shape[-2], scales.shape, scales.dtype)
    return name, describe_operand(operation, name, data, scales, (1,) * (rank - 2) + block)
