"""vLLM's kernels as peers, called as its release 0.26 calls them. What it does once, at load time, is not timed.

Each function takes a case's sets of operands. Imports are at their use, so that one which fails costs only its peer.
"""

import importlib
import logging
from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch.nn.functional import pad

from anygemm.bench.report import summarize
from anygemm.bench.timing import Binding, Operands
from anygemm.core.dtypes import FP8, NVFP4_WORDS
from anygemm.core.integers import align
from anygemm.formats import nvfp4
from anygemm.formats.records import NVFP4_BLOCK

NAMES = {
    "triton": "vLLM Triton",
    "marlin": "Marlin",
    "cutlass": "CUTLASS",
    "fa3": "FlashAttention 3",
    "flashmla": "FlashMLA",
    "topk": "vLLM top-k",
}
_BLOCK = [128, 128]
_FLASHMLA_HEADS = 64  # It takes multiples of this, so vLLM pads the queries.
_TOPK_WORKSPACE_BYTES = 1 << 20
_COOPERATIVE_ROWS = 32


def why_unavailable(kind: str, capability: int) -> str | None:
    """Some of its kernels end the process on a GPU that they were not built for."""
    try:
        importlib.import_module("vllm._custom_ops")
    except Exception as error:  # noqa: BLE001 - a binary built for another torch fails in many ways.
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "vllm"
        return "vLLM is not installed" if is_absent else f"importing vLLM failed with {summarize(error)}"
    logging.getLogger("vllm").setLevel(logging.ERROR)  # It would warn that a GPU on which Marlin runs has no FP8.
    if kind == "fa3" and capability != 90:
        return "it needs SM90"
    if kind == "flashmla" and capability // 10 not in (9, 10):
        return "it needs SM90 or SM100"
    if kind in ("triton", "cutlass") and capability < 89:
        return "it needs a GPU with FP8 arithmetic"
    return None


