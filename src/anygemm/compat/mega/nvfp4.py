"""vLLM's Mega MoE for NVFP4, which has a buffer of its own, and global scales for tokens and experts."""

import math
from typing import Any

import torch
import torch.distributed as dist

from anygemm.compat.mega import functions
from anygemm.compat.mega.buffers import BLOCK_M, Part, SymmBuffer, describe_parts, part_offsets
from anygemm.compat.mega.options import BF16_MMA_TYPE, FP8_MMA_TYPES, check_choice, named_activation
from anygemm.compat.mega.transforms import NVFP4_WORD_DEPTH
from anygemm.core.checks import check_flag, is_number
from anygemm.core.dtypes import FP4_DTYPES, FP8, PACKED_UE8M0, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair
from anygemm.core.integers import align
from anygemm.formats.functions import dequantize
from anygemm.formats.nvfp4 import with_global_scales
from anygemm.formats.words import split_words

_MMA_TYPE = "nvfp4"
_LAYOUT = functions.FP8_FP4_LAYOUTS[PACKED_UE8M0]._replace(data_dtypes=FP4_DTYPES, scale_depth=NVFP4_WORD_DEPTH)


class NVFP4SymmBuffer(SymmBuffer):
    """A `SymmBuffer` for `nvfp4_mega_moe`. Either kind can be the other's `base`.

    `x` has two FP4 values in each int8, and `x_sf` four E4M3 scales in each int32. Shared experts have tokens of their
    own in `shared_l1_acts`, of `shared_dtype`: BF16, or MXFP8 whose words are in `shared_l1_acts_sf`. There, row
    32j + i of each 128 lies at 4i + j.
    """

    x_scales: Any  # An FP32 global scale for each token.

    def __init__(
        self,
        group: "dist.ProcessGroup",
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        num_shared_experts: int = 0,
        base: SymmBuffer | None = None,
        shared_dtype: torch.dtype = FP8,
    ) -> None:
        name, sizes = type(self).__name__, (num_topk, hidden, intermediate_hidden, num_shared_experts)
        check_choice(name, "shared_dtype", shared_dtype, (FP8, torch.bfloat16))
        rows, parts = _describe_parts(name, num_max_tokens_per_rank, *sizes, shared_dtype == torch.bfloat16)
        self.mma_type, self.activation, self.shared_dtype = _MMA_TYPE, "swiglu", shared_dtype
        self._build(group, num_experts, rows, *sizes, parts, base)
        self.x_scales = self.x_scales.view(-1)

    def destroy(self) -> None:
        super().destroy()
        self.x_scales = None


def get_block_m_for_nvfp4_mega_moe(
    num_ranks: int, num_experts: int, num_max_tokens_per_rank: int, num_tokens: int, num_topk: int
) -> int:
    """Always 128. Clients lay out `shared_l1_acts_sf` by it."""
    return BLOCK_M


def get_symm_buffer_size_for_nvfp4_mega_moe(
    num_ranks: int,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    num_shared_experts: int = 0,
    shared_bf16: bool = False,
) -> tuple[int, None]:
    """As `get_symm_buffer_size_for_mega_moe`, for an `NVFP4SymmBuffer`."""
    sizes = num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden, num_shared_experts
    return part_offsets(*_describe_parts("get_symm_buffer_size_for_nvfp4_mega_moe", *sizes, shared_bf16))[-1], None


