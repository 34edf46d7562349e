"""DeepGEMM's recipes, which name the scale blocks of a GEMM's operands."""

from collections.abc import Sequence

import torch

from anygemm.core.checks import is_number
from anygemm.core.dtypes import PACKED_UE8M0
from anygemm.core.errors import bad_argument
from anygemm.formats.records import BLOCKS

Recipe = Sequence[int]
Block = tuple[int, int]  # Rows, and length along K.


def operand_blocks(
    operation: str, recipe: Recipe | None, recipe_a: Recipe | None, recipe_b: Recipe | None
) -> tuple[Block, Block] | tuple[None, None]:
    """The blocks of A and B, or None for each where they are left to the shapes of the scales."""
    if recipe is not None:
        if recipe_a is not None or recipe_b is not None:
            raise bad_argument(operation, "recipe_a and recipe_b", "be None when recipe is given", (recipe_a, recipe_b))
        return split_recipe(operation, recipe)
    if recipe_a is None and recipe_b is None:
        return None, None
    return check_block(operation, "recipe_a", recipe_a), check_block(operation, "recipe_b", recipe_b)


def split_recipe(operation: str, recipe: object) -> tuple[Block, Block]:
    a_rows, b_rows, depth = _check_lengths(operation, "recipe", recipe, ("gran_m", "gran_n", "gran_k"))
    return (a_rows, depth), (b_rows, depth)


def check_block(operation: str, name: str, block: object) -> Block:
    rows, depth = _check_lengths(operation, name, block, ("gran_mn", "gran_k"))
    return rows, depth


def check_granularity(operation: str, name: str, length: object) -> int:
    if not is_number(length) or length not in BLOCKS:
        raise bad_argument(operation, name, "be a power of two up to 128", repr(length))
    return BLOCKS[BLOCKS.index(length)]


def stored_block(block: Block, rows: int, scale_shape: Sequence[int], scale_dtype: torch.dtype) -> Block:
    """Clients repeat block scales by row to pack them, and go on naming the block in the recipe."""
    is_packed_by_row = scale_dtype == PACKED_UE8M0 and len(scale_shape) > 1 and scale_shape[-2] == rows
    return (1, block[1]) if is_packed_by_row else block


def _check_lengths(operation: str, name: str, lengths: object, fields: Sequence[str]) -> list[int]:
    if not isinstance(lengths, (tuple, list)) or len(lengths) != len(fields):
        raise bad_argument(operation, name, f"be ({', '.join(fields)})", repr(lengths))
    return [check_granularity(operation, f"{field} of {name}", n) for field, n in zip(fields, lengths, strict=True)]
