"""The families of `anygemm bench`. A new family is a `Case` subclass and an entry in `FAMILIES`."""

import re
from collections.abc import Mapping, Sequence

import torch

from anygemm.bench import prenorm
from anygemm.bench.attention import DecodeAttention, PrefillAttention, SparseAttention
from anygemm.bench.bf16 import DenseBf16, GroupedBf16
from anygemm.bench.case import Case
from anygemm.bench.dense import Dense
from anygemm.bench.fp4 import MaskedFp4
from anygemm.bench.grouped import Grouped
from anygemm.bench.indexer import Paged, Prefill
from anygemm.bench.layers import Experts, Linear, Nvfp4Linear, PerChannel
from anygemm.bench.moe import Moe
from anygemm.bench.selection import SelectTopk
from anygemm.bench.weight_gradients import KGrouped, WeightGradient
from anygemm.core.errors import AnygemmError, bad_argument

# N x K of DeepSeek-V3's dense layers. The other shapes are in the order of their case's fields.
_WEIGHTS = ((2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048))
_CONTIGUOUS = (
    (4, 8192, 6144, 7168),
    (8, 4096, 4096, 2048),
    (32, 256, 4096, 7168),
    (128, 64, 1536, 2048),
    (128, 256, 2048, 768),
)
_MASKED = (
    (32, 192, 6144, 7168),
    (6, 1024, 4096, 4096),
    (32, 20, 4096, 7168),
    (32, 20, 7168, 2048),
    (6, 20, 4096, 4096),
    (64, 4, 1536, 2048),
)
MOE_LAYERS = (
    (8, 128, 128, 8, 2048, 768),
    (128, 128, 128, 8, 2048, 768),
    (4096, 128, 128, 8, 2048, 768),
    (32, 256, 256, 8, 7168, 256),
    (4096, 256, 256, 8, 7168, 256),
    (256, 256, 32, 8, 7168, 2048),
    (8192, 256, 32, 8, 7168, 2048),
)
_PREFILL = ((2048, 8192, 64), (8192, 65536, 64), (2048, 8192, 32), (64, 65536, 64))
_PAGED = ((256, 1, 8192), (256, 2, 8192), (64, 4, 16384), (4, 1, 65536), (16, 1, 4096))
_BF16 = ((4096, 4096, 7168), (4096, 7168, 2048), (32, 4096, 7168), (128, 256, 7168))
_FP4_DECODE = ((32, 8, 6144, 3584), (32, 20, 3584, 3072), (48, 20, 6144, 7168))
_FP4_PREFILL = ((8, 1024, 6144, 3584), (32, 192, 7168, 3072))
_TOP_K = 2048
_LINEAR_WEIGHTS = ((4096, 7168), (7168, 2048))
_LINEARS = [(m, *weight) for weight in _LINEAR_WEIGHTS for m in (1, 32, 512, 4096)]
_EXPERTS = ((128, 2048, 768), (256, 7168, 256))  # Qwen3-30B-A3B, and one of 8 ranks of DeepSeek-V3.
_DECODE_ATTENTION = [(tokens, heads, _TOP_K, 8192) for tokens in (1, 32, 256) for heads in (16, 128)]
_SELECTIONS = (
    (1, 8192, True),
    (4, 131072, True),
    (32, 32768, True),
    (256, 8192, True),
    (4096, 16384, False),
    (1024, 131072, False),
)


def _dense(*row_counts: int) -> list[Case]:
    return [Dense(m, n, k) for m in row_counts for n, k in _WEIGHTS]