def nvfp4_mega_moe(
    y: torch.Tensor,
    l1_weights: Pair,
    l2_weights: Pair,
    sym_buffer: NVFP4SymmBuffer,
    shared_l1_weights: torch.Tensor | Pair | None = None,
    shared_l2_weights: torch.Tensor | Pair | None = None,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    activation_clamp: float | None = None,
    fast_math: bool = True,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    l1_alpha: torch.Tensor | None = None,
    l2_alpha: torch.Tensor | None = None,
    l2_activation_scale: float = 1.0,
    use_x_scales: bool = False,
    activation: str = "swiglu",
    num_tokens_for_block_m: int | None = None,
) -> None:
    """`fp8_fp4_mega_moe` for NVFP4 tokens and experts, with shared experts in the buffer's `shared_dtype`.

    Tokens travel in FP8, so each call requantises them. The activation is FP8 too, where DeepGEMM's is NVFP4. Each
    call also copies the weights' scales, to join them with the alphas.

    Args:
        l1_weights: FP4 data and int32 words of four E4M3 scales, from `transform_weights_for_mega_moe`.
        l2_weights: Likewise.
        l1_alpha: FP32 [experts], a factor for each local expert's gates and ups.
        l2_alpha: FP32 [experts], its second weight's global scale times `l2_activation_scale`.
        l2_activation_scale: The activation's global scale in DeepGEMM. Here it only divides `l2_alpha`.
        use_x_scales: Multiply each token by its entry in the buffer's `x_scales`.
    """
    name = "nvfp4_mega_moe"
    functions.check_call(name, y, sym_buffer, (_MMA_TYPE,))
    check_choice(name, "activation", activation, ("swiglu", "swiglustep"))
    function = named_activation(name, activation, activation_clamp, activation_alpha, activation_beta)
    if not (is_number(l2_activation_scale) and 0 < l2_activation_scale < math.inf):
        raise bad_argument(name, "l2_activation_scale", "be a positive, finite number", repr(l2_activation_scale))
    w13, w2, orders = functions.read_routed(name, sym_buffer, (l1_weights, l2_weights), {torch.int32: _LAYOUT})
    w13, w2 = (
        _with_alpha(name, "l1_alpha", w13, l1_alpha),
        _with_alpha(name, "l2_alpha", w2, l2_alpha, l2_activation_scale),
    )
    tokens = y.shape[0]
    x = _routed_tokens(sym_buffer, tokens, check_flag(name, "use_x_scales", use_x_scales))
    layouts = functions.FP8_FP4_LAYOUTS if sym_buffer.shared_dtype == FP8 else functions.BF16_LAYOUTS
    shared = functions.Shared(_shared_tokens(sym_buffer, tokens), (shared_l1_weights, shared_l2_weights), layouts)
    functions.run_experts(
        name, y, sym_buffer, x, (w13, w2, orders), shared, cumulative_local_expert_recv_stats, function
    )


def _describe_parts(
    operation: str, tokens: int, top_k: int, hidden: int, intermediate: int, shared_experts: int, is_shared_bf16: bool
) -> tuple[int, dict[str, Part]]:
    """Another buffer's `x` is what the shared experts read here."""
    mma_type = BF16_MMA_TYPE if is_shared_bf16 else FP8_MMA_TYPES[0]
    sizes = tokens, top_k, hidden, intermediate
    rows, parts = describe_parts(operation, *sizes, mma_type, "swiglu", shared_experts, PACKED_UE8M0)
    if shared_experts:
        parts["shared_l1_acts"] = parts["x"]
    return rows, parts | {
        "x": Part(hidden // 2, torch.int8),
        "x_sf": Part(hidden // NVFP4_WORD_DEPTH, torch.int32),
        "x_scales": Part(1, torch.float32),
    }


def _with_alpha(operation: str, name: str, weight: Any, alpha: torch.Tensor | None, divisor: float = 1.0) -> Pair:
    data, words = weight
    experts, rows, _ = words.shape
    if alpha is None:
        alpha = words.new_ones(experts, dtype=torch.float32)
    functions.check_shaped(operation, name, alpha, (torch.float32,), (experts,))
    if alpha.device != words.device:
        raise bad_argument(operation, name, f"be on {words.device} like the weights", alpha.device)
    return data, with_global_scales(words, (alpha.detach() / divisor)[:, None, None].expand(experts, rows, 1))


def _routed_tokens(buffer: NVFP4SymmBuffer, count: int, has_global_scales: bool) -> torch.Tensor:
    scales = buffer.x_sf[:count].view(FP8).float()
    if has_global_scales:
        scales = scales * buffer.x_scales[:count, None]
    return dequantize((buffer.x[:count], scales), torch.bfloat16)


def _shared_tokens(buffer: NVFP4SymmBuffer, count: int) -> torch.Tensor | Pair | None:
    if buffer.shared_l1_acts is None:
        return None
    x: torch.Tensor = buffer.shared_l1_acts[:count]
    if buffer.shared_l1_acts_sf is None:
        return x
    pages = torch.unflatten(buffer.shared_l1_acts_sf[: align(count, BLOCK_M)], 0, (-1, 32, 4))
    return x, split_words(pages.transpose(1, 2).flatten(0, 2)[:count]).view(UE8M0)