def cutlass_linear(sets: Sequence[Operands]) -> Binding:
    """For the data and scales of x and of a weight, with one scale for each row."""
    from vllm._custom_ops import cutlass_scaled_mm

    def call(x: torch.Tensor, x_scales: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> Operands:
        return [cutlass_scaled_mm(x, weight.T, x_scales, scales.T, torch.bfloat16)]

    return Binding(call, sets)


def marlin_linear(sets: Sequence[Operands]) -> Binding:
    """For x in BF16, and the data and scales of a block-FP8 weight."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp8

    x, weight, scales = sets[0]
    (n, k), layer = weight.shape, torch.nn.Module()
    vars(layer).update(output_size_per_partition=n, input_size_per_partition=k)
    vars(layer).update(weight_block_size=_BLOCK, orig_dtype=x.dtype)
    layer.weight, layer.weight_scale_inv = (torch.nn.Parameter(each, requires_grad=False) for each in (weight, scales))
    marlin_utils_fp8.prepare_fp8_layer_for_marlin(layer, size_k_first=False)
    workspace = marlin_utils.marlin_make_workspace_new(x.device)

    def call(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> Operands:
        return [marlin_utils_fp8.apply_fp8_marlin_linear(x, weight, scales, workspace, n, k, None)]

    return Binding(call, [(each[0], layer.weight.clone(), layer.weight_scale_inv.clone()) for each in sets])


def marlin_nvfp4_linear(sets: Sequence[Operands]) -> Binding:
    """For x in BF16, and a prepared NVFP4 weight."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

    x, data, words = sets[0]
    n, k, layer = len(data), x.shape[1], torch.nn.Module()
    vars(layer).update(output_size_per_partition=n, input_size_per_partition=k, params_dtype=x.dtype)
    for name, tensor in zip(("weight", "weight_scale", "weight_global_scale"), _as_stored(data, words), strict=True):
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    weight, scales, global_scale = layer.parameters()
    workspace = marlin_utils.marlin_make_workspace_new(x.device)

    def call(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> Operands:
        return [marlin_utils_fp4.apply_fp4_marlin_linear(x, weight, scales, global_scale, workspace, n, k)]

    return Binding(call, [(each[0], weight.clone(), scales.clone()) for each in sets])


def triton_experts(sets: Sequence[Operands]) -> Binding:
    """For x, the data and scales of w13 and of w2, ids and their weights. The sets differ only in their ids."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    x, w13, w13_scales, w2, w2_scales, _, weights = sets[0]
    config = fp8_w8a8_moe_quant_config(w13_scales, w2_scales, block_shape=_BLOCK)

    def call(ids: torch.Tensor) -> Operands:
        return [fused_experts(x, w13, w2, weights, ids, quant_config=config)]

    return Binding(call, [each[5:6] for each in sets])


def marlin_experts(sets: Sequence[Operands]) -> Binding:
    """As `triton_experts`, for block-FP8, MXFP4 or prepared NVFP4 weights."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4, marlin_utils_fp8
    from vllm.scalar_type import scalar_types

    x, w13, w13_scales, w2, w2_scales, _, weights = sets[0]
    layer = SimpleNamespace(num_experts=len(w13), hidden_size=x.shape[1], w13_weight=w13, weight_block_size=_BLOCK)
    layer.intermediate_size_per_partition, layer.orig_dtype, layer.params_dtype = w13.shape[1] // 2, x.dtype, x.dtype
    element = scalar_types.float8_e4m3fn if w13.dtype == FP8 else scalar_types.float4_e2m1f
    options = {"workspace": marlin_utils.marlin_make_workspace_new(x.device, 4)}
    if w13.dtype == FP8:
        packed = marlin_utils_fp8.prepare_fp8_moe_layer_for_marlin(layer, w13, w2, w13_scales, w2_scales)
    elif w13_scales.dtype == NVFP4_WORDS:
        stored = *_as_stored(w13, w13_scales), *_as_stored(w2, w2_scales)
        parts = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(layer, *stored, is_act_and_mul=True)
        packed = parts[0], parts[3], parts[1], parts[4]
        options |= {"global_scale1": parts[2], "global_scale2": parts[5]}
    else:
        packed = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(layer, w13, w2, w13_scales, w2_scales, None, None)

    def call(ids: torch.Tensor) -> Operands:
        matrices, scales = packed[:2], packed[2:4]
        return [fused_marlin_moe(x, *matrices, None, None, *scales, weights, ids, element.id, **options)]

    return Binding(call, [each[5:6] for each in sets])


def flash_attention(sets: Sequence[Operands], scale: float, value_size: int) -> Binding:
    """For q, a BF16 latent and indices. It reads the chosen slots as pages of one key."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    tokens, k = sets[0][2].shape
    starts = torch.arange(tokens + 1, dtype=torch.int32, device=sets[0][0].device)
    sizes = {"max_seqlen_q": 1, "cu_seqlens_q": starts, "max_seqlen_k": k, "seqused_k": starts.new_full((tokens,), k)}

    def call(q: torch.Tensor, latent: torch.Tensor, indices: torch.Tensor) -> Operands:
        (q_v, q_rope), (values, rope) = (each.tensor_split([value_size], -1) for each in (q, latent[:, None, None]))
        options = {"block_table": indices, "softmax_scale": scale, "causal": True, "fa_version": 3}
        return [flash_attn_varlen_func(q=q_rope, k=rope, v=values, q_v=q_v, **sizes, **options)]

    return Binding(call, sets)


def flashmla(sets: Sequence[Operands], scale: float, value_size: int) -> Binding:
    """Its prefill kernel for a BF16 latent, and its decode kernel for FP8 records. Padding the heads is not timed."""
    from vllm.v1.attention.ops.flashmla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

    heads = sets[0][0].shape[1]
    schedule, _ = get_mla_metadata()  # The first call fills it, before the capture. Engines share it between layers.

    def call(q: torch.Tensor, latent: torch.Tensor, indices: torch.Tensor) -> Operands:
        if latent.dtype == q.dtype:
            return [flash_mla_sparse_fwd(q, latent[:, None], indices[:, None], scale, value_size)[0][:, :heads]]
        options = {"softmax_scale": scale, "is_fp8_kvcache": True, "indices": indices[:, None]}
        out, _ = flash_mla_with_kvcache(q[:, None], latent[:, :, None], None, None, value_size, schedule, **options)
        return [out[:, 0, :heads]]

    padding = 0, 0, 0, align(heads, _FLASHMLA_HEADS) - heads
    return Binding(call, [(pad(q, padding), *rest) for q, *rest in sets])


def top_k(sets: Sequence[Operands], k: int, is_decode: bool) -> Binding:
    """For logits, starts and ends. vLLM has a kernel for prefill, one for a few rows of decode, and one for more."""
    from vllm._custom_ops import top_k_per_row_prefill

    (rows, keys), device = sets[0][0].shape, sets[0][0].device
    workspace = torch.zeros(_TOPK_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    is_cooperative = rows <= _COOPERATIVE_ROWS and torch.cuda.get_device_capability(device)[0] in (9, 10)

    def call(logits: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor) -> Operands:
        out = starts.new_empty(rows, k)
        if is_decode:
            select = torch.ops._C.cooperative_topk if is_cooperative else torch.ops._C.persistent_topk
            select(logits, ends[:, None], out, workspace, k, keys)
        else:
            top_k_per_row_prefill(logits, starts, ends, out, rows, *logits.stride(), k)
        return [out]

    return Binding(call, sets)


def _as_stored(data: torch.Tensor, words: torch.Tensor) -> Operands:
    """A prepared NVFP4 weight as checkpoints hold it: bytes, E4M3 scales, and one global scale for each matrix."""
    codes, global_scales = nvfp4.split_scales(words, 2 * data.shape[-1] // NVFP4_BLOCK)
    return data.view(torch.uint8), codes.contiguous().view(FP8), global_scales[..., 0, 0].flatten().contiguous()