FAMILIES: dict[str, list[Case]] = {
    "dense-large": _dense(4096),
    "dense-medium": _dense(128, 512),
    "dense-decode": _dense(1, 32),
    "contiguous": [Grouped("row_experts", *shape) for shape in _CONTIGUOUS],
    "psum": [Grouped("ends", *shape) for shape in _CONTIGUOUS],
    "masked": [Grouped("counts", *shape) for shape in _MASKED],
    "fp4-decode": [MaskedFp4("counts", *shape) for shape in _FP4_DECODE],
    "fp4-prefill": [MaskedFp4("counts", *shape) for shape in _FP4_PREFILL],
    "wgrad": [WeightGradient(4096, 4096, 7168), WeightGradient(7168, 4096, 2048)],
    "k-grouped": [KGrouped(8, 4096, 7168, 4096)],
    "bf16": [DenseBf16(*shape) for shape in _BF16],
    "bf16-contiguous": [GroupedBf16("row_experts", *shape) for shape in _CONTIGUOUS],
    "bf16-masked": [GroupedBf16("counts", *shape) for shape in _MASKED],
    "bf16-k-grouped": [KGrouped(8, 4096, 7168, 4096, is_bf16=True)],
    "prenorm": prenorm.CASES,
    "moe": [Moe(*shape) for shape in MOE_LAYERS],
    "prefill": [Prefill(*shape) for shape in _PREFILL],
    "paged": [Paged(*shape) for shape in _PAGED],
    "prefill-topk": [Prefill(*shape, top_k=_TOP_K) for shape in _PREFILL],
    "paged-topk": [Paged(*shape, top_k=_TOP_K) for shape in _PAGED],
    "linear": [Linear(*shape) for shape in _LINEARS],
    "per-channel": [PerChannel(*shape) for shape in _LINEARS],
    "fp8-experts": [Experts(tokens, *layer) for layer in _EXPERTS for tokens in (1, 8, 64, 512, 8192)],
    "mxfp4-experts": [Experts(tokens, 64, 3584, 3072, "mxfp4") for tokens in (1, 8, 64, 512, 4096)],
    "nvfp4-linear": [Nvfp4Linear(m, *weight) for weight in _LINEAR_WEIGHTS for m in (1, 32, 64, 512, 4096)],
    "nvfp4-experts": [Experts(tokens, *layer, "nvfp4") for layer in _EXPERTS for tokens in (1, 8, 64, 512, 4096)],
    "select-topk": [SelectTopk(*shape) for shape in _SELECTIONS],
    "attention-prefill": [PrefillAttention(4096, heads, _TOP_K, 16384) for heads in (16, 64, 128)],
    "attention-correlated": [PrefillAttention(4096, heads, _TOP_K, 16384, True) for heads in (16, 64, 128)],
    "attention-decode": [DecodeAttention(*shape) for shape in _DECODE_ATTENTION],
    "attention-fp8": [DecodeAttention(*shape, is_fp8=True) for shape in _DECODE_ATTENTION],
    "sparse-attention": [SparseAttention(tokens, heads) for tokens in (8, 128, 2048) for heads in (16, 128)],
}


def select_cases(
    families: Mapping[str, list[Case]], names: Sequence[str], shapes: Sequence[str], device: torch.device
) -> dict[str, list[Case]]:
    """The named families and the user's shapes; with neither, every family."""
    for name in names:
        if name not in families:
            raise bad_argument("bench", "each family", f"be one of {', '.join(families)}", repr(name))
    own: list[Case] = list(dict.fromkeys(map(parse_shape, shapes)))
    if not names and not own:
        names = list(families)
    if names and device.type != "cuda":
        raise AnygemmError(
            "bench: the families need a GPU, and torch finds none. "
            "Time the CPU with --shape 64x512x1024, or show a saved report with --from FILE."
        )
    return {name: families[name] for name in names} | ({"shapes": own} if own else {})


def parse_shape(text: str) -> Dense:
    match = re.fullmatch(r"(\d{1,10})x(\d{1,10})x(\d{1,10})", text.strip().lower())
    sizes = [int(size) for size in match.groups()] if match else []
    if not sizes or not all(0 < size < 2**31 for size in sizes):
        raise bad_argument("bench", "--shape", "be MxNxK, each from 1 to 2^31 - 1, as in 128x4096x7168", repr(text))
    return Dense(*sizes)
