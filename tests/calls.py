"""A call of every operation, for any number of rows. None leaves an element unspecified, so results compare by bits."""

import functools
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import anygemm
from anygemm import compat
from anygemm.experts.backward.functions import gather_columns, gating_gradients
from anygemm.nn.operands import transposed_weight
from fp4 import FP4, random_fp4, stored
from indexing import random_paged, random_prefill
from layers import random_layer
from oracle import FP8, random_pair, restride

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
N, K, GROUPS = 96, 384, 3
KINDS, ORDERS = ("fp8", "bf16"), ("nt", "nn", "tn", "tt")


class Call(NamedTuple):
    function: object
    args: tuple
    kwargs: dict


def call(function, *args, **kwargs):
    return Call(function, args, kwargs)


def tensors_of(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def floats(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator(DEVICE).manual_seed(sum(shape)), device=DEVICE).to(dtype)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def tokens(m):
    data, scales = random_pair((m, K), (1, 128), DEVICE, power_of_two=True)
    return data, restride(scales, "padded columns")


def scales(m):
    return random_pair((m, 7 * 128), (1, 128), DEVICE, power_of_two=True)[1]


def aligned(m):
    return compat.get_mn_major_tma_aligned_tensor(scales(m))


def ue8m0(pair):
    return pair[0], pair[1].to(torch.float8_e8m0fnu)


def weight(*groups):
    return random_pair((*groups, N, K), (128, 128), DEVICE, seed=1)


def fp4(*shape, form="e8m0"):
    return stored(random_fp4(shape, DEVICE), form, FP4)


def tiled(rows):
    """NVFP4 for cuBLASLt."""
    return random_fp4((rows, K), DEVICE)[0], floats(-(-rows // 128) * 8 * K).abs().to(FP8)


def k_grouped_fp4(m):
    sizes = [128 * (m // 64 + 2), 0, 384]
    a, b = (random_fp4((rows, sum(sizes)), DEVICE) for rows in (64, N))
    d = floats(GROUPS, 64, N, dtype=torch.float32)
    return call(compat.k_grouped_fp4_gemm_nt_contiguous, (a[0], a[1].T), (b[0], b[1].T), d, sizes, integers(sizes), d)


def layer(m):
    return random_layer(DEVICE, m, hidden=256)[:5]


def row_tokens(m):
    """Whole blocks, each with live rows and dead ones."""
    return integers([row % m if row % 128 < 100 else -1 for row in range(128 * (m // 128 + 2))])


def gating(m):
    rows = row_tokens(m)
    pairs = [random_pair((len(rows), width), (1, 128), DEVICE) for width in (256, 128)]
    return call(gating_gradients, floats(len(rows), 128), *pairs, rows, floats(len(rows)), anygemm.SwiGLU(), True)


def prefill(m):
    """The keys grow with the queries."""
    return random_prefill([(row // 2, 2 * row) for row in range(m)], 2 * m + 1, DEVICE, heads=32)


def paged(m):
    return random_paged([[140 - row % 99, 141 - row % 99] for row in range(m)], DEVICE, heads=32)


def moe_with_workspace(m, **options):
    workspace = torch.empty(anygemm.moe_workspace_size(m, 2, 4, 256, 128), dtype=torch.uint8, device=DEVICE)
    return call(anygemm.moe, *layer(m), workspace=workspace, **options)


def store(m):
    cache = torch.zeros(9, 64, 1, 132, dtype=torch.uint8, device=DEVICE)
    return call(anygemm.store_keys, floats(m, 128), cache, integers(range(m)), power_of_two=True)


def through_an_fp4_cache(q, positions):
    cache = q.new_zeros(1, 512, 68, dtype=torch.uint8)
    anygemm.store_keys(q[:, 0], cache, positions, dtype=FP4)
    bounds = torch.stack([positions[0], positions[-1] + 1])
    keys = anygemm.gather_keys(cache, positions[None, :1], bounds, total=q.shape[0], dtype=FP4)
    return anygemm.indexer_topk(anygemm.quantize(q, dtype=FP4), keys, q[..., 0], positions // 2, positions, 7)


def gather(m, **options):
    cache = floats(9, 64, 1, 33, dtype=torch.float32).view(torch.uint8)
    return call(anygemm.gather_keys, cache, integers([[4, 2, 0, 1, 5]] * 2), integers([0, 3, m]), **options)


def pair_out(m, *scale_columns):
    return floats(m, 128, dtype=FP8), floats(m, *scale_columns, dtype=torch.float32)


def transposed(operand, is_wanted=True):
    if not is_wanted:
        return operand
    return operand.mT if isinstance(operand, torch.Tensor) else tuple(part.mT for part in operand)


def dense(name, m, **options):
    """The name ends in the order of the operands. Order "nt" adds to d, and "nn" adds another c."""
    a, b = (tokens(m), weight()) if name.startswith("fp8") else (floats(m, K), floats(N, K))
    order, d = name[-2:], floats(m, N)
    c = {"nt": d, "nn": floats(m, N) + 1}.get(order)
    return call(getattr(compat, name), transposed(a, order[0] == "t"), transposed(b, order[1] == "n"), d, c, **options)


def contiguous(name, m):
    a, b = (tokens(m), weight(GROUPS)) if "fp8" in name else (floats(m, K), floats(GROUPS, N, K))
    layout = integers([row // 128 for row in range(m)])
    return call(getattr(compat, name), a, transposed(b, "nn" in name), floats(m, N), layout)


def masked(name, m):
    pairs = random_pair((GROUPS, m, K), (1, 128), DEVICE), weight(GROUPS)
    a, b = pairs if "fp8" in name else (floats(GROUPS, m, K), floats(GROUPS, N, K))
    return call(getattr(compat, name), a, b, floats(GROUPS, m, N), integers([m] * GROUPS), m - 1)


def by_depth(m):
    """Two operands with K last, and the sizes of their groups. It is K that grows."""
    sizes = [128 * (m // 64 + 2), 0, 384]
    return *(random_pair((rows, sum(sizes)), (1, 128), DEVICE) for rows in (64, N)), sizes


def k_grouped(name, m):
    a, b, sizes = by_depth(m)
    if "_nt_" in name:
        a, b = ((torch.cat([run.flatten() for run in data.split(sizes, 1)]), scales) for data, scales in (a, b))
    else:
        a, b = (transposed(pair if "fp8" in name else pair[0].bfloat16()) for pair in (a, b))
    d = floats(GROUPS, 64, N, dtype=torch.float32)
    return call(getattr(compat, name), a, b, d, sizes, integers(sizes), d)


def per_head(function, a, b):
    return call(function, "bhr,hdr->bhd", a, b, floats(len(a[0] if isinstance(a, tuple) else a), GROUPS, N))


def prenorm(m):
    outputs = floats(2, m, 24, dtype=torch.float32), floats(2, m, dtype=torch.float32)
    return call(compat.tf32_hc_prenorm_gemm, floats(m, K), floats(24, K, dtype=torch.float32), *outputs, 2)


def pre_dispatch(name, m, scale_dtype):
    staged = [floats(2 * m, 256, dtype=FP8), floats(2 * m, 2, dtype=scale_dtype)]
    staged += [floats(2 * m, 3, dtype=dtype) for dtype in (torch.int64, torch.float32)]
    return call(getattr(compat, name), floats(m, 256), integers([range(3)] * m), floats(m, 3), *staged, m)


def records(pages, record_bytes):
    """Bytes that are finite as codes, as scales and in BF16."""
    return (floats(pages, 2, record_bytes).abs() * 8 + 40).to(torch.uint8)


def two_lists(m):
    indices, lengths = integers([range(5)] * m), integers(range(m))
    extra = {"extra_latent": records(2, 584), "extra_indices": indices + 1, "extra_lengths": lengths + 1}
    options = {"lengths": lengths, "sinks": floats(4, dtype=torch.float32), **extra}
    return call(anygemm.sparse_attention, floats(m, 4, 512), records(3, 584), indices, 0.1, **options)


def named(make, *names):
    return {name: functools.partial(make, name) for name in names}


NATIVE = {
    "linear": lambda m: call(anygemm.linear, floats(2, m, K), weight(), floats(N)),
    "linear, out": lambda m: call(anygemm.linear, ue8m0(tokens(m)), weight(), out=floats(N, m).T, accumulate=True),
    "grouped_linear": lambda m: call(
        anygemm.grouped_linear, tokens(m), weight(GROUPS), ends=integers([0, 0, m]), expected_rows=m // 3
    ),
    "k_grouped_linear": lambda m: call(anygemm.k_grouped_linear, *by_depth(m)[:2], sizes=integers(by_depth(m)[2])),
    "quantize": lambda m: call(anygemm.quantize, floats(m, K)),
    "quantize, blocks": lambda m: call(
        anygemm.quantize, floats(m + 128, K), [32, 64], scale_dtype=torch.float8_e8m0fnu
    ),
    "quantize, FP4": lambda m: call(anygemm.quantize, floats(m, K), dtype=FP4),
    "dequantize, FP4": lambda m: call(anygemm.dequantize, fp4(m, K, form="uint8")),
    "linear, FP4": lambda m: call(anygemm.linear, floats(m, K), fp4(N, K), out=floats(m, N)),
    "moe, FP4": lambda m: call(anygemm.moe, fp4(m, 256), fp4(4, 256, 256), fp4(4, 256, 128), *layer(m)[3:]),
    "transposed_weight": lambda m: call(transposed_weight, *random_pair((m + 128, K), (128, 128), DEVICE)),
    "dequantize": lambda m: call(anygemm.dequantize, ue8m0(tokens(m)), torch.float16),
    "activate": lambda m: call(anygemm.activate, floats(m, 512), activation=anygemm.SwiGLU(clamp=0.7), block=64),
    "activate, counts": lambda m: call(anygemm.activate, floats(2, m, 512), counts=integers([m, m])),
    "activate, out": lambda m: call(anygemm.activate, floats(m, 256), out=pair_out(m, 1)),
    "route": lambda m: call(anygemm.route, floats(m, 8), 2, bias=floats(8), groups=2, top_groups=1, scale=2.5),
    "permute": lambda m: call(anygemm.permute, tokens(m), layer(m)[3], 4, alignment=1),
    "unpermute": lambda m: call(anygemm.unpermute, floats(4, N), layer(m)[3].int(), layer(m)[4], scale=0.5),
    "gather_columns": lambda m: call(gather_columns, floats(m, N), row_tokens(m)),
    "gating_gradients": gating,
    "moe": lambda m: call(anygemm.moe, *layer(m), activation=anygemm.SiTU(alpha=0.8)),
    "moe, biases": lambda m: call(
        anygemm.moe, *layer(m), activation=anygemm.GeGLU("tanh"), interleaved=True, w2_bias=floats(4, 256)
    ),
    "activate, no gate": lambda m: call(anygemm.activate, floats(m, 256), activation=anygemm.Ungated("relu2")),
    "moe, workspace": moe_with_workspace,
    "indexer_logits": lambda m: call(anygemm.indexer_logits, *prefill(m)),
    "indexer_logits, out": lambda m: call(anygemm.indexer_logits, *prefill(m), max_length=m, out=floats(m, m)),
    "paged_indexer_logits": lambda m: call(anygemm.paged_indexer_logits, *paged(m), fill=True),
    "select_topk": lambda m: call(anygemm.select_topk, floats(m, 50), 7),
    "indexer_topk": lambda m: call(anygemm.indexer_topk, *prefill(m), 7, as_slots=True),
    "paged_indexer_topk": lambda m: call(anygemm.paged_indexer_topk, *paged(m), 7, max_length=m),
    "store_keys": store,
    "store_keys, gather_keys and indexer_topk in FP4": lambda m: call(
        through_an_fp4_cache, floats(m, 32, 128), integers(range(m))
    ),
    "gather_keys": lambda m: gather(m, total=m),
    "gather_keys, out": lambda m: gather(m, out=pair_out(m)),
    "sparse_attention": lambda m: call(
        anygemm.sparse_attention, floats(m, 16, 576), floats(40, 576), integers([range(32)] * m), 0.1
    ),
    "sparse_attention, two lists of records": two_lists,
    "store_latent": lambda m: call(
        anygemm.store_latent, floats(m, 512), records(m, 656), integers(range(m)), rope=floats(m, 64)
    ),
    "gather_latent": lambda m: call(anygemm.gather_latent, records(m, 584), integers(range(m))),
    "gather_latent, out": lambda m: call(
        anygemm.gather_latent, records(m, 656), integers(range(m)), out=floats(m, 576)
    ),
}
COMPAT = {
    **named(dense, *(f"{kind}_gemm_{order}" for kind in ("fp8", "bf16", "cublaslt") for order in ORDERS)),
    **named(contiguous, *(f"m_grouped_{kind}_gemm_{order}_contiguous" for kind in KINDS for order in ORDERS[:2])),
    **named(masked, *(f"m_grouped_{kind}_gemm_nt_masked" for kind in KINDS)),
    **named(k_grouped, *(f"k_grouped_{kind}_contiguous" for kind in ("fp8_gemm_nt", "fp8_gemm_tn", "bf16_gemm_tn"))),
    "cublaslt_nvfp4_gemm_nt": lambda m: call(compat.cublaslt_nvfp4_gemm_nt, tiled(m), tiled(N), floats(m, N)),
    "k_grouped_fp4_gemm_nt_contiguous": k_grouped_fp4,
    "fp8_gemm_nt, options": lambda m: dense("fp8_gemm_nt", m, recipe=[1, 128, 128], alpha=0.5),
    "fp8_gemm_nt_skip_head_mid": lambda m: call(
        compat.fp8_gemm_nt_skip_head_mid, tokens(m), weight(), floats(m, N + 16), (32, 8, 16)
    ),
    "einsum": lambda m: per_head(compat.einsum, floats(m, GROUPS, K), floats(GROUPS, N, K)),
    "fp8_einsum": lambda m: per_head(compat.fp8_einsum, random_pair((m, GROUPS, K), (128,), DEVICE), weight(GROUPS)),
    "batched_syrk": lambda m: call(compat.batched_syrk, floats(2, m, K), floats(2, m, m)),
    "batched_symm": lambda m: call(compat.batched_symm, floats(N, N), floats(N, m), floats(N, m)),
    "tf32_hc_prenorm_gemm": prenorm,
    "mega_moe_pre_dispatch_sm90": lambda m: pre_dispatch("mega_moe_pre_dispatch_sm90", m, torch.float32),
    "mega_moe_pre_dispatch": lambda m: pre_dispatch("mega_moe_pre_dispatch", m, torch.int32),
    "per_token_cast_to_fp8": lambda m: call(compat.per_token_cast_to_fp8, floats(m, K), True, 32, True),
    "per_block_cast_to_fp8": lambda m: call(compat.per_block_cast_to_fp8, floats(m + 128, K), False),
    "per_channel_cast_to_fp8": lambda m: call(compat.per_channel_cast_to_fp8, floats(m + 128, K), True),
    "cast_back_from_fp8": lambda m: call(compat.cast_back_from_fp8, *tokens(m)),
    "fp8_mqa_logits": lambda m: call(compat.fp8_mqa_logits, *prefill(m)),
    "fp8_fp4_mqa_logits": lambda m: call(compat.fp8_fp4_mqa_logits, *prefill(m), True, m + 3, torch.bfloat16),
    "fp8_paged_mqa_logits": lambda m: call(compat.fp8_paged_mqa_logits, *paged(m), None, m + 3, True),
    "fp8_fp4_paged_mqa_logits": lambda m: call(
        compat.fp8_fp4_paged_mqa_logits, *paged(m), None, m + 3, True, torch.bfloat16
    ),
}
# These are plain PyTorch, which the compiler sees into.
UTILITIES = {
    "get_mn_major_tma_aligned_tensor": lambda m: call(compat.get_mn_major_tma_aligned_tensor, scales(m)),
    "get_mn_major_tma_aligned_tensor, as is": lambda m: call(compat.get_mn_major_tma_aligned_tensor, aligned(m)),
    "packed_ue8m0_tensor": lambda m: call(compat.get_mn_major_tma_aligned_packed_ue8m0_tensor, scales(m)),
    "transform_sf_into_required_layout": lambda m: call(
        compat.transform_sf_into_required_layout, scales(m), m, 7 * 128, (1, 128, 128), None, True
    ),
    "get_paged_mqa_logits_metadata": lambda m: call(
        lambda lengths: compat.get_paged_mqa_logits_metadata(lengths, 64, compat.get_num_sms()), integers([1] * m)
    ),
}
CALLS = NATIVE | COMPAT | UTILITIES
