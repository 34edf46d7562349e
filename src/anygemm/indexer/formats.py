"""The formats of the indexer's queries and keys. In each, the scales of one key fill one 32-bit word.

Nothing in a cache says which format it has, so logits and top-k take that from the queries.
"""

import torch

from anygemm.core.checks import check_dtype
from anygemm.core.dtypes import FP4, FP8, PACKED_UE8M0, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.formats.operands import refuse_nvfp4_bytes
from anygemm.formats.records import ELEMENTS, MX_BLOCK, WHOLE_AXIS, Format
from anygemm.formats.words import has_tma_columns
from anygemm.runtime.plan import Plan

UNSCALED_FP8 = Format(FP8, None, (1, WHOLE_AXIS))  # Queries whose scales the caller has folded into the weights.
PER_KEY_FP8 = Format(FP8, torch.float32, (1, WHOLE_AXIS))
PACKED_MXFP8 = Format(FP8, PACKED_UE8M0, (1, MX_BLOCK))
PACKED_MXFP4 = Format(FP4, PACKED_UE8M0, (1, MX_BLOCK))

KEY_FORMATS = (PER_KEY_FP8, PACKED_MXFP8, PACKED_MXFP4)
KEY_FORMAT_FOR_QUERIES = {UNSCALED_FP8: PER_KEY_FP8, PACKED_MXFP8: PACKED_MXFP8, PACKED_MXFP4: PACKED_MXFP4}
# By each dtype that may hold the data.
MX_FORMATS = {dtype: mx for mx in (PACKED_MXFP8, PACKED_MXFP4) for dtype in ELEMENTS[mx.element].stored_as}


def infer_query_format(operation: str, data: View, scales: View | None) -> Format:
    if data.dtype not in MX_FORMATS:
        check_dtype(operation, "q", data.dtype, (FP8,))
    if scales is not None:
        return MX_FORMATS[data.dtype]
    if data.dtype != FP8:
        expected = "be FP8, or a pair of FP4 data and MX scales"
        raise bad_argument(operation, "q", expected, f"{data.dtype} with no scales")
    return UNSCALED_FP8


def check_head_size(operation: str, name: str, head_size: int, vector_format: Format) -> None:
    if head_size > (most := vector_format.scales_per_item * vector_format.block[-1]):
        expected = f"have a head size of at most {most}, whose MX scales fit one word"
        raise bad_argument(operation, name, expected, head_size)


def packed_mx_scales(plan: Plan, name: str, data: View, scales: View, mx: Format) -> View:
    """Check the MX scales of heads or keys, and give them as one int32 for each. Unused bytes may hold anything."""
    operation, vectors, head_size = plan.operation, data.shape[:-1], data.shape[-1] * mx.values_per_item
    check_head_size(operation, name, head_size, mx)
    blocks = (*vectors, ceil_div(head_size, MX_BLOCK))
    # Scales of shape [..., 1] could also be packed for blocks of 128, as is usual for FP8 and in DeepGEMM's layout.
    implies_mx = ELEMENTS[mx.element].usual_block == mx.block and not has_tma_columns(scales.strides)
    if scales.dtype == PACKED_UE8M0 and (scales.shape == vectors or (implies_mx and scales.shape == (*vectors, 1))):
        return scales._replace(shape=vectors, strides=scales.strides[: len(vectors)])
    if scales.dtype not in (UE8M0, torch.uint8) or scales.shape != blocks:
        expected = f"be MX scales: int32 of shape {list(vectors)}, or UE8M0 of shape {list(blocks)}"
        raise bad_argument(operation, f"the scales of {name}", expected, f"{scales.dtype} of {list(scales.shape)}")
    if mx == PACKED_MXFP4:
        refuse_nvfp4_bytes(operation, f"the scales of {name}", scales.dtype, head_size, MX_BLOCK)
    if scales.numel and (words := scales.as_words()):
        return words._replace(shape=vectors, strides=words.strides[:-1])
    words = plan.allocate(vectors, PACKED_UE8M0)
    codes = words.as_bytes()
    codes = codes._replace(shape=blocks, strides=(*codes.strides, 1))
    plan.copy(f"pack the scales of {name}", codes, scales.as_bytes())
    return words
