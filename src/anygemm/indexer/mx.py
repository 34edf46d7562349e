"""The indexer's MX formats: FP4 or FP8 vectors with a UE8M0 scale for every 32 values, all in one word."""

import torch

from anygemm.core.dtypes import FP4_DTYPES, PACKED_UE8M0, SCALES_PER_WORD, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.formats.operands import refuse_nvfp4_bytes, value_shape
from anygemm.formats.records import MX_BLOCK
from anygemm.formats.words import has_tma_columns
from anygemm.runtime.plan import Plan

_MAX_HEAD_SIZE = SCALES_PER_WORD * MX_BLOCK


def is_fp4(data: View) -> bool:
    return data.dtype in FP4_DTYPES


def check_head_size(operation: str, name: str, head_size: int) -> None:
    if head_size > _MAX_HEAD_SIZE:
        expected = f"have a head size of at most {_MAX_HEAD_SIZE}, whose MX scales fit one word"
        raise bad_argument(operation, name, expected, head_size)


def describe_words(plan: Plan, name: str, data: View, scales: View) -> View:
    """Check the MX scales of some vectors, and give them as an int32 for each. Its spare bytes may hold anything."""
    operation, vectors, head_size = plan.operation, data.shape[:-1], value_shape(data)[-1]
    check_head_size(operation, name, head_size)
    blocks = (*vectors, ceil_div(head_size, MX_BLOCK))
    # A last axis of one word may mean blocks of 128 in FP8 or in DeepGEMM's layout, so those must not pass for MX.
    word_shapes = (vectors, (*vectors, 1)) if is_fp4(data) and not has_tma_columns(scales.strides) else (vectors,)
    if scales.dtype == PACKED_UE8M0 and scales.shape in word_shapes:
        return scales._replace(shape=vectors, strides=scales.strides[: len(vectors)])
    if scales.dtype not in (UE8M0, torch.uint8) or scales.shape != blocks:
        expected = f"be MX scales: int32 of shape {list(vectors)}, or UE8M0 of shape {list(blocks)}"
        raise bad_argument(operation, f"the scales of {name}", expected, f"{scales.dtype} of {list(scales.shape)}")
    if is_fp4(data):
        refuse_nvfp4_bytes(operation, f"the scales of {name}", scales.dtype, head_size, MX_BLOCK)
    if scales.numel and (words := scales.as_words()):
        return words._replace(shape=vectors, strides=words.strides[:-1])
    words = plan.allocate(vectors, PACKED_UE8M0)
    codes = words.as_bytes()
    codes = codes._replace(shape=blocks, strides=(*codes.strides, 1))
    plan.copy(f"pack the scales of {name}", codes, scales.as_bytes())
    return words
